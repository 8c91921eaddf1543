"""Whether shapes fit: two typed ones, or those inside a model."""

import itertools
from typing import Any

from dl_depth.engine.graph.shapes import Shape, show_shape
from dl_depth.features.checkpoints.keys import Keys
from dl_depth.features.checkpoints.view import checkpoint_blocks
from dl_depth.features.shapes.pairs import LAYOUTS
from dl_depth.features.shapes.problem_view import fix_blocks, last_layers, problem_blocks, verdict
from dl_depth.features.shapes.result import ShapeCheck, SizeCheck
from dl_depth.features.shapes.sizes import ValidSizes
from dl_depth.output.document import Block, Cell, Detail, Document, Number, Table, Text, Tone
from dl_depth.support.errors import listed


def document_of(check: ShapeCheck, detail: Detail) -> Document:
    if check.model is None:
        return _two_shapes(check)
    blocks = checkpoint_blocks(check.checkpoint)
    if check.checkpoint and not check.inputs:
        return Document(check.model, blocks, lambda: _records(check))
    if check.sizes:
        accepted = sum(size.ok for size in check.sizes)
        rows = [
            [", ".join(map(str, it.inputs)), "fits" if it.ok else "fails", _first_trouble(it)] for it in check.sizes
        ]
        tones: list[Tone] = ["good" if size.ok else "bad" for size in check.sizes]
        blocks.append(Text(f"{accepted} of {len(check.sizes)} sizes fit.", "good" if check.ok else "bad"))
        blocks.append(Table(["Input", "Verdict", "First problem"], rows, tones=tones))
    else:
        summary = verdict(check.merges, check.problems)
        text = f"{summary.text}." if check.problems or check.merges else ""
        blocks.append(summary._replace(text=text) if check.problems else Text(f"No problems. {text}".strip(), "good"))
    blocks += problem_blocks(check.problems)
    if meant := next((problem for problem in check.problems if problem.kind != "mismatch"), None):
        blocks.append(Text(f"If that is meant, add --allow {meant.module or meant.source or '.'}", "faint"))
    if check.valid_sizes:
        blocks.append(Text(_valid_sizes(check.valid_sizes, check.inputs[0].shape), "good"))
    if check.stopped:
        is_shown = not all(problem.fix.get("known", True) for problem in check.problems)
        where = "this." if is_shown else f"a later error. {check.stopped.splitlines()[0]}"
        blocks.append(Text(f"Nothing was checked past {where}", "warning"))
    blocks += [Text(note, "warning") for note in check.notes]
    if check.allowed:
        blocks.append(
            Text(f"Allowed: {listed(it.module or it.source or 'the model' for it in check.allowed)}.", "faint")
        )
    ran = [[layer.name, layer.type, show_shape(layer.output_shape)] for layer in check.layers]
    blocks += last_layers(["Layer", "Type", "Output"], ran, "that ran")
    if check.merges and (detail.all or detail.layers):
        blocks.append(_merge_table(check))
    return Document(f"{check.model} on {', '.join(map(str, check.inputs))}", blocks, lambda: _records(check))


def _valid_sizes(sizes: ValidSizes, shape: Shape) -> str:
    least, step, most = sizes.minimum, sizes.step, sizes.maximum
    given = [dict(zip(sizes.axes, each, strict=True)) for each in sizes.nearest]
    nearest = listed(show_shape([own.get(axis, size) for axis, size in enumerate(shape)]) for own in given)
    if most == least:
        return f"The model runs as it is on {nearest}."
    if step == 1:
        rule = f"of at least {least}" if most is None else f"from {least} to {most}"
    else:
        rule = f"of {least}, {least + step}, {least + 2 * step} and so on"
        if least % step == 0:
            rule = f"that is a multiple of {step}" + (f", from {least}" if least > step else "")
        rule += f", up to {most}" if most else ""
    axes = f"{'axes' if len(sizes.axes) > 1 else 'axis'} {listed(map(str, sizes.axes))}"
    return f"The model runs as it is with a size {rule} on {axes} of its input, as on {nearest}."


def _first_trouble(size: SizeCheck) -> str:
    for problem in size.problems:
        return f"{problem.module or '(model)'}: {' and '.join(map(show_shape, problem.shapes))}"
    return size.error.splitlines()[0] if size.error else ""


def _merge_table(check: ShapeCheck) -> Table:
    rows: list[list[Cell]] = []
    for merge in check.merges:
        runs = [(show_shape(shape), len(list(run))) for shape, run in itertools.groupby(merge.shapes[1:])]
        branches = ", ".join(f"{shape} (x{count})" if count > 1 else shape for shape, count in runs)
        rows.append([merge.module or "(model)", merge.kind, show_shape(merge.shapes[0]), branches])
    return Table(["Module", "Kind", "Shortcut", "Branch"], rows, title="Sums and concatenations that run")


def _two_shapes(check: ShapeCheck) -> Document:
    blocks: list[Block] = []
    if check.layout:
        rows: list[list[Cell]] = [
            [axis.name, Number(str(axis.input), None), Number(str(axis.branch), None), axis.verdict]
            for axis in check.axes
        ]
        tones: list[Tone] = ["plain" if axis.verdict == "equal" else "warning" for axis in check.axes]
        others = [name for name in LAYOUTS if len(name) == len(check.layout) and name != check.layout]
        reading = f"Read as {check.layout}."
        reading += f" To read them otherwise: --layout {listed(others, 'or')}." if others else ""
        blocks += [Table(["Axis", "Input", "Branch", ""], rows, tones=tones), Text(reading, "faint")]
    for problem in check.problems:
        blocks += [Text(problem.message, "bad"), *fix_blocks(problem)]
    blocks += [Text("They can be added, with an identity shortcut.", "good")] if check.ok else []
    by_axis = [[axis.input for axis in check.axes], [axis.branch for axis in check.axes]]
    shapes = check.problems[0].shapes if check.problems else by_axis
    return Document(" + ".join(map(show_shape, shapes)), blocks, lambda: [axis._asdict() for axis in check.axes])


def _records(check: ShapeCheck) -> list[dict[str, Any]]:
    sizes = [
        {"inputs": " ".join(map(str, it.inputs)), "ok": it.ok, "problem": _first_trouble(it)} for it in check.sizes
    ]
    keys = check.checkpoint.keys if check.checkpoint else Keys()
    named = {"missing": keys.missing, "unexpected": keys.unexpected, "resized": [it.key for it in keys.resized]}
    faults = [
        {"kind": kind, "module": key} for kind, own in (named | {"renamed": [*keys.renamed]}).items() for key in own
    ]
    return [*faults, *(sizes or _merge_records(check))]


def _merge_records(check: ShapeCheck) -> list[dict[str, Any]]:
    return [
        {"kind": it.kind, "module": it.module, "shapes": " ".join(map(show_shape, it.shapes)), "source": it.source}
        for items in (check.merges, check.problems)
        for it in items
    ]
