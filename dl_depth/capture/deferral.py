"""A skipped operator is only put off. It runs after all if the model reads its result, or keeps it past the pass.

Each skipped operator leaves a `Step`, which refers to what its operands held at that moment and not to the tensors
themselves. So the model's tensors die as usual, and steps that nothing depends on die with them.
"""

import functools
import gc
import itertools
import weakref
from collections.abc import Callable, Iterable, Sequence
from contextlib import ExitStack, suppress
from typing import Any, NamedTuple

import torch

from dl_depth.capture import containers, storages
from dl_depth.capture.storages import TooLarge
from dl_depth.operators import torch_private
from dl_depth.operators.invocation import substitute, tensors_in
from dl_depth.operators.layouts import Layout, layout_of
from dl_depth.operators.torch_private import Autocast

Storage = torch.UntypedStorage
# Kernels need scratch space, and Python holds tensors past their last use.
ACTIVATION_HEADROOM = 2
_WORTH_COLLECTING = 2**22  # bytes


class NoWeights(BaseException):
    """A value that the model reads comes from a tensor on the meta device."""


class Contents:
    """What a storage held at one moment: the data itself, or the step that will compute it, or else nothing."""

    __slots__ = ("__weakref__", "home", "is_meta", "nbytes", "readers", "step", "storage")

    def __init__(self, nbytes: int, storage: Storage | None = None, *, is_meta: bool = False) -> None:
        self.nbytes = nbytes
        self.storage = storage
        self.is_meta = is_meta
        self.step: Step | None = None
        self.home: weakref.ref[Storage] | None = None  # the model's storage that waits for it
        self.readers = 0


class Operand(NamedTuple):
    position: int  # among the call's tensors
    layout: Layout


class Recipe(NamedTuple):
    """How to make a call again. Calls that differ only in their operands' elements share one."""

    func: Callable[..., Any]
    args: tuple[Any, ...]  # with an `Operand` for each tensor
    kwargs: dict[str, Any]
    results: Sequence[Layout | None]  # None for an operand that it returns
    default_dtype: torch.dtype
    autocast: Autocast | None
    multiplies: bool


def recipe_for(
    func: Callable[..., Any],
    args: tuple[Any, ...],
    kwargs: dict[str, Any],
    results: Sequence[Layout | None],
    autocast: Autocast | None = None,
    multiplies: bool = False,
) -> Recipe:
    positions = itertools.count()
    args, kwargs = substitute((args, kwargs), lambda tensor: Operand(next(positions), layout_of(tensor)))
    return Recipe(func, args, kwargs, results, torch.get_default_dtype(), autocast, multiplies)


class Step:
    """One call that was put off. It holds its results weakly, because they hold it."""

    __slots__ = ("draw", "is_building", "is_costly", "offsets", "order", "reads", "recipe", "results", "writes")
    _orders = itertools.count()

    def __init__(self, recipe: Recipe, reads: list[Contents], offsets: list[Any], is_building: bool) -> None:
        self.recipe = recipe
        self.reads = reads
        self.offsets = offsets
        self.is_building = is_building
        self.is_costly = recipe.multiplies  # it draws weights or multiplies, or it depends on a step that does
        self.order = next(self._orders)
        self.results: list[weakref.ref[Contents]] = []
        self.writes: Sequence[tuple[Contents, weakref.ref[Contents]]] = ()  # before and after
        self.draw: tuple[torch.Generator, Contents, weakref.ref[Contents]] | None = None  # with its two states

    def outputs(self) -> list[Contents]:
        references = [*self.results, *(after for _, after in self.writes)]
        return [contents for reference in references if (contents := reference())]


# These outlive a pass, since what was too large to compute stays unknown.
_PENDING: "weakref.WeakKeyDictionary[Storage, Contents]" = weakref.WeakKeyDictionary()
_IN_USE: "weakref.WeakValueDictionary[int, Contents]" = weakref.WeakValueDictionary()  # by id of a computed storage
_GIVEN_UP: "weakref.WeakSet[Storage]" = weakref.WeakSet()
_EXPORTED: "weakref.WeakSet[Storage]" = weakref.WeakSet()


def is_pending(tensor: torch.Tensor) -> bool:
    return tensor.is_meta or tensor.untyped_storage() in _PENDING


def is_shared(storage: Storage) -> bool:
    """Whether code outside torch, such as NumPy, can read and write this memory unseen."""
    return storage in _EXPORTED or (not storage.resizable() and storage not in storages.MAPPED)


def export(storage: Storage) -> None:
    before_write(storage)
    _EXPORTED.add(storage)


def before_write(storage: Storage | None) -> None:
    """Gives the steps that have yet to read this storage a copy of it."""
    if storage is not None and (contents := _IN_USE.pop(id(storage), None)):
        with torch_private.outside_the_pass():
            contents.storage = storage.clone()


def forget(storage: Storage) -> None:
    """This storage is about to be overwritten whole."""
    before_write(storage)
    _PENDING.pop(storage, None)


