"""The block diagram as Mermaid or Graphviz DOT."""

import re
from collections.abc import Callable, Iterator

from dl_depth.features.profile.diagram.boxes import Box
from dl_depth.features.profile.diagram.folding import Diagram, diagram_of
from dl_depth.features.profile.report import Report
from dl_depth.output.document import printable

_ROUND = ("merge", "input", "output")


def _lines(box: Box) -> list[str]:
    name = box.layers[0].label if box.layers and box.kind not in (*_ROUND, "module") else ""
    return [printable(line) for line in (box.title, name, box.detail, box.size) if line]


def _statements(
    diagram: Diagram, node: Callable[[str, Box], str], opening: Callable[[int, str], str], closing: str, arrow: str
) -> Iterator[str]:
    names, level = {box: f"n{number}" for number, box in enumerate(diagram.boxes)}, 1
    for box in diagram.boxes:
        for number, frame in reversed(list(enumerate(diagram.frames))):
            if frame.boxes[0] is box:
                yield "  " * level + opening(number, printable(frame.label))
                level += 1
        yield "  " * level + node(names[box], box)
        for frame in diagram.frames:
            if frame.boxes[-1] is box:
                level -= 1
                yield "  " * level + closing
    yield from (f"  {names[producer]} {arrow} {names[box]}" for box in diagram.boxes for producer in box.inputs)
    if diagram.left_out:
        yield "  " + node("more", Box("output", f"{diagram.left_out:,} more", "", [], None))


def to_mermaid(report: Report, depth: int | None) -> str:
    def quoted(*lines: str) -> str:
        escaped = (re.sub(r"[^\w .,;/×+-]|(?<![^\W_])_", lambda match: f"#{ord(match[0])};", line) for line in lines)
        return f'"{"<br>".join(escaped)}"'

    def node(name: str, box: Box) -> str:
        label = quoted(*_lines(box))
        label = '"#43;' + label[2:] if label.startswith('"+') else label  # or Markdown would make a list of it
        return (f"{name}([{label}])" if box.kind in _ROUND else f"{name}[{label}]") + (":::problem" if box.mark else "")

    diagram = diagram_of(report, depth)
    statements = _statements(diagram, node, lambda n, label: f"subgraph g{n} [{quoted(label)}]", "end", "-->")
    return "\n".join(["flowchart TD", *statements, "  classDef problem stroke:#d1242f,stroke-width:3px"]) + "\n"


def to_dot(report: Report, depth: int | None) -> str:
    def quoted(*lines: str) -> str:
        return '"' + "\\n".join(re.sub(r'["\\]', r"\\\g<0>", line).replace("&", "&amp;") for line in lines) + '"'

    def node(name: str, box: Box) -> str:
        styles = (", style=rounded" if box.kind in _ROUND else "") + (", color=red, penwidth=3" if box.mark else "")
        return f"{name} [label={quoted(*_lines(box))}{styles}]"

    def opening(number: int, label: str) -> str:
        return f"subgraph cluster_{number} {{ label={quoted(label)}; labeljust=l; style=dashed"

    fonts = '  graph [fontname="Helvetica", fontsize=11]; node [shape=box, fontname="Helvetica", fontsize=10]'
    statements = _statements(diagram_of(report, depth), node, opening, "}", "->")
    return "\n".join(["digraph {", fonts, *statements, "}\n"])
