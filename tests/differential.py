"""Holds skipped operators to PyTorch: the same verdict, shapes, dtypes and strides, and later the same elements."""

from contextlib import contextmanager, nullcontext
from unittest import mock

import torch

from dl_depth.engine.capture import isolation
from dl_depth.engine.capture.interception import Interceptor
from dl_depth.engine.capture.open_model import OpenModel
from dl_depth.engine.capture.skipping import prediction
from dl_depth.engine.capture.skipping.runners import SkippingRunner
from dl_depth.engine.operators.invocation import substitute, tensors_in

SKIP_ALL = prediction.Limits(computed=-1, drawn=-1, multiplied=-1, before_rule=-1)


@contextmanager
def as_if_large(limits=SKIP_ALL):
    """Small models take the routes of large ones: every operator is skipped, and no real run can overrule that."""
    with_build = OpenModel.with_build
    with (
        mock.patch.object(prediction, "LIMITS", limits),
        mock.patch.object(
            OpenModel, "with_build", lambda model, work, real=False, **options: with_build(model, work, **options)
        ),
    ):
        yield


def as_if_huge():
    """The same for tensors that are too large to try a real kernel on."""
    return as_if_large(SKIP_ALL._replace(tried=-1))


ROUTES = {"small": nullcontext, "large": as_if_large}


def copies(operands):
    """New tensors with the same strides, which overlap wherever the originals do."""
    wholes = {}

    def copy(tensor):
        if not prediction.is_plain(tensor):
            return tensor.clone()
        storage, key = tensor.untyped_storage(), (tensor.untyped_storage(), tensor.dtype)
        if key not in wholes:
            wholes[key] = torch.empty(0, dtype=tensor.dtype).set_(storage).clone()
        return wholes[key].as_strided(tensor.shape, tensor.stride(), tensor.storage_offset())

    return substitute(operands, copy)


def outcome(function, args, kwargs):
    """The tensors that a call returns or may have written, or else its error."""
    isolation.seed_everything(0)
    try:
        args, kwargs = copies((args, kwargs))
        result = function(*args, **kwargs)
    except Exception as error:
        return error
    return result, tensors_in([result, args, list(kwargs.values())])


def layout(tensor):
    """Strides say nothing along an axis of one element, or in an empty tensor."""
    if not prediction.is_plain(tensor):
        return tensor.layout, tensor.dtype
    steps = zip(tensor.shape, tensor.stride(), strict=True)
    return tuple(tensor.shape), tensor.dtype, [stride for size, stride in steps if size > 1 and tensor.numel()]


def difference(function, args, kwargs=None, *, values=True):
    """How skipping a call differs from running it, or None. Use it inside `as_if_large` or `as_if_huge`."""
    runner = SkippingRunner()
    with torch.no_grad():
        expected = outcome(function, args, kwargs or {})
        with Interceptor(runner).intercepting():
            got = outcome(function, args, kwargs or {})
    if isinstance(expected, Exception):
        return None if isinstance(got, Exception) else f"accepted, but PyTorch raises {expected!r}"
    if isinstance(got, Exception):
        return f"rejected with {got!r}, but PyTorch runs it"
    if (ours := list(map(layout, got[1]))) != (theirs := list(map(layout, expected[1]))):
        return f"layouts {ours}, but PyTorch gives {theirs}"
    runner.require(got[1])
    try:
        if values:
            torch.testing.assert_close(got[1], expected[1], equal_nan=True)
            assert tensors_in([got[0]]) or repr(got[0]) == repr(expected[0]), f"{got[0]} is not {expected[0]}"
    except AssertionError as error:
        return f"other elements once computed: {error}"
    return None
