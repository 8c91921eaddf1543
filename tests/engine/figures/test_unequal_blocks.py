"""Blocks of one stack that differ in cost, as windowed and global attention do, are never shown as equal."""

import torch.nn.functional as F
from torch import nn

import dl_depth
from dl_depth.features.profile.diagram.folding import diagram_of

WIDTH, TOKENS, WINDOW = 16, 256, 16


class Attention(nn.Module):
    def __init__(self, window):
        super().__init__()
        self.qkv, self.window = nn.Linear(WIDTH, 3 * WIDTH), window

    def forward(self, x):
        query, key, value = self.qkv(x).reshape(-1, self.window, 3, WIDTH).unbind(2)
        return (F.softmax(query @ key.mT, -1) @ value).reshape(x.shape)


class Block(nn.Module):
    def __init__(self, window):
        super().__init__()
        self.attn, self.mlp = Attention(window), nn.Linear(WIDTH, WIDTH)

    def forward(self, x):
        x = x + self.attn(x)
        return x + self.mlp(x)


def encoder():
    model = nn.Sequential()
    model.blocks = nn.Sequential(*(Block(TOKENS if index % 4 == 3 else WINDOW) for index in range(12)))
    return model


def attention_macs(window):
    return TOKENS * (3 * WIDTH * WIDTH + 2 * window * WIDTH)


def test_global_attention_has_a_row_of_its_own():
    found = dl_depth.bottleneck(encoder(), [f"1x{TOKENS}x{WIDTH}"])
    assert [(role.name, role.macs) for role in found.by_role] == [
        ("blocks.3,7,11.attn x3", 3 * attention_macs(TOKENS)),
        ("blocks.0-2,4-6,8-10.attn x9", 9 * attention_macs(WINDOW)),
        ("blocks.*.mlp x12", 12 * TOKENS * WIDTH * WIDTH),
    ]


def test_times_are_folded_only_where_the_work_is_equal():
    found = dl_depth.bottleneck(encoder(), [f"1x{TOKENS}x{WIDTH}"], hardware="t4")
    for rows in (found.by_forecast, found.roofline.layers):
        groups = found.by_repeats(rows)
        assert {"blocks.3,7,11.attn:softmax x3", "blocks.*.attn.qkv x12"} <= groups.keys()
        assert sum(map(len, groups.values())) == len(rows)


def test_a_diagram_does_not_draw_them_as_one():
    report = dl_depth.profile(encoder(), [f"1x{TOKENS}x{WIDTH}"])
    for depth in (2, None):
        assert [frame.times for frame in diagram_of(report, depth).frames if frame.times > 1] == [3]  # of four blocks
