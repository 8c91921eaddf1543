"""One build of a model on made-up weights, and the sketches of its real passes."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, nullcontext
from typing import Any

import torch
from torch import nn
from torch.nn.modules.module import register_module_forward_hook
from torch.nn.utils.parametrize import ParametrizationList

from dl_depth.engine.capture import isolation
from dl_depth.engine.capture.constants import RUNNING_STATISTICS, held_tensors
from dl_depth.engine.capture.containers import Arguments
from dl_depth.engine.capture.devices import CPU
from dl_depth.engine.capture.failures import PassFailed
from dl_depth.engine.capture.open_model import SEED, OpenModel, set_mode
from dl_depth.engine.capture.patches import patched
from dl_depth.engine.graph.shapes import show_shape
from dl_depth.engine.operators import torch_private
from dl_depth.engine.operators.invocation import tensors_in
from dl_depth.features.checkpoints.keys import owner
from dl_depth.features.confirming.arithmetic import RepeatableArithmetic
from dl_depth.features.confirming.chances import Chances
from dl_depth.features.confirming.inputs import make_inputs
from dl_depth.features.confirming.noise import fill_with, period_for
from dl_depth.features.confirming.sketches import Sketcher, keyed_outputs
from dl_depth.features.confirming.spans import OUTPUTS
from dl_depth.features.confirming.weights import make_up_weights, tied_keys
from dl_depth.features.diff.weights import KeyMatch
from dl_depth.features.profile.behaviour import Behaviour
from dl_depth.features.profile.fingerprint import Recipe, Sketch
from dl_depth.support.interpreter import replaced

PassSketches = dict[str, dict[str, Sketch]]  # by subject, such as "outputs"
_STEP = 0.875  # by which a weight is multiplied; it is exact in any dtype


class Specimen:
    """A private build of a model, with the weights of a recipe. Each pass sees what the last left behind."""

    def __init__(
        self,
        model: OpenModel,
        recipe: Recipe,
        match: KeyMatch,
        behaviour: Behaviour,
        *,
        jitters: bool = False,
    ) -> None:
        self._model = model
        self._recipe = recipe
        self._match = match
        self._reads_values = behaviour.reads_values
        self._arithmetic = RepeatableArithmetic(getattr(torch, recipe.dtype), draws_low=recipe.draws_low)
        # Tables that a constructor works out would otherwise carry float32's rounding, which differs between machines.
        building = nullcontext() if model.loaded.borrowed else self._arithmetic.applied()
        with building, replaced(self._arithmetic, "keeps_casts", recipe.keeps_casts):
            self._module, _ = model.ready_to_run(CPU, model.name)
        with model.wrap_user_errors("Setting its weights"):
            self._weights = make_up_weights(self._module, recipe, match, jitters=jitters)
        self.ties = tied_keys(self._module)
        self._layer_names = self._name_layers()
        self.operator_sum = 0  # a checksum of the operators in its forward passes, if values can steer those
        self.has_nan = False  # among the outputs of any pass
        self.activation_sizes: list[float] = []  # the root mean square of each layer's latest output, if it is measured

    def _name_layers(self) -> dict[int, str]:
        """Returns the path that the earlier model has for each module with parameters of its own, by its id."""
        keys = {id(tensor): key for key, tensor in self._weights.items()}
        names = {}
        for path, part in self._module.named_modules():
            own = [name for name, weight in part.named_parameters(recurse=False) if id(weight) in keys]
            if own and not isinstance(part, ParametrizationList):  # whose output is a weight
                key = torch_private.public_path(f"{path}.{min(own)}".lstrip("."))
                names[id(part)] = owner(self._match.earlier_key(key))
        return names

    def run(self, *, training: bool, backward: bool = False, measures_sizes: bool = False) -> PassSketches:
        """Runs a forward pass, and perhaps a backward pass. Raises `PassFailed` if the model does."""
        buffers_before = {key: buffer.detach().clone() for key, buffer in self._saved_buffers().items()}
        layers, exports = Sketcher(), Sketcher()
        chances = Chances()
        held_before = held_tensors(self._module)
        with self._prepared(training=training, backward=backward) as arguments:
            with (
                self._watching(layers, measures_sizes),
                _sketching_exports(exports),
                chances.watching(self._arithmetic),
            ):
                outputs = dict(keyed_outputs(self._model.call(self._module, arguments)))
            sketches = self._sketch_outputs(outputs) | {"layers": layers.sketches()}
            sketches["losses"] = self._sketch_kept_losses(held_before, has_gradients=backward)
            if backward:
                sketches["gradients"] = self._sketch_gradients(outputs)
        if exported := exports.sketches():
            sketches["exports"] = exported
        return sketches | {"buffers": self._sketch_updates(buffers_before), "chances": chances.sketches()}

    @torch.no_grad()
    def step_weights(self) -> None:
        """Moves each weight that the last pass gave a gradient, in place, as an optimizer would."""
        for weight in self._weights.values():
            if isinstance(weight, nn.Parameter) and weight.grad is not None:
                weight.mul_(_STEP)

    def run_spans(self, *, training: bool) -> dict[str, Sketch]:
        """Runs a pass in which torch's own weight layers give made-up outputs, and sketches what each one is given.

        Each sketch then depends only on the code since the layers before it, and not on their weights.
        """
        spans = Sketcher()

        def replace_output(module: nn.Module, args: Any, output: Any) -> torch.Tensor | None:
            name = self._layer_names.get(id(module))
            if not name or not _is_stock_layer(module) or not _is_dense_float(output) or not tensors_in(args):
                return None
            spans.add(name, tensors_in(args)[0])
            with torch_private.outside_the_pass():
                return fill_with(torch.empty_like(output), period_for(f"output {name}", output.numel()))

        hook: Any = replace_output  # torch's annotation forgets that a hook may return the output
        with self._prepared(training=training) as arguments, register_module_forward_hook(hook):
            for key, tensor in keyed_outputs(self._model.call(self._module, arguments)):
                spans.add(OUTPUTS, tensor, key)
        return spans.sketches()

    @contextmanager
    def _prepared(self, *, training: bool, backward: bool = False) -> Iterator[Arguments]:
        """Sets the modes, the seeds and the arithmetic for one pass, and yields its inputs."""
        model = self._model
        with (
            model.wrap_user_errors("A real run"),
            model.running_on(CPU),
            self._arithmetic.applied(),
            torch.inference_mode(False),
            torch.set_grad_enabled(backward or model.needs_gradients),
        ):
            set_mode(self._module, training=training)
            self._reseed(are_distinct=True)
            arguments = make_inputs(model, self._module, self._recipe, training=training)
            self._reseed(are_distinct=False)
            self._module.zero_grad()
            yield arguments

    def _reseed(self, *, are_distinct: bool) -> None:
        isolation.seed_everything(SEED)
        self._arithmetic.restart_draws(are_distinct=are_distinct)

    @contextmanager
    def _watching(self, layers: Sketcher, measures_sizes: bool) -> Iterator[None]:
        """Adds each layer's output to its sketch, and sums up the operators that run."""

        def add_output(module: nn.Module, _: Any, output: Any) -> None:
            name = self._layer_names.get(id(module))
            tensors = tensors_in([output])
            if name is None or not tensors:
                return
            layers.add(name, tensors[0])
            if measures_sizes and _is_dense_float(tensors[0]):
                with torch_private.outside_the_pass():
                    self.activation_sizes.append(float(tensors[0].detach().square().mean().sqrt()))

        self.activation_sizes = []
        self._arithmetic.operator_sum = 0 if self._reads_values else None
        try:
            with register_module_forward_hook(add_output):
                yield
        finally:
            self.operator_sum += self._arithmetic.operator_sum or 0
            self._arithmetic.operator_sum = None

    def _sketch_outputs(self, outputs: dict[str, torch.Tensor]) -> PassSketches:
        plain, logarithmic = Sketcher(), Sketcher()
        for key, tensor in outputs.items():
            plain.add(key, tensor)
            logarithmic.add_logarithms(key, tensor)
        self.has_nan |= plain.has_nan
        return {"outputs": plain.sketches(), "magnitudes": logarithmic.sketches()}

    def _sketch_kept_losses(self, before: dict[str, torch.Tensor], *, has_gradients: bool) -> dict[str, Sketch]:
        """Returns one sketch of the scalars that the pass has left in attributes, where a training loop finds them.

        One that takes no gradient is only a statistic, which a pass without gradients cannot tell.
        """
        losses = Sketcher()
        for name, tensor in held_tensors(self._module).items():
            is_new_scalar = tensor is not before.get(name) and _is_dense_float(tensor) and tensor.numel() == 1
            if is_new_scalar and (tensor.requires_grad or not has_gradients):
                losses.add("", tensor)
        return losses.sketches()

    def _sketch_gradients(self, outputs: dict[str, torch.Tensor]) -> dict[str, Sketch]:
        """Sends a fixed random gradient back from every output, and returns a sketch of what each module gets."""
        terms = []
        for key, tensor in outputs.items():
            if tensor.requires_grad:
                with torch_private.outside_the_pass():
                    direction = torch.empty(tensor.shape, dtype=tensor.dtype)
                    fill_with(direction, period_for(f"gradient {key}", direction.numel()))
                terms.append((tensor.to_dense() * direction).sum().real)
        if terms:
            torch_private.backward_with_modes(torch.stack(terms).sum())
        gradients = Sketcher()
        for key, weight in self._weights.items():
            if isinstance(weight, nn.Parameter) and weight.grad is not None and key not in self._match.added_biases:
                gradients.add(owner(key), weight.grad, key)
        if gradients.has_nan and not self.has_nan:
            raise PassFailed("Its gradients are NaN on made-up weights.")
        return gradients.sketches()

    def _saved_buffers(self) -> dict[str, torch.Tensor]:
        """Returns the buffers that a checkpoint holds, as they are now: a pass may have assigned others."""
        buffers = {}
        for name, buffer in self._module.named_buffers():
            key = self._match.earlier_key(torch_private.public_path(name))
            if key in self._weights and buffer.layout is torch.strided:
                buffers[key] = buffer
        return buffers

    def _sketch_updates(self, before: dict[str, torch.Tensor]) -> dict[str, Sketch]:
        """Returns a sketch of each module's buffers that the pass has changed."""
        updates = Sketcher()
        for key, buffer in self._saved_buffers().items():
            if self._recipe.skips_counters and key.endswith("num_batches_tracked"):
                continue
            if key in before and not _are_equal(buffer, before[key]):
                is_running_statistic = key.endswith(RUNNING_STATISTICS) and bool(owner(key))
                updates.add(owner(key) if is_running_statistic else key, buffer, key)
        return updates.sketches()


def _sketching_exports(exports: Sketcher) -> ExitStack:
    """Returns a context in which each tensor that goes to NumPy is sketched, under its shape.

    NumPy may only choose by it, as in an alignment, and then one input may not show that it has changed.
    """

    def wrap(to_numpy: Callable[..., Any]) -> Callable[..., Any]:
        def sketch_and_convert(tensor: torch.Tensor, **options: Any) -> Any:
            if _is_dense_float(tensor) and tensor.numel() > 1:
                exports.add(show_shape(tensor.shape), tensor)
            return to_numpy(tensor, **options)

        return sketch_and_convert

    return patched({"torch.Tensor.numpy": wrap})


def _is_stock_layer(module: nn.Module) -> bool:
    return type(module).__module__.startswith("torch.nn.") and not any(module.children())


def _is_dense_float(item: Any) -> bool:
    return isinstance(item, torch.Tensor) and item.is_floating_point() and item.layout is torch.strided


def _are_equal(first: torch.Tensor, second: torch.Tensor) -> bool:
    return first.shape == second.shape and torch.allclose(first, second.to(first), rtol=0, atol=0, equal_nan=True)
