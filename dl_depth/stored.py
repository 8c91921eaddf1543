"""Opens the JSON that dldepth wrote: reports, baselines and training results."""

from pathlib import Path
from typing import Any, TypeVar

from dl_depth.errors import DlDepthError
from dl_depth.files import read_json
from dl_depth.result import SCHEMA_VERSION

T = TypeVar("T")


def load_stored(kind: type[T], path: Path, what: str) -> T:
    return parse_stored(kind, read_json(path), path, what)


def parse_stored(kind: type[T], data: Any, path: Path, what: str) -> T:
    from pydantic import TypeAdapter, ValidationError

    version = data.get("schema_version") if isinstance(data, dict) else None
    if not isinstance(version, int):
        hint = " For a Hugging Face config, pass hf:FOLDER." if isinstance(data, dict) and "model_type" in data else ""
        raise DlDepthError(f"{path} is not {what}: it has no schema_version.{hint}")
    if version > SCHEMA_VERSION:
        raise DlDepthError(
            f"{path} has schema version {version}, and this dldepth reads up to {SCHEMA_VERSION}. Upgrade dldepth."
        )
    try:
        return TypeAdapter(kind).validate_python(data)
    except ValidationError as error:
        fault = error.errors()[0]
        place = ".".join(map(str, fault["loc"]))
        raise DlDepthError(
            f"{path} is damaged, or is not {what} ({place}{': ' * bool(place)}{fault['msg']}). Write it again with dldepth."
        ) from error
