"""Decides whether the user has accepted a finding: by a pattern, as in `--allow`, or by a comment on its line.

The comment is read from the file. So ask about it while the model is profiled, and store the answer: later the working
directory may be another, and the file may have changed.
"""

import io
import re
import tokenize
from collections.abc import Iterator, Sequence
from fnmatch import fnmatchcase

from dl_depth.engine.graph.module_paths import is_within

_COMMENT = re.compile(r"#\s*dldepth\s*:\s*allow(?![\w-])", re.IGNORECASE)


def is_allowed(modules: Sequence[str], source: str | None, patterns: Sequence[str]) -> bool:
    """Whether a finding in these modules is accepted, by the patterns or by `# dldepth: allow` on its line.

    `source` is `file:line`, relative to the working directory.
    """
    return is_named(modules, source, patterns) or has_allow_comment(source)


def is_named(modules: Sequence[str], source: str | None, patterns: Sequence[str]) -> bool:
    """Whether the patterns name the finding's line, or each module that has it. This reads no file.

    A pattern is a module's path, which covers the modules inside it, or a line with or without its folder. Either may
    have wildcards.

    >>> is_named(["blocks.0.mix", "blocks.1.mix"], "src/net.py:42", ["blocks.*.mix"])
    True
    >>> is_named(["blocks.0.mix", "blocks.1.mix"], "src/net.py:42", ["blocks.0", "net.py:41"])
    False
    """
    patterns = [pattern.strip() for pattern in patterns if pattern]
    return all(any(_matches(pattern, module, source or "") for pattern in patterns) for module in modules or [""])


def _matches(pattern: str, module: str, source: str) -> bool:
    names = (module or ".", source, source.rpartition("/")[2])
    return is_within(module, pattern) or any(fnmatchcase(name, pattern) for name in names)


def has_allow_comment(source: str | None) -> bool:
    """Whether the statement at `file:line` has `# dldepth: allow` on any of its lines. False if it cannot be read."""
    file, _, line = (source or "").rpartition(":")
    if not line.isdigit():
        return False
    try:
        with tokenize.open(file) as stream:
            text = stream.read()
        if not _COMMENT.search(text):
            return False
        return any(int(line) in lines for lines in _commented_statements(text))
    except (OSError, SyntaxError, ValueError, tokenize.TokenError):
        return False


def _commented_statements(text: str) -> Iterator[range]:
    """Yields the lines of each statement that has the comment. Of an `if` or a loop, only the head counts."""
    first_line = None
    is_commented = False
    for token in tokenize.generate_tokens(io.StringIO(text).readline):
        if token.type == tokenize.COMMENT:
            if first_line is not None and _COMMENT.search(token.string):
                is_commented = True
        elif token.type == tokenize.NEWLINE:
            if first_line is not None and is_commented:
                yield range(first_line, token.start[0] + 1)
            first_line = None
            is_commented = False
        elif first_line is None and token.type not in (tokenize.NL, tokenize.INDENT, tokenize.DEDENT):
            first_line = token.start[0]
