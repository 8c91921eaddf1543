"""Users' own rules for counting operators."""

import operator
from collections.abc import Callable
from typing import TypeVar

from dl_depth.engine.graph.settings import Mix
from dl_depth.engine.graph.trace import Kind
from dl_depth.engine.operators.invocation import Invocation, OperatorEntry, Work
from dl_depth.engine.operators.registry import OVERRIDES, free_work, operator_of, short_name
from dl_depth.support.errors import DlDepthError

Counter = TypeVar("Counter", bound=Callable[..., int])


def register_rule(name: str) -> Callable[[Counter], Counter]:
    """Count an operator that dldepth does not know, or count a known one another way.

    The decorated function gets the operator's arguments and returns its MACs, 0 if it holds none.
    It may read the shapes of tensors, but not their elements.
    """

    def register(count: Counter) -> Counter:
        def override(entry: OperatorEntry) -> OperatorEntry:
            def works(call: Invocation) -> list[Work]:
                return _works_with_macs(call, entry, _count_macs(call, name, count))

            return entry._replace(works=works, expansion=None)

        OVERRIDES[short_name(name)] = override
        operator_of.cache_clear()
        return count

    return register


def _count_macs(call: Invocation, name: str, count: Callable[..., int]) -> int:
    """Calls the user's rule, and checks that it returned a count."""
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


def _works_with_macs(call: Invocation, entry: OperatorEntry, macs: int) -> list[Work]:
    """Returns the call's nodes, with all of `macs` on the first.

    A known operator keeps its kind, so a rule changes MACs and never depth.
    """
    if entry.kind is None:
        return [_work_of_unknown(call, macs)]
    first, *others = entry.works(call) if entry.works else [free_work(call)]
    return [first._replace(macs=macs), *(work._replace(macs=0) for work in others)]


def _work_of_unknown(call: Invocation, macs: int) -> Work:
    """Returns the node for an operator of which only the MACs are known."""
    if _only_scales(call):
        return Work(Kind.OTHER, call.tensors, macs=macs)
    # Nothing says which positions it reads, so it is taken to read them all.
    mixing = Mix(tuple(range(call.tensors[0].dim()))) if call.tensors else None
    return Work(Kind.PRODUCT if macs else Kind.OTHER, call.tensors, macs=macs, settings=mixing)


def _only_scales(call: Invocation) -> bool:
    """Whether the call looks like a norm: it keeps the shape of its first operand, and the others are vectors."""
    keeps_shape = bool(call.tensors and call.outputs) and call.tensors[0].shape == call.outputs[0].shape
    return keeps_shape and all(tensor.numel() == max(tensor.shape, default=1) for tensor in call.tensors[1:])
