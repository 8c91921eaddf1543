"""Models from a config alone. Expected values are arithmetic, or come from real runs of the libraries' own models."""

import json
from pathlib import Path
from unittest import mock

import huggingface_hub
import pytest
import torch
import transformers
from releases import rotary_macs
from torch.utils.flop_counter import FlopCounterMode

import dl_depth

TEXT = {
    "hidden_size": 128, "intermediate_size": 256, "num_hidden_layers": 2, "num_attention_heads": 2,
    "num_key_value_heads": 2, "vocab_size": 100,
}  # fmt: skip
LLAMA = {"model_type": "llama", "architectures": ["LlamaForCausalLM"], "dtype": "float16", **TEXT}
ATTENTION, MLP, TABLE, NORMS = 4 * 128 * 128, 3 * 128 * 256, 100 * 128, 5 * 128
MATRICES = 2 * (ATTENTION + MLP)
PARAMS = MATRICES + 2 * TABLE + NORMS
ROWS, COLUMNS = 2 * (5 * 128 + 2 * 256), 2 * (6 * 128 + 256)
VISION = {
    "model_type": "clip_vision_model", "hidden_size": 16, "intermediate_size": 32, "num_hidden_layers": 1,
    "num_attention_heads": 2, "image_size": 24, "patch_size": 8,
}  # fmt: skip
LLAVA = {
    "model_type": "llava", "architectures": ["LlavaForConditionalGeneration"], "image_token_index": 99,
    "vision_feature_layer": -1, "text_config": {"model_type": "llama", **TEXT}, "vision_config": VISION,
}  # fmt: skip


def saved(settings, folder="model", name="config.json"):
    Path(folder).mkdir(exist_ok=True, parents=True)
    Path(folder, name).write_text(json.dumps(settings, indent=1), encoding="utf-8-sig", newline="\r\n")
    return f"hf:{folder}"


def text_macs(tokens):
    return tokens * (MATRICES + TABLE) + 2 * 2 * tokens * tokens * 128 + rotary_macs(tokens, 64)


def groups(weights, **settings):
    group = {"targets": ["Linear"], "weights": weights}
    return {"quant_method": "compressed-tensors", "config_groups": {"0": group}, "ignore": ["lm_head"], **settings}


@pytest.mark.parametrize(
    ("scheme", "size"),
    [
        ({"quant_method": "awq", "bits": 4, "group_size": 64}, MATRICES / 2 + MATRICES / 64 * 2.5),
        ({"quant_method": "awq", "modules_to_not_convert": ["mlp"]}, ATTENTION + ATTENTION / 64 * 2.5 + 4 * MLP),
        ({"quant_method": "gptq", "bits": 8, "group_size": -1}, MATRICES + 3 * ROWS + 4 * COLUMNS),
        ({"quant_method": "bitsandbytes", "load_in_8bit": True}, MATRICES + 4 * ROWS),
        ({"load_in_4bit": True}, MATRICES / 2 + MATRICES / 16),
        ({"load_in_4bit": True, "bnb_4bit_use_double_quant": True}, MATRICES * (1 / 2 + 1 / 64 + 4 / 64 / 256)),
        ({"quant_method": "fp8", "weight_block_size": [128, 128]}, MATRICES + 4 * MATRICES / 128**2),
        (groups({"num_bits": 4, "strategy": "group", "group_size": 32}), MATRICES / 2 + MATRICES / 16),
        (groups({"num_bits": 4, "type": "float", "strategy": "tensor_group", "group_size": 16}), MATRICES * 9 / 16),
        (groups({"strategy": "channel"}, ignore=["lm_head", "re:.*mlp.*"]), 2 * ATTENTION + 2 * 1024 + 4 * MLP),
    ],
)
def test_quantized_weights_take_their_bits_and_scales(scheme, size):
    report = dl_depth.profile(saved(LLAMA | {"quantization_config": scheme}), ["1x4"])
    assert (report.params.total, report.macs.total) == (PARAMS, text_macs(4))
    assert report.memory.weight_bytes == size + 2 * (PARAMS - MATRICES)


def test_mxfp4_packs_only_the_experts():
    config = TEXT | {"model_type": "gpt_oss", "dtype": "bfloat16", "num_local_experts": 4, "num_experts_per_tok": 2}
    report = dl_depth.profile(saved(config | {"quantization_config": {"quant_method": "mxfp4"}}), ["1x4"])
    experts = 2 * 4 * MLP
    assert report.memory.weight_bytes == experts * 17 / 32 + 2 * (report.params.total - experts)


