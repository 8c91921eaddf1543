"""Decides whether code to paste may be shown: the model must trace with it, and its function must run as before."""

import ast
import math
import warnings
from collections.abc import Sequence
from contextlib import AbstractContextManager
from typing import Any, NamedTuple

import torch
from torch import nn

from dl_depth.engine.capture import devices, snapshots
from dl_depth.engine.capture.devices import CPU
from dl_depth.engine.graph.trace import Trace
from dl_depth.features.speedups.change import Apply, NoCode
from dl_depth.features.speedups.recording import Recordings
from dl_depth.features.speedups.trial import calls
from dl_depth.features.speedups.trial.calls import MANY_ELEMENTS, Call, CallNotes, Maker, Setting, Sizes
from dl_depth.features.speedups.trial.outcomes import Outcome, fault_of, outcome_of
from dl_depth.features.speedups.trial.pasting import Edit, definition_of, functions_of, pasted, watched
from dl_depth.features.speedups.wrapping import wrapped

_MOST_WEIGHTS = 2**28  # elements, of a function that is run for real
_MOST_ELEMENTS = 2**25  # of its largest activation
_MOST_MACS = 2**32
_LIGHT = 1 / 8  # of those limits. A run that costs no more is made in every case.
_ONLY_TRACED = "The code was traced, but its function is too large to run here."


class Tried(NamedTuple):
    """An edit that has passed."""

    trace: Trace  # of the forward pass with it
    apply: Apply
    notes: list[str]


def tried(edit: Edit, recordings: Recordings) -> Tried:
    """Tries an edit's text as it will be printed. It raises `NoCode` unless the model then behaves as before."""
    edit = edit._replace(code=wrapped(edit.code))
    functions = functions_of(edit)
    with pasted(edit, functions):
        trace = recordings.trace()
    if trace is None or _outputs_of(trace) != _outputs_of(recordings.forward):
        raise NoCode("with the code pasted, the model fails or returns other shapes")
    if training := recordings.in_training:
        with pasted(edit, functions):
            edited = recordings.trace(training=True)
        if edited is None or _outputs_of(edited) != _outputs_of(training):
            raise NoCode("with the code pasted, training fails or returns other shapes")

    notes = CallNotes()
    with watched(functions, notes.note):
        recordings.trace()
    if not notes.calls:
        raise NoCode("its function cannot be edited in memory")
    model = recordings.model
    restored = snapshots.module_restored(recordings.module)  # a function may reach it other than by its arguments
    with warnings.catch_warnings(), model.running_on(CPU), model.loaded.guard(), restored:
        warnings.simplefilter("ignore")
        were_run = [_Trial(edit, call, recordings).run() for call in notes.calls.values()]

    def apply(_: nn.Module) -> AbstractContextManager[object]:
        return pasted(edit, functions_of(edit))  # another build has imported the function again

    return Tried(trace, apply, [] if all(were_run) else [_ONLY_TRACED])


def _outputs_of(trace: Trace) -> list[object]:
    return [(trace.values[value].shape, trace.values[value].dtype) for value in trace.outputs]


class _Case(NamedTuple):
    """What one pair of runs is made with."""

    sizes: Sizes
    training: bool = False
    dtype: torch.dtype = torch.float32
    setting: Setting | None = None
    scores: torch.Size | None = None  # that it must have: a mask which broadcasts them is of the wrong shape

    def __str__(self) -> str:
        if self.setting:
            return f" with another `{self.setting.path}`"
        if self.dtype != torch.float32:
            return " in 16 bits"
        return " in training" if self.training else ""


class _Trial:
    """Runs one call of a function alone, with the edit and without. The code as it is decides which cases count."""

    def __init__(self, edit: Edit, call: Call, recordings: Recordings) -> None:
        self._edit = edit
        self._call = call
        self._functions: list[Any] = [call.function]
        self._definition: ast.FunctionDef = definition_of(edit)
        self._maker = Maker(call, recordings.runner)
        self._weights = sum(tensor.numel() for tensor in call.held)
        trace = recordings.forward
        made = (value for node in trace.nodes if node.source == edit.source for value in node.outputs)
        sizes = [math.prod(trace.values[value].shape) for value in made]
        self._elements = max([*sizes, *(tensor.numel() for tensor in call.inputs)], default=0)
        all_weights = sum(parameter.elements for parameter in trace.parameters)
        self._macs = trace.macs * min(1, self._weights / (all_weights or 1))  # roughly

    def run(self) -> bool:
        """Returns whether the call was cheap enough to run. It raises `NoCode` at the first difference."""
        if self._weights > min(_MOST_WEIGHTS, devices.memory_budget(CPU) // 16):
            return False
        ways = calls.smaller_sizes(self._call)
        cheap = [sizes for sizes in ways if self._cost_under(sizes) <= 1]
        for sizes in cheap:
            if outcome := self._compared(_Case(sizes)):
                self._run_other_cases(sizes, outcome)
                return True
        if len(cheap) < len(ways):
            return False
        raise NoCode("its function does not run alone, so the code cannot be tried")

    def _cost_under(self, sizes: Sizes) -> float:
        """Returns the work or the memory of a run with these sizes, as a share of the most that is allowed."""
        return max(self._elements / _MOST_ELEMENTS, self._macs / _MOST_MACS) * calls.share_under(sizes, self._call)

    def _run_other_cases(self, sizes: Sizes, first: Outcome) -> None:
        is_light = self._weights <= 4 * MANY_ELEMENTS and self._cost_under(sizes) <= _LIGHT
        self._compared(_Case(sizes, training=True))
        self._compare_each([_Case(other) for other in calls.other_batches(self._call, sizes)], is_light)
        if is_light:
            self._compared(_Case(sizes, dtype=torch.bfloat16))
        if is_light and sizes and self._cost_under({}) <= _LIGHT:
            self._compared(_Case({}))
        for *masks, last in calls.other_settings(self._call, self._definition, first.scores):
            if not self._compare_each([_Case(sizes, setting=mask, scores=first.scores) for mask in masks], is_light):
                self._compared(_Case(sizes, setting=last))

    def _compare_each(self, cases: Sequence[_Case], is_light: bool) -> bool:
        """Compares the cases, or of a heavy function just the first that runs. Returns whether any ran."""
        have_run = (self._compared(case) is not None for case in cases)
        return any(list(have_run) if is_light else have_run)

    def _compared(self, case: _Case) -> Outcome | None:
        """Returns the outcome of the code as it is, or None if that refuses the case."""
        old = self._outcome(case)
        if old is None or case.scores not in (None, old.scores):
            return None
        with pasted(self._edit, self._functions):
            new = self._outcome(case)
        # In 16 bits, rounding alone may move the outputs far.
        fault = "fails" if new is None else fault_of(old, new, by_value=case.dtype == torch.float32)
        if fault:
            raise NoCode(f"pasted and run, the code {fault}{case}")
        return old

    def _outcome(self, case: _Case) -> Outcome | None:
        try:
            with torch.inference_mode(False):
                call = self._maker.made(case.sizes, case.dtype)
            if case.setting:
                case.setting.apply(call.arguments)
            return outcome_of(call, training=case.training)
        except (Exception, SystemExit):  # the user's code may raise anything on arguments that it does not expect
            return None
