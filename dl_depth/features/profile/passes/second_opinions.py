"""Runs stock fvcore and torchinfo, and accounts for the distance between their totals and ours.

Each difference is predicted from how that tool counts. What the predictions leave over is reported as unexplained.
"""

import math
from collections import Counter
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import nn

from dl_depth.engine.capture import containers, devices, isolation
from dl_depth.engine.capture.containers import Arguments
from dl_depth.engine.capture.open_model import OpenModel
from dl_depth.engine.graph.trace import Kind, Trace
from dl_depth.engine.operators import torch_private
from dl_depth.engine.operators.registry import short_name
from dl_depth.features.profile.report import Difference, Opinion

_FVCORE_PRODUCTS = ("conv", "linear", "addmm", "mm", "bmm", "matmul")
_PLAIN_WORDS = {
    "scaled_dot_product_attention": "fused attention",
    "_convolution_mode": "convolutions with padding given as text",
    "_grouped_mm": "grouped products (experts)",
}
_CONVOLUTIONS = (nn.Conv1d, nn.Conv2d, nn.Conv3d, nn.ConvTranspose1d, nn.ConvTranspose2d, nn.ConvTranspose3d)


class _Answer(NamedTuple):
    """Another tool's total for one metric."""

    total: int
    reasons: Counter[str]  # each predicted difference from ours: theirs less ours


class FlatModel(nn.Module):
    """Wraps a model so that it takes and returns plain tensors, which is all that these tools can handle."""

    def __init__(self, model: OpenModel, module: nn.Module, arguments: Arguments) -> None:
        super().__init__()
        self.model = model
        self.module = module
        self.arguments = arguments

    def inputs(self) -> tuple[torch.Tensor, ...]:
        """Returns a fresh copy of each tensor among the arguments."""
        return tuple(tensor.detach().clone() for tensor in containers.find_tensors(self.arguments))

    def forward(self, *tensors: torch.Tensor) -> tuple[torch.Tensor, ...]:
        supply = iter(tensors)
        args, kwargs = containers.with_tensors(self.arguments, lambda _: next(supply))
        return tuple(containers.find_tensors(self.model.entry_point(self.module)(*args, **kwargs)))


def reconcile(model: OpenModel) -> list[Opinion]:
    """Returns each tool's totals beside ours, with the reasons for the differences. A tool may fail on a model."""
    trace = model.traces["forward"]
    device = model.device or devices.CPU
    params = sum(parameter.elements for parameter in trace.parameters)
    tools: list[tuple[str, Callable[..., list[_Answer]], dict[str, int]]] = [
        ("fvcore", _ask_fvcore, {"macs": trace.macs}),
        ("torchinfo", _ask_torchinfo, {"params": params, "macs": trace.macs}),
    ]
    opinions = []
    with isolation.global_state_restored(device):
        flat = FlatModel(model, *model.ready_to_run(device, "--verify"))
        flat.training = False
        for tool, ask, ours in tools:
            try:
                with torch.enable_grad(), model.running_on(device):
                    answers = ask(flat, trace)
            except Exception as error:
                reason = f"{type(error).__name__}: {' '.join(str(error).split())[:120]}".removesuffix(": ")
                opinions += [Opinion(tool, metric, total, None, error=reason) for metric, total in ours.items()]
                continue
            for (metric, total), (theirs, reasons) in zip(ours.items(), answers, strict=True):
                differences = [Difference(reason, amount) for reason, amount in reasons.most_common() if amount]
                opinions.append(Opinion(tool, metric, total, theirs, differences, theirs - total - reasons.total()))
    return opinions


