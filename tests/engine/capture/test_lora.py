"""--lora against peft's `all-linear`, on dense models and mixtures of experts."""

import json

import pytest
import torch
import transformers
from torch import nn

import dl_depth
from dl_depth.engine.capture.lora import LoraMerged

SIZES = {
    "vocab_size": 128, "hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 2, "num_attention_heads": 4,
    "num_key_value_heads": 4, "pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2,
}  # fmt: skip
ROUTED = {"num_experts_per_tok": 2, "moe_intermediate_size": 16}
FAMILIES = {
    "llama": {},
    "phi3": {},
    "mixtral": {"num_local_experts": 4},
    "olmoe": ROUTED | {"num_experts": 4},
    "qwen2_moe": ROUTED | {"num_experts": 4, "shared_expert_intermediate_size": 24},
    "qwen3_moe": ROUTED | {"num_experts": 4},
    "deepseek_v3": ROUTED | {"n_routed_experts": 4, "n_group": 1, "topk_group": 1, "first_k_dense_replace": 1},
    # Their checkpoints store the experts stacked, and peft leaves those alone.
    "gpt_oss": {"num_local_experts": 4, "num_experts_per_tok": 2},
    "granitemoe": {"num_local_experts": 4},
    # transformers stacks its experts on loading, and peft 0.22 still leaves them alone.
    "jamba": {"num_experts": 4, "attn_layer_period": 2, "attn_layer_offset": 1, "use_mamba_kernels": False},
}


def profiles(write, family, settings=None, **options):
    """Returns the report with --lora, and that of the same model inside peft."""
    if family not in transformers.CONFIG_MAPPING:
        pytest.skip("needs a newer transformers")
    write("base/config.json", json.dumps({"model_type": family} | SIZES | FAMILIES[family] | (settings or {})))
    adapter = {"peft_type": "LORA", "r": 4, "target_modules": "all-linear"}
    write("peft/adapter_config.json", json.dumps(adapter | {"base_model_name_or_path": "base"}))
    return dl_depth.profile("hf:base", ["2x16"], lora=4, **options), dl_depth.profile("hf:peft", ["2x16"], **options)


@pytest.mark.parametrize("family", FAMILIES)
def test_it_trains_what_peft_trains(write, family):
    ours, theirs = profiles(write, family)
    assert (ours.params.trainable, ours.params.total) == (theirs.params.trainable, theirs.params.total)


def test_adapted_experts_are_still_routed(write):
    ours, theirs = profiles(write, "mixtral")
    unrouted = 2 * (4 - 2) * 3 * 32 * 48  # in each of two layers, two experts of three matrices
    assert ours.params.active == theirs.params.active == ours.params.total - unrouted


@pytest.mark.parametrize("options", [{}, {"checkpoint": "layers.*"}, {"amp": "bfloat16"}])
def test_a_step_of_adapted_experts_takes_what_pefts_takes(write, options):
    wide = {"dtype": "bfloat16", "hidden_size": 128, "intermediate_size": 256}
    ours, theirs = (report.train_step for report in profiles(write, "mixtral", wide, train_step=True, **options))
    assert ours.without_gradient == []
    assert ours.macs.backward == theirs.macs.backward
    assert ours.memory.peak_bytes == pytest.approx(theirs.memory.peak_bytes, rel=0.02)


class Experts(nn.Module):
    def __init__(self):
        super().__init__()
        self.stack = nn.Parameter(torch.zeros(3, 5, 4))

    def forward(self):
        return self.stack


def test_each_expert_gets_factors_of_its_own():
    torch.manual_seed(0)
    changes = LoraMerged(Experts(), {"stack": 2})()
    assert torch.linalg.matrix_rank(changes).tolist() == [2, 2, 2]
    assert torch.linalg.matrix_rank(changes.flatten(0, 1)) == 4
