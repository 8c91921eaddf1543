"""The fewest changes with which the given batch fits. Each is confirmed by a recorded step."""

import itertools
import math
from collections import Counter
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace
from typing import Any, NamedTuple

from dl_depth.engine.graph.card import RECENT
from dl_depth.features.hardware.needs import SLACK, needs_within
from dl_depth.features.train_step.fit.caveats import caveats_of
from dl_depth.features.train_step.memory import resident_of, weights_of, whole_gradient_bytes
from dl_depth.features.train_step.recipes import heads_of
from dl_depth.features.train_step.result import OPTIMIZERS, Remedy
from dl_depth.features.train_step.sharding import is_padded
from dl_depth.features.train_step.steps import Steps
from dl_depth.features.train_step.turn import Turn
from dl_depth.support.errors import DlDepthError

_MOST_SHOWN = 4
_SHARDS = [2**power for power in range(1, 11)]
_CONTAINERS = ("Sequential", "ModuleList")


class _Change(NamedTuple):
    options: list[str]
    settings: dict[str, Any]
    dtype: str | None = None


_ACCUMULATE = _Change([], {"accumulate": 2})  # how often is found later


def find_remedies(steps: Steps, *, may_accumulate: bool) -> list[Remedy]:
    """Returns sets of options that make the batch fit: on the same GPUs first, then one with more of them."""
    kinds = [_precisions(steps), _checkpoints(steps), _chunked_losses(steps)]
    if may_accumulate and (steps.first.batch or 1) > 1:
        kinds.append([_ACCUMULATE])
    kinds = [changes for changes in (*kinds, _optimizers(steps)) if changes]  # a remedy takes at most one of each
    on_the_same = _fewest(steps, kinds, more_gpus=False)
    shorter = min((len(remedy.options) for remedy in on_the_same), default=len(kinds) + 2)
    return on_the_same[:_MOST_SHOWN] + _fewest(steps, kinds, more_gpus=True, most=shorter - 1)[:1]


def _fewest(steps: Steps, kinds: list[list[_Change]], *, more_gpus: bool, most: int = 99) -> list[Remedy]:
    for count in range(not more_gpus, min(len(kinds), most) + 1):
        found: list[Remedy] = []
        for chosen in itertools.combinations(kinds, count):
            for changes in itertools.product(*chosen):
                with suppress(DlDepthError):  # the model does not run so
                    found += itertools.islice(_tried(steps, changes, more_gpus), 1)
        if found:
            return sorted(found, key=lambda remedy: (round(remedy.extra_macs, 2), remedy.needs.total))
    return []


def _precisions(steps: Steps) -> list[_Change]:
    """Returns the ways to compute in 16 bits, if most of the weights are in float32."""
    by_dtype: Counter[str] = Counter()
    for weight in weights_of(steps.first.trace):
        by_dtype[weight.dtype] += weight.nbytes
    if max(by_dtype, key=by_dtype.__getitem__) != "float32":
        return []
    half = "bfloat16" if (steps.turn.model.capability or RECENT) >= 8 else "float16"
    changes = []
    if half == "bfloat16":  # weights in float16 diverge
        changes.append(_Change([f"--dtype {half}"], {}, half))
    if not steps.turn.settings.amp:
        changes.append(_Change([f"--amp {half}"], {"amp": half}))
    return changes


def _checkpoints(steps: Steps) -> list[_Change]:
    """Returns the change that checkpoints the repeated blocks, if there are some and nothing is checkpointed yet."""
    patterns = [] if steps.turn.settings.checkpoint else _repeated_blocks(steps)
    if not patterns:
        return []
    return [_Change([" ".join(map(_checkpoint_option, patterns))], {"checkpoint": patterns})]


def _chunked_losses(steps: Steps) -> list[_Change]:
    """Returns the change that chunks the loss, if the scores come from weights and not from pairs of samples."""
    trace = steps.first.trace
    heads = [trace.nodes[index] for index in heads_of(trace)]
    are_linear = all(any(trace.values[factor].is_weight for factor in head.inputs) for head in heads)
    if steps.turn.settings.chunked_loss or not heads or not are_linear:
        return []
    return [_Change(["--chunked-loss"], {"chunked_loss": True})]


def _optimizers(steps: Steps) -> list[_Change]:
    """Returns the lighter forms of AdamW that can run on these weights."""
    settings = steps.turn.settings
    if any(weight.gradient and "complex" in weight.dtype for weight in weights_of(steps.first.trace)):
        return []
    names = []
    if settings.optimizer == "adamw":
        names.append("fused-adamw")
    if settings.optimizer in ("adamw", "fused-adamw") and settings.shards == 1:
        names.append("adamw-8bit")
    return [_Change([f"--optimizer {name}"], {"optimizer": name}) for name in names]


