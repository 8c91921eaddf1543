"""What the code does to attention's scores, and the call of `scaled_dot_product_attention` that does the same.

The call is made as text. With the user's own expressions in it, it is the code to paste; with the tensors of a pass in
it, it lets that pass go on.
"""

import ast
import math
from collections.abc import Callable, Sequence
from enum import Enum, auto
from typing import Any, NamedTuple

from dl_depth.features.speedups.statements import Place, opposite_comparison


class Operand(NamedTuple):
    """An argument of one of the user's calls: what it held, and its code if that is known."""

    role: str  # in words
    value: Any
    code: ast.expr | None = None
    place: Place | None = None


Spell = Callable[[Operand], str]  # gives the text that stands for an operand


class Term(NamedTuple):
    """An expression, as a format string over operands."""

    form: str
    operands: tuple[Operand, ...] = ()

    def within(self, form: str) -> "Term":
        """Returns the term that puts this one in the place of `{}`."""
        return Term(form.replace("{}", f"({self.form})"), self.operands)

    def spelled(self, spell: Spell) -> str:
        return "(" + self.form.format(*(f"({spell(operand)})" for operand in self.operands)) + ")"


def term_of(operand: Operand) -> Term:
    return Term("{0}", (operand,))


class Does(Enum):
    """What a step does to the scores."""

    NOTHING = auto()  # that the fused call must be told of: a view, a cast, or the softmax itself
    SCALES = auto()  # by a number
    SCALES_ROWS = auto()  # by a tensor that is the same for every key
    ADDS = auto()
    FILLS = auto()  # where its term is true
    DROPS = auto()  # at the rate that its term gives


class Step(NamedTuple):
    """One operation between the two products."""

    does: Does
    place: Place | None
    term: Term = Term("")
    fill: Operand | None = None
    view: Operand | None = None  # the shape that the scores had, if not the one that they were made with
    condition: str = ""  # under which it runs
    casts: bool = False  # it sets the scores' dtype, even if they have that one already


class Attention(NamedTuple):
    """One attention by hand, with its factors as the fused call takes them."""

    query: Term
    key: Term
    value: Term
    steps: Sequence[Step]
    result: str = "{}"  # the form that turns the fused call's result into that of the last product
    is_causal: bool = False  # its one mask is the causal one
    mixes_dtypes: bool = False  # in some call, the values may have another dtype than the queries


def fused_result(attention: Attention, call: str, spell: Spell) -> str:
    """Returns the code that gives the result of the fused `call` the axes and the dtype of the last product."""
    if attention.mixes_dtypes:
        call = f"{call}.to({_dtype_of(attention.value, spell)})"
    return attention.result.format(call)


def _dtype_of(factor: Term, spell: Spell) -> str:
    """Returns the code for a factor's dtype."""
    return ast.unparse(ast.parse(f"({spell(factor.operands[0])}).dtype"))


def fused_arguments(attention: Attention, spell: Spell) -> list[str]:
    """Returns the arguments of the fused call as code, each with its keyword if it takes one."""
    query, key, value = (term.spelled(spell) for term in attention[:3])
    scaled_query = query
    scales = []
    masks: list[Step] = []
    dropout = None
    for step in attention.steps:
        if step.does in (Does.SCALES, Does.SCALES_ROWS):
            factor = _if(step, step.term.spelled(spell), "1")
            if step.does is Does.SCALES:
                scales.append(factor)
            else:
                scaled_query = f"({scaled_query} * {factor}).to({query}.dtype)"
        elif step.does is Does.DROPS:
            dropout = _if(step, step.term.spelled(spell), "0.0")
        elif step.does is not Does.NOTHING:
            masks.append(step)

    if attention.mixes_dtypes:  # the scores keep the precision that the user's code gives them
        value = f"{value}.to({_dtype_of(attention.query, spell)})"
    arguments = [scaled_query, key, value]
    if attention.is_causal:
        # For one query, the triangle is a single element, and hides none of the keys in a cache.
        tests = [f"({masks[0].condition})"] if masks[0].condition else []
        tests.append(f"{query}.shape[-2] > 1")
        arguments.append(f"is_causal=bool({' and '.join(tests)})")
    elif masks:
        arguments.append(f"attn_mask={_mask(attention, masks, spell)}")
    if dropout:
        arguments.append(f"dropout_p={dropout}")
    return [*arguments, f"scale={' * '.join(scales) or 1.0}"]


def _mask(attention: Attention, masks: list[Step], spell: Spell) -> str:
    """Returns the one mask that does what these steps do: a boolean one if that is exact, and else one to add."""
    first = masks[0]
    if len(masks) == 1 and first.fill and first.fill.value == -math.inf and not first.view:
        return _optional(first, _inverted(first.term.spelled(spell)))  # the fused call keeps what is true
    steps = attention.steps
    query, key = attention.query.spelled(spell), attention.key.spelled(spell)
    like = query  # gives the dtype and the device
    is_computed = not isinstance(attention.query.operands[0].code, ast.Name)  # and would be computed again
    if is_computed and not attention.mixes_dtypes:
        like = f"({spell(attention.value.operands[0])})"
    terms = []
    for step in masks:
        term = step.term.spelled(spell)
        position = next(at for at, other in enumerate(steps) if other is step)
        if step.fill:
            fill = spell(step.fill)
            if any(earlier.casts for earlier in steps[:position]):  # the number may not fit in the queries' dtype
                fill = f"max({fill}, torch.finfo({like}.dtype).min)"
            term = f"{like}.new_zeros(1, 1).masked_fill({term}, {fill})"
        if step.view:
            zeros = f"{like}.new_zeros(*{query}.shape[:-1], {key}.shape[-2])"
            term = f"({zeros}.view({spell(step.view)}) + {term}).view(*{query}.shape[:-1], -1)"
        scales = [later for later in steps[position:] if later.does in (Does.SCALES, Does.SCALES_ROWS)]
        for later in scales:  # which scale the mask with the scores
            term = f"({term} * {_if(later, later.term.spelled(spell), '1')})"
        terms.append(term if step.fill and not scales else f"{term}.to({like}.dtype)")
    if len(masks) == 1:
        return _if(first, terms[0], "None") if first.fill else _optional(first, terms[0])
    added = [_if(step, term, "0") for step, term in zip(masks, terms, strict=True)]
    if all(step.condition for step in masks):
        added.insert(0, f"{like}.new_zeros(1, {key}.shape[-2])")
    return " + ".join(added)


def _optional(step: Step, mask: str) -> str:
    """Returns a mask under its condition. A caller may then give one of a single axis, which the fused call refuses."""
    return _if(step, f"torch.atleast_2d({mask})", "None") if step.condition else mask


def _if(step: Step, code: str, otherwise: str) -> str:
    """Returns the code under the step's condition, if it has one."""
    return f"({code} if ({step.condition}) else {otherwise})" if step.condition else code


def _inverted(mask: str) -> str:
    """Returns the code of a boolean tensor's opposite.

    >>> _inverted("m == 0"), _inverted("~m"), _inverted("m < 1")
    ('(m != 0)', '(m)', '(~(m < 1))')
    """
    tree = ast.parse(mask, mode="eval").body
    if isinstance(tree, ast.UnaryOp) and isinstance(tree.op, ast.Invert):
        return f"({ast.unparse(tree.operand)})"
    return f"({opposite_comparison(tree) or ast.unparse(ast.UnaryOp(ast.Invert(), tree))})"
