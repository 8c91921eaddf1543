"""Measures the gradients of one model, with real weights, on one batch."""

import math
from collections.abc import Callable, Sequence
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import nn

from dl_depth.engine.capture import containers, isolation, snapshots
from dl_depth.engine.capture.devices import CPU
from dl_depth.engine.capture.forward import forward_trace
from dl_depth.engine.capture.open_model import Arguments, OpenModel, bytes_to_run, set_mode
from dl_depth.engine.figures.depth.bitsets import members
from dl_depth.engine.figures.depth.topology import Topology
from dl_depth.engine.figures.layers import LayerTable
from dl_depth.engine.graph.shapes import Input, dtype_name
from dl_depth.engine.graph.trace import Trace
from dl_depth.engine.loaders.inputs import Fit
from dl_depth.features.gradients import weights
from dl_depth.features.gradients.detaching import DetachedPass, Gradient
from dl_depth.features.gradients.options import Options
from dl_depth.features.gradients.paths import PathGradients
from dl_depth.features.gradients.result import Gradients, LayerGradient, Setup
from dl_depth.features.gradients.scaling import NOTHING, NotFinite, ScaledSums, log_norm
from dl_depth.features.gradients.verdict import Reading, first_to_last, judge
from dl_depth.support.errors import DlDepthError
from dl_depth.support.progress import Progress, silent

# Given the shapes of a model's inputs, a number of samples and a seed, gives images and their labels.
Sampler = Callable[[Sequence[Input], int, int], tuple[torch.Tensor, torch.Tensor]]


class Batch(NamedTuple):
    arguments: Arguments
    max_paths: int
    labels: torch.Tensor | None = None  # random without


