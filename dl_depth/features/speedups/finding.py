"""Finds the changes that keep a model's outputs, and prices each from a trace with that change."""

from collections.abc import Iterator
from contextlib import suppress
from typing import NamedTuple

from dl_depth.engine.capture.open_model import Build, OpenModel
from dl_depth.engine.figures.experts import find_routing
from dl_depth.engine.graph.card import Hardware
from dl_depth.engine.graph.trace import Trace
from dl_depth.features.hardware.compiled_memory import as_compiled
from dl_depth.features.hardware.latency import TimedPass
from dl_depth.features.hardware.naming import parse_hardware
from dl_depth.features.hardware.needs import peak_with_scores
from dl_depth.features.hardware.roofline import estimates_of
from dl_depth.features.speedups import whole_model
from dl_depth.features.speedups.attention.sites import fusable_sites, unfusable_attention
from dl_depth.features.speedups.change import Change
from dl_depth.features.speedups.constants import built_constants, constant_changes
from dl_depth.features.speedups.dataflow import Dataflow
from dl_depth.features.speedups.folding import folding_changes
from dl_depth.features.speedups.idle_layers import idle_layer_changes, idle_products
from dl_depth.features.speedups.padding import odd_widths, padding_changes
from dl_depth.features.speedups.recording import Recordings, settled_trace
from dl_depth.features.speedups.result import Advice, Speedup, Withheld
from dl_depth.features.speedups.running import with_run
from dl_depth.features.speedups.waits import after_trial, wait_changes
from dl_depth.support.errors import DlDepthError
from dl_depth.support.units import rounded

USUAL_CARD = "a100"  # prices the changes when no card is named
_LEAST_MEMORY = 0.1  # a change that costs a share of the time must save this share of the memory, and a larger one
_NOTABLE_BYTES = 100 * 10**6


class _Price(NamedTuple):
    ms: float
    peak_bytes: int


def find_speedups(model: OpenModel, trace: Trace, *, compiled: bool = False, timed: TimedPass | None = None) -> Advice:
    """Returns each change that saves time or memory in this forward pass. With a `timed` pass, it runs them too.

    Layout and autocast each take another recording, and suit one device and not another. So they are tried only if
    the model has a card, or is timed.
    """
    card = model.card or parse_hardware(USUAL_CARD)
    trace = settled_trace(model, trace)
    edits = list(_edits(model, trace))
    if model.card or timed:
        edits += whole_model.channels_last_changes(model, trace)
        edits += whole_model.autocast_changes(model, trace, card)
        if not compiled and trace.macs:
            edits.append(whole_model.compiling(trace))
    changes = [edit for edit in edits if isinstance(edit, Change)]

    before = _price(trace, card, compiled=compiled)
    speedups: list[Speedup] = []
    rejected: list[Speedup] = []
    for change in changes:
        after = _price(change.trace, card, compiled=compiled or change.kind == "compile")
        speedup = _speedup(change, before, after)
        time_cost = -speedup.saved_ms / (before.ms or 1)
        least_bytes = max(_LEAST_MEMORY, time_cost) * before.peak_bytes
        if time_cost > _LEAST_MEMORY:  # a few megabytes are not worth that
            least_bytes = max(least_bytes, _NOTABLE_BYTES)
        is_sound = time_cost < 0 or speedup.saved_bytes > least_bytes
        if is_sound and timed:
            speedup = with_run(speedup, change, model, timed)
            is_sound = speedup.run is None or speedup.run.outputs_agree
        (speedups if is_sound else rejected).append(speedup)
    speedups.sort(key=lambda speedup: -speedup.saved_ms)
    return Advice(speedups, rejected, card.name, before.ms, [edit for edit in edits if isinstance(edit, Withheld)])


def _edits(model: OpenModel, trace: Trace) -> Iterator[Change | Withheld]:
    """Yields the changes to the model's own code. It is built again only if the trace shows one that must be tried."""
    flow = Dataflow(trace)
    yield from folding_changes(flow)
    waits = list(wait_changes(flow))
    sites = fusable_sites(flow)
    yield from unfusable_attention(flow, sites)
    widths = odd_widths(flow)
    constants = built_constants(flow)
    if not (waits or sites or widths or constants or idle_products(flow)):
        return
    from dl_depth.features.speedups.attention.changes import attention_advice

    def try_on(build: Build) -> list[Change | Withheld]:
        recordings = Recordings(model, build, trace)
        return [
            *(after_trial(change, recordings) for change in waits),
            *constant_changes(flow, constants, recordings),
            *attention_advice(sites, recordings),
            *idle_layer_changes(flow, recordings),
            *padding_changes(widths, recordings),
        ]

    with suppress(DlDepthError):  # advice that cannot be tried is not given
        yield from model.run(try_on, model.name)


def _price(trace: Trace, card: Hardware, *, compiled: bool) -> _Price:
    trace = find_routing(trace).trace
    _, forecast = estimates_of(trace, card, compiled=compiled)
    return _Price(forecast.ms, peak_with_scores(as_compiled(trace) if compiled else trace, card.capability))


def _speedup(change: Change, before: _Price, after: _Price) -> Speedup:
    return Speedup(
        kind=change.kind,
        title=change.title,
        module=change.modules[0],
        modules=list(change.modules),
        source=change.source,
        change=change.code,
        saved_ms=rounded(before.ms - after.ms),
        saved_bytes=before.peak_bytes - after.peak_bytes,
        notes=list(change.notes),
        replaced_lines=list(change.replaced_lines),
    )
