"""Writes the Python that turns a checkpoint into a state dict that the model takes."""

import re
from collections.abc import Iterator

from dl_depth.features.checkpoints.regrouping import Regrouping
from dl_depth.features.checkpoints.result import Checkpoint
from dl_depth.support.records import grouped

_WIDTH = 76  # of a line of code, which is shown indented
_IMPORTS = {"glob.glob(": "glob", "pickle.load(": "pickle", "safetensors.torch.load_file(": "safetensors.torch"}
_INDEX = re.compile(r"(?<![^.])[0-9]+(?=\.)")  # the number of a block in a key
# It looks up each start of a key, so that its time does not grow with the number of names.
_RENAMING = [
    "def renamed(key):",
    "    starts = ['', *(key[:i + 1] for i, c in enumerate(key) if c == '.')]",
    "    old = next((s for s in [*starts, key] if s in names), '')",
    "    return names.get(old, '') + key[len(old):]",
    "state = {renamed(k): v for k, v in state.items()}",
]


def needs_unwrapping(checkpoint: Checkpoint) -> bool:
    """Returns whether the weights lie inside something else in the file, or all have a prefix."""
    call = checkpoint.loading.partition("  # ")[0]
    return bool(checkpoint.prefix) or not call.endswith((")", "}"))


def write_fix(checkpoint: Checkpoint, renamed: dict[str, str], regrouped: list[Regrouping]) -> list[str]:
    """Returns lines that leave the state dict in `state`: read, unwrapped, regrouped and renamed."""
    lines = _reading(checkpoint.loading)
    carries_versions = checkpoint.keeps_versions and bool(checkpoint.prefix or renamed)
    if carries_versions:
        lines.append("versions = {f'{k}.': v for k, v in state._metadata.items()}")
    if checkpoint.prefix:
        lines += _without_prefix("state", checkpoint.prefix, only_those=checkpoint.is_part)
        if carries_versions:
            lines += _without_prefix("versions", checkpoint.prefix, only_those=False)
    lines += _regrouping(regrouped)
    if renamed:
        lines += _wrapped("names = {", [f"{old!r}: {new!r}" for old, new in renamed.items()], "}") + _RENAMING
    if carries_versions:
        path = "renamed(k)[:-1]" if renamed else "k[:-1]"
        lines = ["import collections", *lines, "state = collections.OrderedDict(state)"]
        lines.append(f"state._metadata = {{{path}: v for k, v in versions.items()}}")
    return lines


def _reading(loading: str) -> list[str]:
    """Returns the lines that read the file, after the imports that they need beyond torch."""
    lines = [f"import {module}" for call, module in _IMPORTS.items() if call in loading]
    call, sign, remark = loading.rpartition("  # ")
    if sign and remark.startswith("runs its code"):
        return [*lines, "# This runs code from the file, so trust it first.", *f"state = {call}".splitlines()]
    return [*lines, *f"state = {loading}".splitlines()]


def _without_prefix(variable: str, prefix: str, *, only_those: bool) -> list[str]:
    """Returns lines that take a prefix off a dict's keys."""
    clauses = [f"k.removeprefix({prefix!r}): v", f"for k, v in {variable}.items()"]
    if only_those:
        clauses.append(f"if k.startswith({prefix!r})")
    line = f"{variable} = {{{' '.join(clauses)}}}"
    if len(line) <= _WIDTH:
        return [line]
    return [f"{variable} = {{", *(f"    {clause}" for clause in clauses), "}"]


def _wrapped(opening: str, items: list[str], closing: str, indent: str = "") -> list[str]:
    """Returns items between brackets: on one line if they fit, and otherwise on one line each."""
    line = f"{indent}{opening}{', '.join(items)}{closing}"
    if len(line) <= _WIDTH:
        return [line]
    return [indent + opening, *(f"{indent}    {item}," for item in items), indent + closing]


def _regrouping(regrouped: list[Regrouping]) -> Iterator[str]:
    """Yields the lines for all regroupings, with one loop for those that differ only in the number of their block."""
    for entries in grouped(regrouped, _pattern).values():
        first = entries[0]
        if len(entries) == 1:
            yield from _statements(first, list(map(repr, first.saved)), list(map(repr, first.wanted)), "")
            continue
        numbers = [_block_number(entry) for entry in entries]
        if set(numbers) == set(map(str, range(len(entries)))):
            yield f"for i in range({len(entries)}):"
        else:
            yield from _wrapped("for i in (", [str(number) for number in numbers], "):")
        saved, wanted = ([f"f{_with_variable(key)!r}" for key in keys] for keys in (first.saved, first.wanted))
        yield from _statements(first, saved, wanted, "    ")


def _block_number(entry: Regrouping) -> str | None:
    """Returns the first number in a regrouping's keys, if they all have the same and a loop can stand for it."""
    keys = [*entry.saved, *entry.wanted]
    numbers = {match[0] if (match := _INDEX.search(key)) else None for key in keys}
    if len(numbers) > 1 or not all(re.fullmatch(r"[\w.]+", key) for key in keys):
        return None
    number = numbers.pop()
    return number if number and number == str(int(number)) else None


def _with_variable(key: str) -> str:
    return _INDEX.sub("{i}", key, count=1)


def _pattern(entry: Regrouping) -> str:
    """Returns what the regroupings of one loop have in common."""
    keys = [*entry.saved, *entry.wanted]
    if _block_number(entry) is not None:
        keys = list(map(_with_variable, keys))
    return repr((entry.kind, keys, entry.shapes))


def _statements(entry: Regrouping, saved: list[str], wanted: list[str], indent: str) -> list[str]:
    """Returns the lines for one regrouping. `saved` and `wanted` are its keys as Python."""
    taken = [f"state.pop({key})" for key in saved]
    if entry.kind == "split":
        rows = [shape[0] for shape in entry.shapes]
        cut = f"chunk({len(rows)})" if len(set(rows)) == 1 else f"split({rows})"
        lines = [f"parts = {taken[0]}.{cut}"]
        lines += [f"state[{key}] = parts[{index}].clone()" for index, key in enumerate(wanted)]
    elif entry.kind == "join":
        return _wrapped(f"state[{wanted[0]}] = torch.cat([", taken, "])", indent)
    elif entry.kind == "reshape":
        lines = [f"saved = {taken[0]}", f"state[{wanted[0]}] = saved.reshape({entry.shapes[0]})"]
    elif entry.kind == "prune":
        lines = [f"mask = {taken[0]}", f"saved = {taken[1]}", f"state[{wanted[0]}] = mask * saved"]
    else:
        lines = [f"g = {taken[0]}", f"v = {taken[1]}"]
        lines.append(f"state[{wanted[0]}] = g * v / v.square().sum_to_size(g.shape).sqrt()")
    return [indent + line for line in lines]
