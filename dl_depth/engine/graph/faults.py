"""A place where shapes did not fit, its possible causes, and the edits that would mend each."""

from typing import Any, Literal, NamedTuple

from dl_depth.engine.graph.shapes import Shape

_WHERE_BY_ACTION = {
    "replace": "in place of {}",
    "before": "before {}",
    "after": "after {}",
    "state": "as the state of {}",
    "call": "at {}",
    "operand": "at {}",
    "number": "at {}",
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

    # The first four change a module. The others change a call in its forward method, or a tensor or number in it.
    action: Literal["replace", "before", "after", "state", "call", "operand", "shortcut", "number"]
    module: str
    code: str
    call: FunctionCall | None = None
    operand: int | None = None  # among the call's tensors; for a number, among its arguments

    def __str__(self) -> str:
        """Returns the code, with a comment that says where it goes."""
        if self.call and self.call.source and self.action != "shortcut":
            target = self.call.source
        else:
            target = self.module or "the model"
        return f"{self.code}  # {_WHERE_BY_ACTION[self.action].format(target)}"

    def to_dict(self) -> dict[str, Any]:
        """Returns the edit as JSON holds it."""
        fields: dict[str, Any] = {"action": self.action, "module": self.module, "code": self.code}
        if self.call:
            fields["source"] = self.call.source
            fields["function"] = self.call.function
        if self.operand is not None:
            fields["operand"] = self.operand
        return fields


class Alternative(NamedTuple):
    """One of several edits that each make a model run, when nothing shows which is meant."""

    advice: str
    edits: tuple[Edit, ...]
    assumes: str | None  # it follows "It assumes that"
    output_shapes: tuple[Shape, ...]  # of the model with these edits

    def to_dict(self) -> dict[str, Any]:
        """Returns the alternative as JSON holds it."""
        edits = [edit.to_dict() for edit in self.edits]
        code = "\n".join(dict.fromkeys(map(str, self.edits)))
        shapes = list(map(list, self.output_shapes))
        return {"advice": self.advice, "code": code, "edits": edits, "assumes": self.assumes, "output_shapes": shapes}


class Fix(NamedTuple):
    """A way to mend a fault: advice in words and, where they are known, the edits and what they cost."""

    advice: str
    layer: str | None = None  # a class in torch.nn
    arguments: dict[str, Any] | None = None  # of that class
    params: int = 0
    macs: int = 0
    code: str | None = None
    only_projects: bool = False  # a 1x1 layer on the shortcut is all that it takes
    edits: tuple[Edit, ...] = ()
    batches: tuple[int, ...] = ()  # the batch sizes at which it ran
    changes_result: bool = False  # it crops, pads or resizes a map
    moves_axes: bool = False  # it permutes or transposes a tensor
    undoes_rounding: bool = False  # it is needed only because a stride does not divide the input's size
    assumes: str | None = None  # what must hold if a layer is to be fitted to its operand; it follows "It assumes that"
    suspects_axes: bool = False  # runs have shown that a layer gets a length, or a swapped axis, for its width
    alternatives: tuple[Alternative, ...] = ()  # in place of edits

    def then(self, later: "Fix") -> "Fix":
        """Returns both fixes as one. The later one's layer stands, if it has one."""
        advice = self.advice if later.advice in self.advice else f"{self.advice} {later.advice}"
        edits = tuple(dict.fromkeys(self.edits + later.edits))
        base = later if later.layer else self
        return base._replace(
            advice=advice,
            edits=edits,
            changes_result=self.changes_result or later.changes_result,
            moves_axes=self.moves_axes or later.moves_axes,
            undoes_rounding=self.undoes_rounding,
            assumes=self.assumes or later.assumes,
        )

    def as_advice(self) -> "Fix":
        """Returns what may be said of a fix that has not run: its advice, unless that rests on untried code."""
        if self.edits or self.code:
            return NO_FIX
        return Fix(self.advice, suspects_axes=self.suspects_axes)

    def to_dict(self) -> dict[str, Any]:
        """Returns the fix as JSON holds it, with the layer's arguments among its own keys."""
        code = self._code_to_show()
        fields: dict[str, Any] = {"advice": self.advice, "known": bool(code), "code": code, "layer": self.layer}
        for name, argument in (self.arguments or {}).items():
            fields[name] = list(argument) if isinstance(argument, tuple) else argument
        fields["params"] = self.params
        fields["macs"] = self.macs
        fields["edits"] = [edit.to_dict() for edit in self.edits]
        fields["batches"] = list(self.batches)
        fields["changes_result"] = self.changes_result
        if self.assumes:
            fields["assumes"] = self.assumes
        if self.suspects_axes:
            fields["suspects_axes"] = True
        if self.alternatives:
            fields["alternatives"] = [alternative.to_dict() for alternative in self.alternatives]
        return fields

    def _code_to_show(self) -> str | None:
        """Returns the code of the edits, a line each. A single one needs no comment unless it inserts something."""
        lines = list(dict.fromkeys(map(str, self.edits)))
        if not lines:
            return self.code
        if len(lines) == 1 and self.edits[0].action not in ("before", "after", "state"):
            return self.edits[0].code
        return "\n".join(lines)


NO_FIX = Fix("No fix was found that runs. Follow the shapes up to this line.")


class Width(NamedTuple):
    """The size that a layer expects on one axis of its operand, and does not get."""

    operand: int
    axis: int  # counted from the front
    expected: int


class Fault(NamedTuple):
    """One possible explanation of a failure, with its fix.

    `module` and `source` are those of its cause, which may lie before the failure.
    """

    module: str
    source: str | None
    operands: tuple[int, ...]  # the values behind the first shapes
    shapes: tuple[Shape, ...]
    message: str
    fix: Fix
    depends_on_size: bool = False  # another height, width or length of input might not fail here
    is_guess: bool = False  # all that speaks for it is that torch accepts it
    completes: bool = False  # it is the rest of an edit that was just made
    width: Width | None = None  # if the failure is that of a layer which gets the wrong one


Place = tuple[str, str | None, str]  # the module, the line and the function


class Failure(NamedTuple):
    """The place in a pass where a mistake of shapes shows, with its possible explanations."""

    node: int  # the one that failed, or the next to be recorded
    module: str
    source: str | None
    function: str
    explanations: tuple[Fault, ...]  # the likeliest first
    kind: str = "mismatch"
    may_be_meant: bool = False  # it runs, and people write such code on purpose, so it gets no fix

    @property
    def place(self) -> Place:
        """What identifies this failure from one pass to the next."""
        return self.module, self.source, self.function
