"""The JSON Schemas of the files that dldepth reads, made from the classes that read them."""

from typing import Any

from pydantic import TypeAdapter

from dl_depth.errors import DlDepthError, listed
from dl_depth.gate.config import Config
from dl_depth.models.spec import Spec
from dl_depth.protocol import TrainingResults
from dl_depth.report import Report

FORMATS: dict[str, type] = {"report": Report, "config": Config, "spec": Spec, "training": TrainingResults}


def schema_of(name: str) -> dict[str, Any]:
    if name.lower() not in FORMATS:
        raise DlDepthError(f"There is no schema {name!r}. Use {listed(FORMATS, 'or')}.")
    return {
        "$schema": "https://json-schema.org/draft/2020-12/schema",
        **TypeAdapter(FORMATS[name.lower()]).json_schema(),
    }
