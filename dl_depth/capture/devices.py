"""Devices, as users name them."""

import os
import re

import torch

from dl_depth.errors import DlDepthError

_ASSUMED_MEMORY = 16 * 2**30


def parse_device(name: "str | torch.device") -> torch.device:
    text = str(name).strip().lower()
    match = re.fullmatch(r"cpu|cuda(?::([0-9]+))?", text)
    if not match:
        raise DlDepthError(f"Unknown device {str(name)!r}. Use cpu, cuda or cuda:N.")
    if text == "cpu":
        return torch.device("cpu")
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
