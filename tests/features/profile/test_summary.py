"""The stages of a transformer's summary follow its blocks."""

import json

import pytest
import torch.nn.functional as F
from nets import Net, conv, pair, weight
from torch import nn

import dl_depth
from dl_depth.features.profile.views.summary import summary
from dl_depth.output.rendering import render

SIZES = {"hidden_size": 32, "intermediate_size": 64, "num_attention_heads": 2, "num_key_value_heads": 2}


@pytest.fixture
def profile(write):
    def profiled(kind, name, **settings):
        write(
            "model/config.json", json.dumps({"model_type": kind, "architectures": [name], "vocab_size": 50} | settings)
        )
        return dl_depth.profile("hf:model")

    return profiled


def labels(report):
    stages = summary(report)
    assert sum(stage.params for stage in stages) + report.params.unused == report.params.total
    assert sum(stage.macs for stage in stages) == report.macs.total
    return [stage.label for stage in stages]


def test_blocks_of_two_kinds_in_turn_are_one_stage(profile):
    report = profile("lfm2", "Lfm2ForCausalLM", **SIZES, num_hidden_layers=12, full_attn_idxs=[2, 5, 8, 11])
    assert labels(report) == ["model.embed_tokens", "model.layers.0-11", "model.embedding_norm", "lm_head"]
    text = render(report, "table")
    assert "Receptive field" not in text and len(text.splitlines()) <= 24


def test_an_encoder_and_a_decoder_are_opened_as_far_as_their_blocks(profile):
    report = profile("t5", "T5ForConditionalGeneration", d_model=16, d_kv=8, d_ff=32, num_heads=2, num_layers=4)
    assert {"encoder.block.0-3", "decoder.block.0-3"} <= set(labels(report))


def test_functions_of_the_logits_are_no_stages(profile):
    report = profile("gemma2", "Gemma2ForCausalLM", **SIZES, num_hidden_layers=4, head_dim=16)
    assert labels(report) == ["model.embed_tokens", "model.layers.0-3 x4", "model.norm", "lm_head"]


def test_a_convolution_over_tokens_keeps_its_receptive_field():
    class Words(nn.Module):
        def __init__(self):
            super().__init__()
            self.table, self.first, self.second = nn.Embedding(9, 4), nn.Conv1d(4, 4, 3), nn.Conv1d(4, 4, 5)

        def forward(self, tokens):
            return self.second(self.first(self.table(tokens).mT))

    assert "Receptive field  7, stride 1" in render(dl_depth.profile(Words(), ["1x20:int64"]), "table")


def test_a_models_own_parts_stay_apart_under_their_own_names():
    parts = {name: pair() for name in ["reduce", "lateral", "fuse", "refine", "score", "boxes", "student", "teacher"]}
    inner = Net(lambda m, x: m.neck(m.backbone(x)), backbone=nn.Sequential(*(pair() for _ in range(20))), neck=pair())

    def forward(m, x):
        x = m.a_backbone_with_a_long_name(x)
        return [getattr(m, name)(x) for name in parts]

    report = dl_depth.profile(Net(forward, a_backbone_with_a_long_name=inner, **parts), ["1x8x4x4"])
    names = ["a_backbone_with_a_long_name.backbone.0-19 x20", "a_backbone_with_a_long_name.neck", *parts]
    assert labels(report) == names
    assert "..." not in render(report, "table")


@pytest.mark.parametrize(
    ("forward", "unused"),
    [
        (lambda m, x: m.part.first(x), "part.token and part.second"),
        (lambda m, x: x + m.part.token, "part.first and part.second"),
        (lambda m, x: F.conv2d(x, m.part.first.weight), "part.token, part.first.bias and part.second"),
        (lambda m, x: x.relu(), "part"),
    ],
)
def test_the_note_on_unused_weights_names_only_those(forward, unused):
    part = Net(None, token=weight(1), first=nn.Conv2d(8, 8, 1), second=nn.Sequential(conv(), conv()))
    assert f"Unused in eval mode: {unused}." in render(dl_depth.profile(Net(forward, part=part), ["1x8x4x4"]), "table")