def measure_gradients(
    model: OpenModel, options: Options, sample: Sampler | None = None, progress: Progress = silent
) -> Gradients:
    device, file = model.device or CPU, options.weights
    # A file that happens to be called "he" must not read as the initialisation.
    start = options.init if file is None else f"./{file}" if str(file) in ("own", "he") else str(file)
    setup = Setup(start, options.data, "training" if options.training else "eval", str(device), options.seed)
    trace = forward_trace(model, always_spread=True)
    given = next((item.shape[0] for item in trace.input_specs if len(item.shape) > 1), 1)
    count = options.batch_for(given) if model.makes_up_inputs else given
    needed = bytes_to_run(trace, backward=True, times=-(-count // max(given, 1)))
    module, arguments = model.ready_to_run(
        device, "Measuring gradients", seed=setup.seed, needed=needed, fit=Fit(batch=options.batch_for)
    )
    if file:
        weights.load_weights(module, Path(file).expanduser())
    elif options.init == "he":
        weights.initialise_he(module, trace)
    batch = Batch(arguments, options.max_paths)
    if sample:
        images, labels = sample(trace.input_specs, count, setup.seed)
        batch = Batch(with_images(arguments, images.to(device)), options.max_paths, labels)
    return probe(model, module, batch, setup, progress)


def with_images(arguments: Arguments, images: torch.Tensor) -> Arguments:
    """The model's one input, by position or by name as it was given."""
    return Arguments((images,), {}) if arguments.args else Arguments((), dict.fromkeys(arguments.kwargs, images))


def probe(model: OpenModel, module: nn.Module, batch: Batch, setup: Setup, progress: Progress = silent) -> Gradients:
    """`module` is used up: its mode, dtype and running statistics change."""
    device = torch.device(setup.device)
    is_double = any(tensor.dtype == torch.float64 for tensor in module.parameters())
    with isolation.global_state_restored(device), torch.enable_grad():
        for dtype in (torch.float32, torch.float64)[is_double:]:
            _prepare(module, dtype, training=setup.mode == "training")
            isolation.seed_everything(setup.seed, device)
            passed = DetachedPass(model, module, containers.cast_floats(batch.arguments, dtype), device)
            if dtype is torch.float32 and not passed.is_in_range:
                continue
            failing = f"The backward pass of {model.name}"
            with model.blamed(failing, lambda _: "It could not be trained as it is written."), suppress(NotFinite):
                return _measure(model, passed, batch, setup._replace(dtype=dtype_name(dtype)), progress)
    raise DlDepthError(
        f"The loss or the gradients of {model.name} are not finite, even in float64, so it would not train as it "
        "is. Look for a division by zero, add norms, or try --init he."
    )


def _prepare(module: nn.Module, dtype: torch.dtype, *, training: bool) -> None:
    set_mode(module, training=training)
    for part in module.modules():
        if isinstance(part, nn.RNNBase) and not part.training:
            # cuDNN has no backward pass in eval mode. Without dropout, the two modes compute the same.
            part.training, part.dropout = True, 0.0
    for tensor in snapshots.own_tensors(module):
        if tensor.is_floating_point() and tensor.is_leaf:
            tensor.data = tensor.data.to(dtype)
            tensor.requires_grad_(isinstance(tensor, nn.Parameter))
    torch.set_default_dtype(dtype)


def _measure(model: OpenModel, passed: DetachedPass, batch: Batch, setup: Setup, progress: Progress) -> Gradients:
    eval_trace = model.traces["forward"]
    topology = _without_training_heads(passed.trace, eval_trace)
    trace = topology.trace
    tensors = dict(zip(passed.trace.outputs, passed.outputs, strict=True))
    ends = [tensors[end] for end in topology.ends if tensors[end].requires_grad]
    if not ends:
        raise DlDepthError(
            f"No output of {model.name} has a gradient: it is detached, made of integers, or on no path from an "
            "input through a weight layer. Return the scores that a loss would read."
        )
    is_scores = all(end.dim() == 2 and end.shape[1] > 1 and end.is_floating_point() for end in ends)
    generator = torch.Generator().manual_seed(setup.seed)
    terms = [_cross_entropy(it, batch.labels, generator) if is_scores else _projection(it, generator) for it in ends]
    loss = torch.stack(terms).sum()
    if not loss.isfinite():
        raise NotFinite
    start = passed.start_at(loss)
    table = LayerTable(topology)
    paths = PathGradients(passed, passed.vertices(topology, table.projections, start), start, progress)
    on_paths = table.paths.shares()
    logs = _weight_gradients(passed, start, progress)
    rows = ((table.layers[table.row_of[node]], logs.get(node, NOTHING)) for node in topology.vertex_of)
    measured = [(row, log) for row, log in rows if (row.fused_with or row.name) in on_paths]
    readings = [Reading(max(row.depth or 0, 1), log / math.log(10), row) for row, log in measured if log != NOTHING]
    verdict, reason = judge(readings)
    return Gradients(
        model=model.name,
        inputs=list(trace.input_specs),
        setup=setup._replace(loss="cross-entropy" if is_scores else "projection"),
        depth=table.paths.depth(),
        gradient_depth=paths.depth(batch.max_paths, setup.seed),
        verdict=verdict,
        reason=reason,
        log10_first_to_last=None if verdict == "blocked" else first_to_last(readings),
        zero_initialised=list(dict.fromkeys(trace.module_of(trace.nodes[node]) for node in passed.zero_scaled)),
        layers_skipped=max(len(Topology(eval_trace).node_of) - len(topology.node_of), 0),
        layers=[_layer(row.label, row.depth or 0, log) for row, log in measured],
    )


def _without_training_heads(trace: Trace, eval_trace: Trace) -> Topology:
    """Auxiliary heads are left out, so that the paths are those of the effective depth."""
    topology, evaluated = Topology(trace), {call.module for call in eval_trace.calls}

    def is_evaluated(value: int) -> bool:
        nodes = (topology.node_of[vertex] for vertex in members(topology.frontier[value]) if vertex in topology.node_of)
        return all(trace.calls[trace.nodes[node].call].module in evaluated for node in nodes)

    kept = tuple(filter(is_evaluated, trace.outputs))
    return Topology(trace._replace(outputs=kept)) if 0 < len(kept) < len(trace.outputs) else topology


def _cross_entropy(scores: torch.Tensor, labels: torch.Tensor | None, generator: torch.Generator) -> torch.Tensor:
    count, classes = scores.shape
    labels = torch.randint(classes, (count,), generator=generator) if labels is None else labels
    if len(labels) != count or int(labels.max()) >= classes:
        raise DlDepthError(
            f"The model gives {count}x{classes} scores, which do not fit the data's labels. Set its classes with --arg."
        )
    return F.cross_entropy(scores, labels.to(scores.device))


def _projection(output: torch.Tensor, generator: torch.Generator) -> torch.Tensor:
    output = torch.view_as_real(output) if output.is_complex() else output
    direction = torch.randn(output.shape, generator=generator, dtype=torch.float32)
    return (output * (direction / direction.norm()).to(output)).sum()


def _weight_gradients(passed: DetachedPass, start: Gradient, progress: Progress) -> dict[int, float]:
    """An ordinary backward pass, rescaled at every layer. Returns the log norm for each weight layer's node."""
    logs = {}
    sums = ScaledSums()
    sums.add(passed.backward(start, range(min(start)))[0], 0.0)
    for done, detached in enumerate(reversed(passed.calls)):
        progress("Backward pass", done, len(passed.calls))
        gradient, log = sums.take(detached.points)
        if gradient:
            weights = [weight for own in detached.weights.values() for weight in own]
            arrived, found = passed.backward(gradient, range(detached.points[0]), weights)
            sums.add(arrived, log)
            for node, own in detached.weights.items():
                logs[node], found = log + log_norm(found[: len(own)]), found[len(own) :]
    return logs


def _layer(name: str, depth: int, log: float) -> LayerGradient:
    if log == NOTHING:
        return LayerGradient(name, depth, 0.0, None)
    return LayerGradient(name, depth, math.exp(log) if abs(log) < 700 else None, log / math.log(10))
