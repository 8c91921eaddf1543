"""The loss of a step: the model's own, on made-up labels if it takes some, and a term for each other output."""

import sys
from collections.abc import Callable, Mapping
from typing import Any

import torch
import torch.nn.functional as F
from torch import nn

from dl_depth.engine.capture.containers import Arguments, find_tensors
from dl_depth.engine.graph.shapes import Shape

LABEL_NAMES = ("labels", "targets", "label", "target")


def loss_of(output: Any, model: nn.Module) -> tuple[torch.Tensor | None, str]:
    """The loss, or None if no output has a gradient; and the kinds of its terms, as in `own + cross-entropy`."""
    named = output.get("loss") if isinstance(output, Mapping) else getattr(output, "loss", None)
    own = [named] if isinstance(named, torch.Tensor) and named.requires_grad else []
    outputs = [tensor for tensor in _returned(output) or find_tensors(output) if tensor.requires_grad]
    if own and is_from_transformers(model):  # its loss is whole, and its other outputs are for show
        outputs = []
    own += [it for it in outputs if not it.dim() and it.is_floating_point() and it is not named]
    others = [tensor for tensor in outputs if not any(tensor is each for each in own)]
    behind = _derivatives_behind(own) if others else set()
    terms = [("own", tensor.mean() if tensor.dim() else tensor) for tensor in own]
    vocabularies = {module.num_embeddings for module in model.modules() if isinstance(module, nn.Embedding)}
    for tensor in others:
        if behind.isdisjoint(it.grad_fn for it in (tensor, tensor._base) if it is not None):
            terms.append(_term_for(tensor, vocabularies))
    if not terms:
        return None, ""
    # A scalar that follows from scalars alone, such as a temperature, is no loss of the model's own.
    is_setting = len(terms) > len(own) and all(it.variable.numel() == 1 for it in behind if hasattr(it, "variable"))
    kinds = dict.fromkeys(kind for kind, _ in terms[len(own) * is_setting :])
    first, *rest = (term for _, term in terms)
    return sum(rest, first), " + ".join(kinds)


def _derivatives_behind(tensors: list[torch.Tensor]) -> set[Any]:
    found: set[Any] = set()
    pending: list[Any] = [tensor.grad_fn for tensor in tensors]
    while pending:
        if (grad_fn := pending.pop()) is not None and grad_fn not in found:
            found.add(grad_fn)
            pending += [earlier for earlier, _ in grad_fn.next_functions]
    return found


def _returned(output: Any) -> list[torch.Tensor]:
    """Those in plain containers, which leaves out a key-value cache."""
    if isinstance(output, Mapping | list | tuple):
        parts = output.values() if isinstance(output, Mapping) else output
        return list({id(tensor): tensor for part in parts for tensor in _returned(part)}.values())
    return [output] if isinstance(output, torch.Tensor) else []


def _term_for(tensor: torch.Tensor, vocabularies: set[int]) -> tuple[str, torch.Tensor]:
    """Class scores have a row for each sample, or for each token a row as long as the vocabulary."""
    is_dense = tensor.layout is torch.strided and not tensor.is_nested
    shape = tensor.shape if is_dense and tensor.is_floating_point() else ()
    if (len(shape) == 2 and shape[1] > 1) or (len(shape) == 3 and shape[2] in vocabularies):
        rows = tensor.flatten(0, -2)
        return "cross-entropy", F.cross_entropy(rows, rows.new_zeros(len(rows), dtype=torch.int64))
    values = tensor if is_dense else tensor.values()
    return "mean-square", (values.abs() if values.is_complex() else values).square().mean()


def is_from_transformers(model: Any) -> bool:
    """With or without peft around it."""
    inner = model.get_base_model() if hasattr(type(model), "get_base_model") else model
    return "transformers" in sys.modules and isinstance(inner, sys.modules["transformers"].PreTrainedModel)


def label_kinds(module: Any, accepted: list[str], given: Arguments, scores: Shape) -> list[str]:
    """Those that suit the model, the likeliest first. `scores` is the shape of its first output."""
    named = given.by_name(accepted)
    if not named.keys().isdisjoint((*LABEL_NAMES, "start_positions", "return_loss")):
        return []
    if is_from_transformers(module) and {"start_positions", "return_loss"} & set(accepted):
        return ["answer spans" if "start_positions" in accepted else "return_loss"]
    if set(accepted).isdisjoint(LABEL_NAMES) or not scores:
        return []
    if _tokens(named) is None:
        return ["rows"]
    return ["tokens", "rows"] if len(scores) == 3 else ["rows", "tokens"]


def _tokens(named: dict[str, Any]) -> torch.Tensor | None:
    """A decoder's, if it has its own."""
    tensors = (it for it in (named.get("decoder_input_ids"), *named.values()) if isinstance(it, torch.Tensor))
    return next((it for it in tensors if it.dim() == 2 and it.dtype in (torch.int64, torch.int32)), None)


def labels_of(kind: str, module: Any, accepted: list[str], given: Arguments, scores: Callable[[], Shape]) -> Any:
    """As keyword arguments."""
    if kind == "return_loss":
        return {"return_loss": True}
    if kind == "answer spans":
        return {name: torch.zeros(scores()[0], dtype=torch.int64) for name in ("start_positions", "end_positions")}
    name = next(name for name in LABEL_NAMES if name in accepted)
    # Without labels, a model may score only the last position, or those of a learned prompt too.
    if kind == "tokens" and (tokens := _tokens(given.by_name(accepted))) is not None:
        return {name: torch.ones(tokens.shape, dtype=torch.int64)}
    sizes = scores()  # classes lie along the last axis, or along the second of a map
    shape = (sizes[0], *sizes[2:]) if len(sizes) > 3 else sizes[:-1] or sizes
    if hasattr(getattr(module, "config", None), "ctc_loss_reduction") and len(sizes) == 3:
        shape = (sizes[0], max(sizes[1] // 4, 1))  # a transcript is shorter than its audio
    is_regression = sizes[1:] in ((), (1,))
    return {name: torch.ones(shape, dtype=next(module.parameters()).dtype if is_regression else torch.int64)}
