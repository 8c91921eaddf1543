"""Measures the gradients of one model, with real weights, on one batch."""

import math
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import nn

from dl_depth.engine.capture import containers, isolation, snapshots
from dl_depth.engine.capture.devices import CPU
from dl_depth.engine.capture.failures import PassFailed
from dl_depth.engine.capture.forward import forward_trace
from dl_depth.engine.capture.open_model import Arguments, OpenModel, bytes_to_run, set_mode
from dl_depth.engine.figures.depth.bitsets import members
from dl_depth.engine.figures.depth.topology import Topology
from dl_depth.engine.figures.layers import LayerTable
from dl_depth.engine.graph.shapes import Input, dtype_name
from dl_depth.engine.graph.trace import Trace
from dl_depth.engine.loaders.inputs import Adjustments
from dl_depth.features.gradients import weights
from dl_depth.features.gradients.detaching import DetachedPass, Gradient
from dl_depth.features.gradients.options import GradientOptions
from dl_depth.features.gradients.paths import PathGradients
from dl_depth.features.gradients.result import Gradients, LayerGradient, Setup
from dl_depth.features.gradients.scaling import NOTHING, NotFinite, ScaledSums, log_norm
from dl_depth.features.gradients.verdict import NormReading, first_to_last, judge
from dl_depth.support.errors import DlDepthError
from dl_depth.support.progress import Progress, silent

# Given the shapes of a model's inputs, a number of samples and a seed, gives images and their labels.
Sampler = Callable[[Sequence[Input], int, int], tuple[torch.Tensor, torch.Tensor]]
_ADVICE_ON_TARGETS = "If it needs targets in training mode, use `dldepth gradients --eval`."


class Batch(NamedTuple):
    """What the gradients are measured on, and the budget of paths."""

    arguments: Arguments
    max_paths: int
    labels: torch.Tensor | None = None  # random without


def measure_gradients(
    model: OpenModel, options: GradientOptions, sample: Sampler | None = None, progress: Progress = silent
) -> Gradients:
    """Returns the gradients of a copy of the model with real weights, on random inputs or those of `sample`."""
    device = model.device or CPU
    mode = "training" if options.training else "eval"
    setup = Setup(_name_of_weights(options), options.data, mode, str(device), options.seed)
    trace = forward_trace(model, always_spread=True)
    given = next((item.shape[0] for item in trace.input_specs if len(item.shape) > 1), 1)
    count = options.batch_for(given) if model.makes_up_inputs else given
    needed = bytes_to_run(trace, backward=True, times=math.ceil(count / max(given, 1)))
    module, arguments = model.ready_to_run(
        device, "Measuring gradients", seed=setup.seed, needed=needed, fit=Adjustments(batch=options.batch_for)
    )
    if options.weights:
        setup = setup._replace(averaged_beside=weights.load_weights(module, options.weights))
    elif options.init == "he":
        weights.initialise_he(module, trace)
    batch = Batch(arguments, options.max_paths)
    if sample:
        images, labels = sample(trace.input_specs, count, setup.seed)
        batch = Batch(with_images(arguments, images.to(device)), options.max_paths, labels)
    return probe(model, module, batch, setup, progress)


def _name_of_weights(options: GradientOptions) -> str:
    """Returns where the weights come from: `own`, `he` or a file."""
    if options.weights is None:
        return options.init
    if str(options.weights) in ("own", "he"):  # a file of that name must not read as the initialisation
        return f"./{options.weights}"
    return str(options.weights)


def with_images(arguments: Arguments, images: torch.Tensor) -> Arguments:
    """Returns the images as the model's one input, by position or by name as that was given."""
    if arguments.args:
        return Arguments((images,), {})
    return Arguments((), dict.fromkeys(arguments.kwargs, images))


