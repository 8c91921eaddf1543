"""A small residual network, a pull request's version of it, and two broken ones. Each takes 1x3x32x32."""

import torch
from torch import nn


class Block(nn.Module):
    def __init__(self, channels: int, hidden: int, out: int | None = None, stride: int = 1, skip: bool = True) -> None:
        super().__init__()
        self.first = nn.Conv2d(channels, hidden, 3, stride, 1)
        self.second = nn.Conv2d(hidden, out or channels, 3, 1, 1)
        self.skip = skip

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        out = self.second(self.first(x).relu())
        return x + out if self.skip else out


class Net(nn.Module):
    def __init__(self, num_classes: int = 10) -> None:
        super().__init__()
        self.stem = nn.Conv2d(3, 16, 3, padding=1)
        self.blocks = nn.Sequential(Block(16, 16), Block(16, 24), Block(16, 32))
        self.head = nn.Linear(16, num_classes)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return self.head(self.blocks(self.stem(x)).mean((2, 3)))


def edited() -> Net:
    net = Net()
    net.blocks = nn.Sequential(Block(16, 16, skip=False), Block(16, 24), Block(16, 64))
    return net


def broken() -> Net:
    net = Net()
    net.blocks = nn.Sequential(Block(16, 16), Block(16, 32, out=32, stride=2), Block(32, 32))
    return net


class UNet(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.down = nn.Conv2d(3, 8, 4, stride=4)
        self.up = nn.ConvTranspose2d(8, 3, 4, stride=4)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return torch.cat([x, self.up(self.down(x))], 1)


def inputs() -> dict[str, torch.Tensor]:
    return {"x": torch.randn(4, 3, 32, 32)}
