"""Devices, as users name them."""

import os
import re
from typing import Any

import torch
from torch.overrides import TorchFunctionMode

from dl_depth.errors import DlDepthError

CPU = torch.device("cpu")
_ASSUMED_MEMORY = 16 * 2**30


def parse_device(name: "str | torch.device") -> torch.device:
    text = str(name).strip().lower()
    match = re.fullmatch(r"cpu|cuda(?::([0-9]+))?", text)
    if not match:
        raise DlDepthError(f"Unknown device {str(name)!r}. Use cpu, cuda or cuda:N.")
    if text == "cpu":
        return CPU
    count = torch.cuda.device_count() if torch.cuda.is_available() else 0
    if int(match[1] or 0) >= count:
        found = f"only {count} CUDA device(s), numbered from 0" if count else "no CUDA device"
        raise DlDepthError(f"Cannot use {text}: torch finds {found}. Use --device cpu, or leave --device out.")
    return torch.device("cuda", int(match[1]) if match[1] else torch.cuda.current_device())


def memory_budget(device: torch.device) -> int:
    """The bytes that a real run may take: a GPU's memory, or half of the machine's."""
    if device.type == "cuda":
        return int(torch.cuda.get_device_properties(device).total_memory)
    total = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") if hasattr(os, "sysconf") else _ASSUMED_MEMORY
    return total // 2


def synchronize(device: torch.device) -> None:
    if device.type == "cuda":
        torch.cuda.synchronize(device)


def call_on_cpu(func: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """Calls a torch function with any GPU that it names taken for the CPU, since research code often names one."""

    def moved(item: Any) -> Any:
        return "cpu" if isinstance(item, str | torch.device) and str(item).startswith("cuda") else item

    if func is torch.Tensor.cuda:
        return args[0]
    if func is torch.Tensor.to:
        args = tuple(map(moved, args))
    return func(*args, **kwargs | {"device": moved(kwargs["device"])} if "device" in kwargs else kwargs)


class GpuAsCpu(TorchFunctionMode):
    def __torch_function__(self, func: Any, types: Any, args: tuple[Any, ...] = (), kwargs: Any = None) -> Any:
        return call_on_cpu(func, args, kwargs or {})