class Deferrals:
    """Puts off the operators of one pass, and computes what it turns out to need."""

    def __init__(self, budget: int) -> None:
        self.budget = budget
        self.is_building = False
        self.parameters: set[int] = set()  # ids of storages that nothing outside torch writes, wherever they lie
        self._states: dict[bytes, Contents] = {}

    def defer(
        self,
        recipe: Recipe,
        operands: Sequence[torch.Tensor],
        written: Sequence[torch.Tensor] = (),
        unread: Sequence[torch.Tensor] = (),
        generator: torch.Generator | None = None,
    ) -> list[torch.Tensor]:
        """Returns a blank tensor for each new result. `unread` are the operands whose elements it has no use for."""
        seen, reads, offsets = {}, [], []
        for tensor in unread:
            storage = tensor.untyped_storage()
            seen[id(storage)] = Contents(storage.nbytes())
        for tensor in operands:
            storage = tensor.untyped_storage()
            reads.append(seen.get(id(storage)) or seen.setdefault(id(storage), self._contents(storage, tensor.is_meta)))
            offsets.append(tensor.storage_offset())
        step = Step(recipe, reads, offsets, self.is_building)
        if generator:
            step.is_costly |= self.is_building
            self._defer_draw(step, generator)
        for contents in step.reads:
            contents.readers += 1
            if contents.step and contents.step.is_costly:
                step.is_costly = True
        if written:
            targets = {tensor.untyped_storage() for tensor in written if not tensor.is_meta}
            for storage in targets:
                before_write(storage)
            step.writes = [(seen[id(storage)], _await(storage, step)) for storage in targets]
        blanks = []
        for layout in recipe.results:
            if layout:
                blanks.append(storages.blank(layout))
                step.results.append(_await(blanks[-1].untyped_storage(), step))
        return blanks

    def _contents(self, storage: Storage, is_meta: bool) -> Contents:
        contents = _PENDING.get(storage) or _IN_USE.get(id(storage))
        if contents is not None:
            return contents
        if is_meta:
            return Contents(storage.nbytes(), is_meta=True)
        if id(storage) not in self.parameters and is_shared(storage):
            return Contents(storage.nbytes(), storage.clone())
        contents = _IN_USE[id(storage)] = Contents(storage.nbytes(), storage)
        return contents

    def _defer_draw(self, step: Step, generator: torch.Generator) -> None:
        """Leaves the generator in a state that is unique to this step, and so stands for the true one after it."""
        state = generator.get_state()
        before = self._states.get(_key(state)) or Contents(state.nbytes, state.clone().untyped_storage())
        after = Contents(state.nbytes)
        after.step = step
        step.reads.append(before)
        step.draw = (generator, before, weakref.ref(after))
        state.numpy()[1024:1028] = list(len(self._states).to_bytes(4, "little"))
        generator.set_state(state)
        self._states[_key(generator.get_state())] = after

    def is_ahead(self, generator: torch.Generator) -> bool:
        """Whether this generator has draws put off, which any further draw must wait for."""
        state = self._states.get(_key(generator.get_state())) if self._states else None
        return state is not None and state.step is not None

    def catch_up(self, generator: torch.Generator) -> None:
        """Before a real draw, puts the generator in its true state."""
        if self._states and (state := self._states.get(_key(generator.get_state()))):
            _compute([state], self.budget)
            with torch_private.outside_the_pass():
                generator.set_state(_bytes_of(state))

    def compute(self, tensors: Iterable[torch.Tensor]) -> None:
        """Gives these tensors their true elements. Raises TooLarge or NoWeights if that cannot be done."""
        if wanted := _awaited(tensors):
            _compute(wanted, self.budget)

    def compute_all(self) -> None:
        _compute(_kept(), self.budget)


def is_cheap(tensor: torch.Tensor) -> bool:
    """Whether this tensor can be had without weights or products."""
    contents = None if tensor.is_meta else _PENDING.get(tensor.untyped_storage())
    return bool(contents and contents.step and not contents.step.is_costly)


def _key(state: torch.Tensor) -> bytes:
    return state.numpy().tobytes()


def _bytes_of(contents: Contents) -> torch.Tensor:
    assert contents.storage is not None
    return storages.tensor_on(contents.storage, Layout((contents.storage.nbytes(),), (1,), torch.uint8))


def _await(storage: Storage, step: Step) -> "weakref.ref[Contents]":
    contents = _PENDING[storage] = Contents(storage.nbytes())
    contents.step, contents.home = step, weakref.ref(storage)
    return weakref.ref(contents)


def _awaited(tensors: Iterable[torch.Tensor]) -> list[Contents]:
    found = []
    for tensor in tensors:
        if tensor.is_meta:
            raise NoWeights
        if torch_private.has_storage(tensor) and (contents := _PENDING.get(tensor.untyped_storage())):
            found.append(contents)
    return found


def _steps_behind(wanted: list[Contents]) -> list[Step]:
    steps: set[Step] = set()
    while wanted:
        contents = wanted.pop()
        if contents.is_meta:
            raise NoWeights
        if contents.step and contents.step not in steps:
            steps.add(contents.step)
            wanted += contents.step.reads
    return sorted(steps, key=lambda step: step.order)


