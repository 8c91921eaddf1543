"""Which attention kernel CUDA would run, given the operands, the card and the backends that the model allows."""

import itertools
import warnings
from contextlib import contextmanager, nullcontext

import mock_card
import pytest
import torch
import torch.nn.functional as F
from differential import as_if_large
from nets import Net
from torch import nn
from torch.nn.attention import SDPBackend, sdpa_kernel

import dl_depth
from dl_depth.engine.capture.attention import describe_attention
from dl_depth.engine.operators.invocation import Invocation
from dl_depth.engine.operators.registry import operator_of
from dl_depth.features.hardware.attention import is_fused

FLASH, EFFICIENT, MATH, CUDNN = mock_card.BACKENDS
BATCH, HEADS, TOKENS, HEAD = 2, 2, 256, 8
WIDTH = HEADS * HEAD
SCORES = BATCH * HEADS * TOKENS**2 * 4  # bytes, in float32
MACS = BATCH * TOKENS * WIDTH * 3 * WIDTH + 2 * BATCH * HEADS * TOKENS**2 * HEAD
SWITCHES = ("flash", "mem_efficient", "math", "cudnn")


def attending(block=nullcontext, mask=lambda x: None, change=lambda factor: factor):
    def forward(model, x):
        factors = model.qkv(x).unflatten(-1, (3, HEADS, HEAD)).permute(2, 0, 3, 1, 4)
        with block():
            return F.scaled_dot_product_attention(*map(change, factors), mask(x))

    return Net(forward, qkv=nn.Linear(WIDTH, 3 * WIDTH))


def keeps_scores(model, card="h100", **options):
    """Returns whether a step keeps the scores, once it has checked that inference makes them just then."""
    report = dl_depth.profile(model, (BATCH, TOKENS, WIDTH), train_step=True, hardware=card, **options)
    is_kept = report.train_step.memory.peak_bytes > SCORES
    assert report.macs.total == MACS
    assert bool(report.train_step.unfused_attention) == is_kept
    assert (report.roofline.needs.workspace_bytes > SCORES) == is_kept
    return is_kept


def switches():
    return [getattr(torch.backends.cuda, f"{name}_sdp_enabled")() for name in SWITCHES]


@pytest.mark.skipif(not mock_card.CAN_RUN, reason="needs a C compiler, and a CUDA build of torch without a GPU")
@pytest.mark.parametrize("capabilities", [(9.0, 10.0), (6.0, 7.0, 7.5, 8.0, 8.6, 8.9, 12.0)])
def test_the_rule_is_torchs_on_a_mock_card(tmp_path, capabilities):
    differing, fused = mock_card.disagreements(tmp_path, capabilities, count=4000)
    assert differing == []
    assert 500 < fused < 3500


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
@pytest.mark.parametrize("dtype", [torch.float64, torch.float32, torch.float16, torch.bfloat16])
@pytest.mark.parametrize("head", [6, 12, 16, 264])
@pytest.mark.parametrize("heads", [2, 4])
@pytest.mark.parametrize("has_mask", [False, True])
def test_the_rule_is_torchs_on_a_real_card(dtype, head, heads, has_mask):
    query, key = (torch.ones(1, count, 16, head, dtype=dtype, device="cuda") for count in (4, heads))
    args, kwargs = (query, key, key, query.new_zeros(16, 16) if has_mask else None), {"enable_gqa": True}
    expected = SDPBackend(torch._fused_sdp_choice(*args, **kwargs)) != MATH
    call = describe_attention(
        Invocation(operator_of(torch.ops.aten.scaled_dot_product_attention.default), args, kwargs)
    )
    assert is_fused(call, float("{}.{}".format(*torch.cuda.get_device_capability()))) == expected


@pytest.mark.parametrize("dtype", [torch.bool, torch.float32])
def test_a_mask_whose_last_stride_is_not_1_keeps_the_scores(dtype):
    assert not keeps_scores(attending(mask=lambda x: torch.ones(TOKENS, TOKENS, dtype=dtype).mT.contiguous()))
    assert keeps_scores(attending(mask=lambda x: torch.ones(TOKENS, TOKENS, dtype=dtype).mT))


