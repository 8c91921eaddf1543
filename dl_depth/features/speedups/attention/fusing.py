"""Learns the steps of attention that was written by hand, by running it as one fused call.

The product of queries and keys is put off: the model gets a stand-in of the scores' shape that takes no memory. Each
operation on that is noted as a step, and the product with the values then makes the fused call.
"""

import ast
import functools
from collections.abc import Callable
from dataclasses import dataclass, replace
from types import CodeType
from typing import Any

import torch
from torch.overrides import TorchFunctionMode

from dl_depth.engine.capture.sources import SourceFinder
from dl_depth.engine.graph.constants import MASKING_NUMBER
from dl_depth.engine.operators.invocation import tensors_in
from dl_depth.features.speedups.attention import factors
from dl_depth.features.speedups.attention.factors import CannotFuse, Equation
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
from dl_depth.features.speedups.statements import Place, is_literal, running_place

_SCORES = "_dldepth_scores"  # the attribute in which a stand-in holds them
_PRODUCTS = ("matmul", "mm", "bmm", "baddbmm", "einsum")
_SYNONYMS = {
    "truediv": "div", "idiv": "div", "itruediv": "div", "divide": "div", "true_divide": "div", "rmul": "mul",
    "imul": "mul", "multiply": "mul", "radd": "add", "iadd": "add", "isub": "sub", "subtract": "sub",
}  # fmt: skip
_QUESTIONS = ("size", "dim", "numel", "len", "shape", "dtype", "device", "ndim", "is_cuda", "is_floating_point")
DTYPE_CASTS = ("to", "type", "type_as", "float", "half", "bfloat16", "double")
_CASTS = (*DTYPE_CASTS, "contiguous", "clone")
_RESHAPES = ("view", "reshape", "view_as", "reshape_as", "flatten", "unflatten", "squeeze", "unsqueeze")
_TRANSPOSES = ("transpose", "permute", "swapaxes", "mT")


@dataclass(frozen=True)
class _Scores:
    """What a stand-in stands for."""

    query: Term
    key: Term
    shape: torch.Size  # as they were made
    steps: tuple[Step, ...]
    view: Operand | None = None  # their shape now, if that is another
    are_weights: bool = False  # the softmax has run
    are_transposed: bool = False
    is_maximum: bool = False  # the stand-in is for the greatest score of each query


def is_stand_in(item: Any) -> bool:
    return isinstance(item, torch.Tensor) and _SCORES in vars(item)


class _Call:
    """One call of a torch function by the model."""

    def __init__(self, func: Any, args: tuple[Any, ...], kwargs: dict[str, Any], place: Place | None) -> None:
        self.func, self.args, self.kwargs, self.place = func, args, kwargs, place
        self.name = _name_of(func)
        self.code = place.arguments(func.__name__) if place else {}
        if self.name == "einsum" and len(args) == 2 and isinstance(args[1], list | tuple):  # its older form
            self.args = (args[0], *args[1])
            self.code = dict(enumerate(getattr(self.code.get(1), "elts", ()), 1))

    def operand(self, role: str, position: int, keyword: str = "", default: Any = None) -> Operand:
        if position < len(self.args):
            return Operand(role, self.args[position], self.code.get(position), self.place)
        code = self.code.get(keyword) or self.code.get(position)  # torch's own functions pass theirs on by keyword
        return Operand(role, self.kwargs.get(keyword, default), code, self.place)

    def factors(self) -> tuple[Operand, Operand, Equation] | None:
        """Returns the two factors of a product and its equation, or None if they are not two stacks of matrices."""
        first = 1 if self.name in ("baddbmm", "einsum") else 0
        left, right = self.operand("factor", first), self.operand("factor", first + 1)
        is_pair = len(self.args) == first + 2 and "out" not in self.kwargs
        if not is_pair or not all(isinstance(each.value, torch.Tensor) for each in (left, right)):
            return None
        axes = sorted(each.value.dim() for each in (left, right))
        is_layer = any(isinstance(each.value, torch.nn.Parameter) for each in (left, right))
        if axes[0] < 3 and (axes != [2, 2] or is_layer):
            return None
        if self.name == "einsum":
            return left, right, factors.einsum_equation(self.args[0], left.value.dim())
        return left, right, factors.matmul_equation(left.value.dim(), right.value.dim())


