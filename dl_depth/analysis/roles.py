"""Costs by role: the same part of every repeat of a block, such as all the MLPs of a transformer."""

import re
from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import replace
from typing import Protocol, TypeVar

from dl_depth.analysis.bottlenecks import LayerCost
from dl_depth.analysis.layers import Layer

_IN_A_BLOCK = re.compile(r"((?:.*?\.)??)([0-9]+)(\.[^.]+|$)")
_FEWEST_REPEATS = 3


class _Named(Protocol):
    @property
    def name(self) -> str: ...


Row = TypeVar("Row", bound=_Named)


def role_costs(layers: list[Layer], containers: dict[str, str]) -> list[LayerCost]:
    """Dearest first. Empty unless equal blocks hold most of the MACs, since only then do single layers mislead."""
    blocks: dict[tuple[str, str], list[Layer]] = defaultdict(list)
    parts = {}
    for layer in layers:
        found = _IN_A_BLOCK.match(layer.module)
        if found and (found[1] + found[2]) in containers:
            blocks[found[1], found[2]].append(layer)
            parts[layer.name] = (found[1], found[0], f"{found[1]}*{found[3]}")
    kinds = Counter((stack, sum(x.params for x in own), sum(x.macs for x in own)) for (stack, _), own in blocks.items())
    repeated = {kind: count for kind, count in kinds.items() if count >= _FEWEST_REPEATS}
    if 2 * sum(macs * count for (_, _, macs), count in repeated.items()) <= sum(layer.macs for layer in layers):
        return []
    stacks = {stack for stack, _, _ in repeated}
    roles: dict[str, dict[str, list[Layer]]] = defaultdict(lambda: defaultdict(list))
    for layer in layers:
        stack, module, role = parts.get(layer.name, (None, "", ""))
        module, role = (module, role) if stack in stacks else (layer.module or layer.label,) * 2
        roles[role][module].append(layer)
    costs = []
    for role, by_module in roles.items():
        own, first = [layer for group in by_module.values() for layer in group], next(iter(by_module))
        costs.append(
            LayerCost(
                module=role,
                name=f"{role} x{len(by_module)}" if len(by_module) > 1 else first,
                type=containers.get(first, own[0].type),
                params=sum(layer.params for layer in own),
                macs=sum(layer.macs for layer in own),
                activation_bytes=max(layer.output_bytes for layer in own),
            )
        )
    return sorted((cost for cost in costs if cost.macs or cost.params), key=lambda cost: (-cost.macs, -cost.params))


def folded_blocks(blocks: list[LayerCost]) -> list[LayerCost]:
    """The equal blocks of each stack as one, with their costs added up."""
    alike: dict[tuple[str, int, int], list[LayerCost]] = defaultdict(list)
    for block in blocks:
        alike[re.sub(r"[0-9]+$", "*", block.module), block.params, block.macs].append(block)
    return [
        replace(
            own[0],
            module=stack,
            name=f"{stack} x{len(own)}",
            params=params * len(own),
            macs=macs * len(own),
            activation_bytes=max(block.activation_bytes for block in own),
        )
        if len(own) > 1
        else own[0]
        for (stack, params, macs), own in alike.items()
    ]


def by_repeats(rows: Sequence[Row], roles: Sequence[LayerCost]) -> dict[str, list[Row]]:
    """Rows by name, with those of each stack that has roles under one, such as `layers.*.mlp.up x32`."""
    stacks = {role.module.partition("*")[0] for role in roles if "*" in role.module}
    groups: dict[str, list[Row]] = defaultdict(list)
    for row in rows:
        found = re.match(r"((?:.*?\.)??)[0-9]+(?=[.:#]|$)", row.name)
        groups[f"{found[1]}*{row.name[found.end() :]}" if found and found[1] in stacks else row.name].append(row)
    counts = {name: len({row.name for row in own}) for name, own in groups.items()}
    return {f"{name} x{counts[name]}" if counts[name] > 1 else own[0].name: own for name, own in groups.items()}
