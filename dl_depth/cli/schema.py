"""dldepth schema"""

import json
from typing import Annotated, Any

import msgspec
import typer

from dl_depth.cli import options
from dl_depth.cli.printing import Printer
from dl_depth.support.errors import DlDepthError, listed


def schema_of(name: str) -> dict[str, Any]:
    """Returns the JSON Schema of a kind of file, made from the class that reads it."""
    from dl_depth.engine.loaders.specs.spec import Spec
    from dl_depth.features.gate.config import Config
    from dl_depth.features.hardware.calibrations import CalibrationFile
    from dl_depth.features.profile.report import Report
    from dl_depth.features.profile.training_results import TrainingResults

    stored_results = {"report": Report, "training": TrainingResults}  # read by msgspec
    typed_by_people: dict[str, Any] = {"config": Config, "spec": Spec, "calibration": CalibrationFile}  # by pydantic
    key = name.lower()
    if key in stored_results:
        body = msgspec.json.schema(stored_results[key])
    elif key in typed_by_people:
        body = typed_by_people[key].model_json_schema()
    else:
        raise DlDepthError(f"There is no schema {name!r}. Use {listed(stored_results | typed_by_people, 'or')}.")
    return {"$schema": "https://json-schema.org/draft/2020-12/schema", "x-dldepth": key, **body}


def schema(
    name: Annotated[str, typer.Argument(metavar="report|config|spec|training|calibration")],
    output: options.Output = None,
    force: options.Force = False,
    debug: options.Debug = False,
) -> None:
    """Print the JSON Schema of a file format."""
    Printer("json", output, force=force).write(json.dumps(schema_of(name), indent=2) + "\n")
