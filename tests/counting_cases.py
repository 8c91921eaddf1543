"""Models whose MACs are known by arithmetic."""

import torch
import torch.nn.functional as F
from nets import Net, conv, weight
from torch import nn
from torch.nn.utils import parametrizations, prune, rnn

ATTENTION = 4 * 5 * 16 * 16 + 2 * 5 * 5 * 16  # four projections and two products, on 5 tokens of 16


def pruned():
    return prune.l1_unstructured(nn.Linear(8, 4), "weight", 0.5)


def looped_experts(m, x):
    weights, chosen = m.router(x).softmax(-1).topk(2)
    out = torch.zeros_like(x)
    for number, expert in enumerate(m.experts):
        rows, slot = torch.where(chosen == number)
        out.index_add_(0, rows, expert(x[rows]) * weights[rows, slot, None])
    return out


def mixture():
    experts = nn.ModuleList(nn.Sequential(nn.Linear(8, 16), nn.ReLU(), nn.Linear(16, 8)) for _ in range(4))
    return Net(looped_experts, router=nn.Linear(8, 4), experts=experts)


def deformable():
    from torchvision.ops import DeformConv2d

    return Net(lambda m, x: m.a(x, m.offsets(x)), a=DeformConv2d(4, 6, 3, padding=1, bias=False), offsets=conv(4, 18))


def packed(m, x):
    return m.lstm(rnn.pack_padded_sequence(x, [5, 3], batch_first=True))[1][0]


CASES = {
    "convolution": (lambda: nn.Conv2d(3, 8, 3, 2, 1), "2x3x8x8", 2 * 8 * 4 * 4 * 27),
    "grouped and dilated": (lambda: nn.Conv2d(8, 8, 3, dilation=2, groups=4), "1x8x8x8", 8 * 4 * 4 * 2 * 9),
    "same padding": (lambda: nn.Conv1d(2, 3, 4, padding="same"), "1x2x10", 3 * 10 * 2 * 4),
    "unbatched": (lambda: nn.Conv3d(2, 3, 2), "2x4x4x4", 3 * 27 * 2 * 8),
    "transposed": (lambda: nn.ConvTranspose2d(4, 6, 3, 2), "1x4x5x5", 25 * 4 * 6 * 9),
    "linear on tokens": (lambda: nn.Linear(16, 4), "2x5x16", 10 * 16 * 4),
    "broadcast matmul": (lambda: Net(lambda m, x: m.w @ x, w=weight(3, 4)), "6x4x5", 6 * 3 * 4 * 5),
    "matrix and vector": (lambda: Net(lambda m, x: x @ m.w, w=weight(4)), "6x4", 24),
    "einsum": (lambda: Net(lambda m, x: torch.einsum("bij,jk->bik", x, m.w), w=weight(7, 3)), "2x5x7", 2 * 5 * 7 * 3),
    "einsum over one channel": (
        lambda: Net(lambda m, x: torch.einsum("...c,cd->...d", x, m.w), w=weight(1, 3)),
        "2x5x1",
        30,
    ),
    "baddbmm": (lambda: Net(lambda m, x: torch.baddbmm(x, x, m.w), w=weight(2, 4, 4)), "2x3x4", 2 * 3 * 4 * 4),
    "bilinear": (lambda: Net(lambda m, x: m.a(x, x), a=nn.Bilinear(4, 4, 3, bias=False)), "2x4", 2 * 3 * (16 + 4)),
    "attention module": (
        lambda: Net(lambda m, x: m.a(x, x, x), a=nn.MultiheadAttention(16, 2, batch_first=True)),
        "1x5x16",
        ATTENTION,
    ),
    "encoder layer": (
        lambda: nn.TransformerEncoderLayer(16, 2, 32, batch_first=True),
        "1x5x16",
        ATTENTION + 2 * 5 * 16 * 32,
    ),
    "scripted encoder layer": (
        lambda: torch.jit.script(nn.TransformerEncoderLayer(16, 2, 32, batch_first=True).eval()),
        "1x5x16",
        ATTENTION + 2 * 5 * 16 * 32,
    ),
    "causal grouped-query attention": (
        lambda: Net(
            lambda m, x: F.scaled_dot_product_attention(x, x[:, :2], x[:, :2], is_causal=True, enable_gqa=True)
        ),
        "1x4x6x8",
        4 * 2 * 6 * 6 * 8,
    ),
    "lstm": (lambda: nn.LSTM(4, 8, 2, bidirectional=True), "5x3x4", 15 * 2 * 4 * 8 * (4 + 8 + 16 + 8)),
    "lstm with projection": (lambda: nn.LSTM(4, 8, proj_size=2), "5x1x4", 5 * (4 * 8 * (4 + 2) + 8 * 2)),
    "gru": (lambda: nn.GRU(4, 8), "5x1x4", 5 * 3 * 8 * 12),
    "rnn cell": (lambda: nn.RNNCell(4, 8), "2x4", 2 * 8 * 12),
    "packed sequences": (lambda: Net(packed, lstm=nn.LSTM(4, 8)), "2x5x4", 8 * 4 * 8 * 12),
    "experts in a loop": (mixture, "6x8", 6 * 8 * 4 + 6 * 2 * 2 * 8 * 16),
    "deformable": (deformable, "1x4x5x5", 25 * 4 * 9 * (6 + 18)),
    "pruned": (pruned, "1x8", 32),
    "weight norm": (lambda: parametrizations.weight_norm(nn.Linear(8, 4)), "1x8", 32),
    "lazy": (lambda: nn.Sequential(nn.LazyConv2d(4, 3), nn.Flatten(), nn.LazyLinear(2)), "1x3x4x4", 4 * 4 * 27 + 32),
    "half precision": (lambda: nn.Linear(8, 4).half(), "3x8", 96),
    "compiled": (lambda: torch.compile(nn.Linear(8, 4)), "3x8", 96),
    "traced": (lambda: torch.jit.trace(nn.Linear(8, 4), torch.ones(1, 8)), "3x8", 96),
    "data parallel": (lambda: nn.DataParallel(nn.Linear(8, 4)), "3x8", 96),
    "called twice": (lambda: Net(lambda m, x: m.a(m.a(x)), a=nn.Linear(4, 4)), "1x4", 32),
    "branch on a value": (
        lambda: Net(lambda m, x: m.a(x) if m.a(x).square().sum().item() > 0 else x, a=nn.Linear(4, 4)),
        "1x4",
        32,
    ),
    "torch.cond": (
        lambda: Net(lambda m, x: torch.cond(x.square().sum() > 0, m.a, torch.sin, (x,)), a=nn.Linear(4, 4)),
        "1x4",
        16,
    ),
    "complex": (lambda: Net(lambda m, x: m.a(x.cfloat()), a=nn.Linear(8, 4, dtype=torch.cfloat)), "2x8", 4 * 64),
    "complex convolution": (
        lambda: Net(lambda m, x: m.a(x.cfloat()), a=nn.Conv1d(2, 3, 2, dtype=torch.cfloat)),
        "1x2x5",
        4 * 48,
    ),
    "sparse": (
        lambda: Net(lambda m, x: torch.sparse.mm(m.edges.to(x.device), x), edges=torch.eye(6).to_sparse()),
        "6x4",
        6 * 4,
    ),
    "norms and pools are free": (
        lambda: nn.Sequential(nn.BatchNorm2d(3), nn.GELU(), nn.AvgPool2d(2), nn.Upsample(scale_factor=2)),
        "1x3x4x4",
        0,
    ),
}
