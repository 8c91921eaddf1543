"""Reads the masks that fill attention's scores with a number too high to rule them out. A trace leaves those out."""

from typing import Any

from dl_depth.engine.capture.masks import MaskReader
from dl_depth.engine.capture.observers import Observer
from dl_depth.engine.capture.recorder import Recorder
from dl_depth.engine.capture.skipping.runners import RealRunner
from dl_depth.engine.graph.trace import Mask, Trace
from dl_depth.engine.operators.invocation import Invocation
from dl_depth.features.mistakes.triangles import is_weak_fill, is_weak_number


class _WeakMaskReader(MaskReader):
    """Takes a fill for a mask if its number is weak."""

    def is_masking(self, item: Any) -> bool:
        return is_weak_number(item)


class WeakMaskWatch(Observer):
    """Notes the mask of each such fill in a pass."""

    def __init__(self, runner: RealRunner, recorder: Recorder) -> None:
        self._reader = _WeakMaskReader(runner)
        self._recorder = recorder
        self._masks: dict[int, Mask] = {}  # by node

    def after_recording(self, call: Invocation, nodes: range, result: Any, /) -> Any:
        for index in nodes:
            if call.name == "masked_fill" and is_weak_fill(self._recorder.nodes[index]):
                self._masks[index] = self._reader.mask_of(call, self._recorder.value_of)
        return result

    def added_to(self, trace: Trace) -> Trace:
        """Returns the trace with those masks that a softmax follows at once. Elsewhere, a fill with 0 may be right."""
        scores = {node.inputs[0] for node in trace.nodes if node.op in ("softmax", "_softmax") and node.inputs}
        masks = dict(trace.masks)
        for index, mask in self._masks.items():
            if mask.share and not scores.isdisjoint(trace.nodes[index].outputs):
                masks[index] = mask
        return trace._replace(masks=masks)
