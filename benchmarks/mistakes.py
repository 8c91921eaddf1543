"""Puts one shape mistake of each kind into correct models, and applies the fixes that `shapecheck` gives.

    python benchmarks/mistakes.py [--seed N] [MODEL...]

The models are the built-ins, the smallest classifier of each torchvision family, a few sequence models, and small
models with masks and losses, whose sizes are drawn from the seed.
PyTorch judges: a mistake counts only if it breaks the model, and a fix only if the model then gives its original output
shapes at batch sizes 2 and 3. Where the input's size is the mistake, the rule for sizes must be the true one. The
faulty module is named if the first problem lies in it, edits it, or gives it as the source of the shape. "As the cause"
leaves out the last of those. "Alone" counts the mistakes that gave one finding.
"""

import argparse
import ast
import copy
import inspect
import random
import re
import sys
import textwrap
import time
import warnings
from collections import Counter
from collections.abc import Callable
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import nn

import dl_depth
from dl_depth.engine.capture.request import ModelRequest
from dl_depth.engine.loaders.loading import open_model
from dl_depth.engine.loaders.specs.catalog import builtin_files

TARGETS = {"named": 0.99, "fixed": 0.95, "alone": 0.95}
TRIES = 4  # places for one kind of mistake in one model, until one breaks it


class Step(nn.Module):
    """One expression of a forward method, so that it can be edited."""

    def __init__(self, code, weight=None, bias=None):
        super().__init__()
        self.code = code
        self.weight = weight  # a transformer layer looks at this and at the bias
        self.bias = bias

    def forward(self, x, y=None):
        return eval(self.code, {"x": x, "parts": x, "y": y, "weight": self.weight, "F": F, "torch": torch})


# The correct models


class Recurrent(nn.Module):
    """A recurrent classifier that makes its own first state."""

    def __init__(self, kind, **settings):
        super().__init__()
        self.embed = nn.Linear(12, 24)
        self.rnn = kind(24, 40, batch_first=True, **settings)
        directions = 2 if self.rnn.bidirectional else 1
        zeros = f"x.new_zeros({self.rnn.num_layers * directions}, len(x), 40)"
        self.state = Step(f"({zeros}, {zeros})" if kind is nn.LSTM else zeros)
        self.head = nn.Linear(40 * directions, 5)

    def forward(self, x):
        return self.head(self.rnn(self.embed(x), self.state(x))[0][:, -1])


def encoder():
    layer = nn.TransformerEncoderLayer(48, 4, 96, batch_first=True)
    return nn.Sequential(nn.Linear(12, 48), nn.TransformerEncoder(layer, 3), Step("x.mean(1)"), nn.Linear(48, 5))


def signal():
    layers = [
        nn.Conv1d(9, 16, 3),
        nn.GroupNorm(4, 16),
        nn.ReLU(),
        nn.Conv1d(16, 24, 3),
        nn.InstanceNorm1d(24, affine=True),
    ]
    return nn.Sequential(*layers, Step("x.permute(0, 2, 1)"), nn.Linear(24, 20), nn.RMSNorm(20), nn.Linear(20, 5))


SEQUENCE_MODELS = {
    "lstm": lambda: Recurrent(nn.LSTM),
    "bilstm": lambda: Recurrent(nn.LSTM, num_layers=2, bidirectional=True),
    "gru": lambda: Recurrent(nn.GRU, num_layers=3),
    "bigru": lambda: Recurrent(nn.GRU, bidirectional=True),
    "rnn": lambda: Recurrent(nn.RNN, nonlinearity="relu"),
    "encoder": encoder,
    "signal": signal,
}


