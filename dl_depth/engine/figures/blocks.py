"""The stages and blocks of a model, found once, so that every table, diagram and pattern means the same by them.

A *block* is an outermost module that joins branches itself, that is numbered and has several weight layers, or that
holds no such module. But a module that strings such modules together is a *stage*, as is all around a block, unless
it joins branches too and is numbered.
A *stack* is the blocks of one stage whose names differ only in a last number, and is written `layers.*`.
"""

import itertools
import re
from collections import Counter, defaultdict
from collections.abc import Hashable, Iterable, Mapping, Sequence
from operator import attrgetter

from dl_depth.engine.figures.layers import Layer
from dl_depth.engine.graph.module_paths import ancestors, is_within
from dl_depth.support.records import Record, grouped

FEWEST_REPEATS = 3
_MOST_LISTED = 4  # numbers or ranges in a label
_LISTS = ("Sequential", "ModuleList", "ModuleDict")


class Block(Record, frozen=True):
    stack: str | None  # None unless it is numbered
    like: str  # the first block of its stack that has the same layers, which may be itself


class Blocks(Record, frozen=True):
    stages: list[str] = []  # the model itself is not listed
    blocks: dict[str, Block] = {}  # by path, in the order in which they first run

    def holding(self, name: str) -> str | None:
        """The block of this module or layer."""
        return next((path for path in ancestors(re.split("[:#]", name)[0]) if path in self.blocks), None)

    def unit_of(self, path: str) -> str:
        """The numbered block around this path or, outside blocks, the numbered layer. Otherwise the model itself."""
        block = self.holding(path)
        if block is not None and self.blocks[block].stack:
            return block
        return next((outer for outer in ancestors(path)[::-1] if _is_numbered(outer) and outer not in self.stages), "")

    def in_stages(self, sizes: Mapping[str, object]) -> dict[str, list[str]]:
        """Stages that do not overlap, each with its two or more blocks. `sizes` has that of each block's map.

        Blocks belong to the outermost of several numbered stages, or else to their list. Where such a list changes
        its map's size, as MobileNet's does, each stretch of one size is a stage, named like `features.7-13`.
        """
        stacks = Counter(filter(None, map(_stack_of, self.stages)))

        def stage_around(block: str) -> str:
            around = ancestors(block)[1:]
            return next((path for path in reversed(around) if stacks[_stack_of(path) or ""] > 1), around[0])

        found = {}
        for stage, paths in grouped(self.blocks, stage_around).items():
            is_whole = stage and sum(is_within(path, stage) for path in self.blocks) == len(paths)
            if is_whole and (stacks[_stack_of(stage) or ""] > 1 or len({str(sizes[path]) for path in paths}) == 1):
                found[stage] = paths
                continue
            for _, same in itertools.groupby(filter(_is_numbered, paths), sizes.__getitem__):
                run = list(same)
                found[spanning(run)] = run
        return {name: paths for name, paths in found.items() if len(paths) > 1}

    def repeats(self) -> Counter[str]:
        """How often each distinct block stands, by the path of its first."""
        return Counter(block.like for block in self.blocks.values())

    def folded(self, costs: Mapping[str, Hashable], stacks: Iterable[str]) -> dict[str, list[str]]:
        """Returns the names in `costs`, in groups of counterparts that cost the same, under a label for each group.

        That is `layers.*.mlp x12` if all the counterparts are equal, and otherwise as in `layers.2,5,8.attn x3`.
        """
        groups = {}
        for role, counterparts in grouped(costs, lambda name: self.starred(name, stacks)).items():
            for names in grouped(counterparts, costs.__getitem__).values():
                if len(names) == 1:
                    groups[names[0]] = names
                elif len(names) == len(counterparts):
                    groups[f"{role} x{len(names)}"] = names
                else:
                    before, _, after = role.partition("*")
                    numbers = [int(name.removeprefix(before).removesuffix(after)) for name in names]
                    groups[f"{before}{_listed_numbers(numbers)}{after} x{len(names)}"] = names
        return groups

    def starred(self, name: str, stacks: Iterable[str]) -> str:
        """The name that a layer shares with its counterparts, as `layers.*.mlp.up`, if it is in one of these stacks."""
        path = self.holding(name)
        stack = self.blocks[path].stack if path else None
        return stack + name[len(path) :] if path and stack and stack in stacks else name