def test_awq_leaves_the_vision_tower_alone():
    dense = dl_depth.profile(saved(LLAVA | {"dtype": "float16"})).memory.weight_bytes
    report = dl_depth.profile("hf:model", args={"quantization_config": {"quant_method": "awq"}})
    assert dense - report.memory.weight_bytes == MATRICES * (2 - 1 / 2 - 2.5 / 128)


def test_an_unknown_scheme_has_an_unknown_size(cli):
    model = saved(LLAMA | {"quantization_config": {"quant_method": "aqlm"}})
    assert "an unknown size of weights" in cli("profile", model).text
    assert not dl_depth.profile(model).memory.weights_known


@pytest.mark.parametrize(
    "argument",
    ["text_config.num_hidden_layers=1", "text_config={'num_hidden_layers': 1}",
     'text_config={"num_hidden_layers": 1, "mlp_bias": false}'],
)  # fmt: skip
def test_a_nested_argument_keeps_the_rest(cli, argument):
    whole = dl_depth.profile(saved(LLAVA)).params.total
    changed = cli("profile", "hf:model", "--arg", argument, "--json").json["params"]["total"]
    assert whole - changed == ATTENTION + MLP + 2 * 128


@pytest.mark.parametrize("written", ["dtype", "torch_dtype"])
@pytest.mark.parametrize("given", ["dtype", "torch_dtype"])
def test_either_name_sets_the_dtype(written, given):
    model = saved({key: value for key, value in LLAMA.items() if key != "dtype"} | {written: "float16"})
    assert dl_depth.profile(model, args={given: "fp32"}).memory.weight_bytes == 4 * PARAMS


def test_lists_by_layer_follow_the_count_of_layers():
    model = saved(TEXT | {"model_type": "qwen2", "layer_types": ["full_attention"] * 2})
    assert dl_depth.profile(model, args={"num_hidden_layers": 5}).depth.nominal == 1 + 5 * 4


@pytest.mark.parametrize(
    ("config", "argument", "says"),
    [
        (LLAVA, "num_hidden_layers=1", "text_config.num_hidden_layers"),
        (LLAVA, "text_config.hiden_size=8", "hidden_size"),
        (LLAVA | {"dtype": "bfloat16"}, "text_config.dtype=float16", "no effect"),
        (LLAVA, "image_token_index.x=1", "no parts"),
        (LLAMA | {"n_inner": 4}, "n_inner=8", "never reads it"),
        (LLAMA, "num_labels=8", "never reads it"),
        (LLAMA, "dtype=int8", "cannot be built"),
    ],
)
def test_an_argument_without_effect_is_refused(refused, config, argument, says):
    assert says in refused("profile", saved(config), "--arg", argument)


def test_an_argument_may_repeat_the_config():
    assert dl_depth.profile(saved(LLAMA), args={"hidden_size": 128, "torch_dtype": "half"}).params.total == PARAMS


def test_only_configs_take_dotted_keys(refused):
    assert "dotted" in refused("profile", "timm:resnet18", "--arg", "block_args.x=1")


def test_the_default_input_has_an_image_and_its_placeholders():
    report = dl_depth.profile(saved(LLAVA))
    tower = 9 * 192 * 16 + 10 * (4 * 16 * 16 + 2 * 16 * 32) + 2 * 10 * 10 * 16
    assert [item.shape for item in report.inputs] == [(1, 128 + 9), (1, 3, 24, 24)]
    assert report.macs.total == tower + 9 * (16 * 128 + 128 * 128) + text_macs(137)
    doubled = dl_depth.profile("hf:model", ["pixel_values=2x3x24x24"]).macs.total
    assert doubled == 2 * report.macs.total - rotary_macs(137, 64)  # the sequences share their positions


def test_given_text_stays_as_it_is(cli, refused):
    assert dl_depth.profile(saved(LLAVA), ["1x20"]).macs.total == text_macs(20)
    assert "text alone" in cli("profile", "hf:model", "-i", "1x20").text
    assert dl_depth.profile("hf:model", ["1x20", "pixel_values=1x3x24x24"]).inputs[0].shape == (1, 20)
    assert "9 placeholder" in refused("profile", "hf:model", "-i", "1x5", "-i", "pixel_values=1x3x24x24")


def test_several_images_share_one_prompt(refused):
    one, two = (dl_depth.profile(saved(LLAVA), ["1x20", f"pixel_values={count}x3x24x24"]) for count in (1, 2))
    assert two.macs.total - one.macs.total == one.macs.total - text_macs(20)
    assert "shared out" in refused("profile", "hf:model", "-i", "2x40", "-i", "pixel_values=3x3x24x24")


