"""The fewest changes with which the given batch fits. Each is confirmed by a recorded step."""

import itertools
import math
from collections import Counter
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import replace
from typing import Any, NamedTuple

from dl_depth.engine.capture.packing import packable_weights
from dl_depth.engine.graph.card import RECENT
from dl_depth.engine.graph.trace import Phase, Trace
from dl_depth.features.hardware.needs import SLACK, needs_within
from dl_depth.features.speedups.attention.changes import attention_changes
from dl_depth.features.speedups.attention.sites import fusable_sites
from dl_depth.features.speedups.change import Change
from dl_depth.features.speedups.dataflow import Dataflow
from dl_depth.features.speedups.recording import Recordings, settled_trace
from dl_depth.features.train_step.fit.caveats import caveats_of
from dl_depth.features.train_step.fit.mixing import uses_batch_statistics
from dl_depth.features.train_step.iteration import TrainingIteration
from dl_depth.features.train_step.memory import resident_of, weights_of, whole_gradient_bytes
from dl_depth.features.train_step.recipes import heads_of, with_4_bit_weights
from dl_depth.features.train_step.result import OPTIMIZERS, CodeEdit, Remedy
from dl_depth.features.train_step.sharding import is_padded
from dl_depth.features.train_step.steps import Steps
from dl_depth.support.errors import DlDepthError

_MOST_SHOWN = 4
_SHARDS = [2**power for power in range(1, 11)]
# Batch norm trains badly on the statistics of fewer samples: with 2, a PointNet's accuracy fell from 100% to 75%.
_FEWEST_FOR_BATCH_NORM = 8
_CONTAINERS = ("Sequential", "ModuleList")


class _Modification(NamedTuple):
    """One change to the step: the options that the user would type and what they set, or else edits of the code."""

    options: list[str]
    settings: dict[str, Any]
    dtype: str | None = None
    edits: tuple[Change, ...] = ()
    packed: frozenset[str] = frozenset()


_ACCUMULATE = _Modification([], {"accumulate": 2})  # how often is found later


def find_remedies(steps: Steps, *, may_accumulate: bool, may_add_gpus: bool = True) -> list[Remedy]:
    """Returns sets of options that make the batch fit: on the same GPUs first, then one with more of them."""
    kinds = [_fused_attention(steps), _precisions(steps), _checkpoints(steps), _chunked_losses(steps)]
    if may_accumulate and (steps.first.batch or 1) > _fewest_samples(steps):
        kinds.append([_ACCUMULATE])
    kinds = [changes for changes in (*kinds, _optimizers(steps)) if changes]  # a remedy takes at most one of each
    on_same_gpus = _fewest_changes(steps, kinds, more_gpus=False)
    shortest = min((len(remedy.options) + bool(remedy.edits) for remedy in on_same_gpus), default=len(kinds) + 2)
    # It rounds the weights, so it is offered beside the other remedies, and never in their place.
    in_4_bits = []
    if packing := _packing(steps):
        in_4_bits = _fewest_changes(steps, kinds, more_gpus=False, most=shortest - 1, beside=(packing,))[:1]
    on_more_gpus = _fewest_changes(steps, kinds, more_gpus=True, most=shortest - 1) if may_add_gpus else []
    return on_same_gpus[:_MOST_SHOWN] + in_4_bits + on_more_gpus[:1]


def _fewest_changes(
    steps: Steps,
    kinds: list[list[_Modification]],
    *,
    more_gpus: bool,
    most: int = 99,
    beside: tuple[_Modification, ...] = (),
) -> list[Remedy]:
    """Returns all remedies with the fewest changes `beside` the given ones, up to `most`, the cheapest first."""
    least = 0 if more_gpus or beside else 1  # which may be enough by themselves
    for count in range(least, min(len(kinds), most) + 1):
        remedies = []
        for chosen in itertools.combinations(kinds, count):
            for changes in itertools.product(*chosen):
                with suppress(DlDepthError):  # the model does not run so
                    if remedy := _try_changes(steps, beside + changes, more_gpus=more_gpus):
                        remedies.append(remedy)
        if remedies:
            return sorted(remedies, key=_cost)
    return []