class Attention(nn.Module):
    """Self-attention with a mask of padding, through torch's module or its function."""

    def __init__(self, width, heads, is_module):
        super().__init__()
        if is_module:
            self.attend = nn.MultiheadAttention(width, heads, batch_first=True)
            self.mask = Step(f"y.repeat_interleave({heads}, 0)")
        else:
            self.attend = Step("F.scaled_dot_product_attention(x, x, x, attn_mask=y)")
            self.mask = Step("y[:, None]")
        self.heads = heads

    def forward(self, x, keep):
        pairs = self.mask(x, keep[:, :, None] | keep[:, None])
        if isinstance(self.attend, Step):
            return x + self.attend(x.unflatten(-1, (self.heads, -1)).transpose(1, 2), pairs).transpose(1, 2).flatten(2)
        return x + self.attend(x, x, x, attn_mask=~pairs)[0]


class Language(nn.Module):
    """A language model whose tokens are also the labels of its loss."""

    def __init__(self, rng):
        super().__init__()
        words = rng.randint(40, 300)
        heads = rng.choice([4, 5, 6])
        self.length = rng.randint(7, 30)
        width = heads * rng.randint(2, 9)
        is_module = rng.random() < 0.5
        self.tokens = nn.Embedding(words, width)
        self.positions = nn.Embedding(self.length + rng.randint(0, 9), width)
        self.table = Step("x + torch.ones(x.shape[-1])")
        self.blocks = nn.ModuleList(Attention(width, heads, is_module) for _ in range(rng.randint(1, 4)))
        self.head = nn.Linear(width, words)
        self.loss = Step("F.cross_entropy(x.transpose(1, 2), y)")

    def forward(self, ids):
        x = self.table(self.tokens(ids) + self.positions(torch.arange(ids.shape[1])))
        for block in self.blocks:
            x = block(x, ids >= 0)
        scores = self.head(x)
        return scores, self.loss(scores, ids)


class Gated(nn.Module):
    """A residual block whose GLU halves the channels."""

    def __init__(self, width):
        super().__init__()
        self.up = nn.Conv2d(width, 2 * width, 1)
        self.gate = nn.GLU(1)
        self.down = nn.Conv2d(width, width, 3, padding=1)
        self.scale = nn.Conv2d(width, width, 1)

    def forward(self, x):
        y = self.gate(self.up(x))
        return x + self.down(y * self.scale(y.mean((2, 3), keepdim=True)))


class Segmenter(nn.Module):
    """It asserts that its patches tile the image, and has a second head in training."""

    def __init__(self, rng):
        super().__init__()
        self.patch = rng.choice([3, 6, 7, 10, 14])
        width = 2 * rng.randint(2, 6)
        classes = rng.randint(4, 12)
        self.stem = nn.Conv2d(3, width, self.patch, self.patch)
        self.body = nn.Sequential()
        for stage_width in (width, 2 * width):
            for _ in range(rng.randint(1, 3)):
                self.body.append(Gated(stage_width))
            self.body.append(nn.Conv2d(stage_width, 2 * stage_width, 1))
        self.spread = nn.MaxPool2d(5, 1, 2)
        self.join = Step("torch.cat(x, 1)")
        self.head = nn.Conv2d(8 * width, classes, 1)
        self.aux = nn.Conv2d(4 * width, classes, 1)
        self.loss = Step("F.cross_entropy(x, y)")

    def forward(self, x):
        height, width = x.shape[2:]
        assert height % self.patch == width % self.patch == 0
        x = self.body(self.stem(x))
        scores = self.head(self.join([x, self.spread(x)]))
        loss = self.loss(scores, (x[:, 0] > 0).long())
        if self.training:
            return scores, loss, self.aux(x)
        return scores, loss