QWEN_VL = {
    "model_type": "qwen2_vl", "architectures": ["Qwen2VLForConditionalGeneration"], "image_token_id": 99,
    "text_config": TEXT | {"rope_parameters": {"rope_type": "default", "mrope_section": [8, 12, 12]}},
    "vision_config": {"depth": 1, "embed_dim": 16, "num_heads": 2, "hidden_size": 128},
}  # fmt: skip


@pytest.mark.parametrize("size", ["56x84", "60x75"])
def test_an_image_is_cut_into_patches_for_a_model_that_takes_those(size):
    report = dl_depth.profile(saved(QWEN_VL), [f"pixel_values=1x3x{size}"])
    shapes = {item.name: item.shape for item in report.inputs}
    assert (shapes["pixel_values"], shapes["input_ids"]) == ((4 * 6, 3 * 2 * 14 * 14), (1, 128 + 6))
    assert report.params.unused == 0


def test_the_longest_context_keeps_its_image():
    image = ["pixel_values=1x3x56x84"]
    longer = dl_depth.profile(saved(QWEN_VL), [*image, "input_ids=1x700"], decode=True, hardware="h100")
    budget = longer.decode.roofline.needs.tensor_bytes
    assert dl_depth.profile("hf:model", image, decode=True, fit=budget).decode.fit.longest_context == 700


def test_a_larger_batch_gets_more_patches():
    three = dl_depth.profile(saved(QWEN_VL), ["pixel_values=3x3x56x84"], optimizer="sgd").train_step.memory.peak_bytes
    assert (
        dl_depth.profile("hf:model", ["pixel_values=1x3x56x84"], optimizer="sgd", fit=three).train_step.largest_batch
        == 3
    )


def test_weights_under_an_adapter_stay_quantized_in_training():
    saved(LLAMA, "dense")
    saved(LLAMA | {"quantization_config": {"load_in_4bit": True}}, "packed")
    lora = {"peft_type": "LORA", "r": 2, "target_modules": ["q_proj"], "base_model_name_or_path": "dense"}
    adapter = saved(lora, "adapter", "adapter_config.json")
    dense, packed = (
        dl_depth.profile(adapter, args={"base_model_name_or_path": base}, train_step=True).train_step
        for base in ("dense", "packed")
    )
    saving = MATRICES * (2 - 1 / 2 - 1 / 16)
    assert dense.memory.weight_bytes - packed.memory.weight_bytes == saving
    assert dense.memory.peak_bytes - packed.memory.peak_bytes == saving
    assert not packed.trains_quantized and "cannot be trained" in repr(dl_depth.profile("hf:packed", train_step=True))


def test_a_quantized_config_without_a_dtype_has_16_bits():
    config = {key: value for key, value in LLAMA.items() if key != "dtype"}
    report = dl_depth.profile(saved(config | {"quantization_config": {"load_in_4bit": True}}))
    assert report.memory.weight_bytes == MATRICES * (1 / 2 + 1 / 16) + 2 * (PARAMS - MATRICES)


def test_a_repositorys_own_code_is_named_and_not_run(cli, write):
    write("model/own.py", "open('ran', 'w')")
    model = saved(LLAMA | {"auto_map": {"AutoConfig": "own.Config", "AutoModelForCausalLM": "own.Model"}})
    assert "code of its own (own.Model)" in cli("profile", model).text
    assert not Path("ran").exists()


def test_llama_4_pays_for_one_routed_expert_and_the_shared_one(cli):
    config = TEXT | {"model_type": "llama4_text", "architectures": ["Llama4ForCausalLM"], "head_dim": 64}
    report = dl_depth.profile(saved(config | {"num_local_experts": 4}), ["1x8"])
    assert report.macs.total == text_macs(8) + 8 * 2 * (MLP + 128 * 4)
    assert report.macs.per_token == report.macs.total / 8
    assert report.params.total - report.params.active == 2 * 3 * MLP
    assert "runs every expert" in cli("profile", "hf:model").text


@pytest.mark.parametrize("spelling", ["eager", "batched_mm", "grouped_mm"])
def test_active_parameters_do_not_depend_on_which_experts_ran(spelling):
    report = dl_depth.profile(saved(TEXT | {"model_type": "mixtral"}), ["1x1"], {"experts_implementation": spelling})
    assert report.params.total - report.params.active == 2 * (8 - 2) * MLP


