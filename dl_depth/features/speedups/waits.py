"""Finds lines at which Python waits for the device only to check a value, or to do arithmetic with it."""

import ast
import copy
from collections.abc import Iterator
from dataclasses import replace

from dl_depth.engine.graph.trace import Trace
from dl_depth.features.speedups.change import Change, NoCode
from dl_depth.features.speedups.dataflow import Dataflow
from dl_depth.features.speedups.recording import Recordings
from dl_depth.features.speedups.result import Withheld
from dl_depth.features.speedups.statements import SourceFile, lines_of, statement_at
from dl_depth.features.speedups.trial.pasting import Edit
from dl_depth.features.speedups.trial.trying import tried

_ARITHMETIC = (ast.Add, ast.Sub, ast.Mult, ast.Div, ast.Pow)
_CHECK_NOTE = "The device then checks it without a wait. A failure shows later, and ends the CUDA context."
_NUMBER_NOTE = "The number stays on the device as a float32 tensor, and still passes no gradient."


def wait_changes(flow: Dataflow) -> Iterator[Change]:
    """Yields a change for each line whose wait can go. One whose value steers the pass has to stay."""
    trace = flow.trace
    for source in trace.value_reads:
        file, statement = statement_at(source)
        waits = _waits_at(trace, source)
        if statement is None or not waits:
            continue
        read = [value for value in trace.read if trace.values[value].producer in {wait - 1 for wait in waits}]
        if any(trace.values[value].shape for value in read):  # a mask or indices, which decide a shape
            continue
        dtypes = {trace.values[value].dtype for value in read}
        code, note = _checked_on_device(statement), _CHECK_NOTE
        # Python works in 64 bits. In 16, a sum of such numbers would stall, and a product overflow.
        if code is None and dtypes == {"float32"}:
            code, note = _kept_on_device(file, statement), _NUMBER_NOTE
        if code is not None:
            changed = trace._replace(waits=tuple(wait for wait in trace.waits if wait not in waits))
            modules = flow.modules_of(wait - 1 for wait in waits)
            lines = list(lines_of(statement))
            yield Change("host_wait", "Do not wait for the device", modules, source, code, changed, [note], lines)


def after_trial(change: Change, recordings: Recordings) -> Change | Withheld:
    """Returns the change if its code passes the trial, and else why it does not."""
    assert change.source is not None
    try:
        _, apply, more = tried(Edit(change.source, change.code, tuple(change.replaced_lines)), recordings)
    except NoCode as refusal:
        return Withheld(change.kind, change.title, change.source, str(refusal))
    return replace(change, apply=apply, notes=[*change.notes, *more])


def _waits_at(trace: Trace, source: str) -> list[int]:
    """Returns the waits of one line: those that follow its own operators, or all if no other line reads a value."""
    waits = [wait for wait in trace.waits if wait]
    return [wait for wait in waits if len(trace.value_reads) == 1 or trace.nodes[wait - 1].source == source]


def _checked_on_device(statement: ast.stmt) -> str | None:
    """Returns the device's own check for an `assert`, or for an `if` that only raises. Otherwise it returns None."""
    if isinstance(statement, ast.Assert):
        test, must_hold = statement.test, True
    elif isinstance(statement, ast.If) and isinstance(statement.body[0], ast.Raise) and not statement.orelse:
        test, must_hold = statement.test, False
    else:
        return None
    while isinstance(test, ast.UnaryOp) and isinstance(test.op, ast.Not):
        test, must_hold = test.operand, not must_hold
    test = _without_reads(test, "{}")
    is_reduced = isinstance(test, ast.Call) and ast.unparse(test.func).rpartition(".")[2] in ("any", "all")
    is_tensors = isinstance(test, ast.Call) and isinstance(test.func, ast.Attribute)
    if not (is_reduced and is_tensors) and not (isinstance(test, ast.Compare) and len(test.ops) == 1):
        return None
    if not any(isinstance(node, ast.Call) for node in ast.walk(test)):
        return None  # a variable alone may hold a number in another call
    if any(isinstance(node, ast.Call) and isinstance(node.func, ast.Name) for node in ast.walk(test)):
        return None  # a function of Python's may give no tensor
    return f"torch._assert_async({ast.unparse(test if must_hold else ast.UnaryOp(ast.Invert(), test))})"


def _kept_on_device(file: SourceFile, statement: ast.stmt) -> str | None:
    """Returns the statement without its reads, if the numbers only go into arithmetic. Else None."""
    if not isinstance(statement, ast.Assign | ast.AugAssign | ast.Return | ast.Expr):
        return None
    reads = [node for node in ast.walk(statement) if _tensor_read_by(node)]
    if not reads or not all(_is_only_arithmetic(file, read, set()) for read in reads):
        return None
    return ast.unparse(_without_reads(statement, "{}.detach().float()"))


def _is_only_arithmetic(file: SourceFile, number: ast.AST, followed: set[str]) -> bool:
    """Returns whether a number goes only into sums and products, through variables too."""
    user = file.parent(number)
    if isinstance(user, ast.BinOp | ast.AugAssign):
        if not isinstance(user.op, _ARITHMETIC):
            return False
        # A variable on the other side is taken to be a tensor, so nothing new follows from the result.
        is_with_literal = isinstance(user, ast.BinOp) and ast.Constant in (type(user.left), type(user.right))
        return _is_only_arithmetic(file, user, followed) if is_with_literal else True
    if isinstance(user, ast.UnaryOp) and isinstance(user.op, ast.USub):
        return _is_only_arithmetic(file, user, followed)
    if not isinstance(user, ast.Assign) or len(user.targets) > 1:
        return False
    (target,) = user.targets
    if not isinstance(target, ast.Name):
        return False
    if target.id in followed:
        return True
    names = (node for node in ast.walk(file.function_of(user)) if isinstance(node, ast.Name))
    uses = [name for name in names if name.id == target.id and isinstance(name.ctx, ast.Load)]
    return all(_is_only_arithmetic(file, use, followed | {target.id}) for use in uses)


def _tensor_read_by(node: ast.AST) -> ast.expr | None:
    """Returns `x` for `x.item()`, and for `float(x)` where `x` is a call of a method. Otherwise it returns None."""
    match node:
        case ast.Call(ast.Attribute(tensor, "item"), []):
            return tensor
        case ast.Call(ast.Name("float" | "bool"), [ast.Call(ast.Attribute()) as tensor]):
            return _tensor_read_by(tensor) or tensor
    return None


def _without_reads(code: ast.AST, form: str) -> ast.expr:
    """Returns a copy of the code with each tensor in this form, in place of the reading of its number."""
    replacements = {}
    for node in ast.walk(code):
        if tensor := _tensor_read_by(node):
            replacements[id(node)] = ast.parse(form.format(f"({ast.unparse(tensor)})"), mode="eval").body
    return copy.deepcopy(code, replacements)  # type: ignore[return-value]