class Regressor(nn.Module):
    """It decodes a vector into a map, and a number from that."""

    def __init__(self, rng):
        super().__init__()
        width = rng.randint(3, 12)
        side = rng.choice([2, 4, 6])
        self.decode = nn.Linear(7, width * side * side)
        self.unflatten = Step(f"x.view(-1, {width}, {side}, {side})")
        self.up = nn.ConvTranspose2d(width, 5, 2, 2)
        self.pool = Step("x.mean(2)")
        self.head = nn.Linear(5, 1)
        losses = ["F.mse_loss(x.squeeze(1), y)", "F.huber_loss(x.squeeze(1), y)", "(x.squeeze(1) - y).abs().sum()"]
        self.loss = Step(rng.choice(losses))

    def forward(self, x):
        guess = self.head(self.pool(self.up(self.unflatten(self.decode(x))).flatten(2)))
        return guess, self.loss(guess, x[:, 0])


# Their sizes are drawn from the seed.
DRAWN_MODELS = {f"{kind.__name__.lower()} {n}": kind for kind in (Language, Segmenter, Regressor) for n in range(8)}


def model_names():
    """Returns the names of all the models. Each torchvision family has its cheapest classifier."""
    from torchvision import models

    def compute(name):
        return models.get_model_weights(name).DEFAULT.meta["_ops"]

    smallest = {}
    for name in sorted(models.list_models(models), key=compute):
        smallest.setdefault(models.get_model_builder(name).__module__, name)
    return [
        *builtin_files(),
        *SEQUENCE_MODELS,
        *DRAWN_MODELS,
        *sorted(f"torchvision:{name}" for name in smallest.values()),
    ]


def build(name, seed):
    """Returns the correct model, and the shape of one sample."""
    if name in DRAWN_MODELS:
        rng = random.Random(f"{seed} {name}")
        model = DRAWN_MODELS[name](rng)
        if isinstance(model, Segmenter):
            return model, (3, model.patch * rng.randint(5, 9), model.patch * rng.randint(10, 14))
        if isinstance(model, Language):
            return model, (model.length,)
        return model, (7,)
    if name in SEQUENCE_MODELS:
        return SEQUENCE_MODELS[name]().eval(), (9, 12)
    with open_model(ModelRequest(name)) as subject:
        # RegNet computes its widths with tensors, so it cannot be built on the meta device.
        with torch.device("cpu" if "regnet" in name else torch.get_default_device()):
            model = subject.loaded.build()
        shape = subject.make_inputs(model, {}).args[0].shape
    model.to(torch.get_default_device())
    for module in list(model.modules()):
        make_editable(module)
    return model.eval(), tuple(shape[1:])


def make_editable(module):
    """Turns the flatten, the split into heads and the concatenation in a module's source into child modules."""

    def split():
        return Step(f"x.unflatten(-1, (3, {module.heads}, -1))")

    lift_out(module, r"torch\.flatten\((\w+), 1\)|(\w+)\.flatten\(start_dim=1\)", "flatten", nn.Flatten)
    lift_out(module, r"(self\.qkv\(x\))\.unflatten\(-1, \(3, self\.heads, -1\)\)", "split", split)
    if not isinstance(module, nn.ModuleDict):  # which would run the new child as a layer
        lift_out(module, r"torch\.cat\((\w+), (?:dim=)?1\)", "join", lambda: Step("torch.cat(x, 1)"))


def lift_out(module, pattern, name, make):
    """Turns a call in the module's source into a child module, where a mistake can be put."""
    cls = type(module)
    for method in ("forward", "_forward_impl", "_forward"):
        if method in vars(cls) and not cls.__module__.startswith("torch.") and cls.__module__ != __name__:
            source = textwrap.dedent(inspect.getsource(vars(cls)[method]))
            edited = re.sub(pattern, lambda found: f"self.{name}({found[found.lastindex]})", source)
            if edited != source:
                scope = dict(vars(sys.modules[cls.__module__]))
                exec(edited, scope)
                module.__class__ = type(cls.__name__, (cls,), {method: scope[method], "__module__": __name__})
                module.add_module(name, make())


class Place(NamedTuple):
    """A module of a correct model, where a mistake could be put."""

    path: str
    module: nn.Module
    shape: tuple  # of its first operand
    reader: str | None  # the next linear layer to run


