"""Writes the block diagram as Mermaid or Graphviz DOT."""

import re
from collections.abc import Callable, Iterator
from typing import NamedTuple

from dl_depth.features.profile.diagram.boxes import Box
from dl_depth.features.profile.diagram.folding import Diagram, diagram_of
from dl_depth.features.profile.report import Report
from dl_depth.output.document import printable

_ROUND = ("merge", "input", "output")  # the kinds of box that have round corners


class _Syntax(NamedTuple):
    """How one language writes the parts of a diagram."""

    node: Callable[[str, Box], str]  # from its identifier and its box
    open_frame: Callable[[int, str], str]  # from its number and its label
    close_frame: str
    arrow: str


def to_mermaid(report: Report, depth: int | None) -> str:
    syntax = _Syntax(_mermaid_node, _mermaid_frame, close_frame="end", arrow="-->")
    statements = _statements(diagram_of(report, depth), syntax)
    return "\n".join(["flowchart TD", *statements, "  classDef problem stroke:#d1242f,stroke-width:3px"]) + "\n"


def to_dot(report: Report, depth: int | None) -> str:
    syntax = _Syntax(_dot_node, _dot_frame, close_frame="}", arrow="->")
    statements = _statements(diagram_of(report, depth), syntax)
    fonts = '  graph [fontname="Helvetica", fontsize=11]; node [shape=box, fontname="Helvetica", fontsize=10]'
    return "\n".join(["digraph {", fonts, *statements, "}\n"])


def _statements(diagram: Diagram, syntax: _Syntax) -> Iterator[str]:
    """Yields the indented lines of a diagram: its nodes inside their frames, and then its edges."""
    names = {box: f"n{number}" for number, box in enumerate(diagram.boxes)}
    outer_frames_first = list(enumerate(diagram.frames))[::-1]
    level = 1
    for box in diagram.boxes:
        for number, frame in outer_frames_first:
            if frame.boxes[0] is box:
                yield "  " * level + syntax.open_frame(number, printable(frame.label))
                level += 1
        yield "  " * level + syntax.node(names[box], box)
        for frame in diagram.frames:
            if frame.boxes[-1] is box:
                level -= 1
                yield "  " * level + syntax.close_frame
    for box in diagram.boxes:
        for producer in box.inputs:
            yield f"  {names[producer]} {syntax.arrow} {names[box]}"
    if diagram.left_out:
        yield "  " + syntax.node("more", Box("output", f"{diagram.left_out:,} more", "", [], None))


def _lines(box: Box) -> list[str]:
    """Returns the lines of text in a box."""
    name = box.layers[0].label if box.layers and box.kind not in (*_ROUND, "module") else ""
    return [printable(line) for line in (box.title, name, box.detail, box.size) if line]


def _mermaid_string(*lines: str) -> str:
    """Quotes lines of text, writing by its code each character that Mermaid or Markdown could take for markup."""
    escaped = (re.sub(r"[^\w .,;/×+-]|(?<![^\W_])_", lambda match: f"#{ord(match[0])};", line) for line in lines)
    return f'"{"<br>".join(escaped)}"'


def _mermaid_node(name: str, box: Box) -> str:
    label = _mermaid_string(*_lines(box))
    if label.startswith('"+'):  # Markdown would make a list of it
        label = '"#43;' + label[2:]
    node = f"{name}([{label}])" if box.kind in _ROUND else f"{name}[{label}]"
    return f"{node}:::problem" if box.mark else node


def _mermaid_frame(number: int, label: str) -> str:
    return f"subgraph g{number} [{_mermaid_string(label)}]"


def _dot_string(*lines: str) -> str:
    """Quotes lines of text for Graphviz."""
    escaped = (re.sub(r'["\\]', r"\\\g<0>", line).replace("&", "&amp;") for line in lines)
    return '"' + "\\n".join(escaped) + '"'


def _dot_node(name: str, box: Box) -> str:
    attributes = [f"label={_dot_string(*_lines(box))}"]
    if box.kind in _ROUND:
        attributes.append("style=rounded")
    if box.mark:
        attributes += ["color=red", "penwidth=3"]
    return f"{name} [{', '.join(attributes)}]"


def _dot_frame(number: int, label: str) -> str:
    return f"subgraph cluster_{number} {{ label={_dot_string(label)}; labeljust=l; style=dashed"
