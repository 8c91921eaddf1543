"""Finds the state dict for a model among all that a checkpoint holds."""

import shlex
from collections import Counter, OrderedDict
from collections.abc import Collection, Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple

from dl_depth.features.checkpoints.files.reading import damaged, read_contents
from dl_depth.features.checkpoints.files.stored import Foreign, StoredTensor, make_entry
from dl_depth.features.checkpoints.keys import Shapes, starts_of
from dl_depth.features.checkpoints.references import is_averaged, split_choice
from dl_depth.support.errors import DlDepthError, listed

_USUAL_KEYS = ("state_dict", "model_state_dict", "model", "module", "net")
_DEEPEST = 4  # containers around a state dict
_MOST_LISTED = 16  # a longer list is a history, and no tuple of a model and its optimizer
_COUNTERS = ("n_averaged", "initted", "step")  # that a wrapper for averaging keeps beside the weights
_REMEDY = "Save the weights with torch.save(model.state_dict(), FILE)."


class Saved(NamedTuple):
    """The state dict that was chosen from a checkpoint."""

    state: dict[str, Any]
    versions: dict[str, Any] | None  # its `_metadata`: the version of each module, by its path
    loading: str  # Python with which a user gets it
    prefix: str | None = None  # that was taken off every key
    is_part: bool = False  # keys without that prefix were left out
    beside: tuple[str, ...] = ()  # what else the user could choose


class _Candidate(NamedTuple):
    """A dict of tensors somewhere in a checkpoint."""

    steps: tuple[str, ...]  # the keys that lead to it
    access: str  # those as Python, such as `['model']`
    entries: dict[Any, Any]

    @property
    def name(self) -> str:
        """What the user writes after `#` to choose it."""
        return ".".join(self.steps)


