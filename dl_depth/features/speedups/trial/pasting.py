"""Pastes code into a copy of the user's source, and lets their function run that for a while. No file is written."""

import ast
import functools
import gc
import linecache
import re
import textwrap
import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from pathlib import Path
from types import CodeType, FunctionType
from typing import Any, NamedTuple

from dl_depth.features.speedups.change import NoCode
from dl_depth.features.speedups.statements import lines_of, statement_at
from dl_depth.support.interpreter import replaced

_ON_ENTRY = "_dldepth_on_entry"


class Swap(NamedTuple):
    """A piece of another line, which a note says to replace."""

    line: int
    old: str
    new: str


class Edit(NamedTuple):
    """Code that takes the place of the last of these lines, while the others go."""

    source: str  # a line of the same function
    code: str
    lines: tuple[int, ...]
    swaps: tuple[Swap, ...] = ()


_pasted: dict[FunctionType, tuple[Edit, ...]] = {}  # --fit makes several edits at once, and some share a function


def definition_of(edit: Edit) -> ast.FunctionDef:
    """Returns the source of the function that an edit changes."""
    file, statement = statement_at(edit.source)
    definition = file.function_of(statement) if statement else None
    if not isinstance(definition, ast.FunctionDef):
        raise NoCode("its source cannot be read")
    return definition


def functions_of(edit: Edit) -> list[FunctionType]:
    """Returns the live functions that an edit changes. Each import of the user's code makes another."""
    definition = definition_of(edit)
    first = min([definition.lineno, *(decorator.lineno for decorator in definition.decorator_list)])
    path = edit.source.rpartition(":")[0]
    functions = (item for item in gc.get_objects() if type(item) is FunctionType)
    namesakes = (each for each in functions if each.__code__.co_firstlineno == first)
    return [
        function
        for function in namesakes
        if function.__code__.co_name == definition.name
        and Path(function.__code__.co_filename).name == Path(path).name
        and _text_of(function.__code__.co_filename) == _text_of(path)
    ]


def _text_of(path: str) -> str:
    return "".join(linecache.getlines(path))


@contextmanager
def pasted(edit: Edit, functions: Sequence[FunctionType]) -> Iterator[None]:
    """A context in which these functions run with the edit."""
    if not functions:
        raise NoCode("its function cannot be edited in memory")
    earlier = dict(_pasted)
    with ExitStack() as stack:
        stack.callback(_pasted.update, earlier)
        stack.callback(_pasted.clear)
        for function in functions:
            _pasted[function] = (*earlier.get(function, ()), edit)
            stack.enter_context(replaced(function, "__code__", _code_for(function, _pasted[function])))
        yield


@contextmanager
def watched(functions: Sequence[FunctionType], on_entry: Callable[..., None]) -> Iterator[None]:
    """A context in which each call of these functions first gives `on_entry` the function and its variables."""
    with ExitStack() as stack:
        for function in functions:
            twins = [other for other in functions if other.__globals__ is function.__globals__]
            function.__globals__[_ON_ENTRY] = functools.partial(_entered, twins, on_entry)
            stack.callback(function.__globals__.pop, _ON_ENTRY, None)
            stack.enter_context(replaced(function, "__code__", _code_for(function, (), is_watched=True)))
        yield


def _entered(twins: list[FunctionType], on_entry: Callable[..., None], variables: dict[str, Any]) -> None:
    """Passes on the call of one of these closures, which differ only in the variables that they hold."""
    for function in twins:
        cells = zip(function.__code__.co_freevars, function.__closure__ or (), strict=True)
        if all(name not in variables or variables[name] is cell.cell_contents for name, cell in cells):
            on_entry(function, variables)
            return


def _code_for(function: FunctionType, edits: tuple[Edit, ...], *, is_watched: bool = False) -> CodeType:
    old = function.__code__
    new = _compiled(_text_of(old.co_filename), old.co_filename, old.co_name, old.co_firstlineno, edits, is_watched)
    if new is None or new.co_freevars != old.co_freevars:
        raise NoCode("the code does not compile in place of those lines")
    return new


@functools.lru_cache(maxsize=16)
def _compiled(text: str, path: str, name: str, first: int, edits: tuple[Edit, ...], watched: bool) -> CodeType | None:
    """Returns the code of one function of an edited file. Each line keeps its number, so that traces still name it."""
    rows = _edited_rows(text, edits)
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # the user has had these at import
            tree = ast.parse("\n".join(row for _, row in rows))
            nodes: list[Any] = [node for node in ast.walk(tree) if hasattr(node, "lineno")]
            for node in nodes:
                node.lineno, node.end_lineno = rows[node.lineno - 1][0], rows[node.end_lineno - 1][0]
                node.end_col_offset = max(node.col_offset, node.end_col_offset)
                if watched and isinstance(node, ast.FunctionDef) and node.name == name:
                    _add_hook(node, first)
            pending = [compile(tree, path, "exec", dont_inherit=True)]
    except (SyntaxError, ValueError):
        return None
    while pending:
        code = pending.pop()
        if (code.co_name, code.co_firstlineno) == (name, first):
            return code
        pending += [constant for constant in code.co_consts if isinstance(constant, CodeType)]
    return None


def _add_hook(definition: ast.FunctionDef, first: int) -> None:
    """Makes a function start by calling the hook."""
    hook = ast.parse(f"{_ON_ENTRY}(locals())").body[0]
    definition.body.insert(0, ast.increment_lineno(hook, first - 1))


def _edited_rows(text: str, edits: tuple[Edit, ...]) -> list[tuple[int, str]]:
    """Returns the lines of the edited file, each with the number that it had, or that of the line it replaces."""
    rows = dict(enumerate(text.split("\n"), 1))
    for edit in edits:
        for line, old, new in edit.swaps:
            rows[line] = new.join(re.split(rf"(?<![\w.]){re.escape(old)}", rows[line]))
        last = edit.lines[-1]
        statements = (node for node in ast.walk(definition_of(edit)) if isinstance(node, ast.stmt))
        start = min(each.lineno for each in statements if last in lines_of(each) and each.lineno in edit.lines)
        indent = rows[start].removesuffix(rows[start].lstrip())
        rows |= dict.fromkeys(edit.lines, "")
        rows[last] = textwrap.indent(edit.code, indent)
    return [(number, row) for number, code in rows.items() for row in code.split("\n")]
