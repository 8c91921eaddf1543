"""Checks users' YAML against a pydantic model, and reports every fault with its line."""

from collections.abc import Callable, Mapping
from typing import Any, TypeVar

from pydantic import BaseModel, ConfigDict, ValidationError, model_validator

from dl_depth.support.errors import DlDepthError, did_you_mean, listed
from dl_depth.support.files import YamlFile, fold_name

_MOST_FAULTS = 30


class Section(BaseModel):
    """A mapping whose keys ignore case, spaces and hyphens, and never go unread."""

    model_config = ConfigDict(extra="forbid", frozen=True, defer_build=True)

    @model_validator(mode="before")
    @classmethod
    def _fold_keys(cls, data: Any) -> Any:
        """Returns the mapping with its keys folded, and with a hint in place of each unknown key's value."""
        if not isinstance(data, dict):
            return data
        folded = {fold_name(str(key)): value for key, value in data.items()}
        # The hint rides on the unknown key's value, to reach its error.
        return {key: value if key in cls.model_fields else _UnknownKey(key, cls) for key, value in folded.items()}


class _UnknownKey:
    """Stands in for the value of a key that a section does not have, with advice on what was meant."""

    def __init__(self, key: str, section: type[Section]) -> None:
        known = section.model_fields
        self.advice = did_you_mean(key, known, most=2) or f" Known keys: {listed(known, most=20)}."


def as_list(value: Any) -> Any:
    """Returns a value as a list: one item stands for a list of one, and null for an empty list."""
    if isinstance(value, list):
        return value
    if value is None:
        return []
    return [value]


def no_truth_value(value: Any) -> Any:
    """Returns the value, but refuses true and false, which pydantic would take for 1 and 0."""
    if isinstance(value, bool):
        raise ValueError(f"should be a number, not {str(value).lower()}")
    return value


def checked(parse: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    """Calls one of our parsers, so that its complaint is listed with the file's other faults."""
    try:
        return parse(*args, **kwargs)
    except DlDepthError as error:
        raise ValueError(str(error)) from error


Model = TypeVar("Model", bound=Section)


def validate(model: type[Model], file: YamlFile, what: str) -> Model:
    """Returns the file's data as this model, or raises one error that lists its faults.

    `what` names the kind of file in that error, with its article.
    """
    if not isinstance(file.data, dict):
        found = "is empty" if file.data is None else "is not a mapping"
        raise DlDepthError(f"{file.path} {found}; {what} has the keys {listed(model.model_fields)}.")
    try:
        return model.model_validate(file.data)
    except ValidationError as error:
        faults = dict.fromkeys(f"{file.place(fault['loc'])}: {_describe(fault)}" for fault in error.errors())
        shown = "\n  ".join(list(faults)[:_MOST_FAULTS])
        raise DlDepthError(f"{file.path} is not valid as {what}:\n  {shown}") from error


def _describe(fault: Mapping[str, Any]) -> str:
    """Returns one of pydantic's errors as a sentence for the user."""
    key = next((step for step in reversed(fault["loc"]) if isinstance(step, str)), "")
    found = fault["input"]
    if isinstance(found, _UnknownKey):
        return f"unknown key {key!r}.{found.advice}"
    if fault["type"] == "missing":
        return f"{key!r} is missing."

    if fault["type"] == "model_type":
        message = "expected a mapping of keys to values"
    else:
        message = fault["msg"].removeprefix("Value error, ").removesuffix(".").replace("Input should", "should")
    ending = "" if message.endswith("?") else "."
    if fault["type"] != "value_error" and not isinstance(found, dict):  # our own errors quote the value already
        message += f", not {found!r:.60}"
    if key:
        message = f"{key}: {message}"
    return message + ending
