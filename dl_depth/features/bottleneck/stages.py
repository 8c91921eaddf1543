"""Divides a model into stages and blocks for the rankings. This file needs no torch.

What a block or a stage is, `engine/figures/blocks.py` decides. This file sorts a report's layers into them.
"""

import functools
from typing import NamedTuple

from dl_depth.engine.figures.blocks import Blocks, find_blocks
from dl_depth.engine.figures.layers import Layer
from dl_depth.engine.graph.module_paths import ancestors
from dl_depth.features.profile.report import Report
from dl_depth.support.records import grouped


class Outline(NamedTuple):
    """A model's layers, grouped in three ways. Each mapping is by name, in the order of running."""

    parts: dict[str, list[Layer]]  # what the model adds up from: its stages, and the blocks and layers outside them
    stages: set[str]  # those of the parts that are stages
    blocks: dict[str, list[Layer]]  # the report's blocks
    head_blocks: dict[str, list[Layer]]  # the blocks inside those of `blocks` that count as stages


def outline_of(report: Report) -> Outline:
    """Returns the stages and blocks of a model, with the layers of each.

    A block that no stage holds, such as a head that joins its own branches, is the stage of any blocks inside it.
    """
    blocks = _layers_by_block(report.layers, report.blocks)
    stages = report.blocks.in_stages({path: _map_size(layers) for path, layers in blocks.items()})
    parts = _layers_by_part(report.layers, blocks, stages)
    heads, head_blocks = _open_heads(report, {path: layers for path, layers in blocks.items() if path in parts})
    return Outline(parts, {*stages, *heads}, blocks, head_blocks)


def _layers_by_block(layers: list[Layer], blocks: Blocks) -> dict[str, list[Layer]]:
    """Returns the layers of each block. Layers outside any block are left out."""
    block_of = functools.cache(blocks.holding)
    by_block = grouped(layers, lambda layer: block_of(layer.module))
    return {path: members for path, members in by_block.items() if path}


def _map_size(layers: list[Layer]) -> list[int]:
    """Returns the shape of the last output of these layers, without its batch and channels."""
    for layer in reversed(layers):
        if layer.output_shape:
            return layer.output_shape[2:]
    return []


def _layers_by_part(
    layers: list[Layer], blocks: dict[str, list[Layer]], stages: dict[str, list[str]]
) -> dict[str, list[Layer]]:
    """Groups layers by their stage, or else by their block. Each layer outside both is a part of its own."""
    part_names = {path: path for path in blocks}
    for stage, its_blocks in stages.items():
        part_names[stage] = stage  # a stage that is a module may have layers outside its blocks
        part_names.update(dict.fromkeys(its_blocks, stage))

    @functools.cache
    def part_around(module: str) -> str | None:
        return next((part_names[path] for path in ancestors(module) if path in part_names), None)

    return dict(grouped(layers, lambda layer: part_around(layer.module) or layer.label.partition("#")[0]))


def _open_heads(report: Report, lone_blocks: dict[str, list[Layer]]) -> tuple[list[str], dict[str, list[Layer]]]:
    """Returns those of the blocks outside any stage that have blocks inside them, and those inner blocks.

    A report stores only its outermost blocks. So the same search is made as if these did not join their branches,
    which turns each that holds blocks into a stage.
    """
    if not lone_blocks:
        return [], {}
    merging = {merge.module for merge in report.shapes.merges} - lone_blocks.keys()
    inner = find_blocks(report.layers, report.containers, merging)
    heads = [path for path in inner.stages if path in lone_blocks]
    return heads, _layers_by_block([layer for head in heads for layer in lone_blocks[head]], inner)
