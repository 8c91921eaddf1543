"""Operators through which a tensor's elements reach Python, or steer which code runs."""

from typing import Any

from dl_depth.engine.graph.trace import Kind
from dl_depth.engine.operators.invocation import Invocation, OperatorEntry, Role, every_tensor
from dl_depth.engine.operators.registry import register

register("_local_scalar_dense equal allclose _nested_tensor_from_mask_left_aligned", Kind.OTHER, reads=every_tensor)
register("_assert_async _assert_scalar _linalg_check_errors _print", Kind.OTHER, Role.ASSERTS)


def _run_cond(call: Invocation) -> Any:
    """Runs `torch.cond` as a Python `if`, so that the operators of the chosen branch are recorded."""
    predicate, if_true, if_false, operands = call.args
    if predicate:
        return if_true(*operands)
    return if_false(*operands)


def _run_while_loop(call: Invocation) -> Any:
    """Runs `torch.while_loop` as a Python loop, so that the operators of each iteration are recorded."""
    condition, body, carried, constants = call.args
    while condition(*carried, *constants):
        carried = body(*carried, *constants)
    return tuple(carried)


register("higher_order::cond", OperatorEntry(expansion=lambda *_: _run_cond))
register("higher_order::while_loop", OperatorEntry(expansion=lambda *_: _run_while_loop))
