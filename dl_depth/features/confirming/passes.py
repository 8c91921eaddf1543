"""One build of a model on made-up weights, and the sketches of its real passes."""

from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from typing import Any

import torch
from torch import nn
from torch.nn.modules.module import register_module_forward_hook

from dl_depth.engine.capture import isolation
from dl_depth.engine.capture.constants import RUNNING_STATISTICS
from dl_depth.engine.capture.devices import CPU
from dl_depth.engine.capture.failures import PassFailed
from dl_depth.engine.capture.open_model import SEED, OpenModel, set_mode
from dl_depth.engine.operators import torch_private
from dl_depth.engine.operators.invocation import tensors_in
from dl_depth.features.checkpoints.keys import owner
from dl_depth.features.confirming.arithmetic import RepeatableArithmetic
from dl_depth.features.confirming.inputs import make_inputs
from dl_depth.features.confirming.noise import fill_with, period_for
from dl_depth.features.confirming.sketches import Sketcher, keyed_outputs
from dl_depth.features.confirming.weights import make_up_weights
from dl_depth.features.diff.weights import KeyMatch
from dl_depth.features.profile.behaviour import Behaviour
from dl_depth.features.profile.fingerprint import Recipe, Sketch

PassSketches = dict[str, dict[str, Sketch]]  # by subject, such as "outputs"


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
        self._arithmetic = RepeatableArithmetic(getattr(torch, recipe.dtype))
        # Tables that a constructor works out would otherwise carry float32's rounding, which differs between machines.
        with nullcontext() if model.loaded.borrowed else self._arithmetic.applied():
            self._module, _ = model.ready_to_run(CPU, model.name)
        with model.wrap_user_errors("Setting its weights"):
            self._weights = make_up_weights(self._module, recipe, match, jitters=jitters)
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
            if own:
                key = torch_private.public_path(f"{path}.{min(own)}".lstrip("."))
                names[id(part)] = owner(self._match.earlier_key(key))
        return names

    def run(self, *, training: bool, backward: bool = False, measures_sizes: bool = False) -> PassSketches:
        """Runs a forward pass, and perhaps a backward pass. Raises `PassFailed` if the model does."""
        model = self._model
        buffers_before = {key: buffer.detach().clone() for key, buffer in self._saved_buffers().items()}
        layers = Sketcher()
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
            with self._watching(layers, measures_sizes):
                outputs = dict(keyed_outputs(model.call(self._module, arguments)))
            sketches = self._sketch_outputs(outputs) | {"layers": layers.sketches()}
            if backward:
                sketches["gradients"] = self._sketch_gradients(outputs)
        return sketches | {"buffers": self._sketch_updates(buffers_before)}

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
            if measures_sizes and tensors[0].is_floating_point() and tensors[0].layout is torch.strided:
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
            if key in before and not _are_equal(buffer, before[key]):
                is_running_statistic = key.endswith(RUNNING_STATISTICS) and bool(owner(key))
                updates.add(owner(key) if is_running_statistic else key, buffer, key)
        return updates.sketches()


def _are_equal(first: torch.Tensor, second: torch.Tensor) -> bool:
    return first.shape == second.shape and torch.allclose(first, second.to(first), rtol=0, atol=0, equal_nan=True)
