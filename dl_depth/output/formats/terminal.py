"""A document for a terminal, through rich."""

import io
import re

from rich import box
from rich.console import Console
from rich.table import Table as RichTable
from rich.text import Text as RichText

from dl_depth.output import document as doc

_STYLES = {"plain": "", "good": "green", "warning": "yellow", "bad": "bold red", "faint": "dim", "heading": "bold"}
_NARROWEST_NAMES = 16
_PATH = re.compile(r"\S+[.:][A-Za-z_]\S*")
_RULES = box.Box("    \n    \n ── \n    \n    \n ── \n    \n    \n")
_ASCII_RULES = box.Box("    \n    \n -- \n    \n    \n -- \n    \n    \n", ascii=True)


def to_terminal(document: doc.Document, screen: doc.Screen) -> str:
    buffer = io.StringIO()
    console = Console(
        file=buffer, width=screen.width, height=25, force_jupyter=False, legacy_windows=False,
        force_terminal=screen.colour, color_system="standard" if screen.colour else None,
    )  # fmt: skip
    console.print(RichText(doc.printable(document.title), "bold"))
    previous = None
    for block in document.blocks:
        if not isinstance(block, doc.Text | doc.Code | doc.Facts | doc.Table):
            continue
        is_heading = isinstance(block, doc.Text) and block.tone in ("heading", "bad")
        if is_heading or not (isinstance(previous, doc.Text | doc.Code) and isinstance(block, doc.Text | doc.Code)):
            console.print()
        previous = block
        if isinstance(block, doc.Text):
            console.print(RichText(doc.printable(block.text), _STYLES[block.tone]))
        elif isinstance(block, doc.Code):
            console.print(RichText("    " + doc.printable(block.text), "cyan"), soft_wrap=True)  # whole, to be pasted
        elif isinstance(block, doc.Facts):
            console.print(_facts(block, screen))
        else:
            if block.title:
                console.print(RichText(doc.printable(block.title), "bold"))
            console.print(_table(block, screen))
    return re.sub(r" +$", "", buffer.getvalue(), flags=re.MULTILINE)


def _facts(facts: doc.Facts, screen: doc.Screen) -> RichTable:
    grid = RichTable.grid(padding=(0, 2))
    grid.add_column(style="bold", no_wrap=True)
    grid.add_column(overflow="fold")
    for label, value in facts.rows:
        text = doc.fact_text(value)
        if isinstance(value, doc.Histogram) and not screen.unicode:
            text = doc.sparkline(value, "_.:-=+*#")
        grid.add_row(RichText(doc.printable(label)), RichText(text, _STYLES[getattr(value, "tone", "plain")]))
    return grid


def _table(table: doc.Table, screen: doc.Screen) -> RichTable:
    def shown(cell: doc.Cell) -> RichText:
        if isinstance(cell, doc.Bar):
            return RichText(("█" if screen.unicode else "#") * round(cell.share * cell.width), "blue")
        return RichText(doc.cell_text(cell) if screen.unicode else doc.cell_text(cell).replace("±", "+/-"))

    rules = _RULES if screen.unicode else _ASCII_RULES
    result = RichTable(box=rules, show_edge=False, pad_edge=False, padding=(0, 1, 0, 0), show_footer=bool(table.total))
    body = (*table.rows, *([table.total] if table.total else []))
    widths = [max((len(shown(row[column])) for row in body), default=1) for column in range(len(table.headings))]
    spans = [max(width, len(heading)) + 2 for width, heading in zip(widths, table.headings, strict=True)]
    has_room = sum(spans) <= screen.width + 2
    paths = {0, *(at for row in table.rows for at, it in enumerate(row) if isinstance(it, str) and _PATH.fullmatch(it))}
    room = (screen.width + 2 - sum(span for at, span in enumerate(spans) if at not in paths)) // len(paths) - 2
    for column, (heading, width) in enumerate(zip(table.headings, widths, strict=True)):
        is_numeric, is_bar = table.is_numeric(column), table.has_bars(column)
        width = max(width, 1, *map(len, [heading] if has_room or is_bar else heading.split()))
        result.add_column(
            RichText(heading),
            shown(table.total[column]) if table.total else "",
            justify="right" if is_numeric else "left",
            overflow="fold",
            width=width if is_numeric or is_bar else None,  # names fold; a figure is never cut
            no_wrap=is_bar,
        )
    for index, row in enumerate(table.rows):
        cells = list(map(shown, row))
        for at in () if has_room else paths:
            cells[at] = RichText(_broken_at_dots(cells[at].plain, room)) if isinstance(row[at], str) else cells[at]
        result.add_row(*cells, style=_STYLES[table.tones[index]] if table.tones else "")
    return result


def _broken_at_dots(name: str, room: int) -> str:
    """A long path goes on in the next line after a dot, where rich would cut a word."""
    if room < _NARROWEST_NAMES:
        return name
    lines = [""]
    for part in re.split(r"(?<=[.:])(?![.:])", name):
        lines += [" "] if lines[-1] and len(lines[-1] + part) > room else []
        lines[-1] += part
    return "\n".join(lines)
