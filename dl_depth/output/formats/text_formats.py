"""A document as Markdown, LaTeX or CSV."""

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


def _cells(table: doc.Table, escape: Callable[[str], str]) -> tuple[list[list[str]], list[bool]]:
    """Its lines without the bars, and whether each column is of numbers."""
    rows: list[Sequence[doc.Cell]] = [table.headings, *table.rows, *([table.total] if table.total else [])]
    columns = [column for column in range(len(table.headings)) if not table.has_bars(column)]
    lines = [[escape(doc.cell_text(row[column])) for column in columns] for row in rows]
    return lines, list(map(table.is_numeric, columns))


def markdown_text(text: str) -> str:
    r"""
    >>> print(markdown_text("a|b <i> conv_1 _x_"))
    a\|b \<i\> conv_1 \_x\_
    """
    return re.sub(r"[\\`*\[\]<>|~&$]|(?<![^\W_])_|_(?![^\W_])|^[#=]|^[-+](?= )|#$", r"\\\g<0>", doc.printable(text))


def to_markdown(document: doc.Document) -> str:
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
            (headings, *rows), are_numeric = _cells(block, markdown_text)
            rule = ["---:" if is_numeric else "---" for is_numeric in are_numeric]
            parts += [f"**{markdown_text(block.title)}**"] if block.title else []
            parts.append("\n".join(f"| {' | '.join(row)} |" for row in (headings, rule, *rows)))
    return "\n\n".join(parts) + "\n"


def _latex_text(text: str) -> str:
    return "".join(_LATEX.get(character, character) for character in text)


def _tabular(alignment: str, parts: list[list[list[str]]], rule: list[str]) -> list[str]:
    body = (line for rows in parts for line in (*(" & ".join(row) + r" \\" for row in rows), *rule))
    return [rf"\begin{{tabular}}{{{alignment}}}", *rule, *body, r"\end{tabular}", ""]


def to_latex(document: doc.Document) -> str:
    """One tabular for each table, with the prose as comments. It needs no package."""
    lines = [f"% {doc.printable(document.title)}"]
    for block in document.blocks:
        if isinstance(block, doc.Text | doc.Code):
            lines.append(f"% {doc.printable(block.text)}")
        elif isinstance(block, doc.Facts):
            facts = [(name, doc.fact_text(value)) for name, value in block.rows if not isinstance(value, doc.Histogram)]
            lines += _tabular("ll", [[[_latex_text(doc.printable(text)) for text in row] for row in facts]], [])
        elif isinstance(block, doc.Table):
            (heading, *rows), are_numeric = _cells(block, _latex_text)
            alignment = "".join("r" if is_numeric else "l" for is_numeric in are_numeric)
            parts = [[heading], rows[:-1], rows[-1:]] if block.total else [[heading], rows]
            lines += [f"% {doc.printable(block.title)}"] * bool(block.title) + _tabular(alignment, parts, [r"\hline"])
    return "\n".join(lines).rstrip() + "\n"


def to_csv(document: doc.Document) -> str:
    def as_text(value: Any) -> Any:
        """A spreadsheet would run text that starts like a formula."""
        if not isinstance(value, str):
            return value
        return f"'{doc.printable(value)}" if value.lstrip().startswith(("=", "+", "-", "@")) else doc.printable(value)

    records = document.records()
    buffer = io.StringIO()
    columns = list(dict.fromkeys(key for record in records for key in record))
    writer = csv.DictWriter(buffer, columns, lineterminator="\n")
    if records:
        writer.writeheader()
    writer.writerows({key: as_text(value) for key, value in record.items()} for record in records)
    return buffer.getvalue()
