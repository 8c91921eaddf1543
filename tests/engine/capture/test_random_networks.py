"""dldepth against plain PyTorch on random networks. benchmarks/agreement.py runs many more."""

import random
import re

import pytest
import torch
from differential import ROUTES
from random_networks import disagreement, network, recipe, verdict
from torch import nn

SEEDS = 300
CHUNK = 100
EXCLUDED = {
    "containers, which compute nothing": "Container ModuleDict ModuleList ParameterDict ParameterList Sequential",
    "abstract bases": "Module RNNBase RNNCellBase",
    "a wrapper that spreads a model over GPUs": "DataParallel",
    "a deprecated name of NLLLoss": "NLLLoss2d",
}


@pytest.mark.parametrize("as_module", [False, True], ids=["string", "module"])
@pytest.mark.parametrize("route", ROUTES)
@pytest.mark.parametrize("start", range(0, SEEDS, CHUNK))
def test_dldepth_agrees_with_pytorch(start, route, as_module):
    with ROUTES[route]():
        found = [text for seed in range(start, start + CHUNK) if (text := disagreement(seed, as_module=as_module))]
    assert not found, "\n".join(found)


def test_every_module_of_torch_nn_is_used_or_excluded():
    exported = {name for name, item in vars(nn).items() if isinstance(item, type) and issubclass(item, nn.Module)}
    used = {name for seed in range(5000) for name in re.findall(r"\bnn\.(\w+)\(", str(recipe(seed)))}
    assert exported - used == exported & set(" ".join(EXCLUDED.values()).split())


def test_pytorch_rejects_about_a_third():
    assert 0.25 < sum(bool(verdict(seed).error) for seed in range(SEEDS)) / SEEDS < 0.42


@pytest.mark.parametrize("seed", range(5))
def test_a_network_depends_on_its_seed_alone(seed):
    def made_after(other_seed):
        random.seed(other_seed)
        torch.manual_seed(other_seed)
        model, inputs, description = network(seed)
        tensors = [*inputs.values(), *model.parameters()]
        return description, [tensor.tolist() for tensor in tensors if not nn.parameter.is_lazy(tensor)]

    assert made_after(1) == made_after(2)
