"""What every command's result can do."""

import json
from dataclasses import dataclass
from typing import Any

SCHEMA_VERSION = 1


@dataclass(frozen=True, kw_only=True, repr=False)
class Result:
    """What a command returns. `to_dict()` is what it prints with --json."""

    schema_version: int = SCHEMA_VERSION

    def to_json(self) -> str:
        return json.dumps(self, default=vars, indent=2, allow_nan=False) + "\n"

    def to_dict(self) -> dict[str, Any]:
        return dict(json.loads(json.dumps(self, default=vars)))

    def __repr__(self) -> str:
        from dl_depth.render.output import render

        return render(self, "table")

    def _repr_html_(self) -> str:
        from dl_depth.render.output import for_notebook

        return for_notebook(self)
