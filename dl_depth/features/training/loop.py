"""Trains one model from one seed."""

import math
import os
import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader

from dl_depth.engine.capture import containers, isolation
from dl_depth.engine.capture.open_model import OpenModel, set_mode
from dl_depth.engine.graph.trace import Trace
from dl_depth.engine.operators import torch_private
from dl_depth.features.gradients import weights
from dl_depth.features.gradients.measuring import Batch, probe, with_images
from dl_depth.features.gradients.result import Setup
from dl_depth.features.profile.protocol import Protocol
from dl_depth.features.profile.training_runs import Epoch, Run
from dl_depth.features.training.images import ImageData, Images, augment, image_size, normalise
from dl_depth.features.training.run_folder import RunFiles
from dl_depth.support.errors import DlDepthError

PROBE_BATCH = 8
PROBE_PATHS = 128
_SEEDS_APART = 1_000_003  # more than a run has epochs
_MOST_WORKERS = 8  # unless the user chooses
_STEPS_BETWEEN_CHECKS = 20  # reading the loss makes a GPU wait


@dataclass
class Trainer:
    """Trains, evaluates and probes one open model by a protocol, and saves it after each epoch."""

    model: OpenModel
    trace: Trace
    data: ImageData
    protocol: Protocol
    device: torch.device
    workers: int | None  # processes that load images; None chooses by the device
    on_step: Callable[[float], None]  # given the epochs done
    on_epoch: Callable[[Epoch, float], None]  # given the seconds that it took

    def __post_init__(self) -> None:
        size = image_size(self.model.name, self.trace.input_specs)
        self._train_images = Images(self.data.train, size)
        self._test_images = Images(self.data.test, size)

    def run(self, seed: int, files: RunFiles) -> Run:
        """Trains from this seed, or carries on from the last epoch saved in `files`, and returns the finished run.

        Each epoch is seeded afresh, so a resumed run draws the same numbers as one that was never stopped.
        """
        with isolation.global_state_restored(self.device), torch.enable_grad():
            prefer_repeatable_kernels(self.device)
            module, optimizer = self._build(seed)
            run = _resume(seed, files, module, optimizer)
            for number in range(len(run.epochs), self.protocol.epochs + 1):
                started = time.monotonic()
                isolation.seed_everything(seed * _SEEDS_APART + number, self.device)
                train_loss = None
                if number > 0:  # epoch 0 is the model before training
                    train_loss = self._train_epoch(module, optimizer, number)
                    if not math.isfinite(train_loss):
                        run = run._replace(diverged=True)
                        break
                epoch = Epoch(number, train_loss, *self._evaluate(module))
                if self.protocol.probes:
                    epoch = self._with_gradients(epoch, module, run)
                run.epochs.append(epoch)
                _save_checkpoint(run, files, module, optimizer)
                self.on_epoch(epoch, time.monotonic() - started)
        files.finish(run, None if run.diverged else module.state_dict())
        return run

    def _build(self, seed: int) -> tuple[nn.Module, torch.optim.Optimizer]:
        """Returns the model with the weights of this seed, and its optimizer."""
        protocol = self.protocol
        module, self._example_call = self.model.ready_to_run(self.device, "Training", seed=seed)
        module.float()
        if protocol.init == "he":
            weights.initialise_he(module, self.trace)
        optimizer = torch.optim.SGD(
            module.parameters(), protocol.lr, protocol.momentum, weight_decay=protocol.weight_decay
        )
        return module, optimizer

    def _loader(self, images: Images, batches: list[list[int]]) -> DataLoader:
        on_gpu = self.device.type == "cuda"
        workers = self.workers
        if workers is None:
            workers = min(os.cpu_count() or 1, _MOST_WORKERS) if on_gpu else 0
        return DataLoader(
            images, batch_sampler=batches, num_workers=workers, pin_memory=on_gpu, generator=torch.Generator()
        )

    def _scores(self, module: nn.Module, images: torch.Tensor) -> torch.Tensor:
        """Runs the model on images of bytes, and returns its score for each class."""
        args, kwargs = with_images(self._example_call, normalise(images))
        with self.model.running_on(self.device):
            outputs = self.model.entry_point(module)(*args, **kwargs)
        return class_scores(containers.find_tensors(outputs), len(self.data.classes))

    def _train_epoch(self, module: nn.Module, optimizer: torch.optim.Optimizer, number: int) -> float:
        """Trains for one epoch, counted from 1. Returns the mean loss, which is not finite if the run diverged."""
        protocol = self.protocol
        for group in optimizer.param_groups:
            group["lr"] = protocol.lr * protocol.lr_factor ** ((number - 1) // protocol.lr_step)
        set_mode(module, training=True)
        shuffled = torch.randperm(len(self._train_images))
        # Batch norm cannot train on a last batch of one image.
        batches = [batch.tolist() for batch in shuffled.split(protocol.batch_size) if len(batch) > 1]
        total_loss = torch.zeros((), device=self.device)
        for step, (images, labels) in enumerate(self._loader(self._train_images, batches), 1):
            images = augment(images.to(self.device, non_blocking=True), protocol.crop_padding, protocol.flip)
            loss = F.cross_entropy(self._scores(module, images), labels.to(self.device, non_blocking=True))
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
            total_loss += loss.detach() * len(labels)
            self.on_step(number - 1 + step / len(batches))
            if step % _STEPS_BETWEEN_CHECKS == 0 and not total_loss.isfinite():
                break
        if not all(parameter.isfinite().all() for parameter in module.parameters()):
            return math.nan
        return float(total_loss) / sum(map(len, batches))

    def _evaluate(self, module: nn.Module) -> tuple[float | None, float]:
        """Returns the mean loss on the test images, or None if it is not finite, and the top-1 accuracy."""
        set_mode(module, training=False)
        count = len(self._test_images)
        batches = [batch.tolist() for batch in torch.arange(count).split(self.protocol.batch_size)]
        total_loss = 0.0
        correct = 0
        for images, labels in self._loader(self._test_images, batches):
            with torch.set_grad_enabled(self.model.needs_gradients):
                scores = self._scores(module, images.to(self.device)).detach().cpu()
            total_loss += float(F.cross_entropy(scores, labels, reduction="sum"))
            correct += int((scores.argmax(1) == labels).sum())
        mean_loss = total_loss / count if math.isfinite(total_loss) else None
        return mean_loss, correct / count

    def _with_gradients(self, epoch: Epoch, module: nn.Module, run: Run) -> Epoch:
        """Returns the epoch with its gradient norms and depth. The first call also gives the run its layers.

        It measures a copy, so that the model's statistics and the random generators stay as they are.
        """
        images, labels = self._train_images.fixed_batch(PROBE_BATCH, seed=0)
        batch = Batch(with_images(self._example_call, images.to(self.device)), PROBE_PATHS, labels)
        setup = Setup(self.protocol.init, self.data.name, "training", str(self.device), run.seed)
        try:
            gradients = probe(self.model, self.model.copy_of(module), batch, setup)
        except DlDepthError as error:
            if epoch.epoch > 0:
                return epoch  # on its way to diverging
            raise DlDepthError(f"{error} To train it without gradient probes, pass --no-probes.") from error
        if not run.layers:
            run.layers.update((layer.name, layer.depth) for layer in gradients.layers)
        norms = {
            layer.name: None if layer.log10_norm is None else round(layer.log10_norm, 4) for layer in gradients.layers
        }
        return epoch._replace(
            gradient_depth=gradients.gradient_depth.value,
            gradient_depth_error=gradients.gradient_depth.standard_error,
            log10_gradient_norms=[norms.get(name) for name in run.layers],
        )


def _resume(seed: int, files: RunFiles, module: nn.Module, optimizer: torch.optim.Optimizer) -> Run:
    """Loads the checkpoint into the model and the optimizer, if there is one, and returns the run so far."""
    saved = files.load_checkpoint()
    if not saved:
        return Run(seed, diverged=False, layers={}, epochs=[])
    module.load_state_dict(saved["model"])
    optimizer.load_state_dict(saved["optimizer"])
    return Run(seed, diverged=False, layers=saved["layers"], epochs=[Epoch(**epoch) for epoch in saved["epochs"]])


def _save_checkpoint(run: Run, files: RunFiles, module: nn.Module, optimizer: torch.optim.Optimizer) -> None:
    files.save_checkpoint(
        {
            "model": module.state_dict(),
            "optimizer": optimizer.state_dict(),
            "layers": run.layers,
            "epochs": [epoch._asdict() for epoch in run.epochs],
        }
    )


def class_scores(outputs: list[Any], classes: int) -> Any:
    """Returns the first output with a score for each class, or None. Outputs are tensors, or a graph's values."""
    return next((output for output in outputs if tuple(output.shape[1:]) == (classes,)), None)


def prefer_repeatable_kernels(device: torch.device) -> None:
    """Asks torch for deterministic kernels, where it has them.

    Each switch is set by itself, because `cudnn.flags()` would also reset the user's choice of TF32.
    """
    torch.backends.cudnn.benchmark = False
    torch.backends.cudnn.deterministic = True
    if device.type == "cuda":
        torch_private.set_deterministic_mode(max(torch.get_deterministic_debug_mode(), 1))
