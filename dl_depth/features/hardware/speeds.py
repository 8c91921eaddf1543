"""How fast a device runs each kind of kernel: from its calibration, or from its data sheet and the fitted constants."""

import functools
from pathlib import Path
from typing import Any

from dl_depth.engine.graph.card import Hardware
from dl_depth.features.hardware.kernels import Kernel
from dl_depth.support.files import packaged_yaml

_PRODUCTS = ("matmul", "pointwise", "convolution", "grouped", "attention", "recurrent")
_CACHED_SHARE, _CACHE_SPEEDUP = 1 / 3, 2  # a kernel whose bytes are this share of the L2 cache finds them there


def overlapped(computing: Any, moving: Any) -> Any:
    """A kernel's time lies between the longer of the two and their sum. These may be arrays."""
    return (computing**2 + moving**2) ** 0.5


@functools.cache
def constants() -> dict[str, Any]:
    table = dict(packaged_yaml(Path(__file__).with_name("kernels.yaml")))
    return table | {"kinds": table["kinds"] | table["judged_kinds"]}


def is_product(kind: str) -> bool:
    """These kinds count their work in FLOPs, which a card does at the rate of its data sheet."""
    return forward_kind(kind) in _PRODUCTS


def ideal_seconds(kernel: Kernel, precision: str, card: Hardware) -> tuple[float, float]:
    """For its work and for its bytes, at the rates of the data sheet. Other work than products takes an SM a cycle."""
    rate = card.flops_per_second[card.rate_for(precision)] if is_product(kernel.kind) else (card.sms or 1) * card.clock
    cached = min(_CACHED_SHARE * card.cache_bytes * kernel.launches / max(kernel.nbytes, 1), 1) ** 2
    return kernel.work / rate, kernel.nbytes * (1 - cached + cached / _CACHE_SPEEDUP) / card.bytes_per_second


def unit_of(kernel: Kernel, precision: str, card: Hardware) -> str:
    """The part of the card whose sustained rate limits the work."""
    if not is_product(kernel.kind):
        return "clock"
    return "float32" if card.rate_for(precision) == "float32" else "tensor"


def sustained(card: Hardware, unit: str) -> float:
    """As a share of the data sheet's rate."""
    table = constants()
    fitted, usual = table["cards"].get(card.key, {}), table["other_cards"][unit]
    if unit == "tensor":  # a card that its power limit slows in float32 is slowed here too
        usual = min(usual, fitted.get("float32", usual))
    return float((table["published"].get(card.key, {}) | fitted).get(unit, usual))


def seconds_of(kernel: Kernel, precision: str, hardware: Hardware) -> float:
    """On the device. The host's time to launch it is apart."""
    own = constants()["kinds"][kernel.kind]
    if calibration := hardware.calibration:
        table = calibration.speeds[calibrated_dtype(precision, hardware)]
        work, nbytes = table[forward_kind(kernel.kind)]
        if hardware.sms:  # kernels of training are as much slower than these as on the measured cards
            timed = constants()["kinds"][forward_kind(kernel.kind)]
            work, nbytes = work * timed["compute"] / own["compute"], nbytes * timed["memory"] / own["memory"]
        computing, moving, beyond = kernel.work / work, kernel.nbytes / nbytes, calibration.kernel_seconds
    else:
        computing, moving = ideal_seconds(kernel, precision, hardware)
        computing *= own["compute"] / sustained(hardware, unit_of(kernel, precision, hardware))
        moving *= own["memory"] / sustained(hardware, "memory")
        beyond = constants()["kernel_us"] / 1e6
    return float(overlapped(computing, moving) + kernel.launches * beyond)


def forward_kind(kind: str) -> str:
    """A calibration has only these."""
    return kind.removesuffix("_backward").removesuffix("_training")


def calibrated_dtype(precision: str, hardware: Hardware) -> str:
    """The one in the calibration that is nearest."""
    dtypes = list(hardware.calibration.speeds) if hardware.calibration else []
    return next(name for name in (precision, "float16" if "16" in precision else "float32", *dtypes) if name in dtypes)
