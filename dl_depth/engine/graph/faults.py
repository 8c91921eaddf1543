"""A place where shapes did not fit, its possible causes, and the edits that would mend each."""

from typing import Any, Literal, NamedTuple

from dl_depth.engine.graph.shapes import Shape

_PLACES = {
    "replace": "in place of {}",
    "before": "before {}",
    "after": "after {}",
    "state": "as the state of {}",
    "call": "at {}",
    "operand": "at {}",
    "shortcut": "on the shortcut of {}",
}


class FunctionCall(NamedTuple):
    """A call of a torch function as the user wrote it, which is the same in every pass."""

    module: str
    source: str | None
    function: str
    number: int  # among the calls of this function on its line


class Edit(NamedTuple):
    """One change to the model. `code` is a layer, or an expression in the operand."""

    # The first four change a module. The others change a call in its forward method, or one tensor that this gets.
    action: Literal["replace", "before", "after", "state", "call", "operand", "shortcut"]
    module: str
    code: str
    call: FunctionCall | None = None
    operand: int | None = None  # among the call's tensors

    def __str__(self) -> str:
        line = self.call and self.action != "shortcut" and self.call.source
        return f"{self.code}  # {_PLACES[self.action].format(line or self.module or 'the model')}"

    def to_dict(self) -> dict[str, Any]:
        call = {"source": self.call.source, "function": self.call.function} if self.call else {}
        operand = {} if self.operand is None else {"operand": self.operand}
        return {"action": self.action, "module": self.module, "code": self.code, **call, **operand}


class Fix(NamedTuple):
    advice: str
    layer: str | None = None  # a class in torch.nn
    arguments: dict[str, Any] | None = None
    params: int = 0
    macs: int = 0
    code: str | None = None
    only_projects: bool = False  # a 1x1 layer on the shortcut is all that it takes
    edits: tuple[Edit, ...] = ()
    batches: tuple[int, ...] = ()  # the batch sizes at which it ran

    def then(self, later: "Fix") -> "Fix":
        """Both fixes as one. The later one's layer stands, if it has one."""
        advice = self.advice if later.advice in self.advice else f"{self.advice} {later.advice}"
        edits = tuple(dict.fromkeys(self.edits + later.edits))
        return (later if later.layer else self)._replace(advice=advice, edits=edits)

    def as_advice(self) -> "Fix":
        """What may be said of a fix that has not run."""
        return NO_FIX if self.edits or self.code else Fix(self.advice)

    def to_dict(self) -> dict[str, Any]:
        listed = {
            name: list(item) if isinstance(item, tuple) else item for name, item in (self.arguments or {}).items()
        }
        lines = dict.fromkeys(map(str, self.edits))
        is_plain = len(lines) == 1 and self.edits[0].action not in ("before", "after", "state")
        code = self.edits[0].code if is_plain else "\n".join(lines) or self.code
        head = {"advice": self.advice, "known": bool(code), "code": code, "layer": self.layer}
        edits = [edit.to_dict() for edit in self.edits]
        return head | listed | {"params": self.params, "macs": self.macs, "edits": edits, "batches": [*self.batches]}


NO_FIX = Fix("No fix was found that runs. Follow the shapes up to this line.")


class Fault(NamedTuple):
    """One reading of a failure. `module` and `source` are those of its cause, which may lie before it."""

    module: str
    source: str | None
    operands: tuple[int, ...]  # the values behind the first shapes
    shapes: tuple[Shape, ...]
    message: str
    fix: Fix
    depends_on_size: bool = False  # another height, width or length of input might not fail here
    is_guess: bool = False  # all that speaks for it is that torch accepts it
    completes: bool = False  # it is the rest of an edit that was just made


Place = tuple[str, str | None, str]  # the module, the line and the function


class Failure(NamedTuple):
    """Where a mistake shows."""

    node: int  # the one that failed, or the next to be recorded
    module: str
    source: str | None
    function: str
    readings: tuple[Fault, ...]  # the likeliest first
    kind: str = "mismatch"

    @property
    def place(self) -> Place:
        return self.module, self.source, self.function