class CheckpointFile:
    """A checkpoint that has been opened. Which of its state dicts is meant may depend on the model."""

    def __init__(self, reference: str | Path) -> None:
        """Opens `FILE` or `FILE#KEY`. Raises if it cannot be read, or holds no state dict."""
        self._file, self._choice = split_choice(reference)
        self._contents = read_contents(Path(self._file).expanduser())
        self._candidates = list(_find_candidates(self._contents.root, (), "", set()))
        if not self._candidates:
            raise self._no_state_dict()

    def state_for(self, wanted: Shapes) -> Saved:
        """Returns the state dict that the user chose, or else the one for a model with these keys and shapes.

        Plain weights are preferred to averaged ones. A prefix that the model's keys lack is taken off.
        """
        fits = {candidate.name: _fit(candidate.entries, wanted) for candidate in self._candidates}
        if self._choice is None:
            chosen = self._likeliest(fits)
            part = _plain_part(chosen.entries, wanted)
        else:
            chosen, part = self._named(self._choice)
        keys = [key for key in chosen.entries if key.startswith(part)]
        prefix = part + _shared_prefix([key[len(part) :] for key in keys], wanted)
        try:
            state = {key[len(prefix) :]: make_entry(chosen.entries[key]) for key in keys}
            versions = _versions(chosen.entries, prefix)
        except Exception as error:
            raise damaged(self._file) from error
        loading = self._contents.loading + chosen.access
        if self._contents.runs_code:
            loading += "  # runs its code, so trust it first"
        beside = () if self._choice else self._beside(chosen, part, fits, wanted)
        return Saved(state, versions, loading, prefix or None, len(keys) < len(chosen.entries), beside)

    def notes(self) -> list[str]:
        """Returns a sentence on any averaged weights in the file that are no state dict, and so cannot be chosen."""
        root = self._contents.root
        if not isinstance(root, dict):
            return []
        readable = {candidate.steps[0] for candidate in self._candidates if candidate.steps}
        names = [str(key) for key, item in root.items() if is_averaged(str(key)) and _may_hold_weights(item)]
        if names := [name for name in names if name not in readable]:
            return [f"The file also holds {listed(names)}, perhaps averaged weights, but not as a state dict."]
        return []

    def _likeliest(self, fits: dict[str, int]) -> _Candidate:
        """Returns the state dict that is meant where the user named none. Raises if several are as likely."""
        candidates = [candidate for candidate in self._candidates if fits[candidate.name]]
        if not candidates:  # tensors at the top are then things such as the best accuracy
            candidates = [candidate for candidate in self._candidates if candidate.steps] or self._candidates
        usual = [candidate for candidate in candidates if all(step in _USUAL_KEYS for step in candidate.steps)]
        if usual:
            return min(usual, key=lambda candidate: list(map(_USUAL_KEYS.index, candidate.steps)))
        best_fit = max(fits[candidate.name] for candidate in candidates)
        best = [candidate for candidate in candidates if fits[candidate.name] == best_fit]
        plain = [candidate for candidate in best if not is_averaged(candidate.name)] or best
        if len(plain) > 1:
            names = listed(candidate.name for candidate in best)
            raise DlDepthError(f"{self._file} holds state dicts under {names}. {self._how_to_choose(plain[0].name)}")
        return plain[0]

    def _named(self, choice: str) -> tuple[_Candidate, str]:
        """Returns the state dict that the user named, and the start of its keys if only a part of it was named."""
        for candidate in self._candidates:
            if candidate.name == choice:
                return candidate, ""
        inside = [candidate for candidate in self._candidates if candidate.name.startswith(f"{choice}.")]
        if len(inside) == 1:
            return inside[0], ""
        for candidate in self._candidates:
            start = f"{candidate.name}.".lstrip(".")
            part = f"{choice.removeprefix(start).rstrip('.')}."
            if choice.startswith(start) and any(key.startswith(part) for key in candidate.entries):
                return candidate, part
        names = [candidate.name for candidate in inside or self._candidates if candidate.steps]
        if not names:
            raise DlDepthError(f"{self._file} holds one state dict, and nothing under {choice}. Leave out #{choice}.")
        raise DlDepthError(
            f"{self._file} has no state dict under {choice}, but under {listed(names)}. {self._how_to_choose(names[0])}"
        )

    def _beside(self, chosen: _Candidate, part: str, fits: dict[str, int], wanted: Shapes) -> tuple[str, ...]:
        """Returns the names of the other weights that are averaged, or that suit the model as well."""
        names = []
        for candidate in self._candidates:
            suits = fits[candidate.name] >= max(fits[chosen.name], 1)
            if candidate is not chosen and candidate.steps and (suits or is_averaged(candidate.name)):
                names.append(candidate.name)
        for start in _parts(chosen.entries, wanted):
            if start != part:
                names.append(".".join([*chosen.steps, start[:-1]]))
        return tuple(names)

    def _how_to_choose(self, name: str) -> str:
        return f"Choose one, as in {shlex.quote(f'{self._file}#{name}')}"

    def _no_state_dict(self) -> DlDepthError:
        root = self._contents.root
        inner = root.values() if isinstance(root, dict) else ()
        if any(map(_is_module, (root, *inner))):
            return DlDepthError(f"{self._file} holds a whole pickled model, which only its code can open. {_REMEDY}")
        if isinstance(root, dict) and "param_groups" in root:
            return DlDepthError(f"{self._file} holds an optimizer's state. Pass the file that has the model's weights.")
        if self._contents.runs_code:
            return DlDepthError(f"{self._file} holds more than tensors, and no state dict. {_REMEDY}")
        return DlDepthError(f"{self._file} holds no state dict, which is a dict of tensors by name. {_REMEDY}")


