"""A model to run, with its inputs."""

import copy
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple, cast

import torch
from torch import nn

from dl_depth.capture import containers, devices
from dl_depth.capture.integers import Fills, PassFailed
from dl_depth.capture.sources import SourceFinder
from dl_depth.operators import torch_private
from dl_depth.support.errors import DlDepthError


class Arguments(NamedTuple):
    args: tuple[Any, ...]
    kwargs: dict[str, Any]

    def to(self, device: torch.device) -> "Arguments":
        """A copy that the model is free to change."""

        def move(tensor: torch.Tensor) -> torch.Tensor:
            moved = tensor.detach() if tensor.is_meta else tensor.detach().to(device, copy=True)
            return moved.requires_grad_(tensor.requires_grad)

        return containers.with_tensors(self, move)

    def named_tensors(self) -> list[tuple[torch.Tensor, str | None]]:
        names = {id(tensor): name for name, item in self.kwargs.items() for tensor in containers.find_tensors(item)}
        return [(tensor, names.get(id(tensor))) for tensor in containers.find_tensors(self)]


@dataclass
class Subject:
    name: str
    build: Callable[[], Any]
    make_inputs: Callable[[nn.Module, Fills], Arguments]
    reimport: Callable[[], None] = lambda: None
    factory: Callable[[], Any] = lambda: None  # gives the user's class or function
    borrowed: bool = False  # `build` gives a module that belongs to someone else
    method: str | None = None  # what to call in place of the module itself
    file: Path | None = None
    args: dict[str, Any] = field(default_factory=dict)
    makes_up_inputs: bool = True  # some are given only as shapes
    dtype: torch.dtype | None = None  # what the model is cast to
    casts_a_copy: bool = False  # because the module itself belongs to someone else
    notes: Sequence[str] = ()  # what its loader has to say
    positions: int | None = None  # the most tokens in a sequence, if its config says
    explains_failures: bool = True  # if not, a pass that fails is neither repaired nor run again for real
    # What recording a pass has shown, which later runs need too.
    fills: Fills = field(default_factory=dict)
    needs_gradients: bool = False  # the forward pass takes a derivative
    names_a_gpu: bool = False
    sources: SourceFinder = field(init=False)
    _is_used: bool = False

    def __post_init__(self) -> None:
        self.sources = SourceFinder(self.file)

    @contextmanager
    def running_on(self, device: torch.device) -> Iterator[None]:
        """The user's code gets this device for any GPU that it names."""
        redirection = devices.Redirection(device)
        try:
            with redirection.applied():
                yield
        finally:
            self.names_a_gpu |= redirection.was_needed

    def start_afresh(self, device: torch.device) -> None:
        """Comes before each build, so that none sees what another changed."""
        if self._is_used or device != devices.CPU:
            with self.running_on(device):
                self.reimport()
        self._is_used = True

    def module(self) -> nn.Module:
        try:
            built = self.build()
            built = built.module() if isinstance(built, torch.export.ExportedProgram) else built
        except (DlDepthError, MemoryError):
            raise
        except (Exception, SystemExit) as error:
            raise PassFailed(f"Building {self.name} failed{self.explain(error)}") from error
        if not isinstance(built, nn.Module):
            raise DlDepthError(
                f"{self.name} gave a {type(built).__name__}, not a torch.nn.Module. Return the model alone."
            )
        if any(map(torch_private.computes_unseen, built.modules())):
            raise DlDepthError(
                f"{self.name} was rewritten by torch.jit.optimize_for_inference into kernels that cannot be counted. "
                "Profile the model from before that step."
            )
        model = torch_private.unwrap(built)
        return model if self.dtype is None else self._cast(model, self.dtype)

    def _cast(self, model: nn.Module, dtype: torch.dtype) -> nn.Module:
        if self.casts_a_copy:
            with torch_private.outside_the_pass():
                model = self.copy_of(model)
        # Unlike `to`, these leave complex tensors complex.
        casts = {torch.float32: "float", torch.bfloat16: "bfloat16", torch.float16: "half", torch.float64: "double"}
        try:
            return cast(nn.Module, getattr(model, casts[dtype])())
        except Exception as error:
            raise DlDepthError(f"Casting {self.name} failed{self.explain(error)}\nLeave --dtype out.") from error

    def entry_point(self, model: nn.Module) -> Callable[..., Any]:
        return containers.attribute(model, self.method, self.name) if self.method else model

    def copy_of(self, model: nn.Module, replacements: dict[int, torch.Tensor] | None = None) -> nn.Module:
        """`replacements` stand in the copy for the tensors with those ids."""
        loose = [item for module in model.modules() for item in vars(module).values() if torch.is_tensor(item)]
        # deepcopy refuses a tensor that was computed from parameters, and a lazy buffer.
        copies = {id(tensor): tensor.detach() for tensor in loose if not tensor.is_leaf} | (replacements or {})
        for buffer in filter(nn.parameter.is_lazy, model.buffers()):
            copies[id(buffer)] = cast(Any, type(buffer))(device=buffer.device, dtype=buffer.dtype)
        try:
            return copy.deepcopy(model, copies)
        except Exception as error:
            raise DlDepthError(
                f"This needs a copy of {self.name}, and copying it failed{self.explain(error)}"
            ) from error

    def explain(self, error: BaseException, module: str = "") -> str:
        """The end of a sentence: where the error was raised, and what it says."""
        place = (f" in {module}" if module else "") + (f" at {line}" if (line := self.sources.of_error(error)) else "")
        if isinstance(error, SystemExit):
            return f"{place}: it exits the program, or parses the command line."
        lines = [line for line in str(error).strip().splitlines() if line.strip()]
        text = lines[-1] if "TorchScript" in str(error) else " ".join(lines[:4])
        return f"{place}: {type(error).__name__}: {text[:600]}"


def set_mode(model: nn.Module, *, training: bool) -> None:
    with suppress(NotImplementedError):  # an exported program keeps the mode that it was exported in
        model.train() if training else model.eval()
