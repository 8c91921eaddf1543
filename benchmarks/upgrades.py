"""Upgrades timm and transformers under 30 models, and holds each verdict of the gate to the truth of real runs.

    pip install --no-deps --target FOLDER/timm-1.0.15 timm==1.0.15
    pip install --no-deps --target FOLDER/transformers-5.0.0 transformers==5.0.0 "huggingface-hub<2" \\
        tokenizers==0.22.2 "kernels<0.12" httpx httpcore
    python benchmarks/upgrades.py --work FOLDER FOLDER/timm-1.0.15 FOLDER/transformers-5.0.0

The gate writes a baseline with the older release, and then checks with the installed one. No weights are downloaded.
trials.py says what the truth is.
"""

import argparse
import importlib.metadata
import sys
from pathlib import Path

from trials import Scoreboard, Trial, add_options

# By name, the side of the image and the arguments that make the model small.
TIMM_MODELS = {
    "resnet10t": (64, {"channels": [16, 16, 32, 32]}),
    "test_resnet": (64, {}),
    "test_efficientnet": (64, {"drop_path_rate": 0.1}),
    "test_byobnet": (64, {}),
    "test_nfnet": (64, {}),
    "mobilenetv3_small_050": (64, {"drop_rate": 0.1}),
    "regnety_002": (64, {}),
    "convnext_atto": (64, {"depths": [1, 1, 2, 1], "dims": [16, 16, 32, 32], "drop_path_rate": 0.1}),
    "convnextv2_atto": (64, {"depths": [1, 1, 1, 1], "dims": [16, 16, 32, 32]}),
    "vit_tiny_patch16_224": (32, {"img_size": 32, "embed_dim": 24, "depth": 2, "drop_path_rate": 0.1}),
    "deit_tiny_distilled_patch16_224": (32, {"img_size": 32, "embed_dim": 24, "depth": 2}),
    "eva02_tiny_patch14_224": (28, {"img_size": 28, "embed_dim": 24, "depth": 2}),
    "beit_base_patch16_224": (32, {"img_size": 32, "embed_dim": 24, "depth": 2}),
    "swin_tiny_patch4_window7_224": (56, {"img_size": 56, "embed_dim": 12, "depths": [2, 2], "num_heads": [2, 2]}),
    "xcit_nano_12_p16_224": (32, {"embed_dim": 32, "depth": 2}),
}

SIZES = {"hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 2, "num_attention_heads": 4}
ENCODER = SIZES | {"vocab_size": 64, "max_position_embeddings": 32}
DECODER = ENCODER | {"use_cache": False, "pad_token_id": 0}
GROUPED_DECODER = DECODER | {"num_key_value_heads": 2, "head_dim": 8}
TEXT = ["input_ids=2x8:int64"]
TEXT_PAIR = [*TEXT, "decoder_input_ids=2x6:int64"]
IMAGE = ["pixel_values=2x3x32x32"]
T5 = {"vocab_size": 64, "d_model": 32, "d_kv": 8, "d_ff": 64, "num_layers": 2, "num_heads": 4, "use_cache": False}
BART = {
    "vocab_size": 64, "d_model": 32, "max_position_embeddings": 32, "use_cache": False,
    "encoder_layers": 1, "encoder_attention_heads": 4, "encoder_ffn_dim": 64,
    "decoder_layers": 1, "decoder_attention_heads": 4, "decoder_ffn_dim": 64,
}  # fmt: skip
# By class, the class of its config, its inputs and the config's settings.
TRANSFORMERS_MODELS = {
    "BertForMaskedLM": ("BertConfig", TEXT, ENCODER),
    "RobertaModel": ("RobertaConfig", TEXT, ENCODER | {"use_cache": False}),
    "DistilBertModel": ("DistilBertConfig", TEXT, {"vocab_size": 64, "dim": 32, "n_layers": 2, "n_heads": 4}),
    "AlbertModel": ("AlbertConfig", TEXT, ENCODER),
    "GPT2LMHeadModel": ("GPT2Config", TEXT, {"vocab_size": 64, "n_embd": 24, "n_layer": 2, "use_cache": False}),
    "GPTNeoXForCausalLM": ("GPTNeoXConfig", TEXT, DECODER),
    "LlamaForCausalLM": ("LlamaConfig", TEXT, GROUPED_DECODER),
    "MistralForCausalLM": ("MistralConfig", TEXT, GROUPED_DECODER | {"sliding_window": 4}),
    "Qwen3ForCausalLM": ("Qwen3Config", TEXT, GROUPED_DECODER),
    "Gemma2ForCausalLM": ("Gemma2Config", TEXT, GROUPED_DECODER),
    "T5ForConditionalGeneration": ("T5Config", TEXT_PAIR, T5),
    "BartModel": ("BartConfig", TEXT_PAIR, BART),
    "ViTModel": ("ViTConfig", IMAGE, SIZES | {"image_size": 32}),
    "CLIPVisionModel": ("CLIPVisionConfig", IMAGE, SIZES | {"image_size": 32, "patch_size": 16}),
    "ConvNextModel": ("ConvNextConfig", IMAGE, {"hidden_sizes": [8, 8, 16, 16], "depths": [1, 1, 1, 1]}),
}


def timm_models():
    """Returns the description of each model by its name, and the modules to import ahead."""
    models = {}
    for name, (side, args) in TIMM_MODELS.items():
        models[name] = {"model": f"timm:{name}", "input": [f"2x3x{side}x{side}"], "args": args | {"num_classes": 10}}
    return models, ["timm"]


def transformers_models():
    """Returns the description of each model by its name, and the modules to import ahead."""
    models = {}
    for name, (config_class, inputs, settings) in TRANSFORMERS_MODELS.items():
        config = {"call": f"transformers:{config_class}", "args": settings}
        models[name] = {"model": f"transformers:{name}", "input": inputs, "args": {"config": config}}
    return models, [model["model"] for model in models.values()]


LIBRARIES = {"timm": timm_models, "transformers": transformers_models}


def releases_in(folder):
    """Returns the version of each of the libraries that is installed in the folder."""
    found = importlib.metadata.distributions(path=[str(folder)])
    return {package.name: package.version for package in found if package.name in LIBRARIES}


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folders", nargs="+", type=Path, metavar="FOLDER", help="where an older release is installed")
    add_options(parser)
    options = parser.parse_args()
    for folder in options.folders:
        if not releases_in(folder):
            parser.error(f"neither timm nor transformers is installed in {folder}")

    scoreboard = Scoreboard(options)
    for folder in options.folders:
        for library, older in releases_in(folder).items():
            installed = importlib.metadata.version(library)
            models, modules = LIBRARIES[library]()
            title = f"after the upgrade to {installed}"
            trials = [
                Trial(f"{library}-{older}", name, title, [model], depends_on=installed)
                for name, model in models.items()
            ]
            scoreboard.run(trials, modules, old_paths=[folder.resolve()])
    return 0 if scoreboard.report() else 1


if __name__ == "__main__":
    sys.exit(main())
