"""Writes a document as one HTML page that needs no other file."""

import itertools
from pathlib import Path

from dl_depth.output import document as doc
from dl_depth.output.formats.markup import Markup, element
from dl_depth.output.formats.svg_charts import to_svg

_POLICY = "default-src 'none'; style-src 'unsafe-inline'; script-src 'unsafe-inline'"
_META = Markup(
    '<meta charset="utf-8"><meta name="viewport" content="width=device-width, initial-scale=1">'
    f'<meta http-equiv="Content-Security-Policy" content="{_POLICY}">'
)
_LONG_TABLE = 30  # a table with more rows scrolls


def to_html(document: doc.Document) -> str:
    """Returns a whole page, with its style sheet and script inside it."""
    head = element("head", _META, element("title", document.title), element("style", _packaged("page.css")))
    parts = [element("h1", document.title)]
    shown = (block for block in document.blocks if not isinstance(block, doc.Chart) or block.points)
    for kind, neighbours in itertools.groupby(shown, type):
        blocks = list(map(_block, neighbours))
        if kind is doc.Chart:
            parts.append(element("div", *blocks, class_="charts"))
        elif kind is doc.Picture and len(blocks) == 2:
            parts.append(element("div", *blocks, class_="pair"))
        else:
            parts += blocks
    body = element("body", element("main", Markup("\n".join(parts))), element("script", _packaged("page.js")))
    return f"<!DOCTYPE html>\n{element('html', head, body, lang='en')}\n"


def _packaged(name: str) -> Markup:
    """Reads a file that lies beside this one."""
    return Markup(Path(__file__).with_name(name).read_text(encoding="utf-8"))


def _block(block: doc.Block) -> Markup:
    if isinstance(block, doc.Text):
        return element("p", block.text, class_=block.tone)
    if isinstance(block, doc.Code):
        return element("pre", block.text)
    if isinstance(block, doc.Facts):
        return _facts(block)
    if isinstance(block, doc.Picture):
        return _figure(block.title, block.caption, Markup(block.draw()))
    if isinstance(block, doc.Chart):
        return _figure(block.title, block.caption, to_svg(block))
    if isinstance(block, doc.PageOnly):
        return _block(block.make())
    return _table(block)


def _facts(facts: doc.Facts) -> Markup:
    parts = []
    for name, value in facts.rows:
        if isinstance(value, doc.Histogram):  # a page has a chart of it
            continue
        tone = value.tone if isinstance(value, doc.Text) else None
        parts += [element("dt", name), element("dd", doc.fact_text(value), class_=tone)]
    return element("dl", *parts)


def _figure(title: str, caption: str, drawing: Markup) -> Markup:
    return element("section", element("h2", title), element("p", caption, class_="faint"), drawing)


def _cell(cell: doc.Cell) -> Markup:
    if isinstance(cell, doc.Bar):
        return element("td", class_="bar wide", style=f"--share: {cell.share:.1%}")
    if not isinstance(cell, doc.Number):
        return element("td", cell)
    if cell.share is None:
        return element("td", cell.text, class_="number", data_value=cell.value)
    return element("td", cell.text, class_="number bar", data_value=cell.value, style=f"--share: {cell.share:.1%}")


def _heading(text: str, is_numeric: bool) -> Markup:
    """Returns a column's heading, as a button that sorts the table."""
    return element("th", element("button", text) if text else "", class_="number" if is_numeric else None)


def _table(table: doc.Table) -> Markup:
    headings = [_heading(text, table.is_numeric(column)) for column, text in enumerate(table.headings)]
    tones = itertools.chain(table.tones, itertools.repeat(None))
    rows = [element("tr", *map(_cell, row), class_=tone) for row, tone in zip(table.rows, tones, strict=False)]
    parts = [element("thead", element("tr", *headings)), element("tbody", *rows)]
    if table.total:
        parts.append(element("tfoot", element("tr", *map(_cell, table.total))))
    holder = element("div", element("table", *parts), class_="table long" if len(rows) > _LONG_TABLE else "table")
    if table.title:
        return element("section", element("h2", table.title), holder)
    return element("section", holder)
