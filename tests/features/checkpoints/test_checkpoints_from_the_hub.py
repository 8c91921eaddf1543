"""Checkpoints of `hf:` models, with `from_pretrained` as the judge."""

import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

import dl_depth

SIZES = {"hidden_size": 16, "intermediate_size": 32, "num_attention_heads": 2, "num_hidden_layers": 2}


def saved(model_class, **settings):
    model = model_class(model_class.config_class(**SIZES, vocab_size=2000, **settings))
    model.save_pretrained("model")
    return model


def check(state, **args):
    save_file({key: tensor.clone() for key, tensor in state.items()}, "model/model.safetensors", {"format": "pt"})
    return dl_depth.shapecheck("hf:model", ["1x4"], args, weights="model")


def old_names(state):
    return {key.replace("Norm.weight", "Norm.gamma").replace("Norm.bias", "Norm.beta"): state[key] for key in state}


CHANGES = {
    "as it is": lambda state: state,
    "old names": old_names,
    "no base prefix": lambda state: {key.removeprefix("bert."): state[key] for key in state},
    "an old buffer": lambda state: state | {"bert.embeddings.position_ids": torch.arange(512)[None]},
    "another head": lambda state: state | {"cls.seq_relationship.weight": torch.ones(2, 16)},
    "a layer is missing": lambda state: {key: state[key] for key in state if "1.output.dense" not in key},
    "another size": lambda state: state | {"bert.embeddings.token_type_embeddings.weight": torch.ones(3, 16)},
}


@pytest.mark.parametrize("change", CHANGES)
def test_the_verdict_is_that_of_from_pretrained(change):
    saved(transformers.BertForMaskedLM)
    result = check(CHANGES[change](load_file("model/model.safetensors")))
    options = {"output_loading_info": True, "ignore_mismatched_sizes": True}
    _, info = transformers.BertForMaskedLM.from_pretrained("model", **options)
    assert result.ok == (not info["missing_keys"] and not info["mismatched_keys"])
    assert set(result.checkpoint.keys.missing) == set(info["missing_keys"])
    assert result.checkpoint.prefix is None


def test_separate_experts_load_and_a_further_block_does_not():
    saved(transformers.MixtralForCausalLM, num_key_value_heads=2)
    state = load_file("model/model.safetensors")
    assert check(state).ok
    found = check(state, num_hidden_layers=1).checkpoint
    assert not found.is_sound and found.args == {"num_hidden_layers": "2"}


def test_tied_weights_that_differ_are_left_untied():
    model = saved(transformers.LlamaForCausalLM, tie_word_embeddings=True)
    result = check(model.state_dict() | {"lm_head.weight": torch.ones(2000, 16)})
    loaded = transformers.LlamaForCausalLM.from_pretrained("model")
    assert loaded.lm_head.weight is not loaded.model.embed_tokens.weight
    assert result.ok and "untied" in repr(result)


def test_an_adapter_is_judged_alone():
    import peft

    saved(transformers.LlamaForCausalLM)
    base = transformers.LlamaForCausalLM.from_pretrained("model")
    config = peft.LoraConfig(r=4, target_modules=["q_proj"], task_type="CAUSAL_LM")
    peft.get_peft_model(base, config).save_pretrained("adapter")
    assert dl_depth.shapecheck("hf:adapter", ["1x4"], weights="adapter").ok
    resized = dl_depth.shapecheck("hf:adapter", ["1x4"], {"r": 8}, weights="adapter").checkpoint.keys.resized
    assert (resized[0].saved, resized[0].wanted) == ([4, 16], [8, 16])


def test_a_parameter_that_only_training_reads_may_be_missing(cli):
    convolutions = {"conv_dim": (8,), "conv_stride": (5,), "conv_kernel": (10,), "num_conv_pos_embedding_groups": 2}
    model = saved(transformers.Wav2Vec2ForCTC, **convolutions).eval()
    state = load_file("model/model.safetensors")
    del state["wav2vec2.masked_spec_embed"]
    save_file(state, "model/model.safetensors", {"format": "pt"})
    outcome = cli("shapecheck", "hf:model", "-i", "1x400", "--weights", "model")
    assert (outcome.code, outcome.err) == (0, "") and "masked_spec_embed afresh" in outcome.text
    sound = torch.randn(1, 400)
    torch.testing.assert_close(type(model).from_pretrained("model")(sound).logits, model(sound).logits)


def test_a_loose_parameter_that_inference_reads_may_not():
    saved(transformers.ViTModel, image_size=8, patch_size=4)
    state = load_file("model/model.safetensors")
    del state["embeddings.cls_token"]
    save_file(state, "model/model.safetensors", {"format": "pt"})
    assert dl_depth.shapecheck("hf:model", weights="model").checkpoint.keys.missing == ["embeddings.cls_token"]
