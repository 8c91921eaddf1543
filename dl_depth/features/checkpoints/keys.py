"""How the keys of a checkpoint differ from a model's."""

import re
from bisect import bisect
from collections.abc import Iterable, Mapping
from itertools import accumulate

from dl_depth.engine.graph.module_paths import ancestors, outermost_outside
from dl_depth.support.records import Record, grouped

Shapes = Mapping[str, list[int]]
_Contents = tuple[tuple[str, tuple[int, ...]], ...]  # the name and shape of each of a module's own tensors
_NUMBER = re.compile("[0-9]+")
_WORD = re.compile("[0-9]+|[^0-9._]+")
_WRAPPERS = ("_orig_mod", "module", "_checkpoint_wrapped_module", "_fsdp_wrapped_module")  # as torch names their child


class Resized(Record, frozen=True):
    key: str
    saved: list[int]
    wanted: list[int]


class Keys(Record, frozen=True):
    """`renamed` maps the start of saved keys to the model's. Those keys are neither missing nor unexpected."""

    missing: list[str] = []
    unexpected: list[str] = []
    resized: list[Resized] = []
    renamed: dict[str, str] = {}
    modules: list[str] = []  # the largest that are missing or unexpected as a whole
    ambiguous: list[str] = []  # saved keys that do not load, yet have a shape that the model lacks: perhaps renamed

    @property
    def count(self) -> int:
        """The number of differences, which is 0 if the checkpoint loads."""
        return len(self.missing) + len(self.unexpected) + len(self.resized) + len(self.renamed)


def owner(key: str) -> str:
    """Returns the path of the module that holds this key."""
    return key.rpartition(".")[0]


def compare_keys(saved: Shapes, wanted: Shapes, moved: Mapping[str, str] | None = None) -> Keys:
    """Returns how the saved keys and shapes differ from the wanted ones.

    `moved` maps saved keys to the model's, where the caller knows them. Without it, keys are paired by their names.
    A saved key that it leaves out keeps its name, unless another key has moved there.

    >>> compare_keys({"a.0.weight": [2], "a.1.weight": [3]}, {"b.0.weight": [2], "b.1.weight": [3]}).renamed
    {'a.': 'b.'}
    >>> compare_keys({"0.weight": [2], "1.weight": [2]}, {"1.weight": [2]}, {"0.weight": "1.weight"}).unexpected
    ['1.weight']
    """
    if moved is None:
        moved = pair_by_names(saved, wanted)
    moved = {key: moved[key] for key in saved if key in moved and moved[key] in wanted}
    sources = {key: key for key in saved if key in wanted and key not in moved}  # the saved key for each wanted one
    sources |= {target: key for key, target in moved.items()}
    used = {*sources.values(), *moved}
    missing = [key for key in wanted if key not in sources]
    unexpected = [key for key in saved if key not in used]
    resized = [
        Resized(key, saved[sources[key]], shape)
        for key, shape in wanted.items()
        if key in sources and saved[sources[key]] != shape
    ]
    shared = _modules_of(saved) & _modules_of(wanted)
    shared |= _modules_of([*used, *sources]) | {""}
    modules = dict.fromkeys(outermost_outside(owner(key), shared) for key in missing + unexpected)
    renamed = as_prefixes({key: target for key, target in moved.items() if key != target}, saved)
    # When the numbers in a Sequential shift, some layers are missing, and others seem resized.
    misplaced = [entry.key for entry in resized if sources[entry.key] == entry.key] if missing or unexpected else []
    lacking_shapes = {squeezed(wanted[key]) for key in missing + misplaced if wanted[key]}
    ambiguous = [key for key in unexpected + misplaced if saved[key] and squeezed(saved[key]) in lacking_shapes]
    return Keys(missing, unexpected, resized, renamed, list(filter(None, modules)), ambiguous)


def _modules_of(keys: Iterable[str]) -> set[str]:
    """Returns every module that holds one of these keys, at any depth."""
    return {path for module in set(map(owner, keys)) for path in ancestors(module)}


def pair_by_names(saved: Shapes, wanted: Shapes) -> dict[str, str]:
    """Returns the model's key for each saved key that was renamed, where names and shapes leave no doubt.

    >>> pair_by_names({"fc.weight": [2, 4]}, {"head.weight": [2, 4]})
    {'fc.weight': 'head.weight'}
    """
    gone = {key: shape for key, shape in saved.items() if key not in wanted}
    new = {key: shape for key, shape in wanted.items() if key not in saved}
    moved = pair_through_wrappers(gone, new)
    taken = set(moved.values())
    moved |= _paired_modules(
        {key: shape for key, shape in saved.items() if key not in moved},
        {key: shape for key, shape in wanted.items() if key not in taken},
    )
    moved |= _paired_within_modules(gone, new, moved)
    return {key: moved[key] for key in gone if key in moved}


