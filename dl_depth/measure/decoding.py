"""One more token, recorded from the model's own cached pass after the input has filled the cache."""

import inspect
from collections.abc import Callable, Mapping
from dataclasses import dataclass, fields, replace
from typing import Any

import torch
from torch import nn

from dl_depth.analysis.caches import CACHE_NAMES
from dl_depth.analysis.experts import find_routing
from dl_depth.capture import containers, parameters
from dl_depth.capture.devices import parse_device
from dl_depth.capture.execution import ForwardFailed, run_forward
from dl_depth.capture.forward import capture
from dl_depth.capture.integers import Fills
from dl_depth.capture.subject import Arguments, Subject
from dl_depth.graph.nodes import Graph, Kind
from dl_depth.loaders.loading import open_model
from dl_depth.loaders.request import Request
from dl_depth.results.decoding import Decode
from dl_depth.results.report import Report, build_report
from dl_depth.results.roofline import Hardware, decoding_roofline
from dl_depth.support.errors import DlDepthError


@dataclass
class _Step(Subject):
    """The same model, whose inputs are a new token and the cache."""

    cache_bytes: int = 0


def record_step(subject: Subject, device: torch.device | None) -> tuple[Graph, int]:
    """The graph of the step, and the size of the cache before it."""

    def make_inputs(model: nn.Module, fills: Fills) -> Arguments:
        accepted = _accepted(subject, model)
        name = next((name for name in CACHE_NAMES if name in accepted), None)
        given = subject.make_inputs(model, subject.fills).to(next(model.parameters(), torch.empty(0)).device)
        named = dict(zip(accepted, given.args, strict=False)) | given.kwargs
        tokens = "decoder_input_ids" if "decoder_input_ids" in named else "input_ids"
        if name is None or tokens not in named:
            raise _no_cache(subject)
        options = {"use_cache": True} if "use_cache" in accepted else {}
        shortcut = {"logits_to_keep": 1} if "logits_to_keep" in accepted else {}
        outputs = run_forward(subject, model, Arguments((), named | options | shortcut))
        outputs = outputs if isinstance(outputs, Mapping) else {}
        cache = next((outputs[key] for key in (name, *CACHE_NAMES) if outputs.get(key) is not None), None)
        # Integers in a cache count its positions.
        held = [tensor for tensor in containers.find_tensors(cache) if tensor.is_floating_point() and tensor.numel()]
        if not held:
            raise _no_cache(subject)
        step.cache_bytes = sum(map(parameters.stored_bytes, held))
        kwargs = {tokens: named[tokens][..., -1:], name: cache, **options}
        if "encoder_last_hidden_state" in outputs:
            kwargs["encoder_outputs"] = _encoded(outputs["encoder_last_hidden_state"])
        return Arguments((), kwargs)

    step = _Step(**{field.name: getattr(subject, field.name) for field in fields(subject) if field.init})
    step.make_inputs, step.makes_up_inputs = make_inputs, False
    try:
        return capture(step, device), step.cache_bytes
    except ForwardFailed as error:
        cause = str(error).partition("\n")[0]  # the rest lists every tensor of the cache
        raise ForwardFailed(f"{cause}\n--decode needs room for one more token. Try a shorter input.") from error


def _unbroken_step(subject: Subject, device: torch.device | None) -> tuple[Graph, int]:
    graph, cache_bytes = record_step(subject, device)
    if graph.is_broken:
        raise DlDepthError(f"The cached pass of {subject.name} fails on its shapes. Leave out --decode.")
    return graph, cache_bytes


def step_report(request: Request, prompt: Report, hardware: Hardware | None) -> Report:
    """A report of the step alone, under the name and the inputs of its prompt."""
    with open_model(request) as subject:
        graph, _ = _unbroken_step(subject, None if request.device is None else parse_device(request.device))
    roofline = decoding_roofline(find_routing(graph).graph, hardware) if hardware else None
    return replace(build_report(graph, prompt.model, {}), inputs=prompt.inputs, roofline=roofline)


def measure_decoding(subject: Subject, device: torch.device | None, hardware: Hardware | None = None) -> Decode:
    graph, cache_bytes = _unbroken_step(subject, device)
    graph = find_routing(graph).graph
    complete = all(node.kind is not Kind.UNKNOWN for node in graph.nodes)
    roofline = decoding_roofline(graph, hardware) if hardware else None
    return Decode(sum(node.cost.macs for node in graph.nodes), cache_bytes, complete, roofline=roofline)


def _accepted(subject: Subject, model: Any) -> Mapping[str, inspect.Parameter]:
    """An adapter passes its keywords on to its base model."""
    inner = model.get_base_model() if hasattr(model, "get_base_model") else model
    forward: Callable[..., Any] = subject.entry_point(inner)
    return inspect.signature(forward.forward if isinstance(forward, nn.Module) else forward).parameters


def _encoded(states: torch.Tensor) -> Any:
    """Some models index this and some read its attributes."""
    from transformers.modeling_outputs import MoEModelOutput

    return MoEModelOutput(last_hidden_state=states)


def _no_cache(subject: Subject) -> DlDepthError:
    return DlDepthError(
        f"{subject.name} keeps no cache between tokens, so it has no decoding step. --decode needs a model that takes "
        "input_ids, and takes and returns a cache or past_key_values by name, as a causal language model does."
    )
