"""Writes a document as Markdown, LaTeX or CSV."""

import csv
import io
import re
from collections.abc import Callable, Sequence
from typing import Any

from dl_depth.output import document as doc

_LATEX = {
    "\\": r"\textbackslash{}", "~": r"\textasciitilde{}", "^": r"\textasciicircum{}", "<": r"\textless{}",
    ">": r"\textgreater{}", "|": r"\textbar{}", "[": "{[}", "]": "{]}", "*": "{*}", "±": r"$\pm$",
    **{character: "\\" + character for character in "&%$#_{}"},
}  # fmt: skip
_MARKDOWN_SPECIAL = re.compile(
    r"""
    [\\`*\[\]<>|~&$]               # special anywhere
    | (?<![^\W_])_ | _(?![^\W_])   # an underscore, unless it is inside a word
    | ^[\#=] | ^[-+](?=\ )         # the start of a heading or a list
    | \#$                          # the end of a heading
    """,
    re.VERBOSE,
)


def _escaped_cells(table: doc.Table, escape: Callable[[str], str]) -> tuple[list[list[str]], list[bool]]:
    """Returns a table's lines from the headings to the total, without bars, and whether each column is of numbers."""
    rows: list[Sequence[doc.Cell]] = [table.headings, *table.rows]
    if table.total:
        rows.append(table.total)
    columns = [column for column in range(len(table.headings)) if not table.has_bars(column)]
    lines = [[escape(doc.cell_text(row[column])) for column in columns] for row in rows]
    return lines, list(map(table.is_numeric, columns))


def markdown_text(text: str) -> str:
    r"""Escapes whatever Markdown would take for markup.

    >>> print(markdown_text("a|b <i> conv_1 _x_"))
    a\|b \<i\> conv_1 \_x\_
    """
    return _MARKDOWN_SPECIAL.sub(r"\\\g<0>", doc.printable(text))


def to_markdown(document: doc.Document) -> str:
    """Returns a document's text, facts and tables, without its pictures and charts."""
    parts = [f"### {markdown_text(document.title)}"]
    for block in document.blocks:
        if isinstance(block, doc.Text):
            text = markdown_text(block.text)
            parts.append(f"**{text}**" if block.tone in ("heading", "bad") else text)
        elif isinstance(block, doc.Code):
            parts.append("    " + doc.printable(block.text))
        elif isinstance(block, doc.Facts):
            facts = ((markdown_text(name), markdown_text(doc.fact_text(value))) for name, value in block.rows)
            parts.append("\n".join(f"- **{name}:** {value}" for name, value in facts))
        elif isinstance(block, doc.Table):
            if block.title:
                parts.append(f"**{markdown_text(block.title)}**")
            parts.append(_markdown_table(block))
    return "\n\n".join(parts) + "\n"


def _markdown_table(table: doc.Table) -> str:
    (headings, *rows), are_numeric = _escaped_cells(table, markdown_text)
    rule = ["---:" if is_numeric else "---" for is_numeric in are_numeric]
    return "\n".join(f"| {' | '.join(row)} |" for row in (headings, rule, *rows))


def to_latex(document: doc.Document) -> str:
    """Returns one tabular for each table, with the prose as comments. It needs no package."""
    lines = [_latex_comment(document.title)]
    for block in document.blocks:
        if isinstance(block, doc.Text | doc.Code):
            lines.append(_latex_comment(block.text))
        elif isinstance(block, doc.Facts):
            lines += _latex_facts(block)
        elif isinstance(block, doc.Table):
            if block.title:
                lines.append(_latex_comment(block.title))
            lines += _latex_table(block)
    return "\n".join(lines).rstrip() + "\n"


def _latex_comment(text: str) -> str:
    return f"% {doc.printable(text)}"


def _latex_text(text: str) -> str:
    return "".join(_LATEX.get(character, character) for character in text)


def _latex_row(cells: Sequence[str]) -> str:
    return " & ".join(cells) + r" \\"


def _latex_facts(facts: doc.Facts) -> list[str]:
    lines = [
        _latex_row([_latex_text(doc.printable(name)), _latex_text(doc.fact_text(value))])
        for name, value in facts.rows
        if not isinstance(value, doc.Histogram)
    ]
    return _tabular("ll", lines)


def _latex_table(table: doc.Table) -> list[str]:
    rows, are_numeric = _escaped_cells(table, _latex_text)
    headings, *body = map(_latex_row, rows)
    if table.total:
        body.insert(-1, r"\hline")
    alignment = "".join("r" if is_numeric else "l" for is_numeric in are_numeric)
    return _tabular(alignment, [r"\hline", headings, r"\hline", *body, r"\hline"])


def _tabular(alignment: str, lines: list[str]) -> list[str]:
    return [rf"\begin{{tabular}}{{{alignment}}}", *lines, r"\end{tabular}", ""]


def to_csv(document: doc.Document) -> str:
    """Returns a document's records, with a column for each key that any of them has."""
    records = document.records()
    columns = list(dict.fromkeys(key for record in records for key in record))
    buffer = io.StringIO()
    writer = csv.DictWriter(buffer, columns, lineterminator="\n")
    if records:
        writer.writeheader()
    writer.writerows({key: _csv_value(value) for key, value in record.items()} for record in records)
    return buffer.getvalue()


def _csv_value(value: Any) -> Any:
    """Makes text printable, and quotes any that starts like a formula, which a spreadsheet would run."""
    if not isinstance(value, str):
        return value
    if value.lstrip().startswith(("=", "+", "-", "@")):
        return f"'{doc.printable(value)}"
    return doc.printable(value)
