"""The kernels that `calibrate` times: each kind, at the sizes that networks have."""

import functools
from collections.abc import Callable, Iterator

import torch
import torch.nn.functional as F
from torch import nn

from dl_depth.engine.graph.shapes import Shape

_MAPS = ((32, 112), (96, 56), (192, 28), (384, 14), (768, 7))  # channels and sides
_TOKENS = ((1, 1024), (49, 768), (196, 384), (784, 192), (3136, 96))  # lengths and widths


class Probe(nn.Module):
    """One function to time, with random weights. It is a module so that it can be recorded like any model."""

    def __init__(self, function: Callable[..., torch.Tensor], data: Shape, weights: tuple[Shape, ...] = ()) -> None:
        """`data` is the shape of one sample."""
        super().__init__()
        self.function, self.data = function, data
        for number, shape in enumerate(weights):
            self.register_buffer(f"weight{number}", torch.rand(shape) / 100)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return self.function(x, *self._buffers.values())


def probes() -> Iterator[Probe]:
    """Yields every probe of a calibration."""
    yield from _probes_on_maps()
    yield from _probes_on_tokens()
    yield _convolution_probe(3, 32, 224, 3, stride=2)
    yield _convolution_probe(3, 64, 224, 7, stride=2)
    yield from _probes_on_sequences()
    yield Probe(F.linear, (4096,), ((2048, 4096),))
    yield Probe(F.linear, (1024, 1024), ((1024, 1024),))
    for function in (torch.relu, torch.sigmoid, lambda x: x + x):  # too small for anything but the launch to count
        yield Probe(function, (8,))


def _convolution_probe(source: int, target: int, side: int, kernel: int, stride: int = 1, groups: int = 1) -> Probe:
    function = functools.partial(F.conv2d, stride=stride, padding=kernel // 2, groups=groups)
    return Probe(function, (source, side, side), ((target, source // groups, kernel, kernel),))


def _probes_on_maps() -> Iterator[Probe]:
    """Yields the layers of a CNN, at the size of each of its stages."""
    for wide, side in _MAPS:
        narrow = wide // 4
        for source, target in ((wide, wide), (narrow, wide), (wide, narrow)):
            yield _convolution_probe(source, target, side, 1)
        for source, target, stride in ((narrow, narrow, 1), (wide // 2, wide // 2, 1), (wide // 2, wide, 2)):
            yield _convolution_probe(source, target, side, 3, stride)
        for group in (8, 16):
            yield _convolution_probe(wide, wide, side, 3, groups=wide // group)
        for kernel, stride in ((3, 1), (5, 1), (3, 2), (5, 2)):
            yield _convolution_probe(wide, wide, side, kernel, stride, wide)
        depthwise = functools.partial(F.conv2d, padding=3, groups=wide)
        yield Probe(lambda x, w, run=depthwise: run(x.permute(0, 3, 1, 2), w), (side, side, wide), ((wide, 1, 7, 7),))
        data = (wide, side, side)
        yield Probe(F.batch_norm, data, ((wide,),) * 4)
        yield Probe(torch.mul, data, ((wide, 1, 1),))
        functions: list[Callable[..., torch.Tensor]] = [
            torch.relu_, F.silu, F.hardswish, lambda x: x + x, lambda x: x.mean((2, 3)),
            lambda x: F.max_pool2d(x, 3, 2), lambda x: F.avg_pool2d(x, 3, 1, 1),
            lambda x: F.interpolate(x, scale_factor=2, mode="bilinear"), lambda x: x.permute(0, 2, 3, 1).contiguous(),
            lambda x: torch.cat([x, x], 1), lambda x: x.to(torch.float32 if x.itemsize == 2 else torch.bfloat16),
        ]  # fmt: skip
        yield from (Probe(function, data) for function in functions)


def _probes_on_tokens() -> Iterator[Probe]:
    """Yields the layers of a transformer."""
    for length, width in _TOKENS:
        for source, target in ((width, width), (width, 4 * width), (4 * width, width)):
            yield Probe(F.linear, (length, source), ((target, source), (target,)))
        yield Probe(lambda x, *weights: F.layer_norm(x, x.shape[-1:], *weights), (length, width), ((width,),) * 2)
        yield Probe(F.gelu, (length, 4 * width))
    for heads, length, width in ((24, 49, 32), (6, 196, 64), (4, 512, 64)):
        yield Probe(lambda x: F.scaled_dot_product_attention(x, x, x), (heads, length, width))
        yield Probe(lambda x: x @ x.mT, (heads, length, width))
        yield Probe(lambda x: x.softmax(-1), (heads, length, length))


def _lstm(x: torch.Tensor, *weights: torch.Tensor) -> torch.Tensor:
    """Runs one LSTM layer without biases, from a state of zeros."""
    state = x.new_zeros(1, len(x) * x.shape[1], x.shape[-1])
    return torch.lstm(x.flatten(0, 1), (state, state), weights, False, 1, 0, False, False, True)[0]


def _probes_on_sequences() -> Iterator[Probe]:
    """Yields recurrent layers, sorts and Fourier transforms."""
    for samples, steps, width in ((1, 128, 256), (1, 64, 512), (8, 64, 256), (32, 16, 512)):
        yield Probe(_lstm, (samples, steps, width), ((4 * width, width),) * 2)
    for data in ((512, 64), (32, 2048), (2, 65536)):
        yield Probe(lambda x: x.sort().values, data)
        yield Probe(lambda x: torch.fft.rfft2(x.float()), (8, *data))
