"""--fit offers fused attention, and the model that is edited as it says needs what it says."""

from pathlib import Path

import pytest
from nets import Net
from test_fused_attention import FUSED, NOT_FUSED, STOCK, advice, pasted, source_of
from torch import nn

import dl_depth

INPUTS = ["512x64x16"]


def step_of(source, **options):
    Path("net.py").write_text(source)
    return dl_depth.profile("net.py:Net", INPUTS, train_step=True, **options)


@pytest.mark.parametrize(
    ("source", "kind", "options"),
    [
        (STOCK.format(body="return self.attend(x, x, x)[0]"), "need_weights", {}),
        (source_of(FUSED["causal"]), "fused_attention", {}),
        (source_of(FUSED["bias before the scale"]), "fused_attention", {"amp": "bfloat16"}),
    ],
    ids=["stock", "by hand", "under autocast"],
)
def test_the_remedy_needs_what_the_edited_model_does(source, kind, options):
    (speedup,) = advice(source, kind)
    edited = step_of(pasted(source, speedup), **options).train_step.memory.peak_bytes
    report = step_of(source, fit=int(1.1 * edited), **options)
    remedy = report.train_step.fit.remedies[0]
    assert (remedy.options, [edit.change for edit in remedy.edits]) == ([], [speedup.change])
    assert remedy.needs.tensor_bytes == pytest.approx(edited, rel=0.02)
    assert speedup.change.splitlines()[0] in repr(report)


def test_an_edit_goes_together_with_checkpointing():
    source = source_of(FUSED["causal"]).replace("class Net", "class Block")
    source += "\ndef Net():\n    return nn.Sequential(*(Block() for _ in range(4)))\n"
    (speedup,) = advice(source)
    edited = step_of(pasted(source, speedup), checkpoint="Block").train_step.memory.peak_bytes
    remedy = step_of(source, fit=int(1.1 * edited), checkpoint="Block").train_step.fit.remedies[0]
    assert remedy.edits and remedy.needs.tensor_bytes == pytest.approx(edited, rel=0.02)


def test_weights_that_training_reads_are_no_remedy():
    source = source_of(NOT_FUSED["used in training"])
    peak = step_of(source).train_step.memory.peak_bytes
    assert not any(remedy.edits for remedy in step_of(source, fit=int(0.8 * peak)).train_step.fit.remedies)


@pytest.mark.parametrize(("head", "is_advised"), [(38, False), (40, True)])
def test_attention_is_not_fused_where_the_card_would_keep_its_scores(head, is_advised):
    def forward(m, q):
        return (q @ q.mT).softmax(-1) @ q

    speedups = dl_depth.bottleneck(Net(forward), [f"16x48x880x{head}"], hardware="a100").speedups
    assert ("fused_attention" in [speedup.kind for speedup in speedups]) == is_advised


@pytest.mark.parametrize("indexes", [False, True])
def test_inputs_that_become_indices_are_not_rounded_to_fit(indexes):
    def forward(m, x):
        y = m.wide(x)
        return y + m.slots((x[:, 0].abs() % 1 * 288).long()) if indexes else y

    model = Net(forward, wide=nn.Linear(1024, 1024), slots=nn.Embedding(288, 1024))
    remedies = dl_depth.profile(model, "4x1024", fit="15MB").train_step.fit.remedies
    assert any("--dtype bfloat16" in remedy.options for remedy in remedies) != indexes
