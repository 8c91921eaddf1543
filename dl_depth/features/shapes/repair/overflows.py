"""Explains a number that its tensor's dtype cannot hold, such as -1e9 as a mask in float16."""

import math
from typing import Any

import torch

from dl_depth.engine.graph.faults import Fault, Fix
from dl_depth.engine.operators import torch_private
from dl_depth.features.shapes.explaining.site import Site
from dl_depth.features.shapes.repair.editing import PendingCall

_LARGEST = torch.finfo(torch.float16).max


def explain_overflow(site: Site, call: PendingCall, values: list[int], error: BaseException) -> list[Fault]:
    """Explains a call that failed because one of its numbers is beyond float16. Any other call has no faults."""
    if "without overflow" not in str(error) or "Half" not in str(error):
        return []
    numbers = [_as_number(argument) for argument in call.arguments]
    position = next((position for position, number in enumerate(numbers) if _LARGEST < abs(number) < math.inf), None)
    if position is None:
        return []
    number = numbers[position]
    written = f"{number:g}".replace("e+0", "e").replace("e+", "e")
    bound, adjective = ("min", "lowest") if number < 0 else ("max", "largest")
    halves = [value for value in values if site.values[value].dtype == "float16"][:1]
    dtype = "x.dtype" if halves else "torch.float16"
    edit = site.call_edit(f"torch.finfo({dtype}).{bound}")._replace(action="number", operand=position)
    fix = Fix(f"Write the {adjective} number that the dtype holds in place of {written}.", edits=(edit,))
    message = f"{written} does not fit in float16, which holds numbers from -{_LARGEST:,.0f} to {_LARGEST:,.0f}."
    return [site.fault(halves, [site.shape(value) for value in halves], message, fix)]


def _as_number(argument: Any) -> float:
    """Returns the value of a number or of a tensor without axes, and 0 for anything else."""
    if isinstance(argument, torch.Tensor) and argument.dim() == 0:
        with torch_private.outside_the_pass():
            return float(argument.detach())
    return argument if isinstance(argument, int | float) else 0
