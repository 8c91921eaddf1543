"""What every command's result can do."""

import json
from collections.abc import Callable
from dataclasses import dataclass, fields
from typing import Any, ClassVar

SCHEMA_VERSION = 1


def _by_field(item: Any) -> dict[str, Any]:
    """`vars` would overlook a field that is worked out on demand."""
    return {field.name: getattr(item, field.name) for field in fields(item)}


@dataclass(frozen=True, kw_only=True, repr=False)
class Result:
    """What a command returns. `to_dict()` is what it prints with --json."""

    schema_version: int = SCHEMA_VERSION
    # Given a result and a format. The package sets it, so that results need not know how they are drawn.
    show: ClassVar[Callable[[Any, str], str]]

    def to_json(self) -> str:
        return json.dumps(self, default=_by_field, indent=2, allow_nan=False) + "\n"

    def to_dict(self) -> dict[str, Any]:
        return dict(json.loads(json.dumps(self, default=_by_field)))

    def __repr__(self) -> str:
        return Result.show(self, "table")

    def _repr_html_(self) -> str:
        return Result.show(self, "notebook")