def _cost(remedy: Remedy) -> tuple[float, bool, int]:
    """Returns what remedies are ordered by. Of those with equal compute, one that keeps the outputs comes first."""
    return round(remedy.extra_macs, 2), not remedy.edits, remedy.needs.total


def _fused_attention(steps: Steps) -> list[_Modification]:
    """Returns the change that fuses all the attention that keeps its scores for nothing, if there is any."""
    model = steps.iteration.model
    sites = fusable_sites(Dataflow(settled_trace(model, model.traces["forward"])))
    edits = tuple(attention_changes(sites, Recordings(model, steps.build)))
    return [_Modification([], {}, edits=edits)] if edits else []


def _packing(steps: Steps) -> _Modification | None:
    """Returns the change that keeps the frozen weights under --lora in 4 bits, if they are dense and on one GPU."""
    if not steps.iteration.model.lora or steps.iteration.settings.shards > 1:
        return None
    names = frozenset(packable_weights(steps.build.module))
    return _Modification(["--load-in-4bit"], {}, packed=names) if names else None


def _precisions(steps: Steps) -> list[_Modification]:
    """Returns the ways to compute in 16 bits, if most of the weights are in float32."""
    by_dtype: Counter[str] = Counter()
    for weight in weights_of(steps.first.trace):
        by_dtype[weight.dtype] += weight.nbytes
    if max(by_dtype, key=by_dtype.__getitem__) != "float32":
        return []
    half = "bfloat16" if (steps.iteration.model.capability or RECENT) >= 8 else "float16"
    changes = []
    if half == "bfloat16" and not _takes_indices_from_floats(steps.first.trace):  # weights in float16 diverge
        changes.append(_Modification([f"--dtype {half}"], {}, half))
    if not steps.iteration.settings.amp:
        changes.append(_Modification([f"--amp {half}"], {"amp": half}))
    return changes


def _takes_indices_from_floats(trace: Trace) -> bool:
    """Returns whether a float input becomes integers before any layer. Rounded first, it would give others."""
    for node in trace.nodes:
        if node.op in ("_to_copy", "bucketize", "searchsorted") and "int" in trace.values[node.outputs[0]].dtype:
            operands = (trace.values[value] for value in node.operands)
            if any(value.varies and "float" in value.dtype and not value.products_before for value in operands):
                return True
    return False


def _checkpoints(steps: Steps) -> list[_Modification]:
    """Returns the change that checkpoints the repeated blocks, if there are some and nothing is checkpointed yet."""
    patterns = [] if steps.iteration.settings.checkpoint else _repeated_blocks(steps)
    if not patterns:
        return []
    return [_Modification([" ".join(map(_checkpoint_option, patterns))], {"checkpoint": patterns})]


def _chunked_losses(steps: Steps) -> list[_Modification]:
    """Returns the change that chunks the loss, if the scores come from weights and not from pairs of samples."""
    trace = steps.first.trace
    heads = [trace.nodes[index] for index in heads_of(trace)]
    are_linear = all(any(trace.values[factor].is_weight for factor in head.inputs) for head in heads)
    if steps.iteration.settings.chunked_loss or not heads or not are_linear:
        return []
    return [_Modification(["--chunked-loss"], {"chunked_loss": True})]


def _optimizers(steps: Steps) -> list[_Modification]:
    """Returns the lighter forms of AdamW that can run on these weights."""
    settings = steps.iteration.settings
    if any(weight.gradient and "complex" in weight.dtype for weight in weights_of(steps.first.trace)):
        return []
    names = []
    if settings.optimizer == "adamw":
        names.append("fused-adamw")
    if settings.optimizer in ("adamw", "fused-adamw") and settings.shards == 1:
        names.append("adamw-8bit")
    return [_Modification([f"--optimizer {name}"], {"optimizer": name}) for name in names]


