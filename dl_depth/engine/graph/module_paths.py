"""Dotted paths of modules, such as `layer1.0.conv`. The model itself has the empty path."""

from collections.abc import Container


def is_within(path: str, ancestor: str) -> bool:
    """Returns whether this module is the ancestor itself, or lies inside it."""
    return not ancestor or path == ancestor or path.startswith(ancestor + ".")


def ancestors(path: str) -> list[str]:
    """Returns the path itself, and then each module around it, out to the model.

    >>> ancestors("a.b")
    ['a.b', 'a', '']
    """
    if not path:
        return [""]
    return [path.rsplit(".", count)[0] for count in range(path.count(".") + 1)] + [""]


def common_module(paths: list[str]) -> str:
    """Returns the smallest module that holds all of these."""
    shared = []
    for names in zip(*(path.split(".") for path in paths), strict=False):
        if len(set(names)) > 1:
            break
        shared.append(names[0])
    return ".".join(shared)


def show_module(path: str, kind: str) -> str:
    """Returns a path for display, with the module's class if the path is only an index.

    An index alone, as in a model that is one `Sequential`, would tell a reader nothing.
    """
    return f"{path} ({kind})" if path.isdigit() and kind else path


def outermost_outside(path: str, known: Container[str]) -> str:
    """Returns the largest module around this path that is not among the known ones."""
    return next((outer for outer in reversed(ancestors(path)) if outer not in known), "")