def _repeated_blocks(steps: Steps) -> list[str]:
    """Their stack if they have one, or else their classes, unless other modules have those too."""
    types, blocks = steps.first.trace.module_types, steps.blocks.blocks
    sizes = Counter(block.stack for block in blocks.values() if block.stack)
    stacks = [stack for stack, count in sizes.items() if count > 1]
    classes = {types.get(path, ""): None for path, block in blocks.items() if block.stack in stacks}
    are_apart = classes.keys().isdisjoint(_CONTAINERS) and all(
        path in blocks for path in types if types[path] in classes
    )
    if are_apart and len(classes) < len(stacks):
        return list(classes)
    ends = (".".join(stack.split(".")[-2:]) for stack in stacks)
    return [
        end if sum(f".{it}".endswith(f".{end}") for it in sizes) == 1 else stack
        for end, stack in zip(ends, stacks, strict=True)
    ]


def _checkpoint_option(pattern: str) -> str:
    return f"--checkpoint {pattern if pattern.isidentifier() else repr(pattern)}"


def _tried(steps: Steps, changes: tuple[_Change, ...], more_gpus: bool) -> Iterator[Remedy]:
    """With the fewest GPUs first."""
    given = steps.turn
    settings = given.settings._replace(**{key: it for change in changes for key, it in change.settings.items()})
    dtype = next((change.dtype for change in changes if change.dtype), None)
    options = [option for change in changes for option in change.options]
    if dtype and more_gpus and settings.amp:
        return
    # bitsandbytes cannot step on the DTensors of `fully_shard`. One who shards with it already has been warned.
    if OPTIMIZERS[settings.optimizer].is_8bit and more_gpus and given.settings.shards == 1:
        if settings.optimizer != given.settings.optimizer:
            return
        settings = settings._replace(optimizer="fused-adamw")
        options.append("--optimizer fused-adamw")
    weights = weights_of(steps.uncast)
    # Past the rows of a weight, such as its number of experts, more shards only add padding.
    more = (count for count in _SHARDS if count > settings.shards and not is_padded(weights, count))
    counts = list(more) if more_gpus else [settings.shards]
    turns = [replace(given, settings=settings._replace(shards=count), dtype=dtype) for count in counts]
    turns = [turn for turn in turns if _may_fit(steps, turn)]
    if not turns or not _fitted(steps, turns[-1], _ACCUMULATE in changes, quickly=True):
        return
    for turn in turns:
        if remedy := _fitted(steps, turn, _ACCUMULATE in changes):
            yield remedy._replace(options=options + remedy.options + [f"--shards {turn.settings.shards}"] * more_gpus)


def _may_fit(steps: Steps, turn: Turn) -> bool:
    """Spares a recording if the weights, gradients and optimizer state are too large already."""
    _, weights, gradients, optimizer = resident_of(steps.uncast, turn.settings)
    weights, others = (nbytes // (2 if turn.dtype else 1) for nbytes in (weights, gradients + optimizer))
    return needs_within(steps.memory, weights + others, weights, cards=turn.settings.shards).fits


def _room_for_whole_gradients(steps: Steps, turn: Turn, accumulates: bool) -> int:
    """Returns the bytes to leave free, so that the step fits in a loop that keeps whole gradients between batches."""
    settings = turn.settings._replace(accumulate=2) if accumulates else turn.settings
    if settings.shards == 1 or settings.accumulate == 1:
        return 0
    trace = steps.recording(turn, _least_batch(steps) if accumulates else None).trace
    return round((1 + SLACK) * (whole_gradient_bytes(trace, settings) or 0))


def _least_batch(steps: Steps) -> int:
    """Returns the smallest batch to accumulate. Batch norm may need two samples."""
    least = 2 if any("batch_norm" in node.op for node in steps.first.trace.nodes) else 1
    return min(least, steps.first.batch or 1)


def _fitted(steps: Steps, turn: Turn, accumulates: bool, *, quickly: bool = False) -> Remedy | None:
    """With `quickly`, it does not look for the largest batch to accumulate."""
    whole = batch = steps.first.batch or 1
    options, memory = [], steps.memory - _room_for_whole_gradients(steps, turn, accumulates)
    if accumulates:
        low = steps.needs(turn, batch := _least_batch(steps)).total
        if low <= memory and not quickly:
            # Memory is convex in the batch, so the line between two sizes never lies below it.
            growth = max(steps.needs(turn, whole).total - low, 1) / max(whole - batch, 1)
            fitting = min(batch + int((memory - low) / growth), whole - 1)
            divisor = next((size for size in range(fitting, max(fitting // 2, 1), -1) if whole % size == 0), None)
            batch = divisor or math.ceil(whole / math.ceil(whole / max(fitting, 1)))
        options = [f"--accumulate {math.ceil(whole / batch) * steps.turn.settings.accumulate}"]
    if (needs := steps.needs(turn, batch)).total > memory:
        return None
    recording = steps.recording(turn, batch)
    extra = recording.trace.macs / batch / (steps.first.trace.macs / whole or 1) - 1
    caveats = caveats_of(steps, turn, recording)
    return Remedy(options, batch if steps.first.batch else None, needs, round(max(extra, 0), 4), caveats)
