"""The one way from a result to text."""

import html
import importlib
from typing import TYPE_CHECKING

from dl_depth.output.document import Detail, Document, Screen

if TYPE_CHECKING:
    from dl_depth.output.result import Result


def document_of(result: "Result", detail: Detail) -> Document:
    """Returns what the result looks like, before a format is chosen."""
    document: Document = importlib.import_module(result.view).document_of(result, detail)
    return document


def render(result: "Result", format: str, detail: Detail | None = None, screen: Screen | None = None) -> str:
    """Returns a result as text in the named format.

    Each format's module is imported when it is used, since start-up is most of a command's time.
    """
    detail = detail or Detail()
    if format == "json":
        return result.to_json()
    if format == "notebook":  # in a frame of its own, so that the page's styles and the notebook's stay apart
        page = html.escape(render(result, "html"))
        return f'<iframe srcdoc="{page}" style="width: 100%; height: 720px; border: 0"></iframe>'
    if format in ("mermaid", "dot"):
        return str(importlib.import_module(result.view).diagram_of(result, format, detail))
    document = document_of(result, detail)
    if format == "table":
        from dl_depth.output.formats.terminal import to_terminal

        return to_terminal(document, screen or Screen())
    if format == "html":
        from dl_depth.output.formats.page import to_html

        return to_html(document)
    from dl_depth.output.formats.text_formats import to_csv, to_latex, to_markdown

    return {"csv": to_csv, "markdown": to_markdown, "latex": to_latex}[format](document)
