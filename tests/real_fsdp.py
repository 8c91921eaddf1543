"""A real FSDP run on the CPU. `run` starts this file once for each rank."""

import json
import os
import subprocess
import sys
import weakref

import torch
import torch.distributed as dist
from real_steps import loss_of, optimizer_for, step
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves


class Tower(nn.Module):
    def __init__(self, width, blocks):
        super().__init__()
        self.stem, self.head = nn.Linear(width, width), nn.Linear(width, 2 * width)
        self.blocks = nn.ModuleList(
            nn.Sequential(nn.Linear(width, 4 * width), nn.GELU(), nn.Linear(4 * width, width)) for _ in range(blocks)
        )

    def forward(self, x):
        x = self.stem(x)
        for block in self.blocks:
            x = x + block(x)
        return self.head(x)


class LiveBytes(TorchDispatchMode):
    """The most that tensors hold after any operator. The profiler misses what gloo's threads free."""

    def __init__(self):
        super().__init__()
        self.storages, self.peak = weakref.WeakSet(), 0

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        result = func(*args, **kwargs or {})
        tensors = [
            getattr(item, "_local_tensor", item) for item in tree_leaves([args, result]) if torch.is_tensor(item)
        ]
        self.storages.update(tensor.untyped_storage() for tensor in tensors if tensor.is_cpu)
        self.peak = max(self.peak, sum(storage.nbytes() for storage in self.storages))
        return result


def peak(ranks, width, blocks, rows, optimizer, amp, batches, reduces_once=False):
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard

    model, inputs, mesh = Tower(width, blocks), [torch.randn(rows, width)], init_device_mesh("cpu", (ranks,))
    for module in (*model.blocks, model):
        fully_shard(module, mesh=mesh, mp_policy=MixedPrecisionPolicy(amp and getattr(torch, amp)))
    stepper = optimizer_for(model, optimizer)
    peaks = []
    with LiveBytes() as live:
        for _ in range(4):
            if reduces_once:  # as Trainer and accelerate accumulate
                model.set_requires_gradient_sync(False)
                for _ in range(batches - 1):
                    loss_of(model(*inputs)).backward()
                model.set_requires_gradient_sync(True)
            step(model, inputs, stepper, batches=1 if reduces_once else batches)
            peaks.append(live.peak)
            live.peak = 0
    return min(peaks[1:])  # on a busy machine, gloo's threads may free a buffer late


def run(folder, cases, ranks=2):
    """The first rank's peak for each (width, blocks, rows, optimizer, amp, batches). The ranks talk over loopback."""

    environment = os.environ | {"GLOO_SOCKET_IFNAME": "lo"}
    commands = ([sys.executable, __file__, str(n), str(ranks), str(folder), json.dumps(cases)] for n in range(ranks))
    processes = [subprocess.Popen(command, stdout=subprocess.PIPE, env=environment) for command in commands]
    try:
        printed = [process.communicate(timeout=300)[0] for process in processes]
    finally:
        for process in processes:
            process.kill()
    return json.loads(printed[0].splitlines()[-1])


if __name__ == "__main__":
    rank, ranks = map(int, sys.argv[1:3])
    dist.init_process_group("gloo", f"file://{sys.argv[3]}/rendezvous", rank=rank, world_size=ranks)
    print([peak(ranks, *case) for case in json.loads(sys.argv[4])])
    dist.destroy_process_group()
