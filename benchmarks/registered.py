"""The architectures that transformers registers, and the settings that some of their default configs lack.

Many defaults describe a model that transformers itself cannot build or run: a size is None, the image token lies
outside the vocabulary, or the two towers differ in width. A published checkpoint has no such gaps.
"""

import json
from pathlib import Path

import transformers
from transformers.models.auto import modeling_auto

TEXT_GENERATION = modeling_auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES
IMAGE_TEXT = modeling_auto.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES


def within(part, settings):
    return {f"{part}.{key}": value for key, value in settings.items()}


def for_each(kinds, settings):
    return dict.fromkeys(kinds.split(), settings)


VOCABULARY = {"text_config.vocab_size": 200_000}
SECTIONS = {"text_config.rope_parameters.mrope_section": [16, 24, 24]}
ROPE_BY_LAYER = {"rope_parameters.full_attention": {"rope_type": "default", "rope_theta": 10_000.0}}
INDEXER = {
    "indexer_n_heads": 4,
    "indexer_kv_heads": 1,
    "indexer_head_dim": 256,
    "indexer_budget": 2048,
    "indexer_compress_ratio": 4,
}
CHAMELEON_TOKENS = {
    f"IMGIMG{str(code).translate(str.maketrans('0123456789', 'ABCDEFGHIJ'))}Z": code + 4 for code in range(8192)
}
EMU3_TOKENS = {f"<|visual token {code:06}|>": 151_854 + code for code in range(32_768)}