def signature(layers: Sequence[Layer]) -> tuple[object, ...]:
    """Equal for blocks that repeat one another."""
    return tuple([(it.type, it.params, it.macs, *(it.output_shape or ()), it.length) for it in layers])


def _is_numbered(path: str) -> bool:
    return path.rpartition(".")[2].isdigit()


def spanning(names: Sequence[str]) -> str:
    """One name for several that differ only in their numbers.

    >>> spanning(["layer2.1.conv1", "layer2.1.conv2", "layer2.3.conv1"])
    'layer2.1-3.conv1-2'
    """
    columns = zip(*(re.split("([0-9]+)", name) for name in names), strict=True)
    return "".join(own[0] if len(set(own)) == 1 else f"{min(own, key=int)}-{max(own, key=int)}" for own in columns)


def _listed_numbers(numbers: Iterable[int]) -> str:
    """Returns the numbers in order, with runs as ranges, and without the middle of a long list.

    >>> _listed_numbers([0, 1, 2, 5]), _listed_numbers(range(0, 48, 2))
    ('0-2,5', '0,2,..,46')
    """
    runs: list[list[int]] = []
    for number in sorted(numbers):
        if runs and runs[-1][-1] + 1 == number:
            runs[-1].append(number)
        else:
            runs.append([number])
    parts = [f"{run[0]}-{run[-1]}" if len(run) > 1 else str(run[0]) for run in runs]
    if len(parts) > _MOST_LISTED:
        parts = [*parts[:2], "..", parts[-1]]
    return ",".join(parts)


def _stack_of(path: str) -> str | None:
    return re.sub("[0-9]+$", "*", path) if path[-1:].isdigit() else None


def find_blocks(layers: Sequence[Layer], containers: Mapping[str, str], merging: Iterable[str]) -> Blocks:
    """`containers` has the class of each module that holds others, and `merging` the modules that join branches."""
    joining = set(merging) & containers.keys() - {""}
    products = Counter(path for it in layers if it.macs and it.params for path in ancestors(it.module))
    units = joining | {path for path in containers if _is_numbered(path) and products[path] > 1}
    holders = {outer for path in units for outer in ancestors(path)[1:]}
    alike = Counter((_stack_of(path), containers[path]) for path in joining)
    strings = {outer for (stack, _), count in alike.items() if stack and count > 1 for outer in ancestors(stack)[1:]}
    stage_classes = {containers.get(path) for path in strings} - set(_LISTS)
    with_layers = {layer.holder for layer in layers if layer.params}
    lists = {path for path in holders - with_layers if containers.get(path) in _LISTS}
    repeated = {path for path in joining if _is_numbered(path) or alike[_stack_of(path) or "", containers[path]] > 1}
    joining -= strings - repeated
    units -= (strings | lists | {path for path in holders if containers.get(path) in stage_classes}) - joining
    members: dict[str, list[Layer]] = defaultdict(list)
    for module, own in grouped(layers, attrgetter("module")).items():
        inward = reversed(ancestors(module)[:-1])
        members[next((path for path in inward if path in units or path not in holders), "")] += own
    firsts: dict[object, str] = {}
    blocks = {
        path: Block(_stack_of(path), firsts.setdefault((_stack_of(path) or path, signature(own)), path))
        for path, own in members.items()
        if path and path in containers and any(layer.params or layer.macs for layer in own)
    }
    return Blocks(list(dict.fromkeys(outer for path in blocks for outer in ancestors(path)[-2:0:-1])), blocks)