def test_active_parameters_of_experts_that_are_modules():
    sizes = {"d_model": 16, "d_ff": 32, "num_layers": 2, "num_sparse_encoder_layers": 1, "vocab_size": 20}
    config = {"model_type": "switch_transformers", "architectures": ["SwitchTransformersEncoderModel"], **sizes}
    params = dl_depth.profile(saved(config), ["1x3"]).params
    assert params.total - params.active == 7 * 2 * 16 * 32


def test_a_config_as_transformers_saves_it():
    config = transformers.Mamba2Config(num_hidden_layers=1, hidden_size=32, num_heads=1, n_groups=1, vocab_size=20)
    config.save_pretrained("model")
    assert "__float__" in Path("model/config.json").read_text()
    assert dl_depth.profile("hf:model", ["1x4"]).params.total == transformers.Mamba2Model(config).num_parameters()


def test_the_models_dtype_wins_over_a_sub_configs():
    config = LLAVA | {"dtype": "bfloat16", "vision_config": VISION | {"dtype": "float32"}}
    report = dl_depth.profile(saved(config))
    assert report.memory.weight_bytes == 2 * report.params.total


def test_an_adapter_as_peft_saves_it():
    import peft

    saved(LLAMA, "base")
    options = {"base_model_name_or_path": "base", "task_type": "CAUSAL_LM", "inference_mode": True}
    peft.LoraConfig(r=4, target_modules=["q_proj"], init_lora_weights="pissa", **options).save_pretrained("adapter")
    report, added = dl_depth.profile("hf:adapter", ["1x4"]), 2 * 2 * 4 * 128
    assert (report.params.total, report.params.trainable) == (PARAMS + added, added)
    assert report.macs.total == text_macs(4) + 4 * added
    assert dl_depth.profile("hf:adapter", args={"r": 16, "num_hidden_layers": 1}).params.trainable == 2 * added
    quantized = dl_depth.profile("hf:adapter", args={"quantization_config": {"load_in_4bit": True}}, decode=True)
    assert quantized.memory.weight_bytes == MATRICES * 9 / 16 + 2 * (PARAMS - MATRICES) + 4 * added
    assert quantized.decode.macs == MATRICES + TABLE + added + 2 * 2 * 129 * 128 + rotary_macs(1, 64)


UNET = {
    "_class_name": "UNet2DConditionModel", "sample_size": 8, "block_out_channels": [32, 32], "cross_attention_dim": 16,
    "down_block_types": ["CrossAttnDownBlock2D", "DownBlock2D"], "up_block_types": ["UpBlock2D", "CrossAttnUpBlock2D"],
}  # fmt: skip


@pytest.mark.parametrize(
    ("config", "sample"),
    [
        (UNET, (1, 4, 8, 8)),
        (UNET | {"addition_embed_type": "text_time", "addition_time_embed_dim": 4,
                 "projection_class_embeddings_input_dim": 40}, (1, 4, 8, 8)),
        ({"_class_name": "AutoencoderKL", "sample_size": 16}, (1, 3, 16, 16)),
        ({"_class_name": "DiTTransformer2DModel", "num_layers": 1, "num_attention_heads": 1}, (1, 4, 32, 32)),
        ({"_class_name": "FluxTransformer2DModel", "num_layers": 1, "num_single_layers": 1, "num_attention_heads": 1,
          "guidance_embeds": True}, (1, 1024, 64)),
    ],
)  # fmt: skip
def test_default_inputs_reach_all_of_a_diffusion_model(config, sample):
    import diffusers

    report = dl_depth.profile(saved(config))
    assert report.params.total == getattr(diffusers, config["_class_name"]).from_config(config).num_parameters()
    assert (report.inputs[0].shape, report.params.unused, report.macs.complete) == (sample, 0, True)


def test_a_pipeline_names_its_parts(refused):
    index = {"_class_name": "Pipeline", "unet": ["diffusers", "UNet2DModel"], "scheduler": ["diffusers", "Any"]}
    assert refused("profile", saved(index, name="model_index.json")).endswith("hf:model/unet.")


@pytest.fixture
def hub(monkeypatch):
    """Serves hub/OWNER/REPO/REVISION."""

    def download(repository, name, revision):
        path = Path("hub", repository, revision or "main", name)
        if not path.exists():
            raise huggingface_hub.errors.EntryNotFoundError(name)
        return path

    monkeypatch.setattr(huggingface_hub, "hf_hub_download", download)


def test_revisions_and_subfolders(hub, refused):
    saved(LLAMA, "hub/me/net/main")
    saved(LLAMA | {"vocab_size": 101}, "hub/me/net/refs/pr/1")
    saved(LLAMA | {"vocab_size": 102}, "hub/me/net/v2/text")
    totals = [dl_depth.profile(f"hf:me/net{end}").params.total for end in ("", "@refs/pr/1", "/text@v2")]
    assert totals == [PARAMS, PARAMS + 256, PARAMS + 512]
    assert "could not be fetched" in refused("profile", "hf:me/net@v3")


