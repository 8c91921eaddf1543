"""Asks torch's own C++ which attention kernel it would choose, on a card that a small library pretends to be there.

`disagreements` builds that library, and runs this file with it in a process of its own. No kernel is ever launched.
"""

import ctypes
import json
import os
import random
import shutil
import subprocess
import sys
from pathlib import Path

import torch
from torch.nn.attention import SDPBackend, sdpa_kernel

from dl_depth.engine.capture.attention import describe_attention
from dl_depth.engine.operators.invocation import Invocation
from dl_depth.engine.operators.registry import operator_of
from dl_depth.features.hardware.attention import is_fused

SOURCE = """
#include <string.h>
#include <driver_types.h>
void set_capability(struct cudaDeviceProp *properties, int tenths) {
    properties->major = tenths / 10;
    properties->minor = tenths % 10;
}
int cudaGetDeviceProperties(struct cudaDeviceProp *properties, int device) {
    memset(properties, 0, sizeof *properties);
    return 0;
}
int cudaGetDeviceCount(int *count) { *count = 1; return 0; }
int cudaGetDevice(int *device) { *device = 0; return 0; }
int cudaGetLastError(void) { return 0; }
int _ZN3c104cuda14MaybeSetDeviceEa(signed char device) { return 0; }  /* c10::cuda::MaybeSetDevice */
"""
PACKAGES = Path(torch.__file__).parent.parent
HEADERS = [PACKAGES / "nvidia/cu13/include", PACKAGES / "triton/backends/nvidia/include"]
CAN_RUN = bool(shutil.which("cc")) and all(map(Path.exists, HEADERS)) and not torch.cuda.is_available()
BACKENDS = [SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH, SDPBackend.CUDNN_ATTENTION]


def disagreements(folder, capabilities, count):
    """Returns the generated calls on which our rule and torch differ, and how many calls torch fused.

    torch settles its order of kernels at the first capability, so the others must share that order.
    """
    source, library = folder / "card.c", folder / "card.so"
    source.write_text(SOURCE, encoding="utf-8")
    subprocess.run(["cc", "-shared", "-fPIC", *(f"-I{path}" for path in HEADERS), source, "-o", library], check=True)
    command = [sys.executable, __file__, str(count), *map(str, capabilities)]
    done = subprocess.run(command, env=os.environ | {"LD_PRELOAD": str(library)}, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr[-2000:]
    return json.loads(done.stdout)


class OnCard(torch.Tensor):
    """Has the sizes and strides of a tensor, and says that it is on the GPU."""

    __torch_function__ = torch._C._disabled_torch_function_impl

    def __new__(cls, tensor):
        claimed = torch.Tensor._make_subclass(cls, tensor.detach(), tensor.requires_grad, dispatch_device=True)
        claimed.tensor = tensor
        return claimed

    @classmethod
    def __torch_dispatch__(cls, func, types, args=(), kwargs=None):
        return (
            torch.device("cuda", 0) if func is torch.ops.prim.device.default else cls(func(args[0].tensor, *args[1:]))
        )


def random_call(chance):
    """Returns the arguments and keywords of a call, most of them ordinary."""

    def mostly(usual, *others, rarely=0.2):
        return chance.choice(others) if chance.random() < rarely else usual

    def operand(shape, dtype, requires_grad):
        layout = mostly("dense", "transposed", "offset", rarely=0.06)
        if layout == "transposed":
            tensor = torch.empty(*shape[:-2], shape[-1], shape[-2], dtype=dtype).mT
        elif layout == "offset":
            tensor = torch.empty(*shape[:-1], shape[-1] + 8, dtype=dtype).narrow(
                -1, chance.choice([1, 4, 8]), shape[-1]
            )
        else:
            tensor = torch.empty(shape, dtype=dtype)
        # torch adds a batch axis to three, and autograd would then ask the card for a stream.
        return tensor.detach().requires_grad_(requires_grad and dtype != torch.bool and bool(batch))

    dtype = chance.choice([torch.float16, torch.bfloat16, torch.float32] * 2 + [torch.float64])
    head = chance.choice([4, 6, 12, 16, 64, 64, 128, 136, 192, 200, 232, 256, 264])
    batch, queries, keys = mostly((2,), (), (2, 2), rarely=0.15), mostly(16, 1), mostly(16, 1, 24)
    key_batch, key_heads, trains = mostly(batch, (1,), rarely=0.04), mostly(4, 2, 1, rarely=0.4), chance.random() < 0.5
    query = operand((*batch, 4, queries, head), dtype, trains)
    key = operand((*key_batch, key_heads, keys, head), dtype, trains)
    value = operand(
        (*key_batch, mostly(key_heads, 1, 2, 4, rarely=0.1), keys, mostly(head, 12, 16, 128)), dtype, trains
    )
    mask = None
    if chance.random() < 0.5:
        leading = chance.choice([(), (4,), (*batch, 1)])
        mask = operand((*leading, queries, keys), chance.choice([dtype, torch.bool]), chance.random() < 0.2)
    dropout, is_causal = mostly(0.0, 0.1, 0.125, rarely=0.3), mask is None and chance.random() < 0.3
    return (query, key, value, mask, dropout, is_causal), {"enable_gqa": chance.random() < 0.6}


def torch_fuses(args, kwargs):
    args = [OnCard(item) if isinstance(item, torch.Tensor) else item for item in args]
    try:
        choice = torch.ops.aten._fused_sdp_choice.default._op_dk(torch._C.DispatchKey.CUDA, *args, **kwargs)
    except RuntimeError as error:
        assert "No available kernel" in str(error)
        return False
    return SDPBackend(choice) != SDPBackend.MATH


def set_capability(capability):
    """Writes into the properties that torch has read from the card, and keeps."""
    current_properties = ctypes.CDLL("libtorch_cuda.so")._ZN2at4cuda26getCurrentDevicePropertiesEv
    current_properties.restype = ctypes.c_void_p
    ctypes.CDLL(os.environ["LD_PRELOAD"]).set_capability(ctypes.c_void_p(current_properties()), round(10 * capability))


def main(count, *capabilities):
    chance, differing, fused = random.Random(0), [], 0
    attention = operator_of(torch.ops.aten.scaled_dot_product_attention.default)
    order_without_card = torch._C._get_sdp_priority_order()
    set_capability(capabilities[0])
    torch_fuses(*random_call(chance))
    order_on_card = torch._C._get_sdp_priority_order()
    for _ in range(int(count)):
        capability, (args, kwargs) = chance.choice(capabilities), random_call(chance)
        allowed, sets_order = chance.sample(BACKENDS, chance.randint(1, 4)), chance.random() < 0.2
        if allowed == [backend for backend in BACKENDS if backend in allowed]:
            sets_order = False  # without the card, this could not be told from setting none
        torch._C._set_sdp_priority_order(order_without_card)
        with sdpa_kernel(allowed, set_priority=sets_order):
            described = describe_attention(Invocation(attention, args, kwargs))
        set_capability(capability)
        torch._C._set_sdp_priority_order(order_on_card)
        with sdpa_kernel(allowed, set_priority=sets_order):
            expected = torch_fuses(args, kwargs)
        fused += expected
        if is_fused(described, capability) != expected:
            differing.append(f"{capability}, fused: {expected}, {described}")
    print(json.dumps([differing, fused]))


if __name__ == "__main__":
    main(*map(float, sys.argv[1:]))