def pair_through_wrappers(gone: Iterable[str], new: Iterable[str]) -> dict[str, str]:
    """Pairs the keys that differ only by the wrappers around their modules, or by the kind of their weight norm.

    >>> pair_through_wrappers(["encoder._orig_mod.weight"], ["encoder.weight"])
    {'encoder._orig_mod.weight': 'encoder.weight'}
    """

    def unwrapped(key: str) -> tuple[str, ...]:
        key = re.sub(
            r"parametrizations\.(\w+)\.original([01])$", lambda found: f"{found[1]}_{'gv'[int(found[2])]}", key
        )
        return tuple(part for part in key.split(".") if part not in _WRAPPERS)

    old_keys, new_keys = grouped(gone, unwrapped), grouped(new, unwrapped)
    return {keys[0]: new_keys[name][0] for name, keys in old_keys.items() if len(keys) == len(new_keys[name]) == 1}


def squeezed(shape: list[int]) -> tuple[int, ...]:
    """Returns a shape without its axes of size 1."""
    return tuple(size for size in shape if size != 1)


def _paired_modules(saved: Shapes, wanted: Shapes) -> dict[str, str]:
    """Returns the new key for each key of a module that was renamed, where shapes and names leave no doubt.

    Order settles nothing: safetensors sorts its keys, and a constructor may declare its layers in any order.
    """
    before, after = _by_contents(saved), _by_contents(wanted)
    old_order, new_order = ({owner(key): place for place, key in enumerate(keys)} for keys in (saved, wanted))
    pairs = {}
    for contents, old_modules in before.items():
        kept = set(old_modules) & set(after[contents])
        gone = [module for module in old_modules if module not in kept]
        new = [module for module in after[contents] if module not in kept]
        # A name that stands for other tensors on the other side was resized, or has moved along a Sequential.
        if not gone or any(module in new_order for module in gone) or any(module in old_order for module in new):
            continue
        modules = _paired_by_name(gone, new)
        if _may_have_shifted(modules, sorted(kept), old_order, new_order):
            continue
        for old, renamed in modules.items():
            for name, _ in contents:
                pairs[f"{old}.{name}".lstrip(".")] = f"{renamed}.{name}".lstrip(".")
    return pairs


def _by_contents(shapes: Shapes) -> dict[_Contents, list[str]]:
    """Groups modules by the names and shapes of their own tensors."""
    keys_by_module = grouped(shapes, owner)

    def contents(module: str) -> _Contents:
        return tuple(sorted((key.rpartition(".")[2], tuple(shapes[key])) for key in keys_by_module[module]))

    return grouped(keys_by_module, contents)


def _paired_by_name(old: list[str], new: list[str]) -> dict[str, str]:
    """Pairs modules of equal shapes if what tells them apart is the same on both sides, and otherwise pairs none.

    >>> _paired_by_name(["h.0.attn.q", "h.0.attn.k"], ["layers.0.k_proj", "layers.0.q_proj"])
    {'h.0.attn.q': 'layers.0.q_proj', 'h.0.attn.k': 'layers.0.k_proj'}
    >>> _paired_by_name(["query", "key"], ["q_proj", "k_proj"])
    {}
    """
    if len(old) != len(new):
        return {}
    old_by_mark, new_by_mark = _by_distinguishing_words(old), _by_distinguishing_words(new)
    if len(old_by_mark) != len(old) or old_by_mark.keys() != new_by_mark.keys():
        return {}
    return {module: new_by_mark[mark] for mark, module in old_by_mark.items()}


def _may_have_shifted(
    pairs: dict[str, str], kept: list[str], old_order: dict[str, int], new_order: dict[str, int]
) -> bool:
    """Returns whether a module of the same shapes that kept its name may be another layer now.

    That is so when `1, 2` become `2, 3`, and when `first, second` become `stem, first`.
    """
    kept_patterns = {_NUMBER.sub("#", module) for module in kept}
    siblings = {
        parent: _Siblings([(old_order[module], new_order[module]) for module in modules])
        for parent, modules in grouped(kept, owner).items()
    }
    for old, new in pairs.items():
        is_renumbered = _NUMBER.findall(old) != _NUMBER.findall(new)
        if is_renumbered and any(_NUMBER.sub("#", module) in kept_patterns for module in (old, new)):
            return True
        for parent in (owner(old), owner(new)):
            if parent in siblings and siblings[parent].is_overtaken(old_order[old], new_order[new]):
                return True
    return False


