"""Writes the fused call in the user's own names, with the branches of their code that this pass did not take."""

import ast
import copy
import itertools
import math
import re
import textwrap
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch

from dl_depth.engine.graph.constants import MASKING_NUMBER
from dl_depth.features.speedups.attention.factors import CannotFuse
from dl_depth.features.speedups.attention.fusing import DTYPE_CASTS, is_stand_in
from dl_depth.features.speedups.attention.scores import (
    Attention,
    Does,
    Operand,
    Step,
    Term,
    fused_arguments,
    fused_result,
    term_of,
)
from dl_depth.features.speedups.attention.triangles import is_plain_triangle
from dl_depth.features.speedups.other_calls import block_of, is_known_on_entry, names_in
from dl_depth.features.speedups.statements import Place, lines_of, negated, show_lines
from dl_depth.features.speedups.trial.pasting import Swap
from dl_depth.features.speedups.wrapping import WIDTH

_CALL = "THE_FUSED_CALL"
_MOST_AXES = 4


class Wording(NamedTuple):
    """The code to paste for one call of attention."""

    code: str
    notes: list[str]
    replaced_lines: list[int]
    is_causal: bool
    swaps: list[Swap]


def wording_of(attention: Attention, *, may_be_causal: bool) -> Wording:
    """Returns the code for this attention. It raises if no code is right for every branch, taken or not."""
    if _axes_of(attention) > _MOST_AXES:
        raise CannotFuse("no fused kernel takes so many axes")
    last = attention.steps[-1].place
    if last is None or last.operation is None:
        raise CannotFuse("that takes its source, and Python 3.11 or later")
    if not all(_is_beside(step.place, last) for step in attention.steps):
        raise CannotFuse("its steps lie in several functions")
    return _Writer(attention, last, last.operation).wording(may_be_causal)


def _is_beside(place: Place | None, last: Place) -> bool:
    """Returns whether a place is in the same call of the same function as the last product."""
    return place is not None and place.operation is not None and place.frame is last.frame


def _tidied(code: str, axes: int) -> str:
    """Returns code without needless brackets, and without a swap of the last two of its `axes` that is swapped back."""
    last, before = f"(-1|{axes - 1})", f"(-2|{axes - 2})"
    swapped_twice = rf"\.(mT|transpose\({last}, {before}\)|transpose\({before}, {last}\))\.mT\b"
    return re.sub(swapped_twice, "", ast.unparse(ast.parse(code))).replace("-1000000000.0", "-1e9")


def _laid_out(statement: str, namespace: str, arguments: list[str], axes: int) -> str:
    """Returns the statement with the fused call in it, on several lines if one would be too long."""
    call = ast.parse(f"f({', '.join(arguments)})", mode="eval").body
    assert isinstance(call, ast.Call)
    parts = [_tidied(ast.unparse(argument), axes) for argument in call.args]
    parts += [f"{keyword.arg}={_tidied(ast.unparse(keyword.value), axes)}" for keyword in call.keywords]
    opening = f"{namespace}.scaled_dot_product_attention("
    whole = statement.replace(_CALL, f"{opening}{', '.join(parts)})")
    if len(whole) <= WIDTH:
        return whole
    start, _, end = statement.partition(_CALL)
    lines = [start + opening]
    for part in [*(f"{part}," for part in parts[:-1]), f"{parts[-1]}){end}"]:
        if len(lines) > 1 and len(lines[-1]) + len(part) < WIDTH:
            lines[-1] += f" {part}"
        else:
            lines.append(f"    {part}")
    return "\n".join(lines)


def _axes_of(attention: Attention) -> int:
    return int(attention.key.operands[0].value.dim())


class _Decided(ast.NodeTransformer):
    """Replaces each `a if test else b` by the side that it takes while these conditions hold."""

    def __init__(self, conditions: list[str]) -> None:
        self._conditions = conditions

    def visit_IfExp(self, node: ast.IfExp) -> Any:
        test = ast.unparse(node.test)
        if test in self._conditions:
            return self.visit(node.body)
        return self.visit(node.orelse) if negated(test) in self._conditions else self.generic_visit(node)


