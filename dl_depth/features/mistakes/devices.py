"""Finds tensors that would stay on the CPU once the model is moved to a GPU, and that meet one which has moved."""

import copy
import sys
import traceback
import weakref
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

import torch
from torch import nn
from torch.nn.modules.module import register_module_forward_hook, register_module_forward_pre_hook
from torch.overrides import TorchFunctionMode
from torch.utils.weak import WeakIdKeyDictionary

from dl_depth.engine.capture.constants import held_tensors
from dl_depth.engine.capture.containers import Arguments, find_tensors, with_tensors
from dl_depth.engine.capture.open_model import OpenModel
from dl_depth.engine.capture.skipping import deferral
from dl_depth.engine.capture.sources import SourceFinder
from dl_depth.engine.operators import torch_private
from dl_depth.engine.operators.invocation import tensors_in
from dl_depth.features.mistakes.result import Mistake
from dl_depth.features.mistakes.statements import drops_result, next_instructions
from dl_depth.support.ownership import is_users_file

_IS_CUDA = torch.Tensor.is_cuda.__get__  # type: ignore[attr-defined]
_DEVICE = torch.Tensor.device.__get__  # type: ignore[attr-defined]
_MOVING = ("to", "cuda", "type", "type_as")
# These take tensors of two devices: as indices, as lengths, or only for their shape.
_CROSSING = (
    "__getitem__", "__setitem__", "copy_", "index_put", "index_put_", "expand_as", "view_as", "reshape_as",
    "new_tensor", "_pack_padded_sequence", "_pad_packed_sequence", "ctc_loss", "tensor_split", "is_same_size",
    "__set__",
)  # fmt: skip
_RECURRENT = ("lstm", "gru", "rnn_tanh", "rnn_relu")  # which take only the sizes of a packed sequence from the CPU


class _Origin(NamedTuple):
    """Where a tensor that stays on the CPU comes from. With no field, it was there before the pass."""

    line: str | None = None
    attribute: str | None = None
    may_be_placed: bool = False  # by a script: it is from NumPy and may be older, or an option may name its device


class Suspect(NamedTuple):
    """A tensor that seems to stay on the CPU."""

    mistake: Mistake
    origin: _Origin

    @property
    def is_of_unknown_origin(self) -> bool:
        """Whether an earlier pass may have made it for its own device, and cached it."""
        return not self.origin.line and not self.origin.attribute

    @property
    def is_made_in_pass(self) -> bool:
        """Whether no script can have placed it beforehand."""
        return bool(self.origin.line) and not self.origin.may_be_placed


