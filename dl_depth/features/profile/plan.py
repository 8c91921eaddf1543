"""What a user asks to have run. The command line, the Python functions and the gate each make one, checked here."""

import inspect
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from dl_depth.engine.capture.request import ModelRequest
from dl_depth.engine.graph.card import Hardware
from dl_depth.engine.graph.shapes import dtype_name
from dl_depth.engine.loaders.symbols import symbols_in
from dl_depth.features.hardware.cards import is_calibration
from dl_depth.features.hardware.naming import parse_hardware
from dl_depth.features.profile.limits import Limit, parse_bytes, parse_limits
from dl_depth.features.profile.metrics import METRICS, Metric
from dl_depth.features.profile.options import Options, options_of
from dl_depth.features.profile.report import Report
from dl_depth.features.train_step.result import OPTIMIZERS, StepSettings, check_count, optimizer_name
from dl_depth.support.arguments import one_or_many
from dl_depth.support.errors import DlDepthError, listed
from dl_depth.support.references import parse_reference

DTYPES = ("float32", "bfloat16", "float16", "float64")
_PASSES = ("train_step", "decode", "verify", "gradients", "latency", "behaviour")  # beyond the forward pass
_MOST_THREADS = 1024


def check_threads(threads: int | None) -> None:
    if threads is not None and not (type(threads) is int and 1 <= threads <= _MOST_THREADS):
        raise DlDepthError(f"--threads is a whole number from 1 to {_MOST_THREADS:,}, not {threads!r}.")


def _is_given(inputs: Any) -> bool:
    """A tensor has no truth value."""
    return bool(inputs) if isinstance(inputs, str | Sequence | Mapping | None) else True