class _Writer:
    """Words an attention whose steps all lie in one function."""

    def __init__(self, attention: Attention, last: Place, product: ast.AST) -> None:
        self._attention = attention
        self._last = last
        self._product = product
        self._file = last.file
        self._function = last.file.function_of(product)
        self._operations = [step.place.operation for step in attention.steps if step.place and step.place.operation]
        self._statements = {self._file.statement_of(operation) for operation in self._operations}
        self._first_line = min(statement.lineno for statement in self._statements)
        self._final = self._file.statement_of(product)
        self._variables = {  # that hold the scores at some time
            name
            for step in attention.steps
            if step.place
            for name, held in step.place.variables.items()
            if is_stand_in(held)
        }
        self._needing_scores: dict[ast.stmt, str] = {}  # statements in other branches, with their conditions
        self._swaps: list[Swap] = []

    def wording(self, may_be_causal: bool) -> Wording:
        pairs = zip(self._attention.steps, self._operations, strict=True)
        steps = [step._replace(condition=self._condition_of(operation)) for step, operation in pairs]
        ran = list(zip(steps, self._operations, strict=True))
        softmaxes = [step for step, operation in ran if "softmax" in self._called(operation).lower()]
        if any(step.condition for step in (steps[0], *softmaxes)):
            raise CannotFuse("another branch makes the scores or the weights in another way")
        if len(set(map(self._contexts_of, self._operations))) > 1:
            raise CannotFuse("some steps run in a context of their own, such as no_grad or autocast")
        if self._may_rebind_an_operand():
            raise CannotFuse("another branch changes an operand after its step")
        steps = self._with_other_branches(steps)
        masks = [step for step in steps if step.does in (Does.ADDS, Does.FILLS)]
        is_causal = may_be_causal and len(masks) == 1 and self._is_own_causal_mask(masks[0])
        attention = self._attention._replace(steps=steps, is_causal=is_causal, mixes_dtypes=self._may_mix_dtypes(steps))

        namespace = "F" if self._last.variables.get("F") is torch.nn.functional else "torch.nn.functional"
        statement = self._final_statement().replace(_CALL, fused_result(attention, _CALL, self._spelled))
        code = _laid_out(statement, namespace, fused_arguments(attention, self._spelled), _axes_of(attention))
        lines = self._replaced_lines()
        if self._needing_scores:
            code, lines = self._beside_code_by_hand(code)
        if re.search(r"(?<![\w.])torch\.", code) and self._last.variables.get("torch") is not torch:
            code = f"import torch\n{code}"
        swaps = list(dict.fromkeys(self._swaps))
        notes = [self._placing(lines), *(f"In line {at}, put `{new}` in place of `{old}`." for at, old, new in swaps)]
        if not is_causal and any(step.fill and step.fill.value != -math.inf for step in masks):
            notes.append("Only a query whose keys are all masked can differ.")
        return Wording(code, notes, lines, is_causal, swaps)

    def _placing(self, lines: list[int]) -> str:
        """Returns where the code goes. That matters if other statements stay between the lines."""
        starts = {node.lineno for node in ast.walk(self._function) if isinstance(node, ast.stmt)}
        if starts.intersection(range(lines[0], lines[-1])) <= set(lines):
            return f"It replaces {show_lines(lines)}."
        final = list(lines_of(self._final))
        return f"It replaces {show_lines(final)}. Delete {show_lines([at for at in lines if at not in final])}."

    def _contexts_of(self, node: ast.AST) -> tuple[ast.AST, ...]:
        """Returns the `with` blocks around a node."""
        return tuple(outer for outer in self._file.around(node) if isinstance(outer, ast.With))

    def _may_rebind_an_operand(self) -> bool:
        """Returns whether a branch assigns a variable between a step that reads it and the last product."""
        for name in ast.walk(self._function):
            if not isinstance(name, ast.Name) or not isinstance(name.ctx, ast.Store) or name.id in self._variables:
                continue
            if not self._first_line < name.lineno < self._final.lineno or not self._condition_of(name):
                continue
            earlier = (statement for statement in self._statements if statement.lineno < name.lineno)
            if any(read.id == name.id for statement in earlier for read in names_in(statement)):
                return True
        return False

    def _beside_code_by_hand(self, fused: str) -> tuple[str, list[int]]:
        """Returns code that keeps the user's own for the calls that need the scores, and the lines that it replaces."""
        guards = list(dict.fromkeys(map(negated, self._needing_scores.values())))
        for guard in guards:
            if not is_known_on_entry(guard, self._function) or not self._last.holds(guard):
                raise CannotFuse("nothing tells beforehand which calls need the scores")
        by_hand = [
            statement
            for statement in block_of(self._file, self._final)
            if self._first_line <= lines_of(statement)[-1] and statement.lineno <= self._final.lineno
        ]
        inner = (node for statement in by_hand for node in ast.walk(statement) if isinstance(node, ast.stmt))
        work = {statement for statement in inner if not isinstance(statement, ast.If)}
        if self._swaps or not self._statements <= work <= {*self._statements, *self._needing_scores}:
            raise CannotFuse("other statements lie between its two products")
        test = ast.unparse(ast.parse(" and ".join(f"({guard})" for guard in guards)))
        # As in `weights = scores if wanted else None`, a statement may run in the fused branch too.
        in_both = []
        for statement, condition in self._needing_scores.items():
            if statement in work and self._condition_of(statement) != condition:
                if self._condition_of(statement):
                    raise CannotFuse("a statement uses the scores in only some of the calls that run it")
                in_both.append(_Decided(guards).visit(copy.deepcopy(statement)))
        fused = "\n".join([*map(ast.unparse, in_both), fused])
        branches = (textwrap.indent(code, "    ") for code in (fused, "\n".join(map(ast.unparse, by_hand))))
        code = f"if {test}:\n" + "\nelse:\n".join(branches)
        return code, list(range(by_hand[0].lineno, lines_of(self._final)[-1] + 1))

    def _may_mix_dtypes(self, steps: list[Step]) -> bool:
        """Returns whether the queries and the values may differ in dtype once the model is cast to another."""
        if self._attention.mixes_dtypes or any(step.casts for step in steps):
            return True
        # A tensor that is added to the scores, or that scales them, may widen them to match values in float32.
        may_widen = any(step.does in (Does.ADDS, Does.SCALES_ROWS) for step in steps)
        attributes = {node.attr for node in ast.walk(self._function) if isinstance(node, ast.Attribute)}
        return may_widen and not attributes.isdisjoint(("float", "float32"))

    def _as_text(self, term: Term) -> str:
        """Returns a term's code, less what only changes its layout in memory."""
        return _tidied(term.spelled(self._spelled), _axes_of(self._attention)).replace(".contiguous()", "")

    def _condition_of(self, node: ast.AST) -> str:
        """Returns what must hold for a node to run, beyond what holds for the last product."""
        shared = self._file.conditions_of(self._product)
        own = [test for test in self._file.conditions_of(node) if test not in shared]
        return own[0] if len(own) == 1 else " and ".join(f"({test})" for test in own)

    def _is_alternative(self, node: ast.AST) -> bool:
        """Returns whether a node runs only when none of the steps does."""
        opposites = set(map(negated, self._file.conditions_of(node)))
        return not any(opposites.isdisjoint(self._file.conditions_of(operation)) for operation in self._operations)

    def _with_other_branches(self, steps: list[Step]) -> list[Step]:
        """Adds the steps of the branches that did not run, and a note for each question about the scores.

        Any other use of them needs the code by hand. It raises if every call, or training, would.
        """
        ordered = [
            (self._file.statement_of(operation).lineno, step)
            for step, operation in zip(steps, self._operations, strict=True)
        ]
        softmax_line = self._softmax_line()
        ran = set(self._statements)
        for statement, name in self._other_uses():
            if statement in self._statements and self._condition_of(name) and statement not in ran:
                continue  # it has become a step already
            condition = self._condition_of(name)
            step = self._step_in(statement, is_after_softmax=statement.lineno > softmax_line) if condition else None
            if step and statement.lineno < self._final.lineno:
                ordered.append((statement.lineno, step._replace(condition=condition)))
                self._statements.add(statement)
            elif not self._file.reads_elements(name):
                self._swaps.append(self._answer_to(name))
            elif condition and "training" not in condition and statement not in self._statements:
                if self._needing_scores.setdefault(statement, condition) != condition:
                    raise CannotFuse("a statement uses the scores under several conditions")
            else:
                raise CannotFuse("other code reads its scores or weights")
        return [step for _, step in sorted(ordered, key=lambda pair: pair[0])]

    def _answer_to(self, name: ast.Name) -> Swap:
        """Returns the code that replaces a question about the scores. It raises unless that is certain."""
        attention = self._attention
        if not self._first_line < name.lineno < self._final.lineno:
            raise CannotFuse("the queries and keys may be others where the scores are asked about")
        query, key = self._as_text(attention.query), self._as_text(attention.key)
        queries, keys = (_evaluated(term) for term in (attention.query, attention.key))
        held: list[Any] = [step.place.variables.get(name.id) for step in attention.steps if step.place]
        scores = [tensor for tensor in held if is_stand_in(tensor)]
        answers = {"device": f"({query}).device"}
        earlier = [step for step in attention.steps if step.place and step.place.line <= name.lineno]
        if all(tensor.dtype == queries.dtype for tensor in scores) and not any(step.casts for step in earlier):
            answers["dtype"] = f"({query}).dtype"
        is_as_made = all(tensor.shape == (*queries.shape[:-1], keys.shape[-2]) for tensor in scores)
        if is_as_made and name.lineno < self._softmax_line():  # the weights may be transposed
            answers["shape"] = answers["size()"] = f"torch.Size([*({query}).shape[:-1], ({key}).shape[-2]])"
            for axis in range(-queries.dim(), queries.dim()):
                is_of_keys = axis in (-1, queries.dim() - 1)
                size = f"({key}).shape[-2]" if is_of_keys else f"({query}).shape[{axis}]"
                answers[f"shape[{axis}]"] = answers[f"size({axis})"] = size
        around = [ast.unparse(outer) for outer in itertools.islice(self._file.around(name), 1, 3)]
        for question in reversed(around):
            answer = answers.get(question.removeprefix(f"{name.id}."))
            if answer:
                return Swap(name.lineno, question, _tidied(answer, queries.dim()))
        raise CannotFuse("nothing else is sure to answer a question about the scores")

    def _softmax_line(self) -> int:
        """Returns the line of the softmax, or of the last product if the code does not show it."""
        named = (operation for operation in self._operations if "softmax" in self._called(operation).lower())
        return self._file.statement_of(next(named, self._product)).lineno

    def _called(self, operation: ast.AST) -> str:
        """Returns the name of the function that is called, or of its class if it is a module."""
        if not isinstance(operation, ast.Call):
            return ""
        if isinstance(called := self._last.value_of(operation.func), torch.nn.Module):
            return type(called).__name__
        return operation.func.attr if isinstance(operation.func, ast.Attribute) else ast.unparse(operation.func)

    def _other_uses(self) -> Iterator[tuple[ast.stmt, ast.Name]]:
        """Yields each use of the scores' variables that is no part of a step that ran, with its statement."""
        live = set(self._variables)
        names = [node for node in ast.walk(self._function) if isinstance(node, ast.Name) and node.id in live]
        for name in sorted(names, key=lambda name: (name.lineno, isinstance(name.ctx, ast.Store))):
            if name.lineno < self._first_line or name.id not in live or self._is_alternative(name):
                continue
            statement = self._file.statement_of(name)
            is_set = isinstance(name.ctx, ast.Store) and not isinstance(statement, ast.AugAssign)
            if is_set and statement.lineno >= self._final.lineno:
                if not self._condition_of(name):
                    live.discard(name.id)  # it holds something else from here on
            elif is_set and statement in self._statements:
                continue
            elif not any(outer in self._operations for outer in self._file.around(name)):
                yield statement, name

    def _step_in(self, statement: ast.stmt, *, is_after_softmax: bool) -> Step | None:
        """Returns the step that a statement would take if it ran, if that is a plain mask, bias, cast or dropout."""
        last = self._last

        def is_scores(node: ast.AST) -> bool:
            return isinstance(node, ast.Name) and node.id in self._variables

        def operand(role: str, code: ast.expr, value: object = None) -> Operand:
            return Operand(role, value, code, last)

        match statement:
            case ast.AugAssign(target, ast.Add(), bias) if is_scores(target) and not is_after_softmax:
                return Step(Does.ADDS, last, term_of(operand("mask", bias)))
            case ast.Assign([target], work) if is_scores(target):
                pass
            case ast.Expr(work) if self._called(work).endswith("_"):
                pass
            case _:
                return None
        match work:
            case ast.BinOp(left, ast.Add(), bias) if is_scores(left) and not is_after_softmax:
                return Step(Does.ADDS, last, term_of(operand("mask", bias)))
            case ast.Call(ast.Attribute(scores, "masked_fill" | "masked_fill_"), [mask, fill], []) if is_scores(scores):
                number = _number_in(fill)
                if number <= MASKING_NUMBER and not is_after_softmax:
                    return Step(Does.FILLS, last, term_of(operand("mask", mask)), operand("fill", fill, number))
            case ast.Call(ast.Attribute(scores, method)) if is_scores(scores) and method in DTYPE_CASTS:
                return Step(Does.NOTHING, last, casts=True)
            case ast.Call(layer, [scores], []) if is_scores(scores) and is_after_softmax:
                drops_already = any(step.does is Does.DROPS for step in self._attention.steps)
                if isinstance(last.value_of(layer), torch.nn.Dropout) and not drops_already:
                    return Step(Does.DROPS, last, Term("{0}.p if {0}.training else 0.0", (operand("dropout", layer),)))
        return None

    def _is_own_causal_mask(self, step: Step) -> bool:
        """Returns whether a mask hides just the later keys, at this length and at any other."""
        (mask, *others) = step.term.operands
        if (
            others
            or step.view
            or mask.code is None
            or mask.value is None
            or not is_plain_triangle(self._file, mask.code)
        ):
            return False
        given = eval(step.term.form.format("mask"), {"mask": mask.value})
        if given.shape[-2] != given.shape[-1] or given.shape[-1] < 2:
            return False
        later = torch.ones(given.shape[-2:], dtype=torch.bool, device=given.device).triu(1)
        if step.does is Does.FILLS:
            return bool((given == later).all())
        return bool(torch.where(later, given <= MASKING_NUMBER, given == 0).all())

    def _spelled(self, operand: Operand) -> str:
        """Returns an operand's own code, if that still means the same at the last product."""
        if operand.code is not None and operand.place is not None:
            code = copy.deepcopy(operand.code)
            query = self._attention.query.operands[0].code
            for node in ast.walk(code):  # the scores are gone, and the queries have their dtype and device
                match node:
                    case ast.Attribute(ast.Name(name), "dtype" | "device") if query and name in self._variables:
                        node.value = query
            names = {node.id for node in ast.walk(code) if isinstance(node, ast.Name)}
            then, now = operand.place.variables, self._last.variables
            if all(then.get(name) is now.get(name) and not is_stand_in(now.get(name)) for name in names):
                return ast.unparse(code)
        raise CannotFuse(f"its {operand.role} has no name that still holds at the last product")

    def _final_statement(self) -> str:
        """Returns the statement of the last product with a mark in its place, or the mark alone in a compound one."""
        if not isinstance(self._final, ast.Assign | ast.AugAssign | ast.AnnAssign | ast.Return | ast.Expr):
            return _CALL
        return ast.unparse(copy.deepcopy(self._final, {id(self._product): ast.Name(_CALL)}))

    def _replaced_lines(self) -> list[int]:
        """Returns the lines of the steps, and of each `if` that holds nothing else."""
        statements = set(self._statements)
        removed = self._statements - {self._final}
        for outer in map(self._file.parent, removed):
            if isinstance(outer, ast.If) and removed.issuperset((*outer.body, *outer.orelse)):
                statements.add(outer)
        return sorted({line for statement in statements for line in lines_of(statement)})


def _evaluated(term: Term) -> Any:
    """Returns what a term holds in this call."""
    values = {f"operand_{at}": operand.value for at, operand in enumerate(term.operands)}
    return eval(term.form.format(*values), values)


def _number_in(code: ast.expr) -> float:
    """Returns the number that a fill's code plainly spells, or NaN.

    >>> [_number_in(ast.parse(text, mode="eval").body) for text in ("-1e9", "float('-inf')", "-np.inf", "x")]
    [-1000000000.0, -inf, -inf, nan]
    """
    text = ast.unparse(code)
    if re.fullmatch(r".*finfo\(.*\)\.min|-.*finfo\(.*\)\.max", text):
        return torch.finfo(torch.float16).min
    try:
        return float(re.sub(r"float\(|[)']|\b(math|np|numpy|torch)\.", "", text))
    except ValueError:
        return math.nan
