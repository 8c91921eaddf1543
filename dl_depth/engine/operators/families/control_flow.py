"""Operators through which a tensor's elements reach Python, or steer which code runs."""

from typing import Any

from dl_depth.engine.graph.trace import Kind
from dl_depth.engine.operators.invocation import Entry, Invocation, Role, every_tensor
from dl_depth.engine.operators.registry import register

register("_local_scalar_dense equal allclose _nested_tensor_from_mask_left_aligned", Kind.OTHER, reads=every_tensor)
register("_assert_async _assert_scalar _linalg_check_errors _print", Kind.OTHER, Role.ASSERTS)


def _condition(call: Invocation) -> Any:
    predicate, if_true, if_false, operands = call.args
    return (if_true if predicate else if_false)(*operands)


def _while_loop(call: Invocation) -> Any:
    condition, body, carried, constants = call.args
    while condition(*carried, *constants):
        carried = body(*carried, *constants)
    return tuple(carried)


register("higher_order::cond", Entry(expansion=lambda *_: _condition))
register("higher_order::while_loop", Entry(expansion=lambda *_: _while_loop))
