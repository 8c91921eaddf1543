"""A document as one HTML page that needs no other file."""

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
_LONG_TABLE = 30


def to_html(document: doc.Document) -> str:
    style, script = (Markup(Path(__file__).with_name(f"page.{it}").read_text(encoding="utf-8")) for it in ("css", "js"))
    head = element("head", _META, element("title", document.title), element("style", style))
    parts = [element("h1", document.title)]
    shown = (block for block in document.blocks if not isinstance(block, doc.Chart) or block.points)
    for kind, run in itertools.groupby(shown, type):
        blocks = list(map(_block, run))
        grid = "charts" if kind is doc.Chart else "pair" if kind is doc.Picture and len(blocks) == 2 else None
        parts += [element("div", *blocks, class_=grid)] if grid else blocks
    body = element("body", element("main", Markup("\n".join(parts))), element("script", script))
    return f"<!DOCTYPE html>\n{element('html', head, body, lang='en')}\n"


def _block(block: doc.Block) -> Markup:
    if isinstance(block, doc.Text):
        return element("p", block.text, class_=block.tone)
    if isinstance(block, doc.Code):
        return element("pre", block.text)
    if isinstance(block, doc.Facts):
        rows = ((name, value) for name, value in block.rows if not isinstance(value, doc.Histogram))  # it has a chart
        tone = {name: value.tone for name, value in block.rows if isinstance(value, doc.Text)}
        pairs = (
            element("dt", name) + element("dd", doc.fact_text(value), class_=tone.get(name)) for name, value in rows
        )
        return element("dl", Markup("".join(pairs)))
    if isinstance(block, doc.Picture | doc.Chart):
        drawing = Markup(block.draw()) if isinstance(block, doc.Picture) else to_svg(block)
        return element("section", element("h2", block.title), element("p", block.caption, class_="faint"), drawing)
    return _block(block.make()) if isinstance(block, doc.PageOnly) else _table(block)


def _cell(cell: doc.Cell) -> Markup:
    if isinstance(cell, doc.Bar):
        return element("td", class_="bar wide", style=f"--share: {cell.share:.1%}")
    if isinstance(cell, doc.Number):
        style = None if cell.share is None else f"--share: {cell.share:.1%}"
        return element("td", cell.text, class_="number bar" if style else "number", data_value=cell.value, style=style)
    return element("td", cell)


def _table(table: doc.Table) -> Markup:
    styles = ("number" if table.is_numeric(column) else None for column in itertools.count())
    headings = (element("th", text and element("button", text), class_=next(styles)) for text in table.headings)
    tones = itertools.chain(table.tones, itertools.repeat(None))
    rows = (element("tr", *map(_cell, row), class_=tone) for row, tone in zip(table.rows, tones, strict=False))
    parts = [element("thead", element("tr", *headings)), element("tbody", *rows)]
    parts += [element("tfoot", element("tr", *map(_cell, table.total)))] if table.total else []
    holder = element("div", element("table", *parts), class_="table long" if len(table.rows) > _LONG_TABLE else "table")
    return element("section", element("h2", table.title) if table.title else "", holder)
