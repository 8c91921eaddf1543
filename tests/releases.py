"""What older releases of the libraries lack, or do in another way. `.ci/oldest` meets all of it."""

import functools
import importlib.util
import inspect
import sys

import torch
from torch.utils._python_dispatch import TorchDispatchMode


@functools.cache
def _rotates_by_a_product():
    from transformers.models.llama.modeling_llama import LlamaRotaryEmbedding

    return " @ " in inspect.getsource(LlamaRotaryEmbedding.forward)


def rotary_macs(tokens, head_size):
    """Older transformers finds the angles by a matrix product, of positions and frequencies."""
    return tokens * head_size // 2 if _rotates_by_a_product() else 0


def _has_model(kind):
    return kind in importlib.import_module("transformers").CONFIG_MAPPING


def _from(package, *release):
    return tuple(map(int, importlib.import_module(package).__version__.split(".")[:2])) >= release


def _modes_see_flex_attention():
    return hasattr(TorchDispatchMode, "supports_higher_order_operators")


def _knows_columns():
    """Advice on a line of code needs the columns of each call, which Python records from 3.11 on."""
    return sys.version_info >= (3, 11)


# Parts of tests' names or files, and whether those can run. A release is the first that they are known to pass on.
NEEDS = {
    "same_macs[flex flex_attention_trains": _modes_see_flex_attention,
    "test_rms_norm_keeps": lambda: hasattr(torch.ops.aten, "_fused_rms_norm_backward"),
    "torchs_on_a_mock_card": lambda: _from("torch", 2, 14),  # the rule knows less of older releases of cuDNN
    "test_shards_against_a_real_run": lambda: _from("torch", 2, 14),  # FSDP on a CPU
    "a_step[same a_step[grid_sample": lambda: _from("torch", 2, 14),  # older fake CUDA tensors ask for a driver
    "an_unfaithful_export_shows[added distances_to_a_codebook": lambda: _from("torch", 2, 14),  # spelled otherwise
    "pass_the_node_tests_of_onnx": lambda: _from("onnx", 1, 24),  # older tests give bfloat16 as integers
    "speedups/test_as_remedies speedups/test_fused_attention speedups/test_other_calls": _knows_columns,
    "speedups/test_trial code_with_long_names a_layer_that_feeds_nothing_saves": _knows_columns,
    "test_quantized_tensor_subclasses": lambda: importlib.util.find_spec("torchao"),
    "test_hugging_face_models_get_labels": lambda: not _rotates_by_a_product(),
    "two_kinds_in_turn_are_one_stage logits_are_no_stages": lambda: not _rotates_by_a_product(),
    "expands_the_whole_cache": lambda: _from("transformers", 5, 27),  # older code stores the cache expanded
    "fits[kosmos-2] arrangement_that_got_furthest": lambda: _from("transformers", 5, 27),
    "agrees_with_a_real_run[mamba]": lambda: _from("transformers", 5, 27),  # older code must be told the position
    "fits[molmo2]": lambda: _has_model("molmo2"),
    "fits[ovis2_5]": lambda: _has_model("ovis2_5"),
    "fits[musicgen_decoder]": lambda: _has_model("musicgen_decoder"),
    "test_a_config_without_a_tower": lambda: _has_model("gemma4"),
    "a_config_that_makes_its_parts": lambda: _has_model("wavtokenizer"),
}
