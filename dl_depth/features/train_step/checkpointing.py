"""Makes the modules that a user names recompute their activations, without a change to the model's code."""

import functools
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from fnmatch import fnmatchcase
from typing import Any

import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

from dl_depth.engine.graph.module_paths import ancestors
from dl_depth.engine.operators import torch_private
from dl_depth.support.errors import DlDepthError, did_you_mean


def modules_matching(model: nn.Module, patterns: Sequence[str]) -> dict[str, nn.Module]:
    """Returns the outermost modules that match any of the patterns, by path.

    A pattern matches a path, the end of a path or a class. A `ModuleList` or `ModuleDict` stands for its items.
    """
    modules = {torch_private.public_path(path): module for path, module in model.named_modules()}
    matched: set[str] = set()
    for pattern in patterns:
        paths = {path for path, module in modules.items() if path and _matches(pattern, path, module)}
        if not paths:
            raise _no_match_error(pattern, modules)
        matched |= paths
    outermost: dict[str, nn.Module] = {}
    for path, module in modules.items():
        within = ancestors(path)
        is_list = isinstance(module, nn.ModuleList | nn.ModuleDict)
        if not is_list and not matched.isdisjoint(within) and outermost.keys().isdisjoint(within):
            outermost[path] = module
    if any(isinstance(module, torch.jit.ScriptModule) for module in outermost.values()):
        raise DlDepthError("--checkpoint cannot reach into TorchScript. Profile the model from before it was scripted.")
    return outermost


def _matches(pattern: str, path: str, module: nn.Module) -> bool:
    return (
        fnmatchcase(path, pattern) or fnmatchcase(path, f"*.{pattern}") or fnmatchcase(type(module).__name__, pattern)
    )


def _no_match_error(pattern: str, modules: dict[str, nn.Module]) -> DlDepthError:
    """Returns the error for a pattern that matches nothing, with one that would: the longest list of blocks."""
    classes = [type(module).__name__ for path, module in modules.items() if path]
    blocks_in: Counter[str] = Counter()
    for path, module in modules.items():
        parent, _, name = path.rpartition(".")
        if parent and name.isdigit() and list(module.children()):
            blocks_in[parent] += 1
    if blocks_in:
        example = f"'{blocks_in.most_common(1)[0][0]}.*'"
    elif classes:
        example = classes[0]
    else:
        example = "'blocks.*'"
    return DlDepthError(
        f"--checkpoint {pattern!r} matches no module.{did_you_mean(pattern, [*modules, *classes], 3)} "
        f"Give a module's class or path, as in --checkpoint {example}."
    )


@contextmanager
def checkpointed(modules: dict[str, nn.Module], called: set[str]) -> Iterator[None]:
    """Runs these modules under `torch.utils.checkpoint`, and adds the path of each that runs to `called`."""

    def run(path: str, forward: Any, *args: Any, **kwargs: Any) -> Any:
        called.add(path)
        # Keywords go in as arguments, since `checkpoint` has keywords of its own.
        return checkpoint(lambda args, kwargs: forward(*args, **kwargs), args, kwargs, use_reentrant=False)

    with ExitStack() as stack:
        for path, module in modules.items():
            attributes = vars(module)
            if "forward" in attributes:
                stack.callback(attributes.update, forward=attributes["forward"])
            else:
                stack.callback(attributes.pop, "forward", None)
            attributes["forward"] = functools.partial(run, path, module.forward)
        yield
