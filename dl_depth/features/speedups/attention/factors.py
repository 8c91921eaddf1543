"""Arranges the factors of attention's two products as the fused call takes them: `(..., positions, features)`."""

from typing import NamedTuple

from dl_depth.features.speedups.attention.scores import Term
from dl_depth.features.speedups.change import NoCode


class CannotFuse(NoCode):
    """The code does something with its scores that the fused call cannot."""


class Equation(NamedTuple):
    """A product as `einsum` spells it, with a letter for each axis."""

    left: str
    right: str
    result: str


def matmul_equation(left_axes: int, right_axes: int) -> Equation:
    """Returns the equation of a product of two stacks of matrices."""
    if left_axes != right_axes:
        raise CannotFuse("the factors have other numbers of axes")
    batch = "ABCDEFGH"[: left_axes - 2]
    return Equation(f"{batch}ik", f"{batch}kj", f"{batch}ij")


def einsum_equation(text: str, left_axes: int) -> Equation:
    """Returns the equation with letters in place of its ellipses.

    >>> einsum_equation("... i d, ... j d -> ... i j", 4)
    Equation(left='01id', right='01jd', result='01ij')
    """
    factors, arrow, result = text.replace(" ", "").partition("->")
    left, _, right = factors.partition(",")
    if not arrow:
        raise CannotFuse("the equation names no result")
    batch = "0123456789"[: left_axes - len(left.replace("...", ""))]
    return Equation(*(letters.replace("...", batch) for letters in (left, right, result)))


def query_and_key_axes(equation: Equation) -> tuple[bool, str, str]:
    """Returns whether the left factor is the query, and the order of axes that the query and the key need."""
    batch, rows, columns = equation.result[:-2], equation.result[-2:-1], equation.result[-1:]
    features = "".join(sorted(set(equation.left) - set(equation.result)))
    if len(features) != 1:
        raise CannotFuse("the scores are no product along one axis")
    return rows in equation.left, batch + rows + features, batch + columns + features


def value_and_result_axes(weights: str, values: str, result: str) -> tuple[str, str]:
    """Returns the order of axes that the values need, and that of the fused call's result."""
    features = "".join(sorted(set(values) - set(weights)))
    if len(features) != 1 or weights[-1] in result:
        raise CannotFuse("the weights are not summed along the axis of their softmax")
    return weights[:-2] + weights[-1] + features, weights[:-1] + features


def reordering(axes: str, wanted: str) -> str:
    """Returns the form that brings a tensor's axes into the wanted order.

    >>> reordering("bdj", "bjd"), reordering("bihd", "bhid"), reordering("bid", "bid")
    ('{}.mT', '{}.permute(0, 2, 1, 3)', '{}')
    """
    if sorted(axes) != sorted(wanted) or len(set(axes)) != len(axes):
        raise CannotFuse("the axes of its queries, keys and values could not be matched")
    if axes == wanted:
        return "{}"
    if axes[:-2] == wanted[:-2]:
        return "{}.mT"
    return f"{{}}.permute({', '.join(str(axes.index(letter)) for letter in wanted)})"


def arranged(factor: Term, axes: str, wanted: str) -> Term:
    """Returns a factor with its axes in the wanted order, and its features side by side as a fused kernel needs."""
    tensor = factor.operands[0].value
    if tensor.dim() != len(axes):
        raise CannotFuse("an ellipsis stands for other axes in each factor")
    factor = factor.within(reordering(axes, wanted))
    return factor if tensor.stride(axes.index(wanted[-1])) == 1 else factor.within("{}.contiguous()")