@pytest.mark.parametrize(
    ("kind", "advice"),
    [
        ("GatedRepoError", "Accept its terms"),
        ("RepositoryNotFoundError", "no such repository"),
        ("RevisionNotFoundError", "no such revision"),
        ("LocalEntryNotFoundError", "Go online"),
        ("RemoteEntryNotFoundError", "no such file"),
        ("HfHubHTTPError", "HfHubHTTPError. Check"),
    ],
)
def test_each_failure_of_the_hub_has_its_own_advice(kind, advice, refused, monkeypatch):
    error = getattr(huggingface_hub.errors, kind)
    monkeypatch.setattr(huggingface_hub, "hf_hub_download", mock.Mock(side_effect=error.__new__(error)))
    assert advice in refused("profile", "hf:me/net@v3")


def test_timm_repositories_and_old_names(hub):
    saved({"architecture": "resnet18", "num_classes": 7, "pretrained_cfg": {"input_size": [3, 96, 96]}}, "hub/me/r/v1")
    report = dl_depth.profile("timm:hf-hub:me/r@v1")
    assert (report.params.total, report.inputs[0].shape) == (11_689_512 - 993 * 513, (1, 3, 96, 96))
    assert dl_depth.profile("timm:ssl_resnet18").params.total == 11_689_512


@pytest.mark.parametrize(
    "config",
    [
        LLAMA | {"num_key_value_heads": 1, "dtype": "float32"},
        TEXT | {"model_type": "mistral", "architectures": ["MistralForCausalLM"], "sliding_window": 4},
        TEXT | {"model_type": "deepseek_v3", "architectures": ["DeepseekV3ForCausalLM"], "kv_lora_rank": 8},
        {"model_type": "mamba", "architectures": ["MambaForCausalLM"], "hidden_size": 16, "num_hidden_layers": 2},
        {"model_type": "t5", "architectures": ["T5ForConditionalGeneration"], "d_model": 16, "num_layers": 1},
    ],
    ids=lambda config: config["model_type"],
)
@torch.no_grad()
def test_decoding_agrees_with_a_real_run(config):
    settings = transformers.AutoConfig.for_model(**config, attn_implementation="eager")
    model = getattr(transformers, config["architectures"][0])(settings).eval().requires_grad_(False)
    prompt, step = {"input_ids": torch.ones(2, 9).long()}, {"input_ids": torch.ones(2, 1).long()}
    if settings.is_encoder_decoder:
        prompt["decoder_input_ids"] = prompt["input_ids"]
        step = {"decoder_input_ids": step["input_ids"], "encoder_outputs": model.encoder(prompt["input_ids"])}
    name, cache = next(item for item in model(**prompt).items() if isinstance(item[1], transformers.Cache))
    with FlopCounterMode(display=False) as counter:
        model(**step, **{name: cache})
    found = dl_depth.profile(saved(config), [f"{name}=2x9" for name in prompt], decode=True).decode
    assert 2 * found.macs == counter.get_total_flops()


@pytest.mark.parametrize("tokens", [5, 40])
def test_a_scan_in_python_costs_its_closed_form(tokens):
    """Mamba-130M at full width, so that the steps of its scan are skipped as in a long pass."""
    layers, width, inner, state, rank, taps, words = 2, 768, 1536, 16, 48, 4, 50280
    config = {"model_type": "mamba", "architectures": ["MambaForCausalLM"], "vocab_size": words}
    report = dl_depth.profile(saved(config | {"hidden_size": width, "num_hidden_layers": layers}), [f"1x{tokens}"])
    projections = width * 2 * inner + inner * (rank + 2 * state) + rank * inner + inner * width
    convolution = inner * taps * (tokens + taps - 1)  # it pads both ends, and then cuts one off
    block = tokens * (projections + inner * state) + convolution
    assert report.macs.total == layers * block + tokens * width * words


def test_the_cache_holds_keys_and_values_for_each_grouped_head(cli):
    model = saved(LLAMA | {"num_key_value_heads": 1, "use_cache": False})
    found = cli("profile", model, "-i", "3x50", "--decode", "--json").json["decode"]
    assert found["cache_bytes"] == 3 * 50 * 2 * 2 * 64 * 2


def test_a_model_without_a_cache_cannot_decode(refused):
    assert "keeps no cache" in refused("profile", "lenet", "--decode")