def _bytes_needed(steps: list[Step]) -> int:
    """A pass that needs some weights is taken to need them all, so that one that cannot finish fails at once."""
    needs_weights = any(step.is_costly for step in steps)
    last_use = {contents: step for step in steps for contents in step.reads}
    live = peak = 0
    held: set[Contents] = set()
    for step in steps:
        if not (needs_weights and step.is_building):
            held.update(step.outputs())
            live += sum(contents.nbytes for contents in step.outputs())
            peak = max(peak, live)
        live -= sum(contents.nbytes for contents in set(step.reads) if contents in held and last_use[contents] is step)
    return ACTIVATION_HEADROOM * peak + (pending_weight_bytes() if needs_weights else 0)


def pending_weight_bytes() -> int:
    return sum(contents.nbytes for contents in _kept() if contents.step and contents.step.is_building)


def _compute(wanted: list[Contents], budget: int) -> None:
    steps = _steps_behind(wanted.copy())
    if (needed := _bytes_needed(steps)) > budget:
        raise TooLarge(needed, for_values=True)
    steps.reverse()
    with torch_private.outside_the_pass():
        while steps:
            _run(steps.pop())  # each is dropped once it has run, and frees its operands


def _writable(contents: Contents, step: Step) -> Storage:
    if contents.storage is None:
        return Storage(contents.nbytes, device="cpu")
    return contents.storage if contents.readers == step.reads.count(contents) else contents.storage.clone()


def _run(step: Step) -> None:
    recipe = step.recipe
    own = {before: _writable(before, step) for before, _ in step.writes}

    def tensor(operand: Operand) -> torch.Tensor:
        contents = step.reads[operand.position]
        storage = own.get(contents, contents.storage)
        storage = _writable(contents, step) if storage is None else storage
        return storages.tensor_on(storage, operand.layout, step.offsets[operand.position])

    with ExitStack() as stack:
        stack.callback(torch.set_default_dtype, torch.get_default_dtype())
        torch.set_default_dtype(recipe.default_dtype)
        if recipe.autocast:
            stack.enter_context(torch.autocast(*recipe.autocast))
        if step.draw:
            generator, before, after = step.draw
            stack.callback(generator.set_state, generator.get_state())
            generator.set_state(_bytes_of(before))
        result = recipe.func(*substitute(recipe.args, tensor, Operand), **substitute(recipe.kwargs, tensor, Operand))
        if step.draw:
            _fulfil(after(), generator.get_state().untyped_storage())
    for before, after in step.writes:
        _fulfil(after(), own[before])
    new = [(layout, tensor) for layout, tensor in zip(recipe.results, tensors_in([result]), strict=True) if layout]
    for (layout, computed), reference in zip(new, step.results, strict=True):
        if computed.stride() != layout.strides or computed.storage_offset():
            computed = storages.blank(layout).copy_(computed)
        _fulfil(reference(), computed.untyped_storage())
    for contents in step.reads:
        contents.readers -= 1


def _fulfil(contents: Contents | None, storage: Storage) -> None:
    if contents is None:
        return
    contents.step, contents.storage = None, storage
    home = contents.home() if contents.home else None
    if home is not None and _PENDING.get(home) is contents:
        computed = _bytes_of(contents)[: home.nbytes()]
        contents.storage = home
        _bytes_of(contents)[: len(computed)] = computed
        del _PENDING[home]
        _IN_USE[id(home)] = contents


def settle(budget: int) -> None:
    """After a pass, computes each skipped tensor that something still holds, such as a cache."""
    try:
        # Collecting garbage takes as long as a small pass, so it is done only to save a larger computation.
        for free_some in (functools.partial(gc.collect, 1), gc.collect, _clear_caches):
            if _bytes_to_settle() > _WORTH_COLLECTING:
                free_some()
        for is_costly in (False, True):
            # What is too large for this machine, or cannot be computed at all, could not have been used either.
            with suppress(TooLarge, NoWeights, RuntimeError, IndexError):
                _compute([kept for kept in _kept() if kept.step and kept.step.is_costly == is_costly], budget)
    finally:
        _GIVEN_UP.update(_PENDING)  # after Ctrl-C too, or the next pass would write into tensors that are in use


def _kept() -> list[Contents]:
    return [contents for storage, contents in _PENDING.items() if storage not in _GIVEN_UP]


def _bytes_to_settle() -> int:
    try:
        return sum(contents.nbytes for step in _steps_behind(_kept()) for contents in step.outputs())
    except NoWeights:
        return 0


def _clear_caches() -> None:
    """An `lru_cache` on a method keeps the whole model. Emptying it is far cheaper than drawing those weights."""
    cache_type = type(functools.cache(int))
    for cache in [item for item in gc.get_objects() if type(item) is cache_type and item.cache_info().currsize]:
        tensors = containers.find_tensors(gc.get_referents(cache), within_modules=True)
        if any(torch_private.storage_of(tensor) in _PENDING for tensor in tensors if torch_private.has_storage(tensor)):
            cache.cache_clear()
    gc.collect()
