"""How a pass watches or adjusts the operators that a model calls, without changing the interceptor."""

from collections.abc import Callable, Iterable
from typing import Any

from dl_depth.engine.capture.recorder import Recorder
from dl_depth.engine.operators.invocation import Invocation


class Observer:
    """Is told of each operator call. Override the methods that you need, and pass it to an `Interceptor`.

    A composite operator is seen first, and then each of its parts, so calls nest. `recorder` is None while
    operators run unrecorded. An observer must not hold its interceptor: a cycle would keep the pass's tensors.
    """

    def before_operator(self, call: Invocation, recorder: Recorder | None) -> None:
        """Is called before the operator runs. It may replace `call.operator`, to have it recorded otherwise."""

    def after_recording(self, call: Invocation, nodes: range, result: Any, /) -> Any:
        """Returns the result that the model gets, once the call has been recorded as these nodes."""
        return result

    def after_operator(self, call: Invocation, recorder: Recorder | None, result: Any) -> None:
        """Is called once the operator has run, and all of its parts."""

    def on_failure(self, call: Invocation, recorder: Recorder | None, error: Exception) -> None:
        """Is called if the operator raised. The error then goes on to the model."""


def overriding_methods(observers: Iterable[Observer], method: Callable[..., Any]) -> list[Callable[..., Any]]:
    """Returns each observer's version of a method of `Observer`, leaving out those that would do nothing."""
    name = method.__name__
    return [getattr(observer, name) for observer in observers if getattr(type(observer), name) is not method]
