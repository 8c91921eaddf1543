"""What every command's result can do."""

import json
import re
from collections.abc import Sequence
from typing import Any, ClassVar, TypeVar

import msgspec

from dl_depth.support.records import Record

SCHEMA_VERSION = 1  # of the layout of stored files
# Of the rules by which figures are worked out. 2 takes the receptive field of the widest output, and not of the last.
# 3 adds communication and waits on the host to forecasts, and prices some kernels anew.
# 4 keeps a squeezed axis in the receptive field and heads out of it, and finds sums in more spellings of a stack.
# Whoever raises it says in `features.profile.age` what an older file can no longer be compared on.
RULES_VERSION = 4
_Self = TypeVar("_Self", bound="Result")
_NOT_ASCII = re.compile(r"[^\0-\x7f]+")


class Result(Record, frozen=True, kw_only=True):
    """What a command returns. `to_dict()` is what it prints with --json."""

    schema_version: int = SCHEMA_VERSION
    # The inputs that were taken because the user gave none, as -i takes them. Otherwise JSON has no such key.
    guessed_inputs: list[str] | msgspec.UnsetType = msgspec.UNSET
    view: ClassVar[str]  # the module whose `document_of` shows it, which is imported only when it is shown

    @property
    def guess(self) -> list[str]:
        """The inputs that were guessed, or nothing."""
        return [] if self.guessed_inputs is msgspec.UNSET else self.guessed_inputs

    def on_a_guess(self: _Self, inputs: Sequence[str]) -> _Self:
        """Returns the result with the mark that these inputs were guessed, or as it is if there are none."""
        return self._replace(guessed_inputs=list(inputs)) if inputs else self

    def to_json(self) -> str:
        """Returns the text that --json prints, which is all ASCII."""
        try:
            text = msgspec.json.format(msgspec.json.encode(self)).decode()
        except UnicodeEncodeError:  # a file's name that is not UTF-8
            text = json.dumps(msgspec.to_builtins(self), indent=2)
        if not text.isascii():
            text = _NOT_ASCII.sub(lambda match: json.dumps(match[0])[1:-1], text)
        return text + "\n"

    def to_dict(self) -> dict[str, Any]:
        """Returns the JSON as plain Python values."""
        return dict(json.loads(self.to_json()))

    def __repr__(self) -> str:
        return self._render("table")

    def _repr_html_(self) -> str:
        return self._render("notebook")

    def _render(self, format: str) -> str:
        from dl_depth.output.rendering import render

        return render(self, format)