def places_in(model, sample):
    """Returns the places of a model, the last to run first, and the shapes of its outputs."""
    calls = []
    hooks = [
        module.register_forward_pre_hook(lambda module, args, path=path: calls.append((path, module, args)))
        for path, module in model.named_modules()
    ]
    output = output_shapes(model, sample)
    for hook in hooks:
        hook.remove()
    places = {}
    reader = None
    for path, module, args in reversed(calls[: len(calls) // 2]):  # the model ran twice
        operand = args[0] if args else None
        if isinstance(operand, list):
            operand = operand[0]
        if torch.is_tensor(operand):
            places[path] = Place(path, module, tuple(operand.shape), reader)
        if type(module) is nn.Linear:
            reader = path
    return list(places.values()), output


def output_shapes(model, sample):
    """Returns the shapes of the model's outputs at batches of 2 and 3, or None if it fails.

    Only the drawn models are run in training mode. A loss that broadcasts has failed.
    """
    is_drawn = type(model) in DRAWN_MODELS.values()
    try:
        with torch.no_grad(), warnings.catch_warnings():
            warnings.filterwarnings("error", "Using a target size")
            outputs = [model.train(is_drawn)(make_batch(model, batch, sample)) for batch in (2, 3)]
        if isinstance(model, Regressor) and model.loss(torch.arange(2.0)[:, None], torch.arange(2.0)):
            return None  # right guesses have no loss
        if is_drawn:
            return [[tuple(part.shape) for part in output] for output in outputs]
        return [tuple(output.shape) for output in outputs]
    except Exception:
        return None


def make_batch(model, batch, sample):
    if isinstance(model, Language):
        return torch.full((batch, *sample), model.tokens.num_embeddings - 1)
    return torch.zeros(batch, *sample)


# The mistakes. A function that makes one returns the modules to put into the model, by path.


def other_width(width, rng):
    narrower = width // 2 if width > 4 else width + 3
    return rng.choice([width * 2, width + 8, narrower])


def changed_conv(layer, **changes):
    names = ("in_channels", "out_channels", "kernel_size", "stride", "padding", "dilation", "groups")
    return type(layer)(**{name: getattr(layer, name) for name in names} | changes, bias=layer.bias is not None)


def is_conv(place):
    return type(place.module) in (nn.Conv1d, nn.Conv2d)


def is_linear(place):
    return type(place.module) is nn.Linear


def is_hidden_layer(place):
    return place.reader and (is_linear(place) or (is_conv(place) and place.module.groups == 1))


def is_flatten(place):
    return isinstance(place.module, nn.Flatten) and len(place.shape) == 4 and place.reader


def is_permute(place):
    return type(place.module).__name__ == "Permute" or "permute" in getattr(place.module, "code", "")


def is_recurrent(place):
    return isinstance(place.module, nn.RNNBase)


def shortcut_of(module):
    """Returns the name of the attribute for a residual block's projection, if the module has one."""
    return next((name for name in ("projection", "downsample", "proj") if name in vars(module) | module._modules), None)


def has_projection(place):
    is_attention = "Attention" in type(place.module).__name__  # whose `proj` is no shortcut
    return place.module._modules.get(shortcut_of(place.module)) and not is_attention


def conv_input(place, rng):
    layer = place.module
    if layer.groups == layer.in_channels > 1:
        width = other_width(layer.groups, rng)
        return {place.path: changed_conv(layer, in_channels=width, out_channels=width, groups=width)}
    return {
        place.path: changed_conv(layer, in_channels=other_width(layer.in_channels // layer.groups, rng) * layer.groups)
    }


def layer_output(place, rng):
    layer = place.module
    if is_linear(place):
        return {place.path: nn.Linear(layer.in_features, other_width(layer.out_features, rng))}
    return {place.path: changed_conv(layer, out_channels=other_width(layer.out_channels, rng))}


def norm_width(place, rng):
    layer = place.module
    width = other_width(len(layer.weight), rng)
    if isinstance(layer, nn.GroupNorm):
        return {place.path: nn.GroupNorm(2, width)}
    if hasattr(layer, "affine"):
        return {place.path: type(layer)(width, affine=True)}
    return {place.path: type(layer)(width)}


def large_kernel(place, rng):
    size = max(place.shape[2:]) + 2 * max(place.module.padding) + rng.choice([1, 2, 3])
    return {place.path: changed_conv(place.module, kernel_size=size)}


def fixed_view(place, rng, model, runs=False):
    """Makes a view, and the layer after it, for a map of another size. One that `runs` changes the batch."""
    features = place.shape[1] * place.shape[2] * place.shape[3]
    width = features // rng.choice([2, 4]) if runs else features + rng.choice([16, 112])
    layer = nn.Linear(width, model.get_submodule(place.reader).out_features)
    return {place.path: Step(f"x.view(-1, {width})"), place.reader: layer}


def no_projection(place, rng):
    return {f"{place.path}.{shortcut_of(place.module)}": nn.Identity()}


def changed_recurrent(layer, **changes):
    names = ("input_size", "hidden_size", "num_layers", "batch_first", "bidirectional")
    return type(layer)(**{name: getattr(layer, name) for name in names} | changes)


def wrong_state(place, rng, model):
    swapped = re.sub(r"\((\d+), len\(x\)", r"(len(x), \1", model.state.code)
    return {"state": Step(rng.choice([swapped, model.state.code.replace("40", "24")]))}


def attention_width(place, rng):
    layer = place.module
    return {place.path: nn.MultiheadAttention(2 * layer.embed_dim, layer.num_heads, batch_first=True)}


def recoded(old, new):
    """Returns the kind of mistake that replaces some text in a `Step`'s expression."""
    return MistakeKind(
        suits=lambda place: old in getattr(place.module, "code", ""),
        change=lambda place, rng: {place.path: Step(place.module.code.replace(old, new))},
    )


def uncentred(place, rng):
    """Makes a window that changes the size of its map, through its kernel or its padding."""
    layer = place.module
    if isinstance(layer, nn.MaxPool2d):
        return {place.path: nn.MaxPool2d(layer.kernel_size + rng.choice([-1, 1]), 1, layer.padding)}
    if rng.random() < 0.5:
        return {place.path: changed_conv(layer, padding=0)}
    kernel = tuple(size + 1 if size > 1 else size for size in layer.kernel_size)
    return {place.path: changed_conv(layer, kernel_size=kernel)}


def is_padded(place):
    layer = place.module
    return (is_conv(place) and any(layer.padding)) or (type(layer) is nn.MaxPool2d and layer.stride == 1)


def everywhere(place, model, make):
    """Makes the same mistake in each instance of the place's block, as one edited line does."""
    parent, _, name = place.path.rpartition(".")
    kind = type(model.get_submodule(parent))
    return {f"{path}.{name}": make() for path, block in model.named_modules() if type(block) is kind}


def fewer_classes(place, rng):
    return {place.path: nn.Linear(place.module.in_features, int(place.module.out_features * rng.uniform(0.3, 0.8)))}


def fewer_features(place, rng):
    return {place.path: nn.Linear(7, place.module.out_features // 2)}


class MistakeKind(NamedTuple):
    suits: Callable  # whether it can be put at a place
    change: Callable | None  # gives new modules by path, from the place, a random generator and perhaps the `model`
    takes_out: bool = False  # a module that is gone cannot be named, so the layers on either side stand for it
    resize: Callable | None = None  # gives another shape of sample, if that is the mistake


NORMS = (nn.BatchNorm2d, nn.LayerNorm, nn.GroupNorm, nn.InstanceNorm1d, nn.RMSNorm)
KINDS = {
    "convolution's input": MistakeKind(is_conv, conv_input),
    "linear layer's input": MistakeKind(
        is_linear,
        lambda place, rng: {
            place.path: nn.Linear(other_width(place.module.in_features, rng), place.module.out_features)
        },
    ),
    "layer's output": MistakeKind(is_hidden_layer, layer_output),
    "norm's width": MistakeKind(lambda place: isinstance(place.module, NORMS), norm_width),
    "PReLU's width": MistakeKind(
        lambda place: isinstance(place.module, nn.ReLU | nn.ReLU6 | nn.SiLU | nn.Hardswish),
        lambda place, rng: {place.path: nn.PReLU(other_width(place.shape[1], rng))},
    ),
    "kernel too large": MistakeKind(lambda place: is_conv(place) and max(place.shape[2:]) <= 16, large_kernel),
    "pool too large": MistakeKind(
        lambda place: isinstance(place.module, nn.AdaptiveAvgPool2d),
        lambda place, rng: {place.path: nn.AvgPool2d(max(place.shape[2:]) + rng.choice([1, 7]))},
    ),
    "no flatten": MistakeKind(is_flatten, lambda place, rng: {place.path: nn.Identity()}, takes_out=True),
    "batch flattened": MistakeKind(
        is_flatten, lambda place, rng: {place.path: rng.choice([nn.Flatten(0), Step("x.view(1, -1)")])}
    ),
    "fixed view": MistakeKind(is_flatten, fixed_view),
    "view that runs": MistakeKind(is_flatten, lambda place, rng, model: fixed_view(place, rng, model, runs=True)),
    "no projection": MistakeKind(has_projection, no_projection),
    "no permute": MistakeKind(is_permute, lambda place, rng: {place.path: nn.Identity()}, takes_out=True),
    "weight not transposed": MistakeKind(
        is_linear, lambda place, rng: {place.path: Step("x @ weight", place.module.weight, place.module.bias)}
    ),
    "heads": MistakeKind(
        lambda place: place.path.endswith(".split"),
        lambda place, rng: {place.path: Step(f"x.unflatten(-1, (3, {rng.choice([5, 7, 10])}, -1))")},
    ),
    "attention's width": MistakeKind(lambda place: isinstance(place.module, nn.MultiheadAttention), attention_width),
    "recurrent width": MistakeKind(
        is_recurrent, lambda place, rng: {place.path: changed_recurrent(place.module, input_size=other_width(24, rng))}
    ),
    "recurrent state": MistakeKind(is_recurrent, wrong_state),
    "batch_first": MistakeKind(
        is_recurrent, lambda place, rng: {place.path: changed_recurrent(place.module, batch_first=False)}
    ),
    "class axis": recoded("x.transpose(1, 2), y", "x, y"),
    "target's extra axis": recoded("cross_entropy(x, y)", "cross_entropy(x, y[:, None])"),
    "column target": recoded("x.squeeze(1)", "x"),
    "labels past the classes": MistakeKind(
        lambda place: place.path == "head" and is_linear(place) and len(place.shape) == 3, fewer_classes
    ),
    "head of training": MistakeKind(lambda place: place.path == "aux", conv_input),
    "cat without dim": recoded("torch.cat(x, 1)", "torch.cat(x)"),
    "reduced axis": recoded("mean(2)", "mean(1)"),
    "samples merged": MistakeKind(lambda place: place.path == "decode", fewer_features),
    "window off centre": MistakeKind(is_padded, uncentred),
    "mask": MistakeKind(
        lambda place: place.path.endswith(".mask"),
        lambda place, rng, model: everywhere(place, model, lambda: Step("y")),
        takes_out=True,
    ),
    "never cast": recoded("torch.ones(x.shape[-1])", "torch.ones(x.shape[-1], dtype=torch.float64)"),
    "one edit, all blocks": MistakeKind(
        lambda place: type(place.module) is nn.GLU,
        lambda place, rng, model: everywhere(place, model, nn.GELU),
        takes_out=True,
    ),
    "past the positions": MistakeKind(
        lambda place: place.path == "positions",
        None,
        resize=lambda place, rng, _: (place.module.num_embeddings + rng.randint(1, 99),),
    ),
    "patches do not tile": MistakeKind(
        lambda place: place.path == "" and isinstance(place.module, Segmenter),
        None,
        resize=lambda place, rng, sample: (3, sample[1] + rng.randint(1, 2), sample[2] + rng.randint(0, 30)),
    ),
}


# Applying a fix


def put(model, path, module):
    parent, _, name = path.rpartition(".")
    setattr(model.get_submodule(parent), name, module)


def apply(model, edits):
    """Does to the model what a user would do to its source."""
    scope = {type(module).__name__: type(module) for module in model.modules()} | {"nn": nn}
    for edit in sorted(edits, key=lambda edit: edit["action"] in ("before", "after")):
        action, path, code = edit["action"], edit["module"], edit["code"]
        module = model.get_submodule(path)
        builds_a_layer = code.partition("(")[0].partition(".")[0] in scope
        new = eval(code, scope) if builds_a_layer else Step(code)
        if action == "replace":
            put(model, path, new)
        elif action == "before":
            put(model, path, nn.Sequential(new, module))
        elif action == "after":
            put(model, path, nn.Sequential(module, new))
        elif action == "shortcut" and shortcut_of(module):
            setattr(module, shortcut_of(module), new)
        elif action == "state":
            model.state = new
        elif action == "call" and isinstance(module, Step):
            module.code = code
        elif action == "operand" and isinstance(module, Step):
            module.code = with_operand(module.code, edit)
        elif action == "operand" and code.startswith("attn_mask"):
            parent = model.get_submodule(path.rpartition(".")[0])
            parent.mask.code = code.replace("attn_mask", f"({parent.mask.code})")


OPERATORS = {ast.Add: "add", ast.Sub: "sub", ast.Mult: "mul", ast.MatMult: "matmul"}


def with_operand(expression, edit):
    """Writes the edit around one operand of the call that it names."""
    tree = ast.parse(expression, mode="eval")
    for node in ast.walk(tree):
        if isinstance(node, ast.BinOp) and OPERATORS.get(type(node.op)) == edit["function"].strip("_"):
            operands = [node.left, node.right]
        elif isinstance(node, ast.Call) and getattr(node.func, "attr", "") == edit["function"]:
            receiver = [] if ast.unparse(node.func.value) in ("F", "torch") else [node.func.value]
            operands = [*receiver, *node.args, *(keyword.value for keyword in node.keywords)]
        else:
            continue
        old = operands[edit["operand"]]
        new = re.sub(r"\b(x|target|attn_mask)\b", f"({ast.unparse(old)})", edit["code"])
        return expression[: old.col_offset] + new + expression[old.end_col_offset :]
    return expression


# Judging


class Outcome(NamedTuple):
    """How `shapecheck` did on one mistake. The module's docstring defines the measures."""

    model: str
    kind: str
    path: str
    named: bool
    as_cause: bool
    fixed: bool
    alone: bool
    said: str


def outcomes(name, seed):
    """Yields the outcome of each kind of mistake that can break this model."""
    with torch.device("cpu" if name in DRAWN_MODELS else torch.get_default_device()):  # meta checks no values
        yield from _outcomes(name, seed)


def _outcomes(name, seed):
    correct, sample = build(name, seed)
    places, expected = places_in(correct, sample)
    assert expected, f"{name} does not run"
    for title, kind in KINDS.items():
        rng = random.Random(f"{seed} {name} {title}")
        suited = list(filter(kind.suits, places))
        for place in rng.sample(suited, min(len(suited), TRIES)):
            model = copy.deepcopy(correct)
            if kind.resize:
                yield Outcome(name, title, place.path, *judge_sizes(model, kind.resize(place, rng, sample), place))
                break
            inject(kind, model, place, rng)
            if output_shapes(model, sample) != expected:
                faulty = [place.path]
                if kind.takes_out:
                    faulty += neighbours(places, place)
                yield Outcome(name, title, place.path, *judge(model, sample, faulty, expected))
                break


def inject(kind, model, place, rng):
    """Puts a mistake of this kind into the model."""
    if "model" in inspect.signature(kind.change).parameters:
        modules = kind.change(place, rng, model)
    else:
        modules = kind.change(place, rng)
    for path, module in modules.items():
        put(model, path, module)


def neighbours(places, place):
    """Returns the paths of the nearest layers that run before and after a place."""

    def first_layer(side):
        return next((near.path for near in side if near.module._parameters or near.path.endswith(".attend")), None)

    index = places.index(place)
    return [first_layer(places[index + 1 :]), first_layer(reversed(places[:index]))]


def run_shapecheck(model, sample):
    shape = "x".join(map(str, (2, *sample)))
    with torch.device("cpu"):
        return dl_depth.shapecheck(model, [f"{shape}:int64" if isinstance(model, Language) else shape])


def judge_sizes(model, sample, place):
    """Returns the measures of an `Outcome` for an input of a wrong size.

    The rule must be the true one, and the nearest sizes must run.
    """
    result = run_shapecheck(model, sample)
    valid = result.valid_sizes
    named = [problem.module for problem in result.problems] == [place.path]
    true_rule = (model.patch, None) if isinstance(model, Segmenter) else (1, place.module.num_embeddings)
    fixed = False
    if valid and (valid.step, valid.maximum) == true_rule:
        fixed = all(output_shapes(model, (*sample[: -len(sizes)], *sizes)) for sizes in valid.nearest)
    return named, named, fixed, named, str(valid)


def judge(model, sample, faulty, expected):
    """Returns the measures of an `Outcome` for a mistake in the modules at the paths `faulty`. It applies the fixes."""
    try:
        problems = run_shapecheck(model, sample).problems
    except dl_depth.DlDepthError as error:
        return False, False, False, False, str(error)
    if not problems:
        return False, False, False, False, "no problem"
    first = problems[0]
    as_cause = any(path in faulty for path in (first.module, *(edit["module"] for edit in first.fix["edits"])))
    named = as_cause or any(producer.partition("#")[0] in faulty for producer in first.producers)
    apply(model, [edit for problem in problems for edit in problem.fix["edits"]])
    said = f"{len(problems)} problems, first in {first.module}: {first.message} {first.fix['code']}"
    return named, as_cause, output_shapes(model, sample) == expected, len(problems) == 1, said


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("models", nargs="*")
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()
    totals = {title: Counter() for title in (*KINDS, "all")}
    start = time.perf_counter()
    names = options.models or model_names()
    torch.set_default_device("meta")
    for name in names:
        for outcome in outcomes(name, options.seed):
            for title in (outcome.kind, "all"):
                totals[title].update(cases=1, named=outcome.named, as_cause=outcome.as_cause, fixed=outcome.fixed)
                totals[title].update(alone=outcome.alone)
            if not (outcome.named and outcome.fixed and outcome.alone):
                print(outcome, flush=True)
    print(f"{'Mistake':24}{'Cases':>7}{'Named':>7}{'As the cause':>14}{'Fixed':>7}{'Alone':>7}")
    for title, count in totals.items():
        print(
            f"{title:24}{count['cases']:7}{count['named']:7}{count['as_cause']:14}{count['fixed']:7}{count['alone']:7}"
        )
    rates = {key: totals["all"][key] / totals["all"]["cases"] for key in TARGETS}
    print(
        *(f"{key} {rate:.1%}," for key, rate in rates.items()),
        f"in {len(names)} models and {time.perf_counter() - start:.0f} s",
    )
    return int(any(rates[key] < target for key, target in TARGETS.items()))


if __name__ == "__main__":
    sys.exit(main())
