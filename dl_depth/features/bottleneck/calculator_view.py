"""The 1x1 reduction calculator."""

import math

from dl_depth.engine.graph.shapes import show_shape
from dl_depth.features.bottleneck.calculator import Design, ReductionTable
from dl_depth.output.document import Block, Cell, Detail, Document, Number, Table, Text, exact


def document_of(table: ReductionTable, _: Detail) -> Document:
    designs = [table.direct, *([table.bottleneck] if table.bottleneck else table.sweep), *table.alternatives]
    headings = ["Design", "Params", *(["MACs"] if table.size else []), "Against direct", "Depth", "Field"]
    blocks: list[Block] = [Table(headings, [_row(design, table) for design in designs])]
    blocks += [Text(f"{it.name}: {', '.join(it.layers)}.", "faint") for it in designs[1 + len(table.sweep) :]]
    widest = math.ceil(table.break_even) - 1
    saving = "a 1x1 reduction saves parameters up to a width of {:,}" if widest else "no 1x1 reduction saves parameters"
    blocks.append(Text(f"Break-even at {table.break_even:,.1f}: {saving.format(widest)}."))
    where = f" on a {show_shape(table.size)} map" if table.size else ""
    layer = f"A {table.kernel}x{table.kernel} convolution from {table.in_channels} to {table.out_channels} channels"
    title = f"{layer}{where}, {'with' if table.bias else 'without'} biases"
    return Document(title, blocks, lambda: [it._asdict() | {"layers": "; ".join(it.layers)} for it in designs])


def _row(design: Design, table: ReductionTable) -> list[Cell]:
    ratio = design.reduction
    change = "" if design is table.direct else f"{ratio:.2f}x fewer" if ratio >= 1 else f"{1 / ratio:.2f}x more"
    costs = (exact(count) for count in (design.params, design.macs) if count is not None)
    return [design.name, *costs, Number(change, ratio), exact(design.depth), exact(design.receptive_field)]
