"""The changes to how a whole model is run: its layout, autocast, and compiling."""

import ast
import functools
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import replace
from typing import Any

import torch
from torch import nn

from dl_depth.engine.capture.containers import with_tensors
from dl_depth.engine.capture.forward import autocast_trace, forward_trace
from dl_depth.engine.capture.open_model import OpenModel
from dl_depth.engine.graph.card import RECENT, Hardware
from dl_depth.engine.graph.settings import Convolution
from dl_depth.engine.graph.trace import Kind, Node, Trace
from dl_depth.features.speedups.change import Change, by_running
from dl_depth.features.speedups.other_calls import is_up_to_caller
from dl_depth.features.speedups.result import Withheld
from dl_depth.features.speedups.statements import statement_at
from dl_depth.support.errors import DlDepthError

_LAYOUTS = {4: "channels_last", 5: "channels_last_3d"}  # by the axes of a weight
_BFLOAT16_FROM = 8  # compute capability


def channels_last_changes(model: OpenModel, trace: Trace) -> Iterator[Change]:
    """Yields the change of layout, if the model has convolutions that it applies to, and still runs in it."""
    convolutions = [node for node in trace.nodes if isinstance(node.settings, Convolution)]
    axes = {len(value.shape) for value in trace.values if value.parameter is not None} & _LAYOUTS.keys()
    if model.settings.channels_last or not convolutions or len(axes) != 1:  # torch converts all weights alike
        return
    if _has_untried_view(trace):
        return
    (rank,) = axes
    layout = f"memory_format=torch.{_LAYOUTS[rank]}"
    with suppress(DlDepthError):  # as when it calls `view` on a feature map
        changed = forward_trace(model.with_settings(channels_last=True).with_traces(), confirms_failures=False)
        code = f"model = model.to({layout})"
        if any(len(item.shape) == rank for item in trace.input_specs):
            code += f"\nx = x.to({layout})"
        apply = functools.partial(_in_layout, rank)
        yield Change("channels_last", "Put channels last", [""], None, code, changed, apply=apply)


def _has_untried_view(trace: Trace) -> bool:
    """Returns whether a branch that other arguments would take calls `view`, which may fail in another layout."""
    places = [statement_at(source) for source in {node.source for node in trace.nodes}]
    ran = {statement for _, statement in places}
    functions = {file.function_of(statement): file for file, statement in places if statement}
    for function, file in functions.items():
        views = (node for node in ast.walk(function) if isinstance(node, ast.Attribute) and node.attr == "view")
        if any(file.statement_of(view) not in ran and is_up_to_caller(file, view) for view in views):
            return True
    return False


@contextmanager
def _in_layout(rank: int, module: nn.Module) -> Iterator[None]:
    layout = getattr(torch, _LAYOUTS[rank])

    def convert_inputs(_: nn.Module, inputs: Any) -> Any:
        return with_tensors(inputs, lambda tensor: tensor.to(memory_format=layout) if tensor.dim() == rank else tensor)

    with by_running(f"model.to(memory_format={layout})")(module), module.register_forward_pre_hook(convert_inputs):
        yield


def autocast_changes(model: OpenModel, trace: Trace, card: Hardware) -> Iterator[Change | Withheld]:
    """Yields autocast, if most products are in float32 and the card is faster in 16 bits."""
    dtype = "bfloat16" if (card.capability or RECENT) >= _BFLOAT16_FROM else "float16"
    products = [node for node in trace.nodes if node.macs]
    in_float32 = sum(node.macs for node in products if trace.values[node.outputs[0]].dtype == "float32")
    if model.settings.amp or 2 * in_float32 <= trace.macs or card.rate_for(dtype) == "float32":
        return
    try:
        changed = autocast_trace(model, dtype)
    except DlDepthError:
        yield Withheld("autocast", "Autocast", "", f"the model fails under it, as --amp {dtype} shows")
        return
    if table := _product_with_a_table(changed, dtype):
        reason = "it would round fixed numbers, such as coordinates, that this line multiplies"
        yield Withheld("autocast", "Autocast", table.source or "", reason)
        return
    code = f'with torch.autocast("cuda", torch.{dtype}): y = model(x)'
    note = f"It rounds each product to {dtype}, so check your own metric with it."
    if dtype == "float16":
        note += " Training needs a GradScaler."
    on_gpu = model.device is not None and model.device.type == "cuda"
    apply = (lambda _: torch.autocast("cuda", getattr(torch, dtype))) if on_gpu else None
    change = Change("autocast", "Autocast", [""], None, code, changed, [note], rounds=True)
    yield replace(change, apply=apply, not_run="it needs a GPU")


def _product_with_a_table(trace: Trace, dtype: str) -> Node | None:
    """Returns the first product in this dtype of which a factor is neither learned nor computed from an input.

    Training makes weights tolerate rounding. Positions, frequencies and grids need their digits.
    """
    for node in trace.nodes:
        if node.kind is Kind.PRODUCT and trace.values[node.outputs[0]].dtype == dtype:
            factors = (trace.values[value] for value in node.inputs)
            if any(not factor.varies and not factor.learned for factor in factors):
                return node
    return None


def compiling(trace: Trace) -> Change:
    """Returns the change that compiles the model. Its trace is the same, and is priced as compiled."""
    notes = ["Its graph breaks at each wait for a value."] if trace.waits else []
    code = "compiled = torch.compile(model)  # call this one, and save model"
    return Change("compile", "Compile", [""], None, code, trace, notes, not_run="compiling takes minutes")