# By model type. A dotted key is a setting of a part.
COMPLETIONS = {
    # The image token lies outside the vocabulary, or there is none.
    **for_each("deepseek_vl deepseek_vl_hybrid florence2 hyperclovax_vision_v2 idefics2 llava", VOCABULARY),
    **for_each("llava_next llava_next_video video_llava vipllava", VOCABULARY),
    **for_each("blip-2 instructblip", {"image_token_index": 50_265}),
    "instructblipvideo": {"video_token_index": 50_265},
    "nemotron_h_omni": {"image_token_id": 18},
    "chameleon": {"vocabulary_map": CHAMELEON_TOKENS | {"<image>": 8711}, "image_token_id": 8711},
    "emu3": {"vocabulary_map": EMU3_TOKENS | {"<image>": 151_646, "<|extra_200|>": 151_846}, "image_token_id": 151_646},
    # The image's features are not as wide as the text's.
    **for_each("cosmos3_omni exaone4_5 glm5_next qwen3_5 qwen3_vl", {"vision_config.out_hidden_size": 4096}),
    **for_each("qwen3_5_moe qwen3_vl_moe", {"vision_config.out_hidden_size": 2048}),
    "glm_ocr": {"vision_config.out_hidden_size": 1024},
    "qwen2_vl": {"vision_config.hidden_size": 8192},
    "qwen2_5_vl": {"vision_config.out_hidden_size": 8192},
    "janus": VOCABULARY | {"vision_config.projection_dim": 4096},
    "ovis2": {"hidden_size": 4096},
    "molmo2": {"adapter_config.text_hidden_size": 4096},
    "llama4": {"vision_config.hidden_size": 1408, "vision_config.vision_output_dim": 4096},
    # The image has too few patches for the pooling after it.
    **for_each("gemma3 shieldgemma2", {"vision_config.image_size": 896, "vision_config.patch_size": 14}),
    "t5gemma2": {"encoder.vision_config.image_size": 896, "encoder.vision_config.patch_size": 14},
    **for_each("idefics3 smolvlm", VOCABULARY | {"vision_config.patch_size": 14}),
    "aria": {"vision_config.image_size": 980, "vision_config.patch_size": 14},
    # Heads do not divide the width, or the sections of a rotary embedding do not add up to a head.
    "aya_vision": {"vision_config.num_attention_heads": 16, "vision_config.image_size": 364},
    **for_each("glm46v glm4v glmga", SECTIONS),
    "glm4v_moe": {"text_config.head_dim": 128},
    "qwen3_omni_moe_thinker": VOCABULARY
    | {"text_config.num_attention_heads": 16, "vision_config.out_hidden_size": 2048},
    # A setting is None, or missing.
    **for_each("gemma4 gemma4_unified", {"vision_config": {}}),
    "cohere_compass": within("text_config", ROPE_BY_LAYER) | {"vision_config.out_hidden_size": 8192},
    "cohere_compass_text": ROPE_BY_LAYER,
    "deepseek_ocr2": VOCABULARY
    | within(
        "text_config",
        {"mlp_layer_types": ["dense"] + 31 * ["sparse"], "num_experts_per_tok": 6, "moe_intermediate_size": 1408},
    )
    | {"vision_config.sam_config.downsample_channels": [512, 4096]},
    "diffusion_gemma": within("text_config", {"num_experts": 128, "top_k_experts": 8, "moe_intermediate_size": 704}),
    "granite4_vision": VOCABULARY
    | within("vision_config", {"image_size": 336, "patch_size": 14})
    | {"deepstack_layer_map": [[-1, 0]], "downsample_rate": "4/8"},
    "hunyuan_vl": {"text_config.head_dim": 128, "text_config.rope_parameters.mrope_section": [16, 16, 16, 16]},
    "perception_lm": VOCABULARY
    | within("vision_config", {"architecture": "vit_pe_core_large_patch14_336"})
    | {"vision_config.model_args": {"embed_dim": 1024, "img_size": [448, 448], "global_pool": ""}},
    "qwen4_exp": within("text_config", INDEXER) | {"vision_config.out_hidden_size": 2048},
    "qwen4_exp_text": INDEXER,
    "step3p7": VOCABULARY | {"text_config.sliding_window": 512},
    "bamba": {"attn_layer_indices": [9, 18, 27]},
    "blenderbot": {"encoder_layers": 24},
    "blt": {"use_cache": False},
    "dbrx": {"attn_config.rope_theta": 500_000.0, "attn_config.clip_qkv": 8.0},
    "deepseek_v2": {"num_experts_per_tok": 6, "moe_intermediate_size": 1408},
    "granitemoehybrid": {"layer_types": 4 * (7 * ["linear_attention"] + ["full_attention"])},
    **for_each("hunyuan_v1_dense hunyuan_v1_moe ministral", {"head_dim": 128}),
    "lfm2_moe": {"layer_types": 8 * (3 * ["conv"] + ["full_attention"])},
    "nemotron": {"num_key_value_heads": 8},
    "reformer": {"is_decoder": True},
    "xmod": {"default_language": "en_XX"},
    "dots1": {"n_routed_experts": 128, "n_shared_experts": 2, "num_experts_per_tok": 6},
}


def write_config(folder, kind, name, changes=None):
    """A folder with the default config of this class, or else with that config after the changes."""
    settings = transformers.CONFIG_MAPPING[kind]().to_diff_dict() if changes else {}
    for key, value in (changes or {}).items():
        *parts, last = key.split(".")
        part = settings
        for inner in parts:
            part[inner] = part.get(inner) or {}
            part = part[inner]
        part[last] = value
    place = Path(folder, "completed" if changes else "default", kind, name)
    place.mkdir(parents=True, exist_ok=True)
    (place / "config.json").write_text(json.dumps(settings | {"model_type": kind, "architectures": [name]}))
    return place


def architectures(table):
    """The model type and the class of each. A class for the text alone has the type of that part."""
    for kind, names in table.items():
        name = names if isinstance(names, str) else names[0]
        own = getattr(getattr(transformers, name, None), "config_class", None)
        parts = transformers.CONFIG_MAPPING[kind].sub_configs
        is_part = (
            own and own.model_type and parts and not own.sub_configs and own.model_type in transformers.CONFIG_MAPPING
        )
        yield own.model_type if is_part else kind, name
