"""The one way from a MODEL, its arguments and its inputs to something that can be run."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

import torch
from torch import nn

from dl_depth.capture import containers, devices, isolation
from dl_depth.capture.execution import SEED
from dl_depth.capture.integers import Fills, PassFailed
from dl_depth.capture.subject import Arguments, Subject
from dl_depth.graph.shapes import Input
from dl_depth.loaders import objects, user_code
from dl_depth.loaders.inputs import Fit, as_arguments, make_tensors, read_inputs, with_defaults
from dl_depth.loaders.kinds import LOADERS, Context, Loaded, split_reference
from dl_depth.loaders.request import Request
from dl_depth.support.errors import DlDepthError

_AS_GIVEN = Fit()


@contextmanager
def open_model(request: Request, fit: Fit = _AS_GIVEN) -> Iterator[Subject]:
    """While the context lasts, the user's code is importable, libraries are quiet, and global state is on loan."""
    given, args, inputs_from = read_inputs(request.inputs), dict(request.args or {}), request.inputs_from
    dtype = getattr(torch, request.cast_to) if request.cast_to else None
    has_inputs = bool(given.args or given.kwargs)
    if has_inputs and inputs_from:
        raise DlDepthError("Give the inputs with either -i or --inputs-from, not both.")
    with isolation.sandbox(), ExitStack() as stack:
        imports = stack.enter_context(user_code.Imports())
        isolation.seed_everything(SEED)
        with devices.Redirection(devices.CPU).applied():
            positional = list(request.positional)
            loaded = _load(request.model, Context(args, fit, stack, imports, positional, request.swept))
            if positional:
                raise DlDepthError(f"{loaded.name} takes its arguments by name, as in {loaded.name}(num_classes=10).")
            supply = _input_function(inputs_from, imports) if inputs_from else None

        def make_inputs(module: nn.Module, fills: Fills) -> Arguments:
            if supply:
                try:
                    return _cast(as_arguments(supply()), dtype)
                except (Exception, SystemExit) as error:
                    raise PassFailed(f"{inputs_from} failed{subject.explain(error)}") from error
            wanted = fit.applied_to(
                with_defaults(given, loaded.default_inputs(module)) if loaded.default_inputs else given
            )
            if not wanted.args and not wanted.kwargs:
                raise DlDepthError(
                    f"{loaded.name} has no default input. Give its shape, as in -i 1x3x224x224, or use --inputs-from."
                )
            if loaded.complete_inputs:
                wanted = loaded.complete_inputs(module, wanted, given)
                subject.makes_up_inputs = any(
                    isinstance(item, Input) for item in (*wanted.args, *wanted.kwargs.values())
                )
            return make_tensors(_cast(wanted, dtype), module, fills)

        has_shapes = any(isinstance(item, Input) for item in (*given.args, *given.kwargs.values()))
        subject = Subject(
            name=request.label or loaded.name,
            build=loaded.build,
            make_inputs=make_inputs,
            reimport=imports.renew,
            factory=loaded.factory,
            borrowed=loaded.borrowed and dtype is None,
            dtype=dtype,
            casts_a_copy=loaded.borrowed,
            method=loaded.method,
            file=loaded.file,
            args=args,
            notes=loaded.notes,
            positions=loaded.positions,
            makes_up_inputs=not supply and (has_shapes or not has_inputs),
        )
        yield subject


def _cast(arguments: Arguments, dtype: torch.dtype | None) -> Arguments:
    if dtype is None:
        return arguments
    return containers.with_tensors(arguments, lambda tensor: tensor.to(dtype) if tensor.is_floating_point() else tensor)


def _load(model: Any, context: Context) -> Loaded:
    if not isinstance(model, str | Path):
        return objects.from_instance(model, context)
    reference = str(model).strip()
    return next(loader for loader in LOADERS if loader.accepts(reference)).load(reference, context)


def _input_function(reference: str, imports: user_code.Imports) -> Callable[[], Any]:
    target, name = split_reference(reference)
    if name is None:
        raise DlDepthError(f"Name the function that makes the inputs, as in --inputs-from {target}:make_inputs.")
    user_code.attribute(imports.module(target), name, target, [])

    def supply() -> Any:
        found = user_code.attribute(imports.module(target), name, target, [])
        return found() if callable(found) else found

    return supply