def _name_of(func: Any) -> str:
    """Returns one name for all spellings of a function: as an operator, in place, or as a property."""
    name = getattr(func, "__name__", "")
    if name == "__get__":
        name = getattr(func.__self__, "__name__", "")
    name = name.strip("_")
    return _SYNONYMS.get(name, name)


class Fusing(TorchFunctionMode):
    """While it is active, the attention whose first product is at this line is fused. It raises if it cannot be."""

    def __init__(self, sources: SourceFinder, source: str, on_fused: Callable[[Attention], None]) -> None:
        """`on_fused` is told of each call, with the user's code for its operands."""
        super().__init__()
        self._sources = sources
        self._source = source
        self._on_fused = on_fused

    def __torch_function__(self, func: Any, types: Any, args: tuple[Any, ...] = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        stand_ins = list(filter(is_stand_in, tensors_in([*args, *kwargs.values()])))
        name = _name_of(func)
        if not stand_ins:
            if name in _PRODUCTS and self._sources.current() == self._source:
                return _put_off(self._call(func, args, kwargs))
            return func(*args, **kwargs)
        if name in _QUESTIONS or name.startswith("new_") or (name in _CASTS and not is_stand_in(args[0])):
            return func(*args, **kwargs)
        call = self._call(func, args, kwargs)
        if name in ("amax", "max") or any(getattr(stand_in, _SCORES).is_maximum for stand_in in stand_ins):
            return _with_maximum(call, stand_ins)
        if len(stand_ins) > 1:
            raise CannotFuse("the scores are used twice")
        if name in _PRODUCTS:
            return self._fused(call, stand_ins[0])
        return _after_step(call, stand_ins[0])

    def _call(self, func: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> _Call:
        return _Call(func, args, kwargs, running_place(self._sources.current()))

    def _fused(self, call: _Call, stand_in: torch.Tensor) -> Any:
        """Makes the fused call, in place of the product of the weights and the values."""
        attention = _completed(call, stand_in)
        self._on_fused(attention)
        # The model may pass its weights on, and those must not keep the queries and keys alive.
        setattr(stand_in, _SCORES, replace(getattr(stand_in, _SCORES), query=Term(""), key=Term(""), steps=()))
        tensors: dict[str, Any] = {"torch": torch, "fused": torch.nn.functional.scaled_dot_product_attention}

        def spell(operand: Operand) -> str:
            name = f"operand_{len(tensors)}"
            tensors[name] = operand.value
            return name

        code = fused_result(attention, f"fused({', '.join(fused_arguments(attention, spell))})", spell)
        try:
            return eval(_compiled(code), tensors)
        finally:
            tensors.clear()


@functools.cache
def _compiled(code: str) -> CodeType:
    return compile(code, "<fused attention>", "eval")


def _stand_in(like: torch.Tensor, shape: torch.Size, scores: _Scores) -> torch.Tensor:
    """Returns a tensor of this shape that takes no memory, and that holds the scores."""
    stand_in = like.detach().new_empty(()).expand(shape)
    setattr(stand_in, _SCORES, scores)
    return stand_in


def _put_off(call: _Call) -> Any:
    """Returns a stand-in for the product of queries and keys. Any other product on their line runs as it is."""
    product = call.factors()
    if product is None:
        return call.func(*call.args, **call.kwargs)
    left, right, equation = product
    sides = [(left, equation.left), (right, equation.right)]
    is_query_left, query_axes, key_axes = factors.query_and_key_axes(equation)
    (query, query_has), (key, key_has) = sides if is_query_left else sides[::-1]
    query_term = factors.arranged(term_of(query._replace(role="query")), query_has, query_axes)
    key_term = factors.arranged(term_of(key._replace(role="key")), key_has, key_axes)
    sizes = dict(zip(key_has, key.value.shape, strict=True)) | dict(zip(query_has, query.value.shape, strict=True))
    if any(size not in (1, sizes[letter]) for letter, size in zip(key_has, key.value.shape, strict=True)):
        raise CannotFuse("the queries are broadcast")
    shape = torch.Size(sizes[letter] for letter in equation.result)

    steps = [Step(Does.NOTHING, call.place)]
    if call.name == "baddbmm":
        alpha, beta = call.operand("scale", 3, "alpha", 1), call.operand("scale", 3, "beta", 1)
        if alpha.value != 1 or alpha.code:
            steps.append(Step(Does.SCALES, call.place, term_of(alpha)))
        if beta.code and not is_literal(beta.code):
            raise CannotFuse("the bias may count in one call, and be unwritten memory in another")
        if beta.value:
            bias = call.operand("bias", 0)
            term = term_of(bias) if beta.value == 1 else Term("{0} * {1}", (bias, beta))
            steps.append(Step(Does.ADDS, call.place, term))
    return _stand_in(query.value, shape, _Scores(query_term, key_term, shape, tuple(steps)))


def _after_step(call: _Call, stand_in: torch.Tensor) -> torch.Tensor:
    """Notes one operation on the scores, and returns the stand-in for its result."""
    scores: _Scores = getattr(stand_in, _SCORES)
    step = Step(Does.NOTHING, call.place)
    like, shape = stand_in, stand_in.shape
    if call.name in _CASTS:
        like = call.func(stand_in.new_empty(()), *call.args[1:], **call.kwargs)
        if not isinstance(like, torch.Tensor) or not like.is_floating_point():
            raise CannotFuse("the scores are cast to something else")
        step = step._replace(casts=call.name in DTYPE_CASTS)
    elif call.name in _RESHAPES and call.args[0] is stand_in:
        shape = call.func(*call.args, **call.kwargs).shape
        scores = _reshaped(call, scores, shape)
    elif call.name in _TRANSPOSES and scores.are_weights and not scores.view:
        shape = _swapped_shape(call, shape)
        scores = replace(scores, are_transposed=not scores.are_transposed)
    elif call.name == "softmax" and not scores.are_weights:
        if call.operand("axis", 1, "dim").value not in (-1, stand_in.dim() - 1):
            raise CannotFuse("the softmax is not over the keys")
        scores = replace(scores, are_weights=True)
        step = step._replace(casts=call.operand("dtype", 2, "dtype").value is not None)
    elif call.name == "dropout" and scores.are_weights and all(each.does is not Does.DROPS for each in scores.steps):
        step = Step(Does.DROPS, call.place, _dropout_rate(call))
    elif not scores.are_weights:
        step = _arithmetic(call, stand_in, scores)._replace(view=scores.view)
    else:
        raise CannotFuse(f"the weights go through {call.name}")
    scores = replace(scores, steps=(*scores.steps, step))
    name = call.func.__name__
    is_in_place = name.startswith("__i") or (name.endswith("_") and not name.endswith("__"))
    if is_in_place and call.args[0] is not stand_in:
        raise CannotFuse("the scores are written into another tensor")
    if is_in_place or call.kwargs.get("inplace"):
        setattr(stand_in, _SCORES, scores)
        return stand_in
    return _stand_in(like, shape, scores)


def _with_maximum(call: _Call, stand_ins: list[torch.Tensor]) -> Any:
    """Notes a step of subtracting each query's greatest score, which the fused call does by itself."""
    first, last = stand_ins[0], stand_ins[-1]
    scores: _Scores = getattr(last, _SCORES)
    scores = replace(scores, steps=(*scores.steps, Step(Does.NOTHING, call.place)))
    if call.name == "detach":
        return _stand_in(last, last.shape, scores)
    if call.name == "sub" and len(stand_ins) == 2 and scores.is_maximum and not call.kwargs:
        setattr(first, _SCORES, replace(scores, is_maximum=False))  # the trace shows that nothing else reads them
        return first
    is_by_query = call.operand("axis", 1, "dim").value in (-1, first.dim() - 1)
    if call.name not in ("amax", "max") or len(stand_ins) > 1 or not is_by_query or scores.are_weights:
        raise CannotFuse("the greatest score is used otherwise")
    if not call.operand("keepdim", 2, "keepdim").value:
        raise CannotFuse("the greatest score is broadcast along other axes")
    maximum = _stand_in(first, torch.Size((*first.shape[:-1], 1)), replace(scores, is_maximum=True))
    return maximum if call.name == "amax" else torch.return_types.max((maximum, maximum))


def _reshaped(call: _Call, scores: _Scores, shape: torch.Size) -> _Scores:
    """Returns the scores under a shape that regroups the axes before the queries and the keys."""
    if shape[-2:] != scores.shape[-2:] or scores.are_transposed:
        raise CannotFuse("a reshape mixes queries or keys with other axes")
    if shape == scores.shape:
        return replace(scores, view=None)
    sizes = [code for position, code in call.code.items() if position]
    code = None
    if sizes and call.name in ("view", "reshape"):
        code = sizes[0] if len(sizes) == 1 else ast.Tuple(sizes, ast.Load())
    return replace(scores, view=Operand("shape", shape, code, call.place))


def _swapped_shape(call: _Call, shape: torch.Size) -> torch.Size:
    """Returns the shape after a call that swaps the last two axes. It raises for any other order."""
    probe = call.args[0].new_empty(()).expand(tuple(range(2, 2 + len(shape))))  # each axis has a size of its own
    if call.func(probe, *call.args[1:], **call.kwargs).shape != probe.mT.shape:
        raise CannotFuse("the weights are permuted")
    return torch.Size((*shape[:-2], shape[-1], shape[-2]))


def _dropout_rate(call: _Call) -> Term:
    """Returns the rate of a dropout, which is zero whenever the user's own would drop nothing."""
    rate = call.operand("dropout rate", 1, "p", 0.5)
    is_training = call.operand("is training", 2, "training" if "training" in call.kwargs else "train", True)
    operation = call.place.operation if call.place else None
    if call.place and isinstance(operation, ast.Call) and not call.code:
        if isinstance(call.place.value_of(operation.func), torch.nn.Dropout):
            rate = rate._replace(code=ast.Attribute(operation.func, "p", ast.Load()))
            is_training = is_training._replace(code=ast.Attribute(operation.func, "training", ast.Load()))
    elif call.code and is_training.code is None:  # it was left at its default, and so drops in eval mode too
        return term_of(rate)
    return Term("{0} if {1} else 0.0", (rate, is_training))


def _arithmetic(call: _Call, stand_in: torch.Tensor, scores: _Scores) -> Step:
    """Returns the step for a scale, a bias or a mask. It raises for anything else."""
    if call.name in ("masked_fill", "where"):
        step = _filling(call, stand_in)
    elif call.name in ("mul", "add") or (call.name in ("div", "sub") and call.args[0] is stand_in):
        step = _scaling_or_adding(call, stand_in, scores)
    else:
        raise CannotFuse(f"the scores go through {call.name}")
    for tensor in tensors_in([operand.value for operand in step.term.operands]):
        sizes = zip(reversed(tensor.shape), reversed(stand_in.shape), strict=False)
        if tensor.dim() > stand_in.dim() or any(size not in (1, own) for size, own in sizes):
            raise CannotFuse("the scores are broadcast")
        if step.does not in (Does.ADDS, Does.FILLS):
            continue
        if tensor.dim() < 2:  # the fused call takes no such mask
            step = step._replace(term=step.term.within("{}.reshape(1, -1)"))
        elif tensor.stride(-1) != 1:  # no fused kernel takes it
            step = step._replace(term=step.term.within("{}.contiguous()"))
    return step


def _scaling_or_adding(call: _Call, stand_in: torch.Tensor, scores: _Scores) -> Step:
    if call.kwargs or len(call.args) != 2:
        raise CannotFuse(f"{call.name} has options")
    is_scale = call.name in ("mul", "div")
    other = call.operand("scale" if is_scale else "mask", 1 if call.args[0] is stand_in else 0)
    if call.place and isinstance(call.place.operation, ast.BinOp) and not isinstance(other.value, torch.Tensor):
        # Python hands `0.5 * scores` to torch with its sides swapped.
        is_left = _holds_scores(call.code[0], call.place, scores)
        other = other._replace(code=call.code[1 if is_left else 0])
    term = Term({"div": "1 / {0}", "sub": "-{0}"}.get(call.name, "{0}"), (other,))
    if not isinstance(other.value, torch.Tensor):
        if is_scale and other.value <= 0:
            raise CannotFuse("the scale is not positive")
        if not is_scale and call.place and not is_literal(other.code):
            raise CannotFuse("a variable that adds a number here may add a tensor in another call")
        return Step(Does.SCALES if is_scale else Does.NOTHING, call.place, term)  # a softmax ignores a shift
    if not is_scale:
        if other.value.dtype == torch.bool:
            raise CannotFuse("truth values are added to the scores")
        return Step(Does.ADDS, call.place, term)
    is_after_mask = any(step.does is Does.FILLS for step in scores.steps)
    if other.value.shape[-1:] not in ((), (1,)) or scores.view or is_after_mask:
        raise CannotFuse("the scale cannot be moved to the queries")
    return Step(Does.SCALES_ROWS, call.place, term)


def _holds_scores(side: ast.expr, place: Place, scores: _Scores) -> bool:
    earlier = [step.place.operation for step in scores.steps if step.place]
    names = (node for node in ast.walk(side) if isinstance(node, ast.Name) and place.file.reads_elements(node))
    return any(node in earlier for node in ast.walk(side)) or any(is_stand_in(place.value_of(name)) for name in names)


def _filling(call: _Call, stand_in: torch.Tensor) -> Step:
    """Returns the step that rules scores out by `masked_fill` or `where`."""
    if call.name == "masked_fill":
        where, fill = term_of(call.operand("mask", 1, "mask")), call.operand("fill", 2, "value")
    elif call.args[0] is stand_in:  # the method, which keeps the scores where its condition holds
        where, fill = Term("~{0}", (call.operand("mask", 1, "condition"),)), call.operand("fill", 2, "other")
    elif call.operand("scores", 1, "input").value is stand_in:
        where, fill = Term("~{0}", (call.operand("mask", 0, "condition"),)), call.operand("fill", 2, "other")
    else:
        where, fill = term_of(call.operand("mask", 0, "condition")), call.operand("fill", 1, "input")
    if isinstance(fill.value, torch.Tensor):
        if fill.value.dim():
            raise CannotFuse("the scores are filled from a tensor")
        fill = fill._replace(value=float(fill.value))
    if not fill.value <= MASKING_NUMBER:
        raise CannotFuse("the filled scores still count")
    return Step(Does.FILLS, call.place, where, fill)


def _completed(call: _Call, stand_in: torch.Tensor) -> Attention:
    """Returns the whole attention, given the product of its weights and its values."""
    scores: _Scores = getattr(stand_in, _SCORES)
    product = None if call.name == "baddbmm" else call.factors()
    if product is None or not scores.are_weights or scores.view:
        raise CannotFuse("the product is not of the weights, as they were made, and the values")
    left, right, equation = product
    weights_have, values_have, values = equation.left, equation.right, right
    if right.value is stand_in:
        weights_have, values_have, values = equation.right, equation.left, left
    if scores.are_transposed:
        weights_have = weights_have[:-2] + weights_have[-1] + weights_have[-2]
    value_axes, result_axes = factors.value_and_result_axes(weights_have, values_have, equation.result)
    value = factors.arranged(term_of(values._replace(role="value")), values_have, value_axes)

    query, key = scores.query, scores.key
    differ_now = query.operands[0].value.dtype != values.value.dtype
    mixes_dtypes = differ_now or any(step.casts for step in scores.steps)
    result = factors.reordering(result_axes, equation.result)
    if len(scores.shape) == 2:  # a fused kernel wants axes for the batch and the heads
        query, key, value = (term.within("{}[None, None]") for term in (query, key, value))
        result = result.format("{}[0, 0]")
    steps = (*scores.steps, Step(Does.NOTHING, call.place))
    return Attention(query, key, value, steps, result, mixes_dtypes=mixes_dtypes)
