"""Two ways to carry out an operator: for real, or only as far as its shape."""

import mmap
import sys
import weakref
from typing import Any

import torch

from dl_depth.capture import shape_rules, torch_private, vocabulary
from dl_depth.capture.operators import Invocation
from dl_depth.capture.shape_rules import Outline

_MAP_NORESERVE = 0x4000
_UNRESERVED_FROM = 2**26

# Storages that never got their elements. It outlives a pass, since a factory may cache the model that it built.
_BLANK: "weakref.WeakSet[torch.UntypedStorage]" = weakref.WeakSet()


class NeedsValues(BaseException):
    """The pass read something that was skipped. Not an Exception, so that the model cannot swallow it."""


class TooLarge(BaseException):
    """A real run was about to allocate more than it may."""


def is_blank(tensor: torch.Tensor) -> bool:
    return tensor.is_meta or (torch_private.has_storage(tensor) and tensor.untyped_storage() in _BLANK)


def blank(outline: Outline) -> torch.Tensor:
    """An ordinary CPU tensor whose memory is never touched, and so never resident."""
    strides, step = [0] * len(outline.shape), 1
    for axis in reversed(outline.order or range(len(strides))):
        strides[axis] = step
        step *= max(outline.shape[axis], 1)
    if outline.nbytes >= _UNRESERVED_FROM and sys.platform == "linux":
        # Linux refuses an ordinary allocation that is larger than memory, touched or not.
        try:
            pages = mmap.mmap(-1, outline.nbytes, flags=mmap.MAP_PRIVATE | _MAP_NORESERVE)
        except (OSError, OverflowError) as error:
            raise TooLarge(outline.nbytes) from error
        tensor = torch.empty(0, dtype=outline.dtype, device="cpu")
        tensor.set_(torch.frombuffer(pages, dtype=torch.uint8).untyped_storage(), 0, outline.shape, strides)
    else:
        tensor = torch.empty_strided(outline.shape, strides, dtype=outline.dtype, device="cpu")
    _BLANK.add(tensor.untyped_storage())
    return tensor


class RealRunner:
    """Runs every operator, and can undo writes to the tensors that it was told to protect."""

    def __init__(self, device: torch.device, max_bytes: float) -> None:
        self.device = device
        self.max_bytes = max_bytes
        self._protected: set[torch.UntypedStorage] = set()
        self._originals: list[tuple[torch.UntypedStorage, torch.UntypedStorage]] = []

    def protect(self, tensors: list[torch.Tensor]) -> None:
        self._protected.update(
            tensor.untyped_storage() for tensor in tensors if torch_private.has_storage(tensor) and not tensor.is_meta
        )

    def undo_writes(self) -> None:
        while self._originals:
            storage, original = self._originals.pop()
            storage.copy_(original)

    def require(self, tensors: list[torch.Tensor]) -> None:
        """Called before Python reads these tensors' elements."""

    def lacks_values(self, tensor: torch.Tensor) -> bool:
        return False

    def stand_in(self, outline: Outline) -> torch.Tensor:
        return torch.zeros(outline.shape, dtype=outline.dtype, device=self.device)

    def check_indices(self, call: Invocation) -> None:
        """A skipped look-up would never notice an index past its table, and on a GPU it would end the process."""
        lookups = {"embedding": [(0, call["indices"])], "index_select": [(call["dim"], call["index"])]}.get(
            call.name, []
        )
        if call.name == "index" and not call.steering:
            lookups = list(enumerate(call["indices"]))
        for axis, indices in lookups:
            if indices is None or indices.is_floating_point() or not _is_plain(indices) or self.lacks_values(indices):
                continue
            if indices.numel() and -call.args[0].dim() <= axis < call.args[0].dim():
                largest, rows = int(indices.max()), call.args[0].shape[axis]
                if largest >= rows:
                    raise IndexError(f"index {largest} is out of range for a table of {rows} rows")

    def run(self, call: Invocation) -> Any:
        if call.operator.kind is None and self.device.type == "cpu" and all(map(_is_plain, call.tensors)):
            self._check_size(call)
        self._save_before_write(call)
        return torch_private.with_autograd(call.operator.func, call.args, call.kwargs)

    def _check_size(self, call: Invocation) -> None:
        try:
            size = _bytes(shape_rules.quick_outlines(call))
        except RuntimeError:
            return  # the kernel itself will say what is wrong
        if size > self.max_bytes:
            raise TooLarge(size)

    def _save_before_write(self, call: Invocation) -> None:
        if not self._protected:
            return
        written = call.written
        if call["running_mean"] is not None and (call["training"] or call["use_input_stats"]):
            written += [call["running_mean"], call["running_var"]]  # norms do not declare this write
        for tensor in written:
            if torch_private.has_storage(tensor) and (storage := tensor.untyped_storage()) in self._protected:
                self._protected.remove(storage)
                self._originals.append((storage, storage.clone()))