def test_so_does_such_a_query():
    assert keeps_scores(attending(change=lambda factor: factor.mT.contiguous().mT))


def test_three_axes_are_fused_where_torch_fuses_them():
    factor = torch.ones(2, 4, 8)
    is_expected = SDPBackend(torch._fused_sdp_choice(factor, factor, factor)) == MATH
    assert keeps_scores(attending(change=lambda factor: factor.flatten(0, 1))) == is_expected


@pytest.mark.parametrize("enabled", [*itertools.product([False, True], repeat=4)], ids=str)
def test_every_choice_of_backends_profiles(enabled):
    """In 16 bits an A100 has all three fused kernels, and tries cuDNN's only after the math kernel."""
    flash, efficient, math, cudnn = enabled
    model = attending(lambda: sdpa_kernel(list(itertools.compress(mock_card.BACKENDS, enabled))))
    assert keeps_scores(model, "a100", dtype="bfloat16") == (not (flash or efficient or (cudnn and not math)))
    assert all(switches())


def test_the_models_order_of_backends_decides():
    assert keeps_scores(attending(lambda: sdpa_kernel([MATH, EFFICIENT], set_priority=True)))
    assert not keeps_scores(attending(lambda: sdpa_kernel([MATH, EFFICIENT])))


def test_flash_attention_alone_needs_16_bits():
    model = attending(lambda: sdpa_kernel(FLASH))
    assert keeps_scores(model)
    assert not keeps_scores(model, amp="bfloat16")


def test_the_deprecated_block_profiles():
    @contextmanager
    def efficient_only():
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            with torch.backends.cuda.sdp_kernel(False, False, True, False):
                yield

    assert not keeps_scores(attending(efficient_only))


def test_the_model_reads_back_what_it_set():
    seen = []

    @contextmanager
    def nested():
        with sdpa_kernel(EFFICIENT):
            with sdpa_kernel(MATH):
                seen.append(switches())
            seen.append(switches())
            yield

    dl_depth.profile(attending(nested), (BATCH, TOKENS, WIDTH))
    assert seen[:2] == [[False, False, True, False], [False, True, False, False]]


def test_the_callers_own_block_counts_and_is_left_as_it_was():
    with sdpa_kernel(EFFICIENT):
        assert not keeps_scores(attending())
        assert switches() == [False, True, False, False]


@pytest.mark.parametrize("route", [nullcontext, as_if_large])
def test_results_lie_in_memory_as_the_allowed_kernel_leaves_them(route):
    """By position for a fused kernel, so that joining the heads is a view; by head for the math kernel."""
    strides = {}

    def forward(model, x):
        factor = model.layer(x).unflatten(-1, (HEADS, HEAD)).transpose(1, 2)
        for backend in (EFFICIENT, MATH, CUDNN):
            with sdpa_kernel(backend):
                result = F.scaled_dot_product_attention(factor, factor, factor)
                strides[backend] = result.stride(1)
                assert result.isfinite().all()
        return result

    with route():
        dl_depth.profile(Net(forward, layer=nn.Linear(WIDTH, WIDTH)), (BATCH, TOKENS, WIDTH))
    assert strides == {EFFICIENT: HEAD, MATH: TOKENS * HEAD, CUDNN: HEAD}


@pytest.mark.parametrize(
    "command",
    [
        ["profile", "--train-step", "--checkpoint", "layers.*"],
        ["profile", "--train-step", "--device", "cpu"],
        ["profile", "--latency"],
        ["gradients"],
        ["shapecheck"],
    ],
    ids=" ".join,
)
def test_switches_that_are_set_on_import_stop_no_command(cli, write, command):
    write(
        "net.py",
        """
        import torch
        from torch import nn

        torch.backends.cuda.enable_flash_sdp(False)
        torch.backends.cuda.enable_math_sdp(False)

        def build():
            return nn.TransformerEncoder(nn.TransformerEncoderLayer(16, 2, 16, batch_first=True), 1)
        """,
    )
    assert cli(command[0], "net.py:build", "-i", "2x8x16", *command[1:]).code == 0
    assert all(switches())
