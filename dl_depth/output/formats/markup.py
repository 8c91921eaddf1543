"""Builds HTML and SVG so that every plain string is escaped."""

from html import escape

from dl_depth.output.document import printable


class Markup(str):
    """Text that is markup already."""


def element(tag: str, /, *children: str, **attributes: object) -> Markup:
    """Returns an element with these children, which are escaped unless they are `Markup`.

    In an attribute's name, a last underscore is dropped and the others become hyphens. One that is None is left out.

    >>> print(element("b", "<i>", element("u"), class_="x", data_value=1, hidden=None))
    <b class="x" data-value="1">&lt;i&gt;<u></u></b>
    """
    written = "".join(
        f' {name.rstrip("_").replace("_", "-")}="{escape(printable(str(value)))}"'
        for name, value in attributes.items()
        if value is not None
    )
    inner = "".join(child if isinstance(child, Markup) else escape(printable(child)) for child in children)
    return Markup(f"<{tag}{written}>{inner}</{tag}>")


def label(text: str, x: float, y: float, style: str | None = None) -> Markup:
    """Returns SVG text at a position. `style` is its classes in the style sheet."""
    return element("text", text, x=x, y=y, class_=style)
