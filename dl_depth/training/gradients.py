"""Sets up what `dldepth gradients` measures: real weights and a batch."""

from contextlib import suppress
from pathlib import Path

import torch

from dl_depth.analysis.topology import layer_kind
from dl_depth.capture import isolation
from dl_depth.capture.devices import CPU
from dl_depth.capture.forward import ForwardFailed, ready_to_run, run_forward
from dl_depth.capture.subject import Arguments, Subject
from dl_depth.graph import Graph, Kind
from dl_depth.measurements import Gradients, Setup
from dl_depth.progress import Progress
from dl_depth.training import weights
from dl_depth.training.data import ImageData, Images, image_size
from dl_depth.training.probe import Batch, probe


def measure_gradients(
    subject: Subject, graph: Graph, setup: Setup, data: ImageData | None, max_paths: int, progress: Progress
) -> Gradients:
    """`graph` is the model's pass in eval mode, on the same inputs."""
    device = torch.device(setup.device)
    with isolation.global_state_restored(device):
        model, arguments = ready_to_run(subject, graph, device, "Measuring gradients", seed=setup.seed, backward=True)
        if setup.weights == "he":
            weights.initialise_he(model, graph)
        elif setup.weights != "own":
            weights.load_weights(model, Path(setup.weights).expanduser())
        batch = Batch(arguments)
        if data:
            count = graph.input_specs[0].shape[0]
            images, labels = Images(data.train, image_size(subject.name, graph.input_specs)).sample(count, setup.seed)
            batch = Batch(with_images(arguments, images.to(device)), labels)
        elif not subject.has_given_tensors:
            _draw_tokens(subject, arguments, graph)
        return probe(subject, model, graph, batch, setup, max_paths, progress)


def with_images(arguments: Arguments, images: torch.Tensor) -> Arguments:
    """The model's one input, by position or by name as it was given."""
    return Arguments((images,), {}) if arguments.args else Arguments((), dict.fromkeys(arguments.kwargs, images))


def _draw_tokens(subject: Subject, arguments: Arguments, graph: Graph) -> None:
    """An integer input that tables look up gets random rows of the smallest, in place of ones."""
    behind = {value: {value} for value in graph.inputs if "int" in graph.values[value].dtype}
    rows: dict[int, int] = {}
    is_computed = False
    for node in graph.nodes:
        inputs = {origin for value in node.inputs + node.selectors for origin in behind.get(value, ())}
        if inputs and layer_kind(graph.values, node) == "lookup":
            table = graph.values[node.inputs[0]].shape[0]
            rows.update((origin, min(rows.get(origin, table), table)) for origin in inputs)
        elif inputs and node.op != "cumsum":  # positions are counted from a mask, which must stay ones
            kept = [
                value for value in node.outputs if graph.values[value].carries and "int" in graph.values[value].dtype
            ]
            behind.update(dict.fromkeys(kept, inputs))
            is_computed |= bool(kept) and node.kind is not Kind.VIEW
    tokens = [
        (tensor, rows[value])
        for value, (tensor, _) in zip(graph.inputs, arguments.named_tensors(), strict=True)
        if value in rows
    ]
    # With offsets added, only part of a table is valid. That is tried on the CPU, where a bad index does no harm.
    model = ready_to_run(subject, graph, CPU, "Choosing tokens")[0] if is_computed and tokens else None
    for halvings in range(64):
        for tensor, count in tokens:
            tensor.copy_(torch.randint(max(min(count, torch.iinfo(tensor.dtype).max) >> halvings, 1), tensor.shape))
        with suppress(ForwardFailed), torch.no_grad():
            if model:
                run_forward(subject, model, arguments.to(CPU))
            return