def probe(model: OpenModel, module: nn.Module, batch: Batch, setup: Setup, progress: Progress = silent) -> Gradients:
    """Measures a module's gradients on a batch: in float32, and in float64 if they leave its range.

    `module` is used up: its mode, dtype and running statistics change.
    """
    device = torch.device(setup.device)
    is_double = any(tensor.dtype == torch.float64 for tensor in module.parameters())
    dtypes = [torch.float64] if is_double else [torch.float32, torch.float64]
    with isolation.global_state_restored(device), torch.enable_grad():
        for dtype in dtypes:
            _prepare_for_gradients(module, dtype, training=setup.mode == "training")
            isolation.seed_everything(setup.seed, device)
            try:
                detached_pass = DetachedPass(model, module, containers.cast_floats(batch.arguments, dtype), device)
            except PassFailed as failure:
                if setup.mode != "training":
                    raise
                raise PassFailed(f"{failure}\n{_ADVICE_ON_TARGETS}") from failure
            if dtype is torch.float32 and not detached_pass.is_in_range:
                continue
            failing = f"The backward pass of {model.name}"
            with (
                model.wrap_user_errors(failing, lambda _: "It could not be trained as it is written."),
                suppress(NotFinite),
            ):
                return _measure(model, detached_pass, batch, setup._replace(dtype=dtype_name(dtype)), progress)
    raise DlDepthError(
        f"The loss or the gradients of {model.name} are not finite, even in float64, so it would not train as it "
        "is. Look for a division by zero, add norms, or try --init he."
    )


def _prepare_for_gradients(module: nn.Module, dtype: torch.dtype, *, training: bool) -> None:
    """Sets the module's mode, casts it, and unfreezes its parameters. The dtype becomes torch's default."""
    set_mode(module, training=training)
    for part in module.modules():
        if isinstance(part, nn.RNNBase) and not part.training:
            # cuDNN has no backward pass in eval mode. Without dropout, the two modes compute the same.
            part.training = True
            part.dropout = 0.0
    for tensor in snapshots.tensors_of_model(module):
        if tensor.is_floating_point() and tensor.is_leaf:
            tensor.data = tensor.data.to(dtype)
            tensor.requires_grad_(isinstance(tensor, nn.Parameter))
    torch.set_default_dtype(dtype)


def _measure(
    model: OpenModel, detached_pass: DetachedPass, batch: Batch, setup: Setup, progress: Progress
) -> Gradients:
    """Runs the backward passes of a finished forward pass, and returns the norms, their verdict and the depth."""
    eval_trace = model.traces["forward"]
    topology = _without_training_heads(detached_pass.trace, eval_trace)
    trace = topology.trace
    outputs = _outputs_with_gradient(model.name, detached_pass, topology)
    loss, loss_name = _loss_of(outputs, batch.labels, setup.seed)
    start = detached_pass.start_at(loss)

    table = LayerTable(topology)
    vertices = detached_pass.vertices(topology, table.projections, start)
    paths = PathGradients(detached_pass, vertices, start, progress)
    on_paths = table.paths.shares()
    log_norms = _weight_log_norms(detached_pass, start, progress)
    layers, readings = [], []
    for node in topology.vertex_of:
        row = table.layers[table.row_of[node]]
        if (row.fused_with or row.name) not in on_paths:
            continue
        log = log_norms.get(node, NOTHING)
        layers.append(_layer_gradient(row.label, row.depth or 0, log))
        if log != NOTHING:
            readings.append(NormReading(max(row.depth or 0, 1), log / math.log(10), row))

    verdict, reason = judge(readings)
    zero_modules = (trace.module_of(trace.nodes[node]) for node in detached_pass.zero_scaled)
    return Gradients(
        model=model.name,
        inputs=list(trace.input_specs),
        setup=setup._replace(loss=loss_name),
        depth=table.paths.depth(),
        gradient_depth=paths.depth(batch.max_paths, setup.seed),
        verdict=verdict,
        reason=reason,
        log10_first_to_last=None if verdict == "blocked" else first_to_last(readings),
        zero_initialised=list(dict.fromkeys(zero_modules)),
        layers_skipped=max(len(Topology(eval_trace).node_of) - len(topology.node_of), 0),
        layers=layers,
    )


