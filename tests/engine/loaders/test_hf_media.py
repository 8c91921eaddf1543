"""A made-up image or clip reaches each kind of encoder, with the placeholders that its features need."""

import json

import pytest
import transformers

import dl_depth
from dl_depth.engine.loaders.huggingface.inputs import setting

LAYERS = {"hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2}
TEXT = LAYERS | {"vocab_size": 100, "num_key_value_heads": 2}
VISION = LAYERS | {"image_size": 32, "patch_size": 8}
KOSMOS = {"vocab_size": 100, "embed_dim": 32, "ffn_dim": 32, "layers": 1, "attention_heads": 2}
T5 = {"vocab_size": 100, "d_kv": 16, "d_ff": 32, "num_layers": 1, "num_heads": 2}
# A model type, its class and its settings; then the shapes of some of its inputs. 32 px make 4 x 4 patches.
CASES = [
    (
        "kosmos-2", "Kosmos2ForConditionalGeneration",
        {"latent_query_num": 5, "text_config": KOSMOS, "vision_config": VISION},
        {"input_ids": (1, 128 + 5), "image_embeds_position_mask": (1, 128 + 5)},
    ),
    (
        "pix2struct", "Pix2StructForConditionalGeneration",
        {"text_config": T5 | {"hidden_size": 32}, "vision_config": LAYERS | {"d_kv": 16, "d_ff": 32}},
        {"flattened_patches": (1, (448 // 16) ** 2, 2 + 3 * 16 * 16), "decoder_input_ids": (1, 128)},
    ),
    (
        "idefics", "IdeficsForVisionText2Text",
        LAYERS | {"vocab_size": 100, "vision_config": VISION | {"embed_dim": 32}},
        {"input_ids": (1, 128), "pixel_values": (1, 1, 3, 32, 32), "image_attention_mask": (1, 128, 1)},
    ),
    (
        "udop", "UdopForConditionalGeneration", T5 | {"d_model": 32, "image_size": 32, "patch_size": 8},
        {"bbox": (1, 128, 4), "pixel_values": (1, 3, 32, 32)},
    ),
    (
        "molmo2", "Molmo2ForConditionalGeneration",
        {
            "image_patch_id": 99, "text_config": TEXT | {"head_dim": 16},
            "vision_config": VISION | {
                "image_size": [24, 24], "num_position_embeddings": 9, "num_key_value_heads": 2, "head_dim": 16,
            },
            "adapter_config": {
                "vision_feature_layer": [0], "hidden_size": 32, "num_attention_heads": 2, "num_key_value_heads": 2,
                "head_dim": 16, "intermediate_size": 32, "text_hidden_size": 32,
            },
        },
        {"input_ids": (1, 128 + 2 * 2), "pixel_values": (1, 3 * 3, 3 * 8 * 8)},
    ),
    (
        "ovis2_5", "Ovis2_5ForConditionalGeneration",
        {
            "image_token_id": 99, "image_start_token_id": 97, "image_end_token_id": 98, "text_config": TEXT,
            "vision_config": VISION | {"vocab_size": 20, "window_size": 16},
        },
        {"input_ids": (1, 128 + 2 * 2), "image_grid_thw": (1, 3)},
    ),
    (
        "qwen2_audio", "Qwen2AudioForConditionalGeneration",
        {
            "audio_token_index": 99, "text_config": TEXT,
            "audio_config": {
                "d_model": 16, "encoder_layers": 1, "encoder_attention_heads": 2, "encoder_ffn_dim": 16,
                "num_mel_bins": 8, "max_source_positions": 10,
            },
        },
        {"input_features": (1, 8, 2 * 10), "feature_attention_mask": (1, 2 * 10)},
    ),
    (
        "musicgen_decoder", "MusicgenForCausalLM",
        LAYERS | {"vocab_size": 20, "ffn_dim": 32, "num_codebooks": 3}, {"input_ids": (3, 128)},
    ),
]  # fmt: skip


@pytest.mark.parametrize(("kind", "name", "settings", "shapes"), CASES, ids=[case[0] for case in CASES])
def test_the_default_input_fits(kind, name, settings, shapes, write):
    write("model/config.json", json.dumps({"model_type": kind, "architectures": [name]} | settings))
    report = dl_depth.profile("hf:model")
    assert shapes.items() <= {item.name: item.shape for item in report.inputs}.items()
    assert report.notes == [] and report.macs.complete
    assert dl_depth.profile("hf:model", device="cpu").macs == report.macs


def test_a_config_without_a_tower_takes_text_without_a_note(write):
    sizes = TEXT | {"head_dim": 16, "vocab_size_per_layer_input": 100, "hidden_size_per_layer_input": 8}
    config = {"model_type": "gemma4", "architectures": ["Gemma4ForConditionalGeneration"], "text_config": sizes}
    write("model/config.json", json.dumps(config))
    report = dl_depth.profile("hf:model")
    assert ([item.name for item in report.inputs], report.notes) == (["input_ids"], [])


def test_the_note_gives_the_fault_of_the_arrangement_that_got_furthest(write):
    settings = {"text_config": TEXT | {"moe_num_experts": 2}, "vision_config": VISION}
    write("model/config.json", json.dumps({"model_type": "aria", "architectures": ["AriaModel"]} | settings))
    assert "Number of patches 16 not found" in dl_depth.profile("hf:model").notes[0]


def test_the_search_for_a_setting_ends_in_a_config_that_makes_its_parts():
    assert setting(transformers.WavTokenizerConfig(), "image_size", default=7) == 7
