"""Lists the built-in models, which needs no torch."""

from dl_depth.engine.loaders.specs.catalog import builtin_files
from dl_depth.output.result import Result
from dl_depth.support.files import packaged_yaml
from dl_depth.support.records import Record


class Builtin(Record, frozen=True):
    """One built-in model."""

    name: str
    input: str  # the shape of its default input
    description: str


class Catalog(Result, frozen=True, kw_only=True):
    """The result of `dldepth models`."""

    models: list[Builtin]

    view = "dl_depth.features.catalog.view"


def list_builtins() -> Catalog:
    """Returns the name, input and description in each spec that comes with the package."""
    specs = {name: packaged_yaml(file) for name, file in builtin_files().items()}
    return Catalog(models=[Builtin(name, spec["input"], spec["description"]) for name, spec in specs.items()])
