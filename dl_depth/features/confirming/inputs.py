"""The inputs of a confirming run. They are chosen to reach code that a profile's inputs pass by."""

import torch
from torch import nn

from dl_depth.engine.capture.containers import Arguments, find_tensors
from dl_depth.engine.capture.devices import CPU
from dl_depth.engine.capture.integers import Span
from dl_depth.engine.capture.open_model import OpenModel
from dl_depth.engine.loaders.inputs import Adjustments
from dl_depth.features.profile.fingerprint import Recipe
from dl_depth.features.train_step.iteration import TrainingIteration
from dl_depth.features.train_step.result import StepSettings


def make_inputs(model: OpenModel, module: nn.Module, recipe: Recipe, *, training: bool) -> Arguments:
    """Returns the inputs that the recipe describes, with labels in training if the model computes its own loss."""
    fills = {position: Span(start, stop) for position, start, stop in recipe.integers}
    resizing = Adjustments(batch=lambda given: recipe.batch or given)
    arguments = model.make_inputs(module, fills, resizing)
    if training and recipe.label_kind:
        iteration = TrainingIteration(model, StepSettings(), label_kind=recipe.label_kind)
        arguments = iteration.inputs(module, given=arguments, measures_scores=True)
    arguments = arguments.to(CPU)  # a copy, since the user's own tensors may be among them
    if recipe.pads:
        for tensor in find_tensors(arguments):
            _pad(tensor)
    return arguments


def _pad(tensor: torch.Tensor) -> None:
    """Changes the end of the last sample of a mask, of lengths or of labels, if they are the same throughout.

    With a mask of ones, code that ignores the mask would give the same outputs.
    """
    if tensor.is_floating_point() or tensor.is_complex() or tensor.layout is not torch.strided or tensor.numel() < 2:
        return
    value = int(tensor.flatten()[0])
    if not (tensor == value).all():
        return
    last_sample = tensor[-1] if tensor.dim() > 1 else tensor
    end = last_sample[..., -max(last_sample.size(-1) // 4, 1) :]
    end.fill_(1 - value if value in (0, 1) else value * 3 // 4)