def _find_candidates(item: Any, steps: tuple[str, ...], access: str, seen: set[int]) -> Iterator[_Candidate]:
    """Yields each dict of named tensors in an item. `seen` has the containers around it."""
    if len(steps) > _DEEPEST or id(item) in seen or _is_module(item):
        return
    children: list[tuple[Any, str, Any]] = []
    if isinstance(item, Foreign) and not item and isinstance(item.attributes, dict):
        named = {name: child for name, child in item.attributes.items() if str(name).isidentifier()}
        children = [(name, f".{name}", child) for name, child in named.items()]
    elif isinstance(item, dict) and "param_groups" not in item:
        if all(type(key) is str for key in item) and any(isinstance(child, StoredTensor) for child in item.values()):
            yield _Candidate(steps, access, item)
        children = [(key, f"[{key!r}]", child) for key, child in item.items() if type(key) in (str, int)]
    elif isinstance(item, list | tuple) and len(item) <= _MOST_LISTED:
        children = [(index, f"[{index}]", child) for index, child in enumerate(item)]
    for key, step, child in children:
        if isinstance(child, dict | list | tuple) and not str(key).endswith("_extra_state"):
            yield from _find_candidates(child, (*steps, str(key)), access + step, seen | {id(item)})


def _may_hold_weights(item: Any) -> bool:
    """Returns whether an item is a pickled module, or a list of tensors, or has one of those directly in it."""
    if isinstance(item, Foreign) and isinstance(item.attributes, dict) and not _is_module(item):
        item = item.attributes
    inner = item.values() if isinstance(item, dict) else ()
    for part in (item, *inner):
        if _is_module(part) or (isinstance(part, list) and part and isinstance(part[0], StoredTensor)):
            return True
    return False


def _is_module(item: Any) -> bool:
    """Returns whether an item stands for a pickled `nn.Module`."""
    return isinstance(item, Foreign) and isinstance(item.attributes, dict) and "_parameters" in item.attributes


def _fit(entries: dict[str, Any], wanted: Shapes) -> int:
    """Scores how well saved entries suit a model, under their best prefix: by names, and twice with their shapes."""
    scores: Counter[str] = Counter()
    for key, item in entries.items():
        for start in starts_of(key):
            name = key[len(start) :]
            if name in wanted:
                scores[start] += 2 if getattr(item, "shape", None) in (wanted[name], tuple(wanted[name])) else 1
    return max(scores.values(), default=0)


def _shared_prefix(keys: list[str], wanted: Collection[str]) -> str:
    """Returns the prefix that a wrapper such as DistributedDataParallel has put on every key, or "" if none has."""
    matches = {}
    for prefix in starts_of(keys[0]):
        if all(key.startswith(prefix) for key in keys):
            matches[prefix] = sum(key[len(prefix) :] in wanted for key in keys)
    return max(matches, key=lambda prefix: matches[prefix])


def _parts(keys: Collection[str], wanted: Collection[str]) -> list[str]:
    """Returns the prefixes under which a state dict holds the model among other things, as `model.` and `ema.`."""
    matches = Counter(start for key in keys for start in starts_of(key) if key[len(start) :] in wanted)
    most = max(matches.values(), default=0)
    if 2 * most < len(wanted):
        return []
    starts = [start for start, count in matches.items() if start and count == most]
    return [start for start in starts if not all(key.startswith(start) for key in keys)]


def _plain_part(keys: Collection[str], wanted: Collection[str]) -> str:
    """Returns the prefix of the model's weights if all else in the state dict is for averaging them, or else ""."""
    plain = [start for start in _parts(keys, wanted) if not is_averaged(start)]
    if len(plain) != 1:
        return ""
    others = (key for key in keys if not key.startswith(plain[0]))
    if all(key in _COUNTERS or is_averaged(key.partition(".")[0]) for key in others):
        return plain[0]
    return ""


def _versions(entries: dict[str, Any], prefix: str) -> dict[str, Any] | None:
    """Returns the `_metadata` that `state_dict()` attaches, for the modules under a prefix, or None if it is gone."""
    attributes: Any = None
    if isinstance(entries, Foreign):
        attributes = entries.attributes
    elif isinstance(entries, OrderedDict):
        attributes = vars(entries)
    metadata = attributes.get("_metadata") if isinstance(attributes, dict) else None
    if not isinstance(metadata, Mapping):
        return None
    # As in torch, paths without the prefix stay, since keys that were given it in place leave the paths as they were.
    return {f"{path}.".removeprefix(prefix)[:-1]: make_entry(entry) for path, entry in metadata.items()}