def _repeated_blocks(steps: Steps) -> list[str]:
    """Returns patterns for --checkpoint that match the repeated blocks.

    These are the blocks' classes, if that takes fewer patterns and matches nothing else, and otherwise their stacks.
    """
    types = steps.first.trace.module_types
    blocks = steps.blocks.blocks
    stack_sizes = Counter(block.stack for block in blocks.values() if block.stack)
    stacks = [stack for stack, count in stack_sizes.items() if count > 1]
    classes = dict.fromkeys(types.get(path, "") for path, block in blocks.items() if block.stack in stacks)
    match_only_blocks = all(path in blocks for path in types if types[path] in classes)
    if match_only_blocks and classes.keys().isdisjoint(_CONTAINERS) and len(classes) < len(stacks):
        return list(classes)
    return [_shortened(stack, stack_sizes) for stack in stacks]


def _shortened(stack: str, all_stacks: Iterable[str]) -> str:
    """Returns the last two parts of a stack's path, or all of it if another stack ends in the same way."""
    end = ".".join(stack.split(".")[-2:])
    is_unique = sum(f".{other}".endswith(f".{end}") for other in all_stacks) == 1
    return end if is_unique else stack


def _checkpoint_option(pattern: str) -> str:
    return f"--checkpoint {pattern if pattern.isidentifier() else repr(pattern)}"


def _try_changes(steps: Steps, changes: tuple[_Modification, ...], *, more_gpus: bool) -> Remedy | None:
    """Returns the remedy that these changes make, on as few GPUs as it takes, or None if the step does not fit so."""
    given = steps.iteration
    settings = given.settings
    options = []
    dtype = None
    edits = tuple(edit for change in changes for edit in change.edits)
    packed = frozenset(name for change in changes for name in change.packed)
    for change in changes:
        settings = settings._replace(**change.settings)
        options += change.options
        dtype = dtype or change.dtype
    if dtype and more_gpus and settings.amp:
        return None
    # bitsandbytes cannot step on the DTensors of `fully_shard`. One who shards with it already has been warned.
    if OPTIMIZERS[settings.optimizer].is_8bit and more_gpus and given.settings.shards == 1:
        if settings.optimizer != given.settings.optimizer:
            return None
        settings = settings._replace(optimizer="fused-adamw")
        options.append("--optimizer fused-adamw")

    counts = _larger_shard_counts(steps) if more_gpus else [settings.shards]
    candidates = [
        replace(given, settings=settings._replace(shards=count), dtype=dtype, edits=edits, packed=packed)
        for count in counts
    ]
    candidates = [iteration for iteration in candidates if _may_fit(steps, iteration)]
    accumulates = _ACCUMULATE in changes
    if not candidates or not _remedy_if_fits(steps, candidates[-1], accumulates, quickly=True):
        return None
    for iteration in candidates:
        if remedy := _remedy_if_fits(steps, iteration, accumulates):
            options += remedy.options
            if more_gpus:
                options.append(f"--shards {iteration.settings.shards}")
                if iteration.settings.gpus > 1 and iteration.settings.gpus % iteration.settings.shards:
                    options.append(f"--gpus {iteration.settings.shards}")  # which counts all of them
            return remedy._replace(options=options)
    return None


def _larger_shard_counts(steps: Steps) -> list[int]:
    """Returns the numbers of GPUs to try beyond the given one.

    Past the rows of a weight, such as its number of experts, more shards only add padding.
    """
    weights = weights_of(steps.uncast)
    return [count for count in _SHARDS if count > steps.iteration.settings.shards and not is_padded(weights, count)]


