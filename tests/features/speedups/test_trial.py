"""Code to paste is shown only if that very text has run as the user's own lines do."""

import ast
from pathlib import Path

import pytest
from test_fused_attention import NOT_FUSED, advice, source_of

import dl_depth
from dl_depth.features.speedups.attention import changes

BODY = """
    s = q @ k.mT / 3
    if mask is not None:
        s = s.masked_fill(mask == 0, -1e9)
    p = self.drop(s.softmax(-1))
    y = p @ v"""
RIGHT = (
    "y = F.scaled_dot_product_attention(q, k, v, scale=1 / 3, dropout_p=self.drop.p * self.training, "
    "attn_mask=None if mask is None else torch.atleast_2d(mask != 0))"
)
INPUTS = ["512x64x16"]


def found_with(code, monkeypatch):
    """Returns what `bottleneck` finds if this is the code that it words."""
    word = changes.wording_of
    monkeypatch.setattr(changes, "wording_of", lambda *args, **kwargs: word(*args, **kwargs)._replace(code=code))
    Path("net.py").write_text(source_of(BODY))
    found = dl_depth.bottleneck("net.py:Net", INPUTS)
    assert Path("net.py").read_text() == source_of(BODY)
    return found


def test_right_code_passes(monkeypatch):
    found = found_with(RIGHT, monkeypatch)
    assert [speedup.kind for speedup in found.speedups] == ["fused_attention"] and not found.withheld_speedups


@pytest.mark.parametrize(
    ("right", "wrong", "reason"),
    [
        ("F.", "functional.", "the model fails"),
        ("1 / 3", "1 / 4", "gives other outputs"),
        (" * self.training", "", "gives other outputs"),
        ("self.drop.p", "0.0", "gives other outputs in training"),
        ("(q, k,", "(q.detach(), k,", "gives other gradients"),
        ("(q, k,", "(q, k + (self.heat - self.heat),", "sends gradients to other weights"),
        ("(q, k,", "(q, k * (B != 3),", "gives other outputs"),
        ("(q, k,", "(q.float(), k,", "fails in 16 bits"),
        ("mask != 0", "mask == 0", "gives other outputs with another `mask`"),
        ("torch.atleast_2d", "", "fails with another `mask`"),
        ("y = ", "self.extra = None\ny = ", "returns or stores other things"),
    ],
)
def test_wrong_code_is_withheld(right, wrong, reason, monkeypatch):
    found = found_with(RIGHT.replace(right, wrong), monkeypatch)
    (withheld,) = found.withheld_speedups
    assert reason in withheld.reason and not found.speedups
    assert "scaled_dot_product" not in repr(found) and "No code for" in repr(found)


@pytest.mark.parametrize(
    ("name", "reason"),
    [
        ("returned", "returned"),
        ("capped", "`tanh`"),
        ("over the queries", "keys"),
        ("without a softmax", None),
    ],
)
def test_attention_without_advice_says_why(name, reason):
    Path("net.py").write_text(source_of(NOT_FUSED[name]))
    withheld = dl_depth.bottleneck("net.py:Net", INPUTS).withheld_speedups
    assert [reason in each.reason for each in withheld] == ([True] if reason else [])


def test_the_fused_branch_does_not_name_the_weights():
    body = "p = (q @ k.mT).softmax(-1)\nself.kept = p.detach() if mask is not None else None\ny = p @ v"
    (speedup,) = advice(source_of(body))
    assert ast.unparse(ast.parse(speedup.change).body[0].body[0]) == "self.kept = None"


def test_a_function_with_huge_inputs_is_run_on_small_ones():
    source = source_of("y = (q @ k.mT).softmax(-1) @ v")
    (speedup,) = advice(source, inputs=["64x16384x16"])
    assert not any("too large" in note for note in speedup.notes)
