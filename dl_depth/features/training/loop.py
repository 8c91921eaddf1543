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
from dl_depth.features.training.images import ImageData, Images, augmented, image_size, normalised
from dl_depth.features.training.run_folder import RunFiles
from dl_depth.support.errors import DlDepthError

PROBE_BATCH = 8
PROBE_PATHS = 128
_SEEDS_APART = 1_000_003  # more than a run has epochs
_STEPS_BETWEEN_CHECKS = 20  # reading the loss makes a GPU wait


@dataclass
class Trainer:
    model: OpenModel
    trace: Trace
    data: ImageData
    protocol: Protocol
    device: torch.device
    workers: int | None
    on_step: Callable[[float], None]  # given the epochs done
    on_epoch: Callable[[Epoch, float], None]  # given the seconds that it took

    def __post_init__(self) -> None:
        size = image_size(self.model.name, self.trace.input_specs)
        self._train, self._test = Images(self.data.train, size), Images(self.data.test, size)

    def run(self, seed: int, files: RunFiles) -> Run:
        """Starts, or carries on from the last epoch saved. Each epoch is seeded afresh, so both draw alike."""
        protocol = self.protocol
        with isolation.global_state_restored(self.device), torch.enable_grad():
            prefer_repeatable_kernels(self.device)
            module, self._template = self.model.ready_to_run(self.device, "Training", seed=seed)
            module.float()
            if protocol.init == "he":
                weights.initialise_he(module, self.trace)
            optimizer = torch.optim.SGD(
                module.parameters(), protocol.lr, protocol.momentum, weight_decay=protocol.weight_decay
            )
            run = Run(seed, False, {}, [])
            if saved := files.load_checkpoint():
                module.load_state_dict(saved["model"])
                optimizer.load_state_dict(saved["optimizer"])
                run = Run(seed, False, saved["layers"], [Epoch(**epoch) for epoch in saved["epochs"]])
            for number in range(len(run.epochs), protocol.epochs + 1):
                started = time.monotonic()
                isolation.seed_everything(seed * _SEEDS_APART + number, self.device)
                loss = self.train_epoch(module, optimizer, number) if number else None
                if loss is not None and not math.isfinite(loss):
                    run = run._replace(diverged=True)
                    break
                run.epochs.append(self._probed(module, Epoch(number, loss, *self._evaluate(module)), run))
                state = {"model": module.state_dict(), "optimizer": optimizer.state_dict()}
                files.save_checkpoint(state | {"layers": run.layers, "epochs": list(map(Epoch._asdict, run.epochs))})
                self.on_epoch(run.epochs[-1], time.monotonic() - started)
        files.finish(run, None if run.diverged else module.state_dict())
        return run

    def _loader(self, images: Images, batches: list[list[int]]) -> DataLoader:
        on_gpu = self.device.type == "cuda"
        workers = min(os.cpu_count() or 1, 8) * on_gpu if self.workers is None else self.workers
        return DataLoader(
            images, batch_sampler=batches, num_workers=workers, pin_memory=on_gpu, generator=torch.Generator()
        )

    def _scores(self, module: nn.Module, images: torch.Tensor) -> torch.Tensor:
        args, kwargs = with_images(self._template, normalised(images))
        with self.model.running_on(self.device):
            outputs = self.model.entry_point(module)(*args, **kwargs)
        return class_scores(containers.find_tensors(outputs), len(self.data.classes))

    def train_epoch(self, module: nn.Module, optimizer: torch.optim.Optimizer, number: int) -> float:
        protocol = self.protocol
        for group in optimizer.param_groups:
            group["lr"] = protocol.lr * protocol.lr_factor ** ((number - 1) // protocol.lr_step)
        set_mode(module, training=True)
        # Batch norm cannot train on a last batch of one image.
        batches = [it.tolist() for it in torch.randperm(len(self._train)).split(protocol.batch_size) if len(it) > 1]
        total = torch.zeros((), device=self.device)
        for step, (images, labels) in enumerate(self._loader(self._train, batches), 1):
            images = augmented(images.to(self.device, non_blocking=True), protocol.crop_padding, protocol.flip)
            loss = F.cross_entropy(self._scores(module, images), labels.to(self.device, non_blocking=True))
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
            total += loss.detach() * len(labels)
            self.on_step(number - 1 + step / len(batches))
            if step % _STEPS_BETWEEN_CHECKS == 0 and not total.isfinite():
                break
        is_finite = all(tensor.isfinite().all() for tensor in module.parameters())
        return float(total) / sum(map(len, batches)) if is_finite else math.nan

    def _evaluate(self, module: nn.Module) -> tuple[float | None, float]:
        set_mode(module, training=False)
        batches = [batch.tolist() for batch in torch.arange(len(self._test)).split(self.protocol.batch_size)]
        loss, correct = 0.0, 0
        for images, labels in self._loader(self._test, batches):
            with torch.set_grad_enabled(self.model.needs_gradients):
                scores = self._scores(module, images.to(self.device)).detach().cpu()
            loss += float(F.cross_entropy(scores, labels, reduction="sum"))
            correct += int((scores.argmax(1) == labels).sum())
        return loss / len(self._test) if math.isfinite(loss) else None, correct / len(self._test)

    def _probed(self, module: nn.Module, epoch: Epoch, run: Run) -> Epoch:
        """Measures a copy, so that the model's statistics and the random generators stay as they are."""
        if not self.protocol.probes:
            return epoch
        images, labels = self._train.sample(PROBE_BATCH, 0)
        batch = Batch(with_images(self._template, images.to(self.device)), PROBE_PATHS, labels)
        setup = Setup(self.protocol.init, self.data.name, "training", str(self.device), run.seed)
        try:
            found = probe(self.model, self.model.copy_of(module), batch, setup)
        except DlDepthError as error:
            if epoch.epoch:
                return epoch  # on its way to diverging
            raise DlDepthError(f"{error} To train it without gradient probes, pass --no-probes.") from error
        if not run.layers:
            run.layers.update((layer.name, layer.depth) for layer in found.layers)
        norms = {layer.name: layer.log10_norm and round(layer.log10_norm, 4) for layer in found.layers}
        return epoch._replace(
            gradient_depth=found.gradient_depth.value,
            gradient_depth_error=found.gradient_depth.standard_error,
            log10_gradient_norms=[norms.get(name) for name in run.layers],
        )


def class_scores(outputs: list[Any], classes: int) -> Any:
    """The first output with a score for each class. Outputs are tensors, or a graph's values."""
    return next((output for output in outputs if tuple(output.shape[1:]) == (classes,)), None)


def prefer_repeatable_kernels(device: torch.device) -> None:
    """Sets each switch by itself, because `cudnn.flags()` would also reset the user's choice of TF32."""
    torch.backends.cudnn.benchmark, torch.backends.cudnn.deterministic = False, True
    if device.type == "cuda":
        torch_private.set_deterministic_mode(max(torch.get_deterministic_debug_mode(), 1))
