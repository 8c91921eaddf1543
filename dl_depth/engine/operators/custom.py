"""Users' own rules for counting operators."""

import operator
from collections.abc import Callable
from typing import TypeVar

from dl_depth.engine.graph.settings import Mix
from dl_depth.engine.graph.trace import Kind
from dl_depth.engine.operators.invocation import Entry, Invocation, Work
from dl_depth.engine.operators.registry import OVERRIDES, free_work, operator_of, short_name
from dl_depth.support.errors import DlDepthError

Counter = TypeVar("Counter", bound=Callable[..., int])


def register_rule(name: str) -> Callable[[Counter], Counter]:
    """Count an operator that dldepth does not know, or count a known one another way.

    The decorated function gets the operator's arguments and returns its MACs, 0 if it holds none.
    It may read the shapes of tensors, but not their elements.
    """

    def register(count: Counter) -> Counter:
        def priced(entry: Entry) -> Entry:
            return entry._replace(works=lambda call: _works(call, entry, _macs(call, name, count)), expansion=None)

        OVERRIDES[short_name(name)] = priced
        operator_of.cache_clear()
        return count

    return register


def _macs(call: Invocation, name: str, count: Callable[..., int]) -> int:
    try:
        macs = operator.index(count(*call.args, **call.kwargs))
        if macs < 0:
            raise ValueError(f"it returned {macs}")
    except Exception as error:
        raise DlDepthError(
            f"The rule for {name} failed ({type(error).__name__}: {error}). "
            "It must take the operator's arguments and return a whole number of MACs."
        ) from error
    return macs


def _works(call: Invocation, entry: Entry, macs: int) -> list[Work]:
    """A known operator keeps its kind, so a rule changes MACs and never depth."""
    if entry.kind is None:
        # Nothing says which positions it reads, unless it looks like a norm.
        mixing = None if _only_scales(call) or not call.tensors else Mix(tuple(range(call.tensors[0].dim())))
        kind = Kind.PRODUCT if macs and not _only_scales(call) else Kind.OTHER
        return [Work(kind, call.tensors, macs=macs, settings=mixing)]
    first, *others = entry.works(call) if entry.works else [free_work(call)]
    return [first._replace(macs=macs), *(work._replace(macs=0) for work in others)]


def _only_scales(call: Invocation) -> bool:
    """Like a norm, it keeps the shape of its first operand, and its other operands are vectors."""
    keeps_shape = bool(call.tensors and call.outputs) and call.tensors[0].shape == call.outputs[0].shape
    return keeps_shape and all(tensor.numel() == max(tensor.shape, default=1) for tensor in call.tensors[1:])
