"""The built-in specs. Listing and printing them needs no torch."""

import re
from pathlib import Path

from dl_depth.support.errors import DlDepthError, did_you_mean
from dl_depth.support.files import bare_name

SPEC_SUFFIXES = (".yaml", ".yml")
_FOLDER = Path(__file__).with_name("builtin")


def builtin_files() -> dict[str, Path]:
    """Returns the file of each built-in by its name, in natural order: resnet18 comes before resnet101."""

    def numbers_in_order(file: Path) -> list[str]:
        return [part.zfill(9) if part.isdigit() else part for part in re.split(r"(\d+)", file.stem)]

    return {file.stem: file for file in sorted(_FOLDER.glob("*.yaml"), key=numbers_in_order)}


def is_spec(model: str) -> bool:
    """Whether this MODEL is a YAML file or the name of a built-in."""
    return model.lower().endswith(SPEC_SUFFIXES) or bare_name(model) in map(bare_name, builtin_files())


def find_builtin(name: str, hint: str = "") -> Path:
    """Returns the file of the built-in with this name. `hint` ends the error if there is none."""
    files = builtin_files()
    for stem, file in files.items():
        if bare_name(stem) == bare_name(name):
            return file
    raise DlDepthError(
        f"There is no built-in model named {name!r}.{did_you_mean(name, files)} `dldepth models` lists them.{hint}"
    )
