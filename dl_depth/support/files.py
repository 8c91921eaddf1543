"""Reading the files that users write, and writing ours so that a failure loses nothing."""

import functools
import json
import os
import re
import shutil
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

from dl_depth.support.errors import DlDepthError

if TYPE_CHECKING:
    import yaml

MAX_YAML_BYTES = 2**18
MAX_YAML_NESTING = 32
MAX_YAML_VALUES = 50_000  # with every alias written out
MAX_JSON_BYTES = 2**28
_TYPED = (":int", ":float", ":bool", ":timestamp")


def read_bytes(path: Path, limit: int) -> bytes:
    try:
        with path.open("rb") as file:
            data = file.read(limit + 1)
    except OSError as error:
        raise DlDepthError(f"Cannot read {path}: {error.strerror}. Check the path.") from error
    if len(data) > limit:
        raise DlDepthError(f"{path} is larger than the limit of {limit:,} bytes.")
    return data


def read_json(path: Path, *, allow_nan: bool = False) -> Any:
    def refuse(name: str) -> float:
        raise ValueError(f"{name} is no figure")

    try:
        return json.loads(read_bytes(path, MAX_JSON_BYTES), parse_constant=None if allow_nan else refuse)
    except (ValueError, RecursionError) as error:
        raise DlDepthError(f"{path} is not valid JSON ({error}). Write it again with dldepth.") from error


class YamlFile(NamedTuple):
    path: Path
    data: Any
    root: "yaml.Node | None"

    def place(self, keys: Sequence[str | int]) -> str:
        """The file and line of the deepest of these keys that exists."""
        node, line = self.root, 0
        for key in keys:
            children = node.value if node is not None and isinstance(node.value, list) else []
            if isinstance(key, int) and key < len(children) and not isinstance(children[key], tuple):
                node = children[key]
                line = children[key].start_mark.line
            for pair in children:
                if isinstance(pair, tuple) and fold_name(str(pair[0].value)) == fold_name(str(key)):
                    node, line = pair[1], pair[0].start_mark.line
        return f"{self.path}:{line + 1}"


def fold_name(name: str) -> str:
    """A key or keyword without the differences that people do not mean."""
    return "_".join(name.replace("-", " ").lower().split())


def bare_name(name: str) -> str:
    return re.sub(r"[-_\s]", "", name.lower())


def read_yaml(path: Path, text_keys: Sequence[str] = ()) -> YamlFile:
    """Values under `text_keys` stay as they were typed."""
    import yaml

    data = read_bytes(path, MAX_YAML_BYTES)
    try:
        root = _parsed(path, data, tuple(text_keys))
        return YamlFile(path, root and yaml.SafeLoader("").construct_document(root), root)
    except yaml.MarkedYAMLError as error:
        mark = error.problem_mark or error.context_mark
        advice = " Indent with spaces, not tabs." if "'\\t'" in str(error.problem) else ""
        advice += " It has no-break spaces; type them again as plain ones." if "\xa0".encode() in data else ""
        line = mark.line + 1 if mark else 1
        raise DlDepthError(f"{path}:{line}: not valid YAML: {error.problem}.{advice}") from error
    except yaml.reader.ReaderError as error:
        raise DlDepthError(f"{path} is not text in UTF-8 ({error.reason}). Save it as UTF-8.") from error
    except ValueError as error:
        raise DlDepthError(f"{path}: not valid YAML: {str(error)[:200]}.") from error


@functools.lru_cache(4)  # a sweep reads one spec many times
def _parsed(path: Path, data: bytes, text_keys: tuple[str, ...]) -> "yaml.Node | None":
    import yaml

    _check_extent(path, data)
    root = yaml.SafeLoader(data).get_single_node()
    if root is not None:
        _read_as_meant(path, root, text_keys)
    return root


def _check_extent(path: Path, data: bytes) -> None:
    """Counts values from the parser's events, before anything nested or aliased is built."""
    import yaml

    total = 0
    opened: list[tuple[str | None, int]] = []
    anchored: dict[str | None, int] = {}
    for event in yaml.parse(data, yaml.SafeLoader):
        if isinstance(event, yaml.CollectionEndEvent):
            anchor, start = opened.pop()
            anchored[anchor] = total - start
        elif isinstance(event, yaml.AliasEvent):
            is_inside_itself = any(anchor == event.anchor for anchor, _ in opened)
            total += MAX_YAML_VALUES + 1 if is_inside_itself else anchored.get(event.anchor, 1)
        elif isinstance(event, yaml.NodeEvent):
            opened += [(event.anchor, total)] if isinstance(event, yaml.CollectionStartEvent) else []
            total += 1
        if len(opened) > MAX_YAML_NESTING:
            raise DlDepthError(f"{path} is nested deeper than the limit of {MAX_YAML_NESTING} levels.")
        if total > MAX_YAML_VALUES:
            raise DlDepthError(f"{path} holds more than the limit of {MAX_YAML_VALUES:,} values, counting aliases.")


def _read_as_meant(path: Path, node: Any, text_keys: Sequence[str], parent: str = "") -> None:
    """YAML drops the first of two equal keys without a word, and takes 050 for an octal number."""
    if node.id == "mapping":
        seen = set()
        for key, value in node.value:
            if (name := fold_name(str(key.value))) in seen and name != "<<":
                raise DlDepthError(f"{path}:{key.start_mark.line + 1}: {key.value!r} is given twice. Keep one.")
            seen.add(name)
            _read_as_meant(path, value, text_keys, parent if parent == "args" else name)
    elif node.id == "sequence":
        for item in node.value:
            _read_as_meant(path, item, text_keys, parent)
    elif node.tag.endswith(_TYPED) and (
        parent in text_keys or (parent == "args" and re.fullmatch("0[0-9]+", node.value))
    ):
        node.tag = "tag:yaml.org,2002:str"
    elif node.tag.endswith(":int") and node.value.lstrip("+-").isdigit():
        node.value = str(int(node.value))


def is_stream(path: Path) -> bool:
    """Returns whether this is a device or a pipe, which can be written to but not replaced."""
    return path.exists() and not path.is_file()


@contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """Yields a scratch path that takes the place of `path` once it is wholly written."""
    target = path.resolve()
    scratch = target.with_name(f".{target.name}.{os.getpid()}.tmp")
    try:
        if is_stream(path):
            yield path
            return
        target.parent.mkdir(parents=True, exist_ok=True)
        try:
            yield scratch
            with scratch.open("rb+") as file:
                os.fsync(file.fileno())
            if target.exists():
                shutil.copymode(target, scratch)
            scratch.replace(target)
        finally:
            if scratch.exists():
                scratch.unlink()
    except OSError as error:
        raise DlDepthError(f"Cannot write {path}: {error.strerror}. Choose another place, or make room.") from error


def write_bytes(path: Path, data: bytes | memoryview) -> None:
    with replacing(path) as scratch:
        scratch.write_bytes(data)


def write_text(path: Path, text: str) -> None:
    write_bytes(path, text.encode())


def packaged_yaml(path: Path) -> Any:
    """One of our own data files, which needs none of the checks that users' files get."""
    import yaml

    return yaml.load(path.read_bytes(), getattr(yaml, "CSafeLoader", yaml.SafeLoader))
