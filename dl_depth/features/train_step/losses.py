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
    """Returns the loss, or None if no output has a gradient; and the kinds of its terms, as in `own + cross-entropy`.

    Each scalar that the model returns is a term. So is each other output on which none of those depends.
    """
    model_losses, others = _split_outputs(output, model)
    behind = derivatives_behind(model_losses) if others else set()
    terms = [("own", loss.mean() if loss.dim() else loss) for loss in model_losses]
    vocabularies = {module.num_embeddings for module in model.modules() if isinstance(module, nn.Embedding)}
    for tensor in others:
        if behind.isdisjoint(source.grad_fn for source in (tensor, tensor._base) if source is not None):
            terms.append(_term_for(tensor, vocabularies))
    if not terms:
        return None, ""

    # A scalar that follows from scalars alone, such as a temperature, is no loss of the model's own.
    added_terms = terms[len(model_losses) :]
    is_setting = all(grad_fn.variable.numel() == 1 for grad_fn in behind if hasattr(grad_fn, "variable"))
    named_terms = added_terms if added_terms and is_setting else terms
    first, *rest = (term for _, term in terms)
    return sum(rest, first), " + ".join(dict.fromkeys(kind for kind, _ in named_terms))


def _split_outputs(output: Any, model: nn.Module) -> tuple[list[torch.Tensor], list[torch.Tensor]]:
    """Returns the outputs with a gradient in two lists: the model's own losses, and the others."""
    named = output.get("loss") if isinstance(output, Mapping) else getattr(output, "loss", None)
    losses = []
    if isinstance(named, torch.Tensor) and named.requires_grad:
        if is_from_transformers(model):  # its loss is whole, and its other outputs are for show
            return [named], []
        losses.append(named)
    others = []
    for tensor in _returned_tensors(output) or find_tensors(output):
        if not tensor.requires_grad or tensor is named:
            continue
        if not tensor.dim() and tensor.is_floating_point():
            losses.append(tensor)
        else:
            others.append(tensor)
    return losses, others


def derivatives_behind(tensors: list[torch.Tensor]) -> set[Any]:
    """Returns every `grad_fn` that a backward pass from these tensors would run."""
    found: set[Any] = set()
    pending: list[Any] = [tensor.grad_fn for tensor in tensors]
    while pending:
        if (grad_fn := pending.pop()) is not None and grad_fn not in found:
            found.add(grad_fn)
            pending += [earlier for earlier, _ in grad_fn.next_functions]
    return found


def _returned_tensors(output: Any) -> list[torch.Tensor]:
    """Returns the tensors in plain containers, each once. That leaves out a key-value cache."""
    if isinstance(output, Mapping | list | tuple):
        parts = output.values() if isinstance(output, Mapping) else output
        return list({id(tensor): tensor for part in parts for tensor in _returned_tensors(part)}.values())
    return [output] if isinstance(output, torch.Tensor) else []


def _term_for(tensor: torch.Tensor, vocabularies: set[int]) -> tuple[str, torch.Tensor]:
    """Returns the kind and the value of the term for an output: cross-entropy for class scores, or its mean square.

    Class scores have a row for each sample, or for each token a row as long as the vocabulary.
    """
    is_dense = tensor.layout is torch.strided and not tensor.is_nested
    shape = tensor.shape if is_dense and tensor.is_floating_point() else ()
    if (len(shape) == 2 and shape[1] > 1) or (len(shape) == 3 and shape[2] in vocabularies):
        rows = tensor.flatten(0, -2)
        return "cross-entropy", F.cross_entropy(rows, rows.new_zeros(len(rows), dtype=torch.int64))
    values = tensor if is_dense else tensor.values()
    return "mean-square", (values.abs() if values.is_complex() else values).square().mean()


def is_from_transformers(model: Any) -> bool:
    """Returns whether the model is one of transformers', with or without peft around it."""
    inner = model.get_base_model() if hasattr(type(model), "get_base_model") else model
    return "transformers" in sys.modules and isinstance(inner, sys.modules["transformers"].PreTrainedModel)


def label_kinds(module: Any, accepted: list[str], given: Arguments, scores: Shape) -> list[str]:
    """Returns the kinds of labels that may suit the model, the likeliest first.

    `accepted` are the parameters of its `forward`, and `scores` is the shape of its first output.
    """
    named = given.by_name(accepted)
    if not named.keys().isdisjoint((*LABEL_NAMES, "start_positions", "return_loss")):
        return []
    if is_from_transformers(module) and {"start_positions", "return_loss"} & set(accepted):
        return ["answer spans" if "start_positions" in accepted else "return_loss"]
    if set(accepted).isdisjoint(LABEL_NAMES) or not scores:
        return []
    if _token_input(named) is None:
        return ["rows"]
    return ["tokens", "rows"] if len(scores) == 3 else ["rows", "tokens"]


def _token_input(named: dict[str, Any]) -> torch.Tensor | None:
    """Returns the first input that is a table of integers, preferring a decoder's."""
    for candidate in (named.get("decoder_input_ids"), *named.values()):
        if (
            isinstance(candidate, torch.Tensor)
            and candidate.dim() == 2
            and candidate.dtype in (torch.int64, torch.int32)
        ):
            return candidate
    return None


def labels_of(kind: str, module: Any, accepted: list[str], given: Arguments, scores: Callable[[], Shape]) -> Any:
    """Returns made-up labels of this kind, as keyword arguments. `scores` gives the shape of the first output."""
    if kind == "return_loss":
        return {"return_loss": True}
    if kind == "answer spans":
        return {name: torch.zeros(scores()[0], dtype=torch.int64) for name in ("start_positions", "end_positions")}
    name = next(name for name in LABEL_NAMES if name in accepted)
    # Without labels, a model may score only the last position, or those of a learned prompt too.
    if kind == "tokens" and (tokens := _token_input(given.by_name(accepted))) is not None:
        return {name: torch.ones(tokens.shape, dtype=torch.int64)}
    sizes = scores()
    if len(sizes) > 3:  # a map has its classes along the second axis
        shape = (sizes[0], *sizes[2:])
    elif len(sizes) == 3 and hasattr(getattr(module, "config", None), "ctc_loss_reduction"):
        shape = (sizes[0], max(sizes[1] // 4, 1))  # a transcript is shorter than its audio
    else:  # along the last, unless there is only one
        shape = sizes[:-1] or sizes
    is_regression = sizes[1:] in ((), (1,))
    return {name: torch.ones(shape, dtype=next(module.parameters()).dtype if is_regression else torch.int64)}