def _may_fit(steps: Steps, iteration: TrainingIteration) -> bool:
    """Returns whether the weights, gradients and optimizer state fit. If they do not, a recording is spared."""
    resident = resident_of(with_4_bit_weights(steps.uncast, iteration.packed), iteration.settings)
    weights = resident.weight_bytes
    state = resident.gradient_bytes + resident.optimizer_bytes
    if iteration.dtype:  # from float32 to 16 bits
        weights //= 2
        state //= 2
    return needs_within(steps.memory, weights + state, weights, cards=iteration.settings.shards).fits


def _room_for_whole_gradients(steps: Steps, iteration: TrainingIteration, accumulates: bool) -> int:
    """Returns the bytes to leave free, so that the step fits in a loop that keeps whole gradients between batches."""
    settings = iteration.settings._replace(accumulate=2) if accumulates else iteration.settings
    if settings.shards == 1 or settings.accumulate == 1:
        return 0
    trace = steps.recording(iteration, _least_batch(steps) if accumulates else None).trace
    return round((1 + SLACK) * (whole_gradient_bytes(trace, settings) or 0))


def _fewest_samples(steps: Steps) -> int:
    """Returns the fewest samples that a remedy may leave in a batch without harm to training."""
    return _FEWEST_FOR_BATCH_NORM if uses_batch_statistics(steps.first.trace, Phase.FORWARD) else 1


def _least_batch(steps: Steps) -> int:
    """Returns the smallest batch to record for accumulating. Any kind of batch norm gets at least two samples."""
    least = 2 if any("batch_norm" in node.op for node in steps.first.trace.nodes) else 1
    return min(max(least, _fewest_samples(steps)), steps.first.batch or 1)


def _remedy_if_fits(
    steps: Steps, iteration: TrainingIteration, accumulates: bool, *, quickly: bool = False
) -> Remedy | None:
    """Returns this iteration as a remedy if it fits, or else None. Its only option is --accumulate, if that is used.

    With `quickly`, it accumulates the smallest batch, and does not look for the largest that fits.
    """
    whole = steps.first.batch or 1
    memory = steps.memory - _room_for_whole_gradients(steps, iteration, accumulates)
    batch = whole
    options = []
    if accumulates:
        batch = _least_batch(steps) if quickly else _batch_to_accumulate(steps, iteration, memory)
        if batch < _fewest_samples(steps):  # as when 12 samples would be two batches of 6
            return None
        options.append(f"--accumulate {math.ceil(whole / batch) * steps.iteration.settings.accumulate}")
    needs = steps.needs(iteration, batch)
    if needs.total > memory:
        return None
    recording = steps.recording(iteration, batch)
    extra_macs = recording.trace.macs / batch / (steps.first.trace.macs / whole or 1) - 1
    return Remedy(
        options=options,
        batch=batch if steps.first.batch else None,
        needs=needs,
        extra_macs=round(max(extra_macs, 0), 4),
        caveats=caveats_of(steps, iteration, recording),
        edits=[CodeEdit(edit.title, edit.source, edit.code, list(edit.notes)) for edit in iteration.edits],
    )


def _batch_to_accumulate(steps: Steps, iteration: TrainingIteration, memory: int) -> int:
    """Returns a large part of the given batch that fits in this memory, or the least batch if none does.

    It is a divisor of the given batch if one is large enough. Otherwise the parts are as even as they can be.
    """
    whole = steps.first.batch or 1
    least = _least_batch(steps)
    least_bytes = steps.needs(iteration, least).total
    if least_bytes > memory:
        return least
    # Memory is convex in the batch, so the line between two sizes never lies below it.
    bytes_per_sample = max(steps.needs(iteration, whole).total - least_bytes, 1) / max(whole - least, 1)
    fitting = min(least + int((memory - least_bytes) / bytes_per_sample), whole - 1)
    for size in range(fitting, max(fitting // 2, least - 1, 1), -1):
        if whole % size == 0:
            return size
    parts = math.ceil(whole / max(fitting, 1))
    return math.ceil(whole / parts)
