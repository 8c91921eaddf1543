"""Stops the import of a file that turns out to be a script, before it trains or destroys anything.

A script without `if __name__ == "__main__":` does all its work when it is imported, and would replace its checkpoints.
"""

import argparse
import ast
import functools
import sys
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from types import FrameType
from typing import Any

import torch
from torch.optim.optimizer import register_optimizer_step_pre_hook

from dl_depth.engine.loaders.file_guard import FileGuard, RunsAsScript
from dl_depth.support.interpreter import replaced
from dl_depth.support.ownership import is_users_file


@contextmanager
def stopping_scripts(target: str, files: FileGuard) -> Iterator[None]:
    """Ends an import as soon as it parses the command line, trains, or would destroy a user's file."""
    parse = argparse.ArgumentParser.parse_args

    def parse_given_args(parser: argparse.ArgumentParser, args: Any = None, namespace: Any = None) -> Any:
        if args is None:
            raise RunsAsScript("parses command-line arguments")
        return parse(parser, args, namespace)

    def refuse_step(*_: Any) -> None:
        raise RunsAsScript("trains")

    with ExitStack() as stack:
        stack.enter_context(replaced(argparse.ArgumentParser, "parse_args", parse_given_args))
        stack.enter_context(replaced(sys, "argv", [target]))
        stack.enter_context(register_optimizer_step_pre_hook(refuse_step))
        for name in ("backward", "grad"):
            stack.enter_context(replaced(torch.autograd, name, _refuse_in_loops(getattr(torch.autograd, name))))
        stack.enter_context(files.importing())
        yield


def _refuse_in_loops(differentiate: Callable[..., Any]) -> Callable[..., Any]:
    """Wraps a backward pass so that it ends an import that runs it in a loop. One alone only tries the model out."""

    @functools.wraps(differentiate)
    def check_and_differentiate(*args: Any, **kwargs: Any) -> Any:
        if any(map(_is_in_users_loop, _frames_of_import(sys._getframe(1)))):
            raise RunsAsScript("trains")
        return differentiate(*args, **kwargs)

    return check_and_differentiate


def _frames_of_import(frame: FrameType | None) -> list[FrameType]:
    """Returns the frames from this one out to the loader that imports the user's file, or none outside an import."""
    frames: list[FrameType] = []
    while frame is not None:
        if frame.f_globals.get("__name__") == "dl_depth.engine.loaders.user_code":
            return frames
        frames.append(frame)
        frame = frame.f_back
    return []  # a module that imports the wrapper by name keeps it after the import


def _is_in_users_loop(frame: FrameType) -> bool:
    """Returns whether a frame runs the user's code, at a line within a `for` or a `while`."""
    file = frame.f_code.co_filename
    if not is_users_file(file) or not Path(file).is_file():
        return False
    for node in ast.walk(ast.parse(Path(file).read_bytes())):
        if isinstance(node, ast.For | ast.While) and node.lineno <= frame.f_lineno <= (node.end_lineno or 0):
            return True
    return False