class Placements(TorchFunctionMode):
    """Notes the tensors that a model's code puts on a GPU while it is built, and those that it makes from them."""

    def __init__(self) -> None:
        super().__init__()
        self.on_gpu = WeakIdKeyDictionary()  # used as a set

    def watch(self, model: OpenModel) -> OpenModel:
        """Returns the same model, with this as the innermost mode of each build, where it sees the GPU's name."""

        def build() -> Any:
            with self:
                return model.loaded.build()

        watched = copy.copy(model)
        watched.loaded = model.loaded._replace(build=build)
        return watched

    def __torch_function__(self, func: Any, types: Any, args: tuple[Any, ...] = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        result = func(*args, **kwargs)
        name = getattr(func, "__name__", "")
        target = kwargs.get("device")
        if name == "to" and len(args) > 1 and isinstance(args[1], str | int | torch.device):
            target = args[1]
        if name == "cpu" or _is_cpu_for_good(target):
            for tensor in tensors_in([result]):
                self.on_gpu.pop(tensor, None)
            return result
        is_sent = name == "cuda" or isinstance(target, int | str) or str(target).startswith("cuda")
        if is_sent or any(tensor in self.on_gpu for tensor in tensors_in([*args, *kwargs.values()])):
            for tensor in tensors_in([result]):
                self.on_gpu[tensor] = True
        return result


class DeviceWatch(TorchFunctionMode):
    """Follows which tensors would be on the GPU: weights, buffers, inputs, and whatever is made from or for them."""

    def __init__(self, module: nn.Module, sources: SourceFinder, placements: Placements | None) -> None:
        """With the build's `placements`, those tensors claim to be there, since code may move others only then."""
        super().__init__()
        self._says_is_cuda = placements is not None
        self.suspects: dict[str | None, Suspect] = {}  # by their line
        self._module = module
        self._sources = sources
        self._paths = {id(part): torch_private.public_path(path) for path, part in module.named_modules()}
        self._running: list[str] = []
        self._moved: dict[int, weakref.ref[torch.Tensor]] = {}  # by id, which is faster than a weak dictionary
        self._origins = WeakIdKeyDictionary()  # the `_Origin` of each other tensor, by its memory
        self._dropped_moves = WeakIdKeyDictionary()  # the line of each move whose result is not kept, by memory
        self._cpu_devices: dict[int, torch.device] = {}  # what `.device` gave for those, by id; each is a new object
        for name, tensor in held_tensors(module).items():
            self._origins[_memory_of(tensor)] = _Origin(attribute=name)
        for buffer in module.buffers():  # it moves, and so does each alias of it
            self._origins.pop(_memory_of(buffer), None)
        self._move(list(module.buffers()))
        if placements is not None:
            self._move(list(placements.on_gpu.keys()))

    @contextmanager
    def watching(self) -> Iterator[None]:
        """Watches each call of the model in this context. It is the innermost mode, so it sees `.cuda()` first."""
        if isinstance(self._module, torch.jit.ScriptModule):  # which takes no hooks, and calls no Python
            yield
            return
        with (
            self._module.register_forward_pre_hook(self._start, prepend=True, with_kwargs=True),
            self._module.register_forward_hook(self._stop, always_call=True),
            register_module_forward_pre_hook(self._enter),
            register_module_forward_hook(self._leave, always_call=True),
        ):
            yield

    def _start(self, module: nn.Module, args: Any, kwargs: Any) -> None:
        self._move(find_tensors((args, kwargs)))
        self.__enter__()

    def _stop(self, module: nn.Module, args: Any, output: Any) -> None:
        self.__exit__(None, None, None)

    def _enter(self, module: nn.Module, args: Any) -> None:
        if id(module) in self._paths:
            self._running.append(self._paths[id(module)])

    def _leave(self, module: nn.Module, args: Any, output: Any) -> None:
        if id(module) in self._paths and self._running:
            self._running.pop()

    def _move(self, tensors: list[torch.Tensor]) -> None:
        for tensor in tensors:
            self._moved[id(tensor)] = weakref.ref(tensor)

    def _has_moved(self, tensor: torch.Tensor) -> bool:
        reference = self._moved.get(id(tensor))
        if reference is not None and reference() is tensor:
            return True
        if isinstance(tensor, nn.Parameter):  # one in a plain list is another mistake
            return True
        return _memory_of(tensor) not in self._origins and self._is_an_alias(tensor)

    def _is_an_alias(self, tensor: torch.Tensor) -> bool:
        """Whether it shares the memory of a tensor that has moved, as after `Variable(x)`, which no mode sees."""
        memory = _memory_of(tensor)
        living = (moved for reference in self._moved.values() if (moved := reference()) is not None)
        return any(_memory_of(moved) is memory for moved in living)

    def _origin_of(self, tensor: torch.Tensor) -> _Origin:
        """Returns where a tensor on the CPU comes from. `from_numpy` passes no mode, but shows in its memory."""
        memory = _memory_of(tensor)
        if memory in self._origins:
            return self._origins[memory]
        if isinstance(memory, torch.UntypedStorage) and deferral.is_shared(memory):
            return _Origin(self._sources.current(), may_be_placed=True)
        return _Origin()

    def __torch_function__(self, func: Any, types: Any, args: tuple[Any, ...] = (), kwargs: Any = None) -> Any:
        if self._says_is_cuda and func == _IS_CUDA and is_users_file(sys._getframe(1).f_code.co_filename):
            return self._has_moved(args[0])
        kwargs = kwargs or {}
        result = func(*args, **kwargs)
        if func == _DEVICE and not self._has_moved(args[0]) and self._origin_of(args[0]).line:
            self._cpu_devices[id(result)] = result
        results = tensors_in([result])
        if not results:
            return result
        name = getattr(func, "__name__", "")
        if name in _MOVING and drops_result(next_instructions(through_torch=False)):
            self._dropped_moves[_memory_of(args[0])] = self._sources.current()
            return result  # here it is the tensor itself, but on a GPU it is a copy that nothing keeps
        operands = tensors_in([*args, *kwargs.values()])
        staying = [tensor for tensor in operands if not self._has_moved(tensor)]
        is_given_a_device = self._names_the_gpu(kwargs.get("device")) or self._is_a_move(name, args)
        if is_given_a_device or len(staying) < len(operands):
            if staying and not is_given_a_device and name not in _CROSSING:
                if name in _RECURRENT:
                    staying = [tensor for tensor in staying if tensor.is_floating_point()]
                self._note(name, [tensor for tensor in staying if tensor.dim()])
            self._move(results)
        elif self._running:
            origin = self._origin_of(staying[0]) if staying else _Origin(self._sources.current())
            if kwargs.get("device") == "cpu" or (name == "to" and any(isinstance(arg, str) for arg in args)):
                origin = origin._replace(may_be_placed=True)
            for tensor in results:
                self._origins[_memory_of(tensor)] = origin
        return result

    def _is_a_move(self, function: str, args: tuple[Any, ...]) -> bool:
        """Returns whether a call such as `to` moves its tensor by a positional argument, and does not only cast it."""
        if function not in _MOVING or len(args) < 2:
            return function == "cuda"
        target = args[1]
        if torch.is_tensor(target):
            return self._has_moved(target) or self._has_moved(args[0])
        return not isinstance(target, torch.dtype) and self._names_the_gpu(target)

    def _names_the_gpu(self, device: object) -> bool:
        """Returns whether a `device` argument would be the GPU. That of a tensor which stays on the CPU is not."""
        return device is not None and not _is_cpu_for_good(device) and id(device) not in self._cpu_devices

    def _note(self, function: str, staying: list[torch.Tensor]) -> None:
        """Notes that these tensors on the CPU have met one on the GPU."""
        line = self._sources.current()
        if not staying or not self._running or not line:
            return
        origin = self._origin_of(staying[0])
        made_at, attribute = origin.line, origin.attribute
        meeting = f"{function.strip('_')} at {line}" if made_at not in (None, line) else function.strip("_")
        if attribute:
            evidence = f"model.to(device) does not move {attribute}, so on a GPU {meeting} gets tensors of two devices."
            fix = "Make it with register_buffer, with persistent=False if checkpoints are to stay as they are."
        else:
            evidence = f"It is made without a device, so on a GPU {meeting} gets tensors of two devices."
            fix = "Move it with .to(x.device), where x is an input or a weight."
        if dropped_at := self._dropped_moves.get(_memory_of(staying[0])):
            evidence += f" The move at {dropped_at} gives a copy, which is not assigned."
            fix = "Assign the result of that move: y = y.to(x.device)."
        source = made_at or line
        mistake = Mistake("device", self._running[-1], source, evidence, fix)
        self.suspects.setdefault(attribute or source, Suspect(mistake, origin))


def _is_cpu_for_good(device: object) -> bool:
    """Whether this is "cpu", written out in the calling function. One that comes from a setting may name a GPU."""
    if device != "cpu":
        return False
    callers = (frame.f_code for frame, _ in traceback.walk_stack(sys._getframe()))
    return next(("cpu" in code.co_consts for code in callers if is_users_file(code.co_filename)), True)


def _memory_of(tensor: torch.Tensor) -> object:
    """Returns what holds the tensor's memory, without the pass taking that for a read and computing the tensor."""
    with torch_private.unobserved():
        return torch_private.holder_of(tensor)


def fails_on_a_gpu(model: OpenModel, module: nn.Module, arguments: Arguments) -> bool | None:
    """Returns whether torch refuses the pass on fake CUDA tensors for their devices, or None if it cannot tell.

    It takes the module's tensors for good.
    """

    def on_gpu(tensor: torch.Tensor) -> torch.Tensor:
        return torch.empty(tensor.shape, dtype=tensor.dtype, device="cuda")

    try:
        with torch_private.fake_tensors(), torch.no_grad():
            for part in module.modules():
                for table in (part._parameters, part._buffers):
                    table.update({name: on_gpu(tensor) for name, tensor in table.items() if tensor is not None})  # type: ignore[misc]
            model.call(module, with_tensors(arguments, on_gpu))
    except Exception as error:  # it is the user's code, on tensors that have no values
        return True if "device" in str(error).lower() and "cpu" in str(error) else None
    return False
