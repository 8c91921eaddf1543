"""Shows the result of the 1x1 reduction calculator."""

import math
from typing import Any

from dl_depth.engine.graph.shapes import show_shape
from dl_depth.features.bottleneck.calculator import Design, ReductionTable
from dl_depth.output.document import Block, Cell, Detail, Document, Number, Table, Text, exact


def document_of(table: ReductionTable, _: Detail) -> Document:
    """Returns a table of the designs, the layers of each, and the break-even."""
    reductions = [table.bottleneck] if table.bottleneck else table.sweep
    designs = [table.direct, *reductions, *table.alternatives]
    costs = ["Params", "MACs"] if table.size else ["Params"]
    headings = ["Design", *costs, "Against direct", "Depth", "Field"]
    blocks: list[Block] = [Table(headings, [_row(design, table) for design in designs])]
    for design in (table.bottleneck, *table.alternatives):
        if design:
            blocks.append(Text(f"{design.name}: {', '.join(design.layers)}.", "faint"))
    blocks.append(Text(_break_even_sentence(table.break_even)))
    return Document(_title(table), blocks, lambda: [_csv_row(design) for design in designs])


def _title(table: ReductionTable) -> str:
    title = f"A {table.kernel}x{table.kernel} convolution from {table.in_channels} to {table.out_channels} channels"
    if table.size:
        title += f" on a {show_shape(table.size)} map"
    return f"{title}, {'with' if table.bias else 'without'} biases"


def _break_even_sentence(break_even: float) -> str:
    widest = math.ceil(break_even) - 1
    if not widest:
        return f"Break-even at {break_even:,.1f}: no 1x1 reduction saves parameters."
    return f"Break-even at {break_even:,.1f}: a 1x1 reduction saves parameters up to a width of {widest:,}."


def _row(design: Design, table: ReductionTable) -> list[Cell]:
    ratio = design.reduction
    if design is table.direct:
        change = ""
    elif ratio >= 1:
        change = f"{ratio:.2f}x fewer"
    else:
        change = f"{1 / ratio:.2f}x more"
    costs = [exact(count) for count in (design.params, design.macs) if count is not None]
    return [design.name, *costs, Number(change, ratio), exact(design.depth), exact(design.receptive_field)]


def _csv_row(design: Design) -> dict[str, Any]:
    return design._asdict() | {"layers": "; ".join(design.layers)}
