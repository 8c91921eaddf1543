"""The steps of one build, under any settings and at any size. Each is recorded once."""

from typing import Any

from dl_depth.engine.capture.batches import batch_axis
from dl_depth.engine.capture.open_model import Build
from dl_depth.engine.figures.blocks import Blocks
from dl_depth.engine.graph.trace import Parameter
from dl_depth.features.hardware.needs import Needs
from dl_depth.features.train_step.memory import Timeline
from dl_depth.features.train_step.recipes import heads_of
from dl_depth.features.train_step.recording import Recording, first_step, record_step
from dl_depth.features.train_step.turn import Turn
from dl_depth.support.errors import DlDepthError


class Steps:
    def __init__(self, turn: Turn, build: Build, blocks: Blocks) -> None:
        self.turn, self.build, self.blocks = turn, build, blocks
        self.memory = turn.settings.fit_bytes or 0
        axis = 0 if turn.model.loaded.default_inputs else batch_axis(turn.model, build)  # a library's has it first
        turn.axis, self.has_batch = axis or 0, axis is not None
        self.first = first_step(turn, build)
        self._recordings = {self._key(turn, self.first.batch): self.first}
        own, built = self.first.trace.parameters, turn.model.traces["forward"].parameters
        # The first step, with its weights as they are before FSDP's mixed precision casts them.
        self.uncast = self.first.trace._replace(parameters=(*built, *own[len(built) :]) if turn.weight_dtype else own)
        if turn.settings.chunked_loss and not heads_of(self.first.trace):
            raise DlDepthError(
                f"--chunked-loss divides a linear head and its cross-entropy into chunks, and {turn.model.name} has "
                "none. Leave it out."
            )
        self.first_timeline = self.timeline(turn)

    def recording(self, turn: Turn, batch: int | None = None) -> Recording:
        key = self._key(turn, batch or self.first.batch)
        if key not in self._recordings:
            with turn.model.within_memory(f"A training step of {turn.model.name}"):
                self._recordings[key] = record_step(turn, self.build, batch)
        return self._recordings[key]

    def timeline(self, turn: Turn, batch: int | None = None) -> Timeline:
        masters = self._masters(turn) if turn.settings.shards > 1 and turn.settings.amp else ()
        return Timeline(self.recording(turn, batch).trace, turn.settings, self.blocks, turn.model.capability, masters)

    def needs(self, turn: Turn, batch: int | None = None) -> Needs:
        return self.timeline(turn, batch).needs(self.memory)

    def _masters(self, turn: Turn) -> tuple[Parameter, ...]:
        """Returns the parameters as FSDP's shards keep them, whatever the passes cast them to."""
        if turn.dtype != "float32":
            return self.uncast.parameters
        return tuple(
            parameter._replace(element_bytes=4, unpacking_bytes=0) if parameter.trainable else parameter
            for parameter in self.uncast.parameters
        )

    @staticmethod
    def _key(turn: Turn, batch: int | None) -> tuple[Any, ...]:
        """The other settings change no operator."""
        return turn.weight_dtype, turn.settings.amp, *turn.settings.checkpoint, batch, turn.model.settings.symbol_value
