"""Decides whether a file that is in the way may be replaced: only if it is a result of ours that nobody has edited.

Each result that goes to a file ends in a checksum of all before it, in a form that its format allows.
"""

import os
import stat
import zlib
from pathlib import Path

from dl_depth.output.document import WRITER
from dl_depth.support.errors import DlDepthError
from dl_depth.support.files import is_stream

_FIELD = "dldepth_checksum"
_COMMENT = WRITER + ", checksum {}"
_TEXT_ENDINGS = {
    "table": f"\n{_COMMENT}\n",
    "json": f',\n  "{_FIELD}": "{{}}"\n}}}}\n',
    "csv": ",{}\n",
    "markdown": f"\n<!-- {_COMMENT} -->\n",
    "html": f"<!-- {_COMMENT} -->\n",
    "svg": f"<!-- {_COMMENT} -->\n",
    "latex": f"% {_COMMENT}\n",
    "pdf": f"% {_COMMENT}\n",
    "mermaid": f"%% {_COMMENT}\n",
    "dot": f"// {_COMMENT}\n",
    "yaml": f"# {_COMMENT}\n",
}
_LARGEST_RESULT = 2**31  # bytes; a larger file is not read only to be refused


def with_checksum(result: bytes, format: str) -> bytes:
    """Returns the result as it goes into a file. Any edit of that breaks its checksum.

    >>> print(with_checksum(b"model,params\\na,1\\nb,2\\n", "csv").decode()[:-9])
    model,params,dldepth_checksum
    a,1,
    b,2,
    """
    if not result:
        return result
    if format == "json":
        body = result.removesuffix(b"\n}\n")
    elif format == "csv":
        headings, *rows = result.splitlines()
        body = headings + f",{_FIELD}\n".encode() + b",\n".join(rows)
    elif format == "png":
        body = result.removesuffix(_png_chunk(b"IEND"))
    else:
        body = result
    return body + _ending(body, format)


def _ending(body: bytes | memoryview, format: str) -> bytes:
    """Returns what follows the body in a file of this format. Its length depends on the format alone."""
    checksum = f"{zlib.crc32(body):08x}"
    if format == "png":
        return _png_chunk(b"tEXt", b"Comment\0" + _COMMENT.format(checksum).encode()) + _png_chunk(b"IEND")
    return _TEXT_ENDINGS[format].format(checksum).encode()


def _png_chunk(kind: bytes, data: bytes = b"") -> bytes:
    return len(data).to_bytes(4, "big") + kind + data + zlib.crc32(kind + data).to_bytes(4, "big")


def is_replaceable(path: Path) -> bool:
    """Returns whether nothing would be lost by writing here, and the file is not read-only."""
    if not path.is_file():
        return True
    status = path.stat()
    if not status.st_mode & stat.S_IWUSR or status.st_size > _LARGEST_RESULT:
        return False
    data = path.read_bytes()
    # git may check a file out with other line ends.
    return not data or _has_its_checksum(data) or _has_its_checksum(data.replace(b"\r\n", b"\n"))


def _has_its_checksum(data: bytes) -> bool:
    for format in (*_TEXT_ENDINGS, "png"):
        body = memoryview(data)[: -len(_ending(b"", format))]
        if data.endswith(_ending(body, format)):
            return True
    return False


def check_writable(path: Path, *, may_replace: bool) -> None:
    """Raises if a result could not be put here. Unless it `may_replace` any file, that includes an edited one."""
    if path.is_dir():
        raise refusal(path, "is a folder", "Name a file.")
    if is_stream(path):
        return
    folder = next(parent for parent in path.resolve().parents if parent.exists())
    if not folder.is_dir() or not os.access(folder, os.W_OK):
        raise DlDepthError(f"Cannot write {path}: {folder} is no folder that you may write in. Choose another place.")
    if not may_replace and not is_replaceable(path):
        is_read_only = not path.stat().st_mode & stat.S_IWUSR
        raise refusal(path, "is read-only" if is_read_only else "is not an unedited result of dldepth's")


def unused_name_beside(path: Path) -> Path:
    """Returns `report-2.csv` for `report.csv`, or the first such name after it that no file has."""
    number = 2
    while (unused := path.with_stem(f"{path.stem}-{number}")).exists():
        number += 1
    return unused


def refusal(path: Path, what: str, remedy: str = "Choose another name, or add --force.") -> DlDepthError:
    """Returns the error for a file that is not to be overwritten. `what` says why, as in "is a folder"."""
    return DlDepthError(f"Writing here would overwrite {path}, which {what}. {remedy}")