def _ask_fvcore(flat: FlatModel, trace: Trace) -> list[_Answer]:
    """Returns fvcore's MACs, and how the operators that it adds, misses or misprices account for them."""
    from fvcore.nn import FlopCountAnalysis

    analysis = FlopCountAnalysis(flat, flat.inputs()).unsupported_ops_warnings(False).uncalled_modules_warnings(False)
    theirs = {op: round(count) for op, count in analysis.by_operator().items()}
    skipped = {short_name(op) for op in analysis.unsupported_ops()}
    reasons: Counter[str] = Counter()
    for op in theirs.keys() - {*_FVCORE_PRODUCTS, "einsum"}:
        reasons[f"adds {op.replace('_', ' ')}"] = theirs[op]
    einsum = "prices einsum its own way"
    reasons[einsum] = theirs.get("einsum", 0)
    reaching = trace.reaching()
    for node in trace.nodes:
        called, _, overload = node.called_as.partition(".")
        if node.kind is Kind.CONVOLUTION and overload == "padding":
            called = "_convolution_mode"  # as fvcore's tracer names it
        if reaching.isdisjoint(node.outputs):
            reasons["misses work whose result is discarded"] -= node.macs
        elif called in skipped:
            reasons[f"misses {_PLAIN_WORDS.get(called, called)}"] -= node.macs
        elif called == "einsum":
            reasons[einsum] -= node.macs
        elif called == "matmul" and node.macs:
            left, right = (trace.values[value].shape for value in node.inputs)
            reasons["misses batch axes that matmul broadcasts"] += math.prod(left) * right[-1] - node.macs
    return [_Answer(sum(theirs.values()), reasons)]


def _ask_torchinfo(flat: FlatModel, trace: Trace) -> list[_Answer]:
    """Returns torchinfo's parameters and its MACs, which it works out from the leaf modules alone."""
    from torchinfo import summary

    statistics = summary(flat, input_data=flat.inputs(), mode="eval", verbose=0)
    paths = {id(module): torch_private.public_path(path) for path, module in flat.module.named_modules()}
    leaves = [info for info in statistics.summary_list if info.is_leaf_layer and info.macs]
    priced = {paths.get(id(info.module)) for info in leaves}
    reasons: Counter[str] = Counter()
    our_macs: Counter[str] = Counter()  # by module
    for node in trace.nodes:
        module = trace.calls[node.call].module
        our_macs[module] += node.macs
        if module not in priced:
            unseen = "attention" if node.kind is Kind.ATTENTION else "products outside Conv, Linear and RNN modules"
            reasons[f"misses {unseen}"] -= node.macs
    for info in leaves:
        _explain_layer(info, our_macs.pop(paths.get(id(info.module), ""), 0), reasons)
    held = sum(tensor.numel() for module in flat.modules() for tensor in module.parameters(recurse=False))
    distinct = sum(tensor.numel() for tensor in flat.parameters())
    tied = Counter({"counts tied weights once for each owner": held - distinct})
    return [_Answer(statistics.total_params, tied), _Answer(statistics.total_mult_adds, reasons)]


def _explain_layer(info: Any, our_macs: int, reasons: Counter[str]) -> None:
    """Adds to `reasons` how torchinfo's figure for one leaf module differs from `our_macs`, which covers all its calls.

    torchinfo multiplies a module's parameters by some of its output's axes.
    """
    module, shape = info.module, info.output_size
    weights = sum(tensor.numel() for name, tensor in module.named_parameters() if "weight" in name)
    biases = sum(tensor.numel() for name, tensor in module.named_parameters() if "bias" in name)
    if isinstance(module, _CONVOLUTIONS):
        positions = math.prod(shape) // module.out_channels
        reasons["adds biases"] += biases * positions
        if module.transposed:
            reasons["pays transposed convolutions per output position"] += weights * positions - our_macs
    elif isinstance(module, nn.Linear):
        reasons["adds biases"] += biases * shape[0]
        reasons["ignores sequence length in linear layers"] -= weights * (math.prod(shape[:-1]) - shape[0])
    elif isinstance(module, nn.RNNBase):
        reasons["adds biases"] += biases * math.prod(shape[:2])
    elif not our_macs and not isinstance(module, nn.RNNCellBase):
        reasons["adds the parameters of norms and embeddings"] += info.macs
    else:
        reasons[f"prices {type(module).__name__} by its parameters alone"] += info.macs - our_macs