@dataclass
class Plan(Options):
    metrics: Sequence[Metric] = ()  # that something other than `fail_on` reads
    behaviour: bool = False  # it is to be compared, so all that it does is recorded
    label: str | None = None  # shown in place of the model's name
    positional: tuple[Any, ...] = ()  # arguments without names
    swept: tuple[str, ...] = ()  # the arguments that a sweep has set
    # What follows from those.
    limits: list[Limit] = field(init=False)
    passes: set[str] = field(init=False)
    step: StepSettings | None = field(init=False)
    card: Hardware | None = field(init=False)
    fit_bytes: int | None = field(init=False)
    symbol: str | None = field(init=False)  # in the shapes of the inputs, for --fit to vary

    @staticmethod
    def of(
        command: str, model: Any, inputs: Any, args: Any, device: Any, options: dict[str, Any], **more: Any
    ) -> "Plan":
        """For the public function of this command, whose other keywords are `options`."""
        for name in options.keys() - options_of(command):
            raise TypeError(f"{command}() got an unexpected keyword argument {name!r}")
        return Plan(model, inputs, args, device, **options, **more)

    def __post_init__(self) -> None:
        # A MODEL string may bring a label and arguments of its own, which take precedence.
        if isinstance(self.model, str) and (reference := parse_reference(self.model)).model != self.model:
            bare = self.model.rsplit("@", len(reference.inputs))[0].strip()  # results show the inputs beside the name
            self.label = self.label or reference.label or bare
            self.model, self.positional = reference.model, reference.positional
            self.args = dict(self.args or {}) | dict(reference.named)
            if reference.inputs and (_is_given(self.inputs) or self.inputs_from or self.is_saved):
                raise DlDepthError(f"The input of {self.label} is set both after its @ and elsewhere. Keep one.")
            self.inputs = list(reference.inputs) or self.inputs
        self.dtype = None if self.dtype is None else dtype_name(self.dtype)
        self.amp = None if self.amp is None else dtype_name(self.amp)
        self.card = None if self.hardware is None else parse_hardware(self.hardware)
        self.fit_bytes = self.symbol = None
        if self.fit is not None:
            self._read_fit(str(self.fit).strip())
        self.limits = parse_limits(self.fail_on)
        self.passes = {name for name in _PASSES if getattr(self, name)}
        metrics = [*self.metrics, *(limit.metric for limit in self.limits)]
        self.passes |= {metric.needs for metric in metrics if metric.needs}
        self.latency = self.latency or ("latency" in self.passes and not self.is_saved)
        for metric in () if self.card or self.is_saved else (it for it in metrics if it.needs_card):
            raise DlDepthError(f"{metric.name} needs a device. Add --hardware h100, or `hardware: h100` in a config.")
        settings = (self.optimizer, self.shards, self.accumulate, *([self.amp] * (self.train_step is None)))
        has_settings = self.checkpoint or self.chunked_loss or any(item is not None for item in settings)
        if has_settings or (self.fit is not None and not self.decode):
            self.passes.add("train_step")
        if self.train_step is False and "train_step" in self.passes:
            raise DlDepthError("--no-train-step leaves out the training step that another option asks for. Keep one.")
        self.step = self._step_settings() if "train_step" in self.passes else None
        self._check()

    def _read_fit(self, text: str) -> None:
        is_bare = isinstance(self.fit, str) and text.isdigit() and len(text) <= 4  # a card's number, or gigabytes
        if is_bare or text[:1].isalpha() or is_calibration(text) or (text.count(",") == 2 and "/" in text):
            if self.card not in (None, card := parse_hardware(text, "--fit")):
                raise DlDepthError(f"--fit {text} and --hardware {self.hardware} name different cards. Keep one.")
            self.card, self.fit_bytes = card, card.memory_bytes
        else:
            self.fit_bytes = parse_bytes(text, "--fit")
        if len(symbols := symbols_in(self.inputs)) > 1:
            raise DlDepthError(f"--fit varies one symbol, and -i has {listed(symbols)}. Give the others a size.")
        self.symbol = symbols[0] if symbols else None

    def _step_settings(self) -> StepSettings:
        settings = StepSettings(
            optimizer="adamw" if self.optimizer is None else optimizer_name(self.optimizer),
            amp=self.amp,
            checkpoint=one_or_many(self.checkpoint or ()),
            shards=1 if self.shards is None else self.shards,
            fit_bytes=self.fit_bytes,
            accumulate=1 if self.accumulate is None else self.accumulate,
            chunked_loss=bool(self.chunked_loss),
        )
        settings.check()
        return settings

    def _check(self) -> None:
        if self.dtype not in (None, *DTYPES):
            raise DlDepthError(f"--dtype is {listed(DTYPES, 'or')}, not {self.dtype!r}.")
        for key in {"dtype", "torch_dtype"} & set(self.args or ()) if self.dtype else ():
            if (own := dtype_name(self.args[key])) != self.dtype:
                raise DlDepthError(f"--dtype {self.dtype} would override the argument {key}={own}. Keep one.")
        if self.threads is not None and not self.latency:
            raise DlDepthError("--threads sets the threads of a timed pass. Add --latency.")
        check_threads(self.threads)
        StepSettings(amp=self.inference_amp).check()
        if self.lora is not None:
            check_count("--lora", self.lora, "the rank of the adapters")
        if self.device is not None and (step := self.step):
            if step.shards > 1:
                raise DlDepthError("--device takes a real step on one device, so it cannot measure --shards. Keep one.")
            if step.chunked_loss or OPTIMIZERS[step.optimizer].is_8bit:
                option = "--chunked-loss" if step.chunked_loss else f"--optimizer {step.optimizer}"
                raise DlDepthError(f"--device takes a real step in plain PyTorch, which has no {option}. Keep one.")
            if self.symbol:
                raise DlDepthError(f"--device runs the model for real, so {self.symbol} in -i needs a size. Keep one.")

    def unshown(self, columns: list[str]) -> list[str]:
        """The columns of each pass that was asked for by its own option, unless one of them is chosen."""
        chosen = [METRICS[name] for name in columns if name in METRICS]
        passes = replace(self, metrics=(), fail_on=None).passes - {metric.needs for metric in chosen}
        wanted = [it for it in METRICS.values() if it.needs in passes and (self.card or not it.needs_card)]
        wanted += [METRICS["forecast"]] if self.card and not any(metric.needs_card for metric in chosen) else []
        return [metric.name for metric in wanted]

    @property
    def request(self) -> ModelRequest:
        """The part of this plan that says how to open the model."""
        return ModelRequest(
            model=self.model,
            inputs=self.inputs,
            args=self.args,
            positional=self.positional,
            swept=self.swept,
            inputs_from=self.inputs_from,
            symbol=self.symbol,
            label=self.label,
            device=self.device,
            dtype=self.dtype,
            lora=self.lora,
            card=self.card,
            amp=self.inference_amp,
            is_fitting=self.fit is not None,
            is_compared=self.behaviour,
        )

    @property
    def inference_amp(self) -> str | None:
        """Without a training step, the whole report is of the pass under autocast."""
        return None if self.step else self.amp

    @property
    def name(self) -> str:
        return self.label or self._own_name

    @property
    def _own_name(self) -> str:
        if isinstance(self.model, str | Path):
            return str(self.model)
        is_factory = inspect.isclass(self.model) or inspect.isfunction(self.model)
        return self.model.__name__ if is_factory else type(self.model).__name__

    @property
    def is_saved(self) -> bool:
        """Whether the model is a report, which cannot be run."""
        text = self._own_name.lower()
        return isinstance(self.model, Report) or (text.endswith(".json") and not text.startswith("hf:"))

    @property
    def builds(self) -> bool:
        """Whether it says how to build or feed the model."""
        changes = (self.dtype, self.lora, self.inference_amp)
        return any((_is_given(self.inputs), self.args, self.positional, self.device, self.inputs_from, *changes))