class SkippingRunner(RealRunner):
    """Computes what needs no weights and is small. Everything else comes out blank, with the right shape."""

    def __init__(self) -> None:
        super().__init__(torch.device("cpu"), max_bytes=2**25)
        self.building = False
        self.needs_values = False  # kept because TorchScript turns any exception into a RuntimeError
        self.built_bytes = 0
        self._ignored: weakref.WeakSet[torch.UntypedStorage] = weakref.WeakSet()
        self._outlines: dict[Any, Any] = {}

    def ignore_values(self, tensors: list[torch.Tensor]) -> None:
        self._ignored.update(tensor.untyped_storage() for tensor in tensors if torch_private.has_storage(tensor))

    def lacks_values(self, tensor: torch.Tensor) -> bool:
        return is_blank(tensor) or (torch_private.has_storage(tensor) and tensor.untyped_storage() in self._ignored)

    def require(self, tensors: list[torch.Tensor]) -> None:
        if any(map(self.lacks_values, tensors)):
            self._give_up()

    def stand_in(self, outline: Outline) -> torch.Tensor:
        self.built_bytes += outline.nbytes if self.building else 0
        return blank(outline)

    def _give_up(self) -> None:
        self.needs_values = True
        raise NeedsValues

    def run(self, call: Invocation) -> Any:
        operator = call.operator
        if not operator.touches_elements:
            return operator.func(*call.args, **call.kwargs)
        steering = call.steering
        self.require(steering)
        read = [] if operator.name in vocabulary.FACTORIES else call.tensors
        unknown = any(map(self.lacks_values, read)) or (self.building and operator.is_random)
        if not all(map(_is_plain, call.tensors)) or any(isinstance(arg, torch.ScriptObject) for arg in call.args):
            if unknown:
                self._give_up()
            return self._compute(call)
        if unknown and operator.name in vocabulary.ASSERTIONS:
            return None
        if steering:
            return self._selected(call, steering) if unknown else self._compute(call)
        written = call.written
        outlines = self._quick(call)
        unknown = unknown or _is_meta(call["device"]) or any(tensor.is_meta for tensor in call.tensors)
        size = max(_bytes(outlines), *(tensor.numel() * tensor.itemsize for tensor in read), 0)
        if not unknown and size <= (self.max_bytes // 8 if self.building else self.max_bytes):
            return self._compute(call)
        if written:
            return self._skip_write(call, written, outlines)
        return shape_rules.fill_in(self._general(call) if outlines is None else outlines, self.stand_in)

    def _compute(self, call: Invocation) -> Any:
        self._save_before_write(call)
        return call.operator.func(*call.args, **call.kwargs)

    def _quick(self, call: Invocation) -> Any:
        key = (call.operator.func, _fingerprint(call.args), _fingerprint(tuple(call.kwargs.items())))
        if key not in self._outlines:
            self._outlines[key] = shape_rules.quick_outlines(call)
        return self._outlines[key]

    def _general(self, call: Invocation) -> Any:
        key = (_fingerprint(call.args), _fingerprint(tuple(call.kwargs.items())), call.operator.func)
        if key not in self._outlines:
            if "data_dependent_output" in call.operator.signature.tags or call.name.startswith("higher_order"):
                self._give_up()
            try:
                self._outlines[key] = shape_rules.any_outlines(call)
            except Exception:
                self._give_up()  # no meta kernel, or a real error: a real run tells which
        return self._outlines[key]

    def _skip_write(self, call: Invocation, written: list[torch.Tensor], outlines: Any) -> Any:
        if call.operator.signature.written != ("self",):
            outlines = self._general(call) if outlines is None else outlines
            if isinstance(outlines, Outline) and call["out"] is not None:
                call["out"].resize_(outlines.shape)
            elif call["out"] is None:
                self._give_up()
        for tensor in written:
            storage = tensor.untyped_storage()
            (self._ignored if storage in self._protected else _BLANK).add(storage)
        return written[0]

    def _selected(self, call: Invocation, steering: list[torch.Tensor]) -> Any:
        """Known masks or lengths that select from a blank tensor: run on whatever it holds, and keep the shape."""
        source = call.args[0]
        if call.name not in _SELECTIONS or source.is_meta or source.numel() * source.itemsize > 8 * self.max_bytes:
            self._give_up()
        self.require(call.tensors[1:])
        result = self._compute(call)
        selected = result[0] if isinstance(result, tuple) else result
        _BLANK.add(selected.untyped_storage())
        return result


_SELECTIONS = vocabulary.names("index masked_select repeat_interleave _pack_padded_sequence _pad_packed_sequence")


def _is_plain(tensor: torch.Tensor) -> bool:
    return (
        tensor.layout is torch.strided
        and not (tensor.is_quantized or tensor.is_nested)
        and not torch_private.is_wrapper(tensor)
    )


def _is_meta(device: torch.device | None) -> bool:
    return device is not None and device.type == "meta"


def _bytes(outlines: Any) -> int:
    if isinstance(outlines, Outline):
        return outlines.nbytes
    return sum(map(_bytes, outlines)) if isinstance(outlines, list | tuple) else 0


def _fingerprint(item: Any) -> Any:
    """All that the outline of a result can depend on."""
    if isinstance(item, torch.Tensor):
        return item.shape, item.stride(), item.dtype
    if isinstance(item, list | tuple):
        return tuple(map(_fingerprint, item))
    return type(item), item if item.__hash__ else id(item)  # the type keeps 1 apart from 1.0
