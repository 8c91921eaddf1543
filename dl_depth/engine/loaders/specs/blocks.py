"""The modules that specs are made of."""

from collections import OrderedDict
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import nn

_ACTIVATION_CLASSES: tuple[Any, ...] = (nn.ReLU, nn.ReLU6, nn.GELU, nn.SiLU, nn.Sigmoid, nn.Tanh)
_ACTIVATIONS = {kind.__name__.lower(): kind for kind in _ACTIVATION_CLASSES}
_NORM_GROUPS = 32

# Modules by name, in the order in which they run. None is a norm or an activation that the spec has turned off.
Parts = dict[str, nn.Module | None]


def chain(parts: Parts) -> nn.Sequential:
    """Returns a module that runs these parts in order, each under its name."""
    return nn.Sequential(OrderedDict((name, part) for name, part in parts.items() if part is not None))


class Style(NamedTuple):
    """The norm and activation that go with each convolution."""

    norm: str
    activation: str

    def make_norm(self, channels: int) -> nn.Module | None:
        if self.norm == "batch":
            return nn.BatchNorm2d(channels)
        if self.norm == "group":
            groups = next(count for count in range(_NORM_GROUPS, 0, -1) if channels % count == 0)
            return nn.GroupNorm(groups, channels)
        if self.norm == "layer":
            return nn.GroupNorm(1, channels)
        return None

    def make_activation(self) -> nn.Module | None:
        if self.activation in ("relu", "relu6"):
            return _ACTIVATIONS[self.activation](inplace=True)
        if self.activation == "none":
            return None
        return _ACTIVATIONS[self.activation]()

    def conv(
        self,
        in_channels: int,
        out_channels: int,
        kernel: int,
        stride: int = 1,
        *,
        padding: int | None = None,
        dilation: int = 1,
        groups: int = 1,
        bias: bool | None = None,
    ) -> nn.Conv2d:
        """Returns a He-initialised convolution. By default it keeps the size, and has a bias only without a norm."""
        if padding is None:
            padding = kernel // 2 * dilation
        if bias is None:
            bias = self.norm == "none"
        layer = nn.Conv2d(in_channels, out_channels, kernel, stride, padding, dilation, groups, bias)
        nn.init.kaiming_normal_(layer.weight, nonlinearity="relu")
        return layer

    def unit(self, conv: nn.Conv2d, number: int | str = "", *, activated: bool = True) -> Parts:
        """Returns a convolution, then its norm and activation, with `number` after each name."""
        activation = self.make_activation() if activated else None
        return {f"conv{number}": conv, f"norm{number}": self.make_norm(conv.out_channels), f"act{number}": activation}

    def units(self, *convs: nn.Conv2d, last_activated: bool = True) -> Parts:
        """Returns a unit for each convolution, numbered from 1."""
        parts: Parts = {}
        for number, conv in enumerate(convs, 1):
            parts |= self.unit(conv, number, activated=last_activated or number < len(convs))
        return parts

    def norm_and_activation(self, channels: int, number: int | str = "") -> Parts:
        """Returns the norm and activation that come first in a pre-activation unit."""
        return {f"norm{number}": self.make_norm(channels), f"act{number}": self.make_activation()}

    def preactivated(self, *convs: nn.Conv2d) -> Parts:
        """Returns each convolution after its norm and activation, numbered from 1."""
        parts: Parts = {}
        for number, conv in enumerate(convs, 1):
            parts |= self.norm_and_activation(conv.in_channels, number) | {f"conv{number}": conv}
        if self.norm == "none" and (first := parts["act1"]) is not None and hasattr(first, "inplace"):
            first.inplace = False  # type: ignore[assignment]  # the shortcut still needs the input
        return parts


class Residual(nn.Module):
    """`activation(body(x) + x)`, with a projection on the shortcut where the shape changes."""

    def __init__(self, body: nn.Module, projection: nn.Module | None, activation: nn.Module | None) -> None:
        super().__init__()
        self.body = body
        self.projection = projection
        self.act = activation

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        out = self.body(x) + (x if self.projection is None else self.projection(x))
        return out if self.act is None else self.act(out)


class Branches(nn.ModuleDict):
    """Runs each branch on the same input, and concatenates their channels, as an Inception module does."""

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return torch.cat([branch(x) for branch in self.values()], 1)


class DenseLayer(nn.Sequential):
    """Appends the channels that its layers make to its input, as in DenseNet."""

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return torch.cat([x, super().forward(x)], 1)


class Patches(nn.Module):
    """An image as a sequence of patches, after a class token, with a learned table of positions."""

    def __init__(self, in_channels: int, width: int, kernel: int, patches: int) -> None:
        super().__init__()
        self.conv = nn.Conv2d(in_channels, width, kernel, kernel)
        self.class_token = nn.Parameter(torch.zeros(1, 1, width))
        self.positions = nn.Parameter(nn.init.normal_(torch.empty(1, patches + 1, width), std=0.02))

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        tokens = self.conv(x).flatten(2).transpose(1, 2)
        return torch.cat([self.class_token.expand(len(x), -1, -1), tokens], 1) + self.positions


class SelfAttention(nn.Module):
    def __init__(self, width: int, heads: int) -> None:
        super().__init__()
        self.heads = heads
        self.qkv = nn.Linear(width, 3 * width)
        self.out = nn.Linear(width, width)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        query, key, value = self.qkv(x).unflatten(-1, (3, self.heads, -1)).permute(2, 0, 3, 1, 4)
        return self.out(F.scaled_dot_product_attention(query, key, value).transpose(1, 2).flatten(2))


class Transformer(nn.Module):
    """A pre-norm encoder block: self-attention, then an MLP."""

    def __init__(self, width: int, heads: int, hidden: int, activation: nn.Module | None, shortcut: bool) -> None:
        super().__init__()
        self.shortcut = shortcut
        self.norm1 = nn.LayerNorm(width, eps=1e-6)
        self.attention = SelfAttention(width, heads)
        self.norm2 = nn.LayerNorm(width, eps=1e-6)
        self.mlp = chain({"up": nn.Linear(width, hidden), "act": activation, "down": nn.Linear(hidden, width)})

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        for norm, branch in ((self.norm1, self.attention), (self.norm2, self.mlp)):
            x = x + branch(norm(x)) if self.shortcut else branch(norm(x))
        return x


class ClassToken(nn.Module):
    """Takes the first token."""

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return x[:, 0]


class MeanToken(nn.Module):
    """Takes the mean of the tokens."""

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return x.mean(1)