class _Siblings:
    """The places, before and after a change, of the modules of one parent that kept their names."""

    def __init__(self, places: list[tuple[int, int]]) -> None:
        places = sorted(places)
        new_places = [new for _, new in places]
        self._old_places = [old for old, _ in places]
        self._latest_up_to = list(accumulate(new_places, max))
        self._earliest_from = list(accumulate(reversed(new_places), min))[::-1]

    def is_overtaken(self, old_place: int, new_place: int) -> bool:
        """Returns whether a module that moved between these places has passed any of them."""
        before = bisect(self._old_places, old_place)
        if before and self._latest_up_to[before - 1] > new_place:
            return True
        return before < len(self._old_places) and self._earliest_from[before] < new_place


def _by_distinguishing_words(modules: list[str]) -> dict[tuple[str, ...], str]:
    """Keys each module by its words and numbers, less the start, the end and the words that they all share."""
    names = [_WORD.findall(module) for module in modules]
    start = _shared_start(names)
    names = [words[start:] for words in names]
    end = _shared_start([words[::-1] for words in names])
    names = [words[: len(words) - end] for words in names]
    shared = {word for word in set.intersection(*map(set, names)) if not word.isdigit()}
    marks = [tuple(word for word in words if word not in shared) for words in names]
    return dict(zip(marks, modules, strict=True))


def _shared_start(names: list[list[str]]) -> int:
    """Returns how many words all the names begin with."""
    columns = list(zip(*names, strict=False))
    return next((place for place, words in enumerate(columns) if len(set(words)) > 1), len(columns))


def _paired_within_modules(gone: Shapes, new: Shapes, paired: dict[str, str]) -> dict[str, str]:
    """Returns the new key for each renamed tensor of a module, if their shapes pair them all off.

    One that is left over shows that they mean something else, as `weight_v` does beside `weight_g`.
    """
    taken = set(paired.values())
    new_by_module = grouped((key for key in new if key not in taken), owner)
    pairs = {}
    for module, old_keys in grouped((key for key in gone if key not in paired), owner).items():
        old_by_shape = {tuple(gone[key]): key for key in old_keys}
        new_by_shape = {tuple(new[key]): key for key in new_by_module[module]}
        are_distinct = len(old_keys) == len(old_by_shape) == len(new_by_module[module])
        if are_distinct and old_by_shape.keys() == new_by_shape.keys():
            pairs.update({key: new_by_shape[shape] for shape, key in old_by_shape.items()})
    return {key: target for key, target in pairs.items() if _form_of(key) == _form_of(target)}


def _form_of(key: str) -> list[str]:
    """Returns the words in a tensor's name that say in what form it holds its quantity.

    >>> _form_of("policy.log_std"), _form_of("policy.std"), _form_of("norm.gamma")
    (['log', 'std'], ['std'], [])
    """
    return re.findall(
        "log|exp|inv|raw|sqrt|softplus|unconstrained|rho|std|var|precision", key.rpartition(".")[2].lower()
    )


def as_prefixes(moved: Mapping[str, str], saved: Iterable[str]) -> dict[str, str]:
    """Returns a renaming as the fewest rules: starts that suit every saved key that has them, or else whole keys.

    >>> as_prefixes({"a.x.w": "b.x.w", "a.y.w": "b.y.w", "c.w": "c.weight"}, ["a.x.w", "a.y.w", "c.w"])
    {'a.': 'b.', 'c.w': 'c.weight'}
    """
    new_starts: dict[str, str | None] = {}  # None where the keys with that start disagree
    for key in saved:
        target = moved.get(key, key)
        for start in starts_of(key):
            tail = key[len(start) :]
            new_start = target.removesuffix(tail) if f".{target}".endswith(f".{tail}") else None
            if new_starts.setdefault(start, new_start) != new_start:
                new_starts[start] = None
    rules = {}
    for key, target in moved.items():
        for start in starts_of(key):
            if (new_start := new_starts[start]) is not None:
                rules[start] = new_start
                break
        else:
            rules[key] = target
    return rules


def rename(key: str, rules: Mapping[str, str]) -> str:
    """Returns a key as the rules from `as_prefixes` rename it."""
    start = next((start for start in (*starts_of(key), key) if start in rules), "")
    return rules.get(start, "") + key[len(start) :]


def starts_of(key: str) -> list[str]:
    """Returns each start of a key that ends in a dot, shortest first, after the empty one."""
    return ["", *accumulate(part + "." for part in key.split(".")[:-1])]