def _outputs_with_gradient(model_name: str, detached_pass: DetachedPass, topology: Topology) -> list[torch.Tensor]:
    """Returns the outputs at which paths end and that have a gradient. Raises if there is none."""
    tensors = dict(zip(detached_pass.trace.outputs, detached_pass.outputs, strict=True))
    outputs = [tensors[end] for end in topology.ends if tensors[end].requires_grad]
    if not outputs:
        raise DlDepthError(
            f"No output of {model_name} has a gradient: it is detached, made of integers, or on no path from an "
            "input through a weight layer. Return the scores that a loss would read."
        )
    return outputs


def _loss_of(outputs: list[torch.Tensor], labels: torch.Tensor | None, seed: int) -> tuple[torch.Tensor, str]:
    """Returns the loss and its name: cross-entropy if all outputs are class scores, and otherwise a projection."""
    generator = torch.Generator().manual_seed(seed)
    if all(output.dim() == 2 and output.shape[1] > 1 and output.is_floating_point() for output in outputs):
        name = "cross-entropy"
        terms = [_cross_entropy_loss(output, labels, generator) for output in outputs]
    else:
        name = "projection"
        terms = [_projection_loss(output, generator) for output in outputs]
    loss = torch.stack(terms).sum()
    if not loss.isfinite():
        raise NotFinite
    return loss, name


def _without_training_heads(trace: Trace, eval_trace: Trace) -> Topology:
    """Returns the topology without auxiliary heads, so that its paths are those of the effective depth."""
    topology = Topology(trace)
    evaluated = {call.module for call in eval_trace.calls}

    def is_evaluated(value: int) -> bool:
        nodes = (topology.node_of[vertex] for vertex in members(topology.frontier[value]) if vertex in topology.node_of)
        return all(trace.calls[trace.nodes[node].call].module in evaluated for node in nodes)

    kept = tuple(filter(is_evaluated, trace.outputs))
    if 0 < len(kept) < len(trace.outputs):
        return Topology(trace._replace(outputs=kept))
    return topology


def _cross_entropy_loss(scores: torch.Tensor, labels: torch.Tensor | None, generator: torch.Generator) -> torch.Tensor:
    count, classes = scores.shape
    if labels is None:
        labels = torch.randint(classes, (count,), generator=generator)
    if len(labels) != count or int(labels.max()) >= classes:
        raise DlDepthError(
            f"The model gives {count}x{classes} scores, which do not fit the data's labels. Set its classes with --arg."
        )
    return F.cross_entropy(scores, labels.to(scores.device))


def _projection_loss(output: torch.Tensor, generator: torch.Generator) -> torch.Tensor:
    """Returns the output's component along a random unit vector."""
    if output.is_complex():
        output = torch.view_as_real(output)
    direction = torch.randn(output.shape, generator=generator, dtype=torch.float32)
    return (output * (direction / direction.norm()).to(output)).sum()


def _weight_log_norms(detached_pass: DetachedPass, start: Gradient, progress: Progress) -> dict[int, float]:
    """Returns the log norm of each layer's weight gradient, by node, from a backward pass rescaled at every layer."""
    log_norms = {}
    sums = ScaledSums()
    arrived, _ = detached_pass.backward(start, range(min(start)))
    sums.add(arrived, 0.0)
    for done, call in enumerate(reversed(detached_pass.calls)):
        progress("Backward pass", done, len(detached_pass.calls))
        gradient, log_scale = sums.take(call.points)
        if not gradient:
            continue
        call_weights = [weight for layer_weights in call.weights.values() for weight in layer_weights]
        arrived, weight_gradients = detached_pass.backward(gradient, range(call.points[0]), call_weights)
        sums.add(arrived, log_scale)
        for node, layer_weights in call.weights.items():
            log_norms[node] = log_scale + log_norm(weight_gradients[: len(layer_weights)])
            del weight_gradients[: len(layer_weights)]
    return log_norms


def _layer_gradient(name: str, depth: int, log: float) -> LayerGradient:
    """Returns a layer's row from the natural logarithm of its norm, which may be too far out for a float."""
    if log == NOTHING:
        return LayerGradient(name, depth, 0.0, None)
    return LayerGradient(name, depth, math.exp(log) if abs(log) < 700 else None, log / math.log(10))
