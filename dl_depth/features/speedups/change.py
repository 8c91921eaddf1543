"""A change as a rule finds it, before it is priced."""

import functools
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass, field

import torch
from torch import nn

from dl_depth.engine.capture import snapshots
from dl_depth.engine.graph.trace import Trace
from dl_depth.features.speedups.wrapping import wrapped
from dl_depth.support.errors import DlDepthError

Apply = Callable[[nn.Module], AbstractContextManager[object]]  # makes a change to a build while its context lasts


class NoCode(DlDepthError):
    """No code to paste is known to be right. The message says why, as the end of a sentence."""


@dataclass(frozen=True, eq=False)
class Change:
    """The words and code of one change, the trace of a pass with it, and a way to make it on a build."""

    kind: str
    title: str
    modules: Sequence[str]
    source: str | None
    code: str
    trace: Trace = field(repr=False)
    notes: Sequence[str] = ()
    replaced_lines: Sequence[int] = ()
    apply: Apply | None = None
    not_run: str = "it is an edit of the source"  # why there is no way to apply it
    rounds: bool = False  # the outputs agree only as far as 16 bits allow

    def __post_init__(self) -> None:
        object.__setattr__(self, "code", wrapped(self.code))


def by_running(code: str) -> Apply:
    """Returns a way to make a change by running the very code that is shown, which calls the model `model`."""
    return functools.partial(_with_code_run, code)


@contextmanager
def _with_code_run(code: str, module: nn.Module) -> Iterator[None]:
    with snapshots.module_restored(module):
        try:
            exec(code, {"model": module, "torch": torch, "nn": nn, "F": nn.functional})
        except (AssertionError, AttributeError, KeyError, RuntimeError) as error:
            raise DlDepthError(f"The code of a speedup failed: {error}") from error
        yield
