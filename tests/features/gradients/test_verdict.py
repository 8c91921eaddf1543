import json

import pytest
import torch
from torch import nn

import dl_depth


@pytest.mark.parametrize("width", [16, 4096])
def test_width_does_not_move_the_verdict(width):
    model = nn.Sequential(nn.Embedding(50, width), nn.LayerNorm(width), nn.Linear(width, 10))
    model[0].weight.data *= 4
    assert dl_depth.gradients(model, ["2x8:int64"]).verdict == "healthy"


def bert(write, **settings):
    sizes = {"hidden_size": 32, "num_attention_heads": 2, "intermediate_size": 64, "vocab_size": 100}
    config = {"model_type": "bert", "architectures": ["BertForMaskedLM"], **sizes, **settings}
    return f"hf:{write('bert/config.json', json.dumps(config)).parent}"


@pytest.mark.parametrize(("spread", "verdict"), [(0.02, "healthy"), (0.18, "vanishing")])
def test_attention_that_collapses_with_depth_is_named(write, spread, verdict):
    """Post-norm blocks at unit gain make all tokens alike, and then queries and keys get no gradient."""
    model = bert(write, num_hidden_layers=24, initializer_range=spread)
    found = dl_depth.gradients(model, ["2x16"], training=False, max_paths=1)
    assert found.verdict == verdict
    assert ("attention.self" in found.reason) == (verdict == "vanishing")


@pytest.mark.parametrize(
    ("model", "verdict"), [("plain20", "healthy"), ("plain56", "exploding"), ("resnet56", "healthy")]
)
def test_a_deep_plain_cnn_explodes_and_a_residual_one_does_not(model, verdict):
    assert dl_depth.gradients(model, max_paths=1).verdict == verdict


def norms(model, weights):
    return [layer.norm for layer in dl_depth.gradients(model, ["2x4"], weights=weights, max_paths=1).layers]


def test_a_checkpoint_in_shards_with_separate_experts(write):
    import transformers

    sizes = {"hidden_size": 16, "intermediate_size": 32, "num_attention_heads": 2, "num_key_value_heads": 2}
    config = transformers.MixtralConfig(**sizes, num_hidden_layers=2, vocab_size=20, initializer_range=0.3)
    model = transformers.MixtralForCausalLM(config)
    model.save_pretrained("whole")
    model.save_pretrained("shards", max_shard_size="20KB")
    torch.save(model.state_dict(), "plain.pt")
    expected = norms("hf:whole", "plain.pt")
    assert norms("hf:whole", "whole/model.safetensors") == norms("hf:shards", "shards") == expected
    assert norms("hf:whole", None) != expected
    for args, fault in (
        ({"num_hidden_layers": 3}, "lacks"),
        ({"num_hidden_layers": 1}, "also holds"),
        ({"vocab_size": 30}, "other shapes"),
    ):
        with pytest.raises(dl_depth.DlDepthError, match=fault):
            dl_depth.gradients("hf:whole", ["2x4"], args, weights="whole")


def test_a_checkpoint_with_old_names_and_another_head(write):
    import transformers
    from safetensors.torch import save_file

    model = bert(write, num_hidden_layers=1)
    state = transformers.BertForPreTraining(transformers.BertConfig.from_pretrained("bert")).state_dict()
    old = {name.replace("Norm.weight", "Norm.gamma").replace("Norm.bias", "Norm.beta"): state[name] for name in state}
    save_file({name: tensor.clone() for name, tensor in old.items() if "decoder" not in name}, "old.safetensors")
    torch.save({name: state[name] for name in state if "pooler" not in name and "seq_" not in name}, "plain.pt")
    assert norms(model, "old.safetensors") == norms(model, "plain.pt")
