"""Records the eval pass in which mistakes are looked for, and notes what its trace alone would not show."""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import nn
from torch.nn.modules.module import register_module_forward_hook, register_module_parameter_registration_hook

from dl_depth.engine.capture.containers import Arguments, find_tensors
from dl_depth.engine.capture.forward import record_call
from dl_depth.engine.capture.interception import DROPOUTS, Interceptor
from dl_depth.engine.capture.observers import Observer
from dl_depth.engine.capture.open_model import Build, OpenModel
from dl_depth.engine.capture.patches import patched
from dl_depth.engine.capture.recorder import Recorder
from dl_depth.engine.graph.trace import Trace
from dl_depth.engine.operators import torch_private
from dl_depth.engine.operators.invocation import Invocation
from dl_depth.features.mistakes.devices import DeviceWatch, Placements, Suspect
from dl_depth.features.mistakes.discarding import Fates, thrown_away
from dl_depth.features.mistakes.held import PlainList, find_plain_lists
from dl_depth.features.mistakes.plain_rules import made_in_forward
from dl_depth.features.mistakes.result import Mistake
from dl_depth.features.mistakes.statements import drops_result, next_instructions
from dl_depth.features.mistakes.weak_masks import WeakMaskWatch


class ModeSwitch(NamedTuple):
    """A call of `train()` within a pass."""

    module: str
    source: str | None
    nodes_before: int


class EvalPass(NamedTuple):
    """A pass in eval mode, and what was seen while it ran."""

    trace: Trace
    fates: Fates | None = None  # None if nothing watched it
    mistakes: tuple[Mistake, ...] = ()
    left_on_cpu: tuple[Suspect, ...] = ()  # not yet confirmed
    weak_masks: frozenset[int] = frozenset()  # the nodes whose masks rule nothing out
    takes_arrays: bool = False  # some input is a NumPy array, which the trace takes for a constant
    back_to_training: ModeSwitch | None = None
    plain_lists: tuple[PlainList, ...] = ()


def record_eval(
    model: OpenModel, build: Build, make_inputs: Callable[[nn.Module], Arguments], placements: Placements | None
) -> EvalPass:
    """Records an eval pass of this build, and leaves the build as it was."""
    module = build.module
    fates = Fates(parts=set(), stored=set(), dropped=set(), dropped_modules={})
    made: list[tuple[nn.Parameter, str, str | None]] = []  # in the pass, each with its module and line
    switches: list[ModeSwitch] = []
    blocks = {id(part): torch_private.public_path(path) for path, part in module.named_modules() if part._modules}
    known = set(map(id, module.parameters()))
    with model.prepared(build, lambda: make_inputs(module), again=True) as arguments:
        recorder = Recorder(module, model.sources)

        def note_result(called: nn.Module, args: Any, output: Any) -> None:
            if not isinstance(output, torch.Tensor):
                with torch_private.outside_the_pass():
                    fates.parts.update(map(recorder.number_of, find_tensors(output)))
            elif (path := blocks.get(id(called))) and drops_result(next_instructions()):
                with torch_private.outside_the_pass():
                    fates.dropped_modules[recorder.number_of(output)] = thrown_away(path, path, model.sources.current())

        def note_weight(owner: nn.Module, name: str, weight: nn.Parameter | None) -> None:
            if weight is not None and not model.sources.is_importing():
                made.append((weight, recorder.modules.running, model.sources.current()))

        def noting_mode(train: Callable[..., nn.Module]) -> Callable[..., nn.Module]:
            def note_and_set(part: nn.Module, mode: bool = True) -> nn.Module:
                if mode:
                    switches.append(ModeSwitch(recorder.modules.running, model.sources.current(), len(recorder.nodes)))
                return train(part, mode)

            return note_and_set

        watch = DeviceWatch(module, model.sources, placements)
        fate_watch = _FateWatch(fates)
        weak_masks = WeakMaskWatch(build.runner, recorder)
        interceptor = Interceptor(build.runner, [fate_watch, weak_masks], reads_masks=True)
        with (
            register_module_forward_hook(note_result),
            register_module_parameter_registration_hook(note_weight),
            watch.watching(),
            patched({"torch.nn.Module.train": noting_mode}),
        ):
            trace, _ = record_call(model, module, arguments, interceptor, recorder)
    new = [(path, line) for weight, path, line in made if weight.requires_grad and id(weight) not in known]
    mistakes = [*(made_in_forward(*place) for place in new), *fate_watch.lost_dropouts]
    weak = weak_masks.on_scores(trace)
    return EvalPass(
        trace._replace(masks={**trace.masks, **weak}),
        fates,
        tuple(mistakes),
        left_on_cpu=tuple(watch.suspects.values()),
        weak_masks=frozenset(weak),
        takes_arrays=_holds_array(arguments),
        back_to_training=next(iter(switches), None),
        plain_lists=tuple(find_plain_lists(module)),
    )


def _holds_array(item: Any) -> bool:
    """Whether this is a NumPy array, or a sequence or mapping with one inside."""
    if isinstance(item, Mapping):
        return any(map(_holds_array, item.values()))
    if isinstance(item, list | tuple):
        return any(map(_holds_array, item))
    return isinstance(item, np.ndarray)


class _FateWatch(Observer):
    """Notes the nodes whose result the calling code stores in an attribute, or drops on the spot."""

    def __init__(self, fates: Fates) -> None:
        self._fates = fates
        self.lost_dropouts: list[Mistake] = []  # which leave no node in eval mode

    def before_operator(self, call: Invocation, recorder: Recorder | None) -> None:
        if recorder and call.name in DROPOUTS and not call["train"] and _is_dropped(call, next_instructions()):
            self.lost_dropouts.append(thrown_away(call.name, recorder.modules.running, recorder.sources.current()))

    def after_recording(self, call: Invocation, nodes: range, result: Any, /) -> Any:
        following = next_instructions()
        if _is_dropped(call, following):
            self._fates.dropped.update(nodes)
        elif following[1:] == ("STORE_ATTR",) and following[0].startswith("LOAD_"):
            self._fates.stored.update(nodes)
        return result


def _is_dropped(call: Invocation, following: tuple[str, ...]) -> bool:
    return drops_result(following) and not call.operator.signature.written
