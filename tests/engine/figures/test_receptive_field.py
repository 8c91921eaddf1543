"""Receptive fields, against published figures and against the pixels that gradients really reach."""

import itertools
import math
import pkgutil

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given, settings
from hypothesis import strategies as st
from nets import Net, conv, mystery
from torch import nn

import dl_depth


@pytest.mark.parametrize(("name", "size"), [("alexnet", 195), ("vgg16", 212)])
def test_the_table_of_araujo_et_al(name, size):
    field = dl_depth.profile(name).receptive_field
    assert (field.size, field.stride) == ([size, size], [32, 32])


def test_a_map_of_tokens_is_a_feature_map():
    field = dl_depth.profile("vit_b_16").receptive_field
    assert (field.size, field.stride, field.global_context) == ([16, 16], [16, 16], True)


# Generated networks are functions of a map with two channels. Their weights are such that no gradient cancels.


def convolved(x, kernel=1, stride=1, padding=0, dilation=1, channels=2):
    rank = x.dim() - 2
    weight = x.new_ones(channels, x.shape[1], *[kernel] * rank)
    return (F.conv1d, F.conv2d)[rank - 1](x, weight, None, stride, padding, dilation)


def transposed(x, kernel, stride, padding, dilation):
    rank = x.dim() - 2
    weight = x.new_ones(2, 2, *[kernel] * rank)
    return (F.conv_transpose1d, F.conv_transpose2d)[rank - 1](x, weight, None, stride, padding, dilation=dilation)


def pooled(x, kernel, stride):
    return (F.avg_pool1d, F.avg_pool2d)[x.dim() - 3](x, kernel, stride)


def interpolated(x, mode, scale):
    linear = ("linear", "bilinear")[x.dim() - 3]
    return F.interpolate(x, scale_factor=scale, mode=linear if mode == "linear" else mode)


def shuffled(x):
    if x.dim() == 4:
        return F.pixel_shuffle(convolved(x, channels=8), 2)
    return convolved(x, channels=4).unflatten(1, (2, 2)).transpose(2, 3).flatten(2)


def focused(x):
    x = x[..., : x.shape[-1] // 2 * 2]
    return convolved(torch.cat([x[..., ::2], x[..., 1::2]], 1))


def written(x, by):
    out = torch.zeros_like(x)
    out[..., by:] = x[..., :-by]
    return out


def overwritten(x, by):
    out = x.clone()
    out[..., :-by] = x[..., by:]
    return out


def half_written(x, by):
    out = x.clone()
    out[:, :1, ..., :by] = x[:, :1, ..., -by:]
    out[:, :1, ..., by:] = x[:, :1, ..., :-by]
    return convolved(out)


def written_through(x, view):
    out = torch.zeros_like(x)
    view(out)[..., 1:] = view(x)[..., :-1]
    return x + out


def written_by_channel(x):
    out = torch.zeros_like(x)
    out[:, 0, 1:], out[:, 1, :, 2:] = x[:, 0, :-1], x[:, 1, :, :-2]
    return x + convolved(out)


def written_by_column(x):
    out = torch.zeros_like(x)
    for at in range(x.shape[-1]):
        out[0, ..., at : at + 1] = x[0, ..., at : at + 1].relu()
    return out


def added_to_one_channel(x):
    out = x.clone()
    out[:, 0][..., 2:] += x[:, 0][..., :-2]
    return out


def written_in_turns(x):
    out = x.new_zeros(*x.shape[:-1], 2 * x.shape[-1])
    out[..., ::2], out[..., 1::2] = x, x.relu()
    return out


def added_in_place(x, by):
    out = x.clone()
    out[..., by:] += x[..., :-by]
    return out


SHIFTS = {
    "roll": lambda x, by: x.roll(by, -1),
    "roll back": lambda x, by: x.roll(-by, 2),
    "roll the long way": lambda x, by: x.roll(x.shape[-1] - by, -1),
    "slice and pad": lambda x, by: F.pad(x[..., by:], (0, by)),
    "pad and narrow": lambda x, by: F.pad(x, (by, by)).narrow(-1, 0, x.shape[-1]),
    "negative pad": lambda x, by: F.pad(x, (by, -by)),
    "cat zeros": lambda x, by: torch.cat([torch.zeros_like(x[..., :by]), x[..., :-by]], -1),
    "cat the border": lambda x, by: torch.cat([x[..., :by], x[..., :-by]], -1),
    "split and cat": lambda x, by: torch.cat(x.split([by, x.shape[-1] - by], -1)[::-1], -1),
    "difference": lambda x, by: F.pad(x[..., by:] - x[..., :-by] / torch.pi, (by, 0)),
    "unfold": lambda x, by: F.pad(x, (by, 0)).unfold(-1, by + 1, 1).sum(-1),
    "between flips": lambda x, by: x.flip(-1).roll(by, -1).flip(-1),
    "written": written,
    "overwritten": overwritten,
    "half written": half_written,
    "added in place": added_in_place,
}


def matrix(x, rows, columns):
    return x.new_ones(rows, columns)


def through_a_hidden_layer(x):
    tokens = x.flatten(2)
    return (tokens @ matrix(x, tokens.shape[-1], 5) @ matrix(x, 5, tokens.shape[-1])).view(x.shape)


def scanned(x):
    states = [0]
    for step in x.unbind(-1):
        states.append(states[-1] / 2 + step)
    return torch.stack(states[1:], -1)


def scanned_by_slices(x):
    states = [0]
    for step in x.split(1, -1):
        states.append(states[-1] / 2 + step)
    return torch.cat(states[1:], -1)


def scattered(x):
    out = torch.zeros_like(x)
    out[..., torch.arange(x.shape[-1]).flip(0)] = x
    return out


MIXERS = {
    "fourier": lambda x: torch.fft.irfft(torch.fft.rfft(x) ** 2, x.shape[-1]),
    "complex fourier": lambda x: torch.fft.fft(x).real,
    "running sum": lambda x: x.cumsum(2),
    "sort": lambda x: x.sort().values,
    "softmax": lambda x: x.softmax(-1),
    "softmax spelled out": lambda x: x.exp() / x.exp().sum(-1, keepdim=True),
    "matrix": lambda x: x @ matrix(x, x.shape[-1], x.shape[-1]),
    "matrix on the left": lambda x: (matrix(x, x.shape[-1], x.shape[-1]) @ x.mT).mT,
    "hidden layer": through_a_hidden_layer,
    "flip": lambda x: x + x.flip(-1),
    "gather": lambda x: x[..., torch.arange(x.shape[-1]).flip(0)],
    "scatter": scattered,
    "unknown": lambda x: mystery(x, matrix(x, x.shape[-1], x.shape[-1])),
    "gate": lambda x: x * x.mean(-1, keepdim=True).sigmoid(),
    "added mean": lambda x: x + x.sum(2, keepdim=True) / 7,
    "first position": lambda x: x - x[..., :1],
    "loop": scanned,
    "loop over slices": scanned_by_slices,
}


def step(function, *arguments):
    return st.tuples(st.just(function), *arguments)


def chain(x, steps):
    for function, *arguments in steps:
        x = function(x, *arguments)
    return x


def shift(x, name, by):
    return SHIFTS[name](x, by)


def same_size(x, reach, dilation):
    return convolved(x, 2 * reach + 1, 1, reach * dilation, dilation)


def down_and_up(x, mode):
    return interpolated(convolved(x, 3, 2, 1), mode, 2)[(..., *map(slice, x.shape[2:]))]


def branched(x, left, right, is_summed):
    left, right = chain(x, left), chain(x, right)
    return left + right if is_summed else convolved(torch.cat([left, right], 1))


ONE_OR_TWO = st.integers(1, 2)
MODES = st.sampled_from(["nearest", "nearest-exact", "linear"])
KEEPING_SIZE = st.one_of(
    step(shift, st.sampled_from(list(SHIFTS)), ONE_OR_TWO),
    step(same_size, st.integers(0, 1), ONE_OR_TWO),
    step(down_and_up, MODES),
)
BRANCH = st.lists(KEEPING_SIZE, max_size=2)
STEPS = st.one_of(
    step(branched, BRANCH, BRANCH, st.booleans()),
    step(convolved, st.integers(1, 4), ONE_OR_TWO, st.integers(0, 2), ONE_OR_TWO),
    step(transposed, st.integers(2, 4), ONE_OR_TWO, st.integers(0, 1), ONE_OR_TWO),
    step(pooled, st.integers(1, 3), ONE_OR_TWO),
    step(interpolated, MODES, st.just(2)),
    step(torch.repeat_interleave, st.just(2), st.just(-1)),
    step(shuffled),
    step(focused),
    KEEPING_SIZE,
)


def widest_spans(function, shape, reach=4, draw=torch.ones):
    """Along each axis, the most pixels that the gradient of a position near the middle spans."""
    x = draw(shape, dtype=torch.float64, requires_grad=True)
    out = function(x)
    sizes = []
    for dim in range(2, x.dim()):
        lines = out.movedim(dim, 0)
        spans = []
        for at in range(len(lines))[max(len(lines) // 2 - reach, 0) :][: 2 * reach]:
            (gradient,) = torch.autograd.grad(lines[at].sum(), x, retain_graph=True)
            reached = gradient.movedim(dim, 0).flatten(1).any(1).nonzero()
            spans.append(int(reached.max() - reached.min()) + 1 if len(reached) else 0)
        sizes.append(max(spans))
    return sizes


def field_of(function, shape, **parts):
    model = Net(lambda m, x: function(x, *parts.values()), **parts)
    return dl_depth.profile(model, ["x".join(map(str, shape))]).receptive_field


@settings(max_examples=60)
@given(
    shape=st.sampled_from([(1, 2, 256), (1, 2, 96, 128)]),
    steps=st.lists(STEPS, min_size=1, max_size=3),
    mixer=st.none() | st.sampled_from(list(MIXERS)),
    place=st.integers(0, 3),
)
def test_the_window_is_the_widest_span_that_a_gradient_reaches(shape, steps, mixer, place):
    """A mixer widens nothing, so the window is that of the same network without it."""
    mixing = [(MIXERS[mixer],)] if mixer else []
    field = field_of(lambda x: convolved(chain(x, steps[:place] + mixing + steps[place:])), shape)
    assert field.size == widest_spans(lambda x: convolved(chain(x, steps)), shape)
    assert field.global_context == bool(mixer)


@given(st.lists(st.tuples(st.integers(1, 4), ONE_OR_TWO, st.just(0), ONE_OR_TWO), min_size=1, max_size=4))
def test_the_stride_is_how_far_a_gradient_moves_between_positions(layers):
    steps = [(convolved, *layer) for layer in layers]
    x = torch.ones(1, 2, 200, requires_grad=True)
    (gradient,) = torch.autograd.grad(chain(x, steps)[0, 0, 1], x)
    assert field_of(lambda x: chain(x, steps), x.shape).stride == [int(gradient[0, 0].nonzero().min())]


@pytest.mark.parametrize("name", SHIFTS)
def test_a_shift_widens_the_window_where_it_meets_the_unshifted_map(name):
    def network(x):
        return convolved(x + shift(convolved(x), name, 2), 3)

    field = field_of(network, (1, 2, 24, 24))
    assert (field.size, field.global_context) == (widest_spans(network, (1, 2, 24, 24)), False)


def in_windows(x, function):
    windows = x.view(2, 4, 6, 4, 6).permute(1, 3, 0, 2, 4).reshape(16, 2, 6, 6)
    return function(windows).view(4, 4, 2, 6, 6).permute(2, 0, 3, 1, 4).reshape(x.shape)


def in_shifted_windows(x):
    return x + in_windows(x.roll((-3, -3), (2, 3)), torch.relu).roll((3, 3), (2, 3))


def dilated_by_the_batch(x):
    phases = x.view(2, 12, 2, 12, 2).permute(2, 4, 0, 1, 3).reshape(4, 2, 12, 12)
    return same_size(phases, 1, 1).view(2, 2, 2, 12, 12).permute(2, 3, 0, 4, 1).reshape(x.shape)


LOCAL = {
    "shifted windows": in_shifted_windows,
    "a matrix inside windows": lambda x: x + in_windows(x, lambda part: part @ matrix(x, 6, 6)),
    "written through a transpose": lambda x: written_through(x, lambda whole: whole.mT),
    "written through a reshape": lambda x: written_through(x, lambda whole: whole.view(2, 24, 24)),
    "written with channels last": lambda x: written_through(
        x.contiguous(memory_format=torch.channels_last), lambda whole: whole
    ),
    "written by channel": written_by_channel,
    "written in turns": written_in_turns,
    "written by column": written_by_column,
    "added to one channel": added_to_one_channel,
    "space to batch": dilated_by_the_batch,
    "space to depth": lambda x: torch.cat([x[..., i::2, j::2] for i in (0, 1) for j in (0, 1)], 1),
    "pixel unshuffle": lambda x: F.pixel_unshuffle(x, 2),
    "wavelet": lambda x: x.unflatten(3, (-1, 2))[..., 0] + x.unflatten(3, (-1, 2))[..., 1],
    "chunks": lambda x: x + torch.cat([part.relu() for part in x.chunk(3, -1)], -1),
    "diff": lambda x: x.diff(dim=2),
    "flipped and back": lambda x: x + convolved(F.pad(x.flip(-1), (2, 0, 1, 1)), 3).flip(-1),
    "turned and back": lambda x: x + same_size(x.rot90(1, (2, 3)).roll(1, 2), 1, 1).rot90(-1, (2, 3)),
    "unfold and fold": lambda x: F.fold(matrix(x, 18, 18) @ F.unfold(x, 3, padding=1), 24, 3, padding=1),
    "expanded": lambda x: x[..., None].expand(-1, -1, -1, -1, 2).flatten(3),
    "aligned corners": lambda x: F.interpolate(x, scale_factor=2, mode="bilinear", align_corners=True),
    "antialiased": lambda x: F.interpolate(x, scale_factor=0.5, mode="bilinear", antialias=True),
    "softmax over channels": lambda x: x + x.softmax(1).cumsum(1) * x.flip(1),
}


@pytest.mark.parametrize("name", LOCAL)
def test_other_local_operators_agree_with_gradients(name):
    def network(x):
        return same_size(LOCAL[name](convolved(x)), 1, 1)

    field = field_of(network, (1, 2, 24, 24))
    assert (field.size, field.global_context) == (widest_spans(network, (1, 2, 24, 24), reach=9), False)


ATTENTIONS = {
    "fused": F.scaled_dot_product_attention,
    "products": lambda q, k, v: (q @ k.mT).softmax(-1) @ v,
    "einsum": lambda q, k, v: torch.einsum("bhij,bhjc->bhic", torch.einsum("bhic,bhjc->bhij", q, k).softmax(-1), v),
    "keys first": lambda q, k, v: (v.mT @ (k @ q.mT).softmax(-2)).mT,
    "element-wise": lambda q, k, v: (
        (q[..., None, :] * k[:, :, None]).sum(-1).softmax(-1)[..., None] * v[:, :, None]
    ).sum(-2),
    "linear": lambda q, k, v: q @ (k.mT @ v),
    "over channels": lambda q, k, v: ((q.mT @ k).softmax(-1) @ v.mT).mT,
}


def projected(x):
    """Queries, keys and values, each with two heads of two channels, and small so that no softmax saturates."""
    weight = torch.linspace(0.1, 1, 12 * x.shape[1], dtype=x.dtype).view(12, -1, 1, 1)
    return F.conv2d(x / (1 + x.abs()), weight).chunk(3, 1)


def as_heads(tokens):
    return tokens.unflatten(-1, (2, 2)).transpose(1, 2)


def in_blocks(x, name, height, width, shift, halo):
    """As Swin does, or with a halo of keys around each block of queries, as HaloNet does."""
    padded = F.pad(x, (0, -x.shape[3] % width, 0, -x.shape[2] % height)).roll((-shift, -shift), (2, 3))
    rows, columns = padded.shape[2] // height, padded.shape[3] // width

    def tokens(part, halo):
        if halo:
            part = F.pad(part, [halo] * 4).unfold(2, height + 2 * halo, height).unfold(3, width + 2 * halo, width)
        else:
            part = part.view(-1, 4, rows, height, columns, width).transpose(3, 4)
        return as_heads(part.permute(0, 2, 3, 4, 5, 1).flatten(0, 2).flatten(1, 2))

    q, k, v = projected(padded)
    halo *= name != "over channels"
    out = ATTENTIONS[name](tokens(q, 0), tokens(k, halo), tokens(v, halo)).transpose(1, 2)
    out = out.reshape(-1, rows, columns, height, width, 4).permute(0, 5, 1, 3, 2, 4).flatten(4).flatten(2, 3)
    return x + convolved(out.roll((shift, shift), (2, 3))[..., : x.shape[2], : x.shape[3]])


def among_neighbours(x, name, reach, dilation):
    q, *others = projected(x)
    taps = 2 * reach + 1
    k, v = (F.unfold(part, taps, dilation, reach * dilation).view(len(x), 4, taps**2, -1) for part in others)
    q, k, v = (as_heads(part.permute(0, 3, 2, 1).flatten(0, 1)) for part in (q.flatten(2)[:, :, None], k, v))
    out = ATTENTIONS["fused" if name == "over channels" else name](q, k, v)
    return x + convolved(out.reshape(len(x), *x.shape[2:], 4).permute(0, 3, 1, 2))


MASKS = {  # given the coordinates of queries and keys along one axis, and its size
    "a band": lambda i, j, size, reach: (i - j).abs() <= reach,
    "the recent past": lambda i, j, size, reach: (j <= i) & (j >= i - reach),
    "blocks": lambda i, j, size, reach: i // (reach + 1) == j // (reach + 1),
    "dilated": lambda i, j, size, reach: ((i - j).abs() <= 2 * reach) & ((i - j) % 2 == 0),
    "full at the borders": lambda i, j, size, reach: (i.clamp(reach, size - 1 - reach) - j).abs() <= reach,
}
MASKED = {
    "fused": F.scaled_dot_product_attention,
    "filled": lambda q, k, v, allowed: (q @ k.mT).masked_fill(~allowed, -math.inf).softmax(-1) @ v,
    "added": lambda q, k, v, allowed: (q @ k.mT / 2 + torch.where(allowed, 0.0, -math.inf)).softmax(-1) @ v,
}


def under_a_mask(x, spelling, name, reach):
    """Attention among all the tokens, of which the mask leaves each a window."""
    grid = torch.meshgrid(*map(torch.arange, x.shape[2:]), indexing="ij")
    down, across = (
        MASKS[name](at.reshape(-1, 1), at.flatten(), size, reach) for at, size in zip(grid, x.shape[2:], strict=True)
    )
    q, k, v = (as_heads(part.flatten(2).mT) for part in projected(x))
    out = MASKED[spelling](q, k, v, down & across)
    return x + convolved(out.mT.reshape(len(x), 4, *x.shape[2:]))


SPELLINGS, SIDES = st.sampled_from(list(ATTENTIONS)), st.integers(2, 4)
ATTENDING = st.one_of(
    step(in_blocks, SPELLINGS, SIDES, SIDES, st.integers(0, 2), st.integers(0, 1)),
    step(among_neighbours, SPELLINGS, st.just(1), ONE_OR_TWO),
)


@settings(max_examples=40)
@given(
    batch=ONE_OR_TWO,
    first=ATTENDING,
    rest=st.lists(ATTENDING | step(same_size, st.just(1), st.just(1)), max_size=2),
    stride=ONE_OR_TWO,
)
def test_attention_within_windows_sees_what_its_gradient_reaches(batch, first, rest, stride):
    def network(x):
        return convolved(chain(convolved(x, stride, stride), [first, *rest]))

    torch.manual_seed(0)
    shape, period = (batch, 2, 40 * stride, 43 * stride), math.lcm(2, 3, 4)
    field = field_of(network, shape)
    assert (field.size, field.global_context) == (widest_spans(network, shape, period // 2, torch.randn), False)


@settings(max_examples=25)
@given(
    shape=st.sampled_from([(1, 2, 22, 24), (2, 2, 40, 1)]),
    steps=st.lists(
        step(under_a_mask, st.sampled_from(list(MASKED)), st.sampled_from(list(MASKS)), ONE_OR_TWO),
        min_size=1,
        max_size=2,
    ),
)
def test_attention_under_a_mask_sees_what_its_gradient_reaches(shape, steps):
    def network(x):
        return convolved(chain(convolved(x), steps))

    torch.manual_seed(0)
    field, spans = field_of(network, shape), widest_spans(network, shape, 3, torch.randn)
    assert (field.size, field.global_context) == (spans, False)


@pytest.mark.parametrize(("window", "field"), [(4, ([2 * 3 + 1], False)), (16, (None, True))])
def test_a_sliding_window_over_tokens(window, field):
    from transformers import MistralConfig, MistralModel

    sizes = {"hidden_size": 8, "intermediate_size": 8, "num_attention_heads": 2, "num_key_value_heads": 1}
    model = MistralModel(MistralConfig(**sizes, vocab_size=9, num_hidden_layers=2, sliding_window=window))
    found = dl_depth.profile(model, ["1x16:int64"]).receptive_field
    assert (found.size, found.global_context) == field


@pytest.mark.parametrize("name", ATTENTIONS)
@pytest.mark.parametrize("groups", [1, 4], ids=["the whole map", "a grid across it"])
def test_attention_across_the_map_widens_nothing(name, groups):
    def network(x):
        x = same_size(x, 1, 1)
        tokens = (part.view(4, -1, groups).permute(2, 1, 0) for part in projected(x))
        out = ATTENTIONS[name](*map(as_heads, tokens)).permute(1, 3, 2, 0)
        return same_size(x + convolved(out.reshape(1, 4, 8, 8)), 1, 1)

    field = field_of(network, (1, 2, 8, 8))
    assert (field.size, field.global_context) == ([5, 5], True)


def test_swin_has_the_field_of_its_gradients():
    from torchvision.models.swin_transformer import PatchMerging, SwinTransformerBlock

    torch.manual_seed(0)
    first, second = ([SwinTransformerBlock(width, 2, [3, 3], [by, by]) for by in (0, 1)] for width in (4, 8))
    body = nn.Sequential(*first, PatchMerging(4), *second).double()

    def network(x, body=body):
        return body(x.permute(0, 2, 3, 1)).permute(0, 3, 1, 2)[:, :1]

    field = field_of(network, (1, 4, 50, 50), body=body)
    assert (field.size, field.stride) == (widest_spans(network, (1, 4, 50, 50), draw=torch.randn), [2, 2])
    assert not field.global_context


@pytest.mark.parametrize(
    ("layer", "size"), [("halo_attn.HaloAttn", 16 * (3 + 2 * 3) + 1), ("bottleneck_attn.BottleneckAttn", 1)]
)
def test_relative_positions_widen_nothing(layer, size):
    body = pkgutil.resolve_name(f"timm.layers.{layer}")(32, feat_size=(8, 8), **{"block_size": 4} if size > 1 else {})
    field = dl_depth.profile(nn.Sequential(conv(2, 32, 1, 16), body, conv(32, 2, 1)), ["1x2x128x128"]).receptive_field
    assert (field.size, field.global_context) == ([size, size], size == 1)


def recurred(x):
    rows = x.permute(0, 2, 3, 1).flatten(0, 1)
    return torch.rnn_tanh(rows, x.new_zeros(1, 12, 2), [matrix(x, 2, 2)] * 2, False, 1, 0.0, False, False, True)[0]


def few_frequencies(x):
    spectrum = torch.fft.rfft2(x)
    kept = torch.zeros_like(spectrum)
    kept[..., :3, :3] = spectrum[..., :3, :3] * 2
    kept[..., -3:, :3] = spectrum[..., -3:, :3] * 2
    return x + torch.fft.irfft2(kept, x.shape[2:])


MIXERS_OF_IMAGES = MIXERS | {
    "transpose": lambda x: x + x.mT,
    "grid sample": lambda x: F.grid_sample(x, x.permute(0, 2, 3, 1).tanh(), align_corners=False),
    "recurrence": lambda x: recurred(x).permute(2, 0, 1)[None],
    "few frequencies": few_frequencies,
    "squeeze and excite": lambda x: x * convolved(F.adaptive_avg_pool2d(x, 1)),
}


@pytest.mark.parametrize("name", MIXERS_OF_IMAGES)
@pytest.mark.parametrize(("before", "after", "size"), [(0, 1, 3), (1, 1, 5), (1, 0, 3)])
def test_mixing_marks_the_last_map_and_widens_nothing(name, before, after, size):
    layer = (same_size, 1, 1)
    field = field_of(
        lambda x: chain(x, [layer] * before + [(MIXERS_OF_IMAGES[name],)] + [layer] * after), (1, 2, 12, 12)
    )
    assert (field.size, field.stride, field.global_context) == ([size, size], [1, 1], True)


def by_groups(x):
    groups = x.view(1, 1, -1)
    return ((groups - groups.mean(-1, keepdim=True)) * (groups.var(-1, keepdim=True) + 1).rsqrt()).view(x.shape)


def by_scale_and_offset(x):
    scale = x.var((2, 3), keepdim=True).rsqrt()
    return x * scale + (1 - x.mean((2, 3), keepdim=True) * scale)


@pytest.mark.parametrize(
    "norm",
    [
        F.instance_norm,
        lambda x: (x - x.mean((2, 3), keepdim=True)) / x.std((2, 3), keepdim=True),
        lambda x: x / (x.pow(2).mean((1, 2, 3)).view(1, 1, 1, 1) + 1).sqrt(),
        lambda x: F.normalize(x, dim=-1),
        by_groups,
        by_scale_and_offset,
    ],
)
def test_the_statistics_of_a_norm_do_not_count(norm):
    field = field_of(lambda x: convolved(norm(convolved(norm(x), 3)), 3), (1, 2, 12, 12))
    assert (field.size, field.global_context) == ([5, 5], False)


def test_global_pooling_marks_the_layer_and_widens_nothing():
    model = Net(
        lambda m, x: m.b((h := m.a(x)) * m.gate(h.mean((2, 3), keepdim=True))), a=conv(), b=conv(), gate=conv(kernel=1)
    )
    field = dl_depth.profile(model, ["1x8x4x4"]).receptive_field
    assert (field.size, field.global_context, field.exceeds_input) == ([5, 5], True, True)


def test_a_token_shift_between_linear_layers_has_a_window():
    def network(x, first, second):
        return second(first(x) + F.pad(first(x), (0, 0, 1, -1)))

    field = field_of(network, (1, 10, 4), first=nn.Linear(4, 6), second=nn.Linear(6, 4))
    assert (field.size, field.global_context) == ([2], False)


def test_a_map_whose_axes_were_lost_is_marked():
    def network(x):
        return convolved((convolved(x, 3).flatten(1) @ matrix(x, 72, 50)).view(1, 2, 5, 5), 3)

    assert field_of(network, (1, 2, 8, 8)).global_context


def test_a_map_that_is_resized_to_fit_an_odd_size_still_lines_up():
    def network(x):
        return x + F.interpolate(convolved(x, 3, 2, 1), size=23)

    field = field_of(network, (1, 2, 23))
    assert (field.size, field.global_context) == (widest_spans(network, (1, 2, 23)), False)


def test_one_hot_spikes_stay_local():
    def forward(m, x):
        return m.b(torch.nn.functional.one_hot(m.a(x).argmax(1), 8).permute(0, 3, 1, 2).float())

    model = Net(forward, a=nn.Conv2d(8, 8, 3, padding=1), b=nn.Conv2d(8, 8, 3, padding=1))
    assert dl_depth.profile(model, ["1x8x16x16"]).receptive_field.size == [5, 5]


@pytest.mark.parametrize("is_pooled", [False, True])
@pytest.mark.parametrize("order", list(itertools.permutations(range(3))))
def test_the_widest_output_decides_whichever_runs_last(order, is_pooled):
    """The stem sees 3 pixels at stride 2. Two more such layers see 3 + 2 * 2 + 2 * 4, and a 5x5 sees 3 + 4 * 2."""

    def forward(model, x):
        x = model.stem(x)
        maps = {index: model.heads[index](x) for index in order}
        return [maps[index].mean((2, 3)) if is_pooled else maps[index] for index in range(3)]

    heads = nn.ModuleList([conv(kernel=1), nn.Sequential(conv(stride=2), conv(stride=2)), conv(kernel=5)])
    field = dl_depth.profile(Net(forward, stem=conv(3, stride=2), heads=heads), ["1x3x64x64"]).receptive_field
    assert (field.size, field.stride, field.global_context) == ([15, 15], [8, 8], False)


def test_outputs_of_equal_area_give_one_figure_in_either_order():
    tall, wide = nn.Conv2d(3, 3, (5, 1)), nn.Conv2d(3, 3, (1, 5))
    for first, second in ((tall, wide), (wide, tall)):
        model = Net(lambda model, x: (model.first(x), model.second(x)), first=first, second=second)
        assert dl_depth.profile(model, ["1x3x16x16"]).receptive_field.size == [5, 1]


MEETINGS = {
    "product": lambda x, other: x * other,
    "sum": lambda x, other: other + x,
    "concatenation": lambda x, other: torch.cat([x[:, :1], other], 1),
    "wider branch": lambda x, other: x + convolved(other, 9, padding=4),
}
AFTER_MEETING = {
    "convolution": lambda x: convolved(x, 5),
    "stride": lambda x: convolved(pooled(x, 2, 2), 3),
    "shift": lambda x: x + overwritten(x, 2),
    "slices": focused,
    "upsampling": lambda x: convolved(shuffled(x), 3),
}


@pytest.mark.parametrize("positions", [(48,), (40, 48)])
@pytest.mark.parametrize("meeting", MEETINGS)
@pytest.mark.parametrize("after", AFTER_MEETING)
def test_the_window_goes_on_growing_once_a_second_input_is_met(positions, meeting, after):
    def network(x, other):
        return AFTER_MEETING[after](MEETINGS[meeting](convolved(x, 5, padding=2), other))

    shapes = [(1, 2, *positions), (1, 1, *positions)]
    x, other = (torch.ones(shape, dtype=torch.float64) for shape in shapes)
    widest = max(widest_spans(lambda x: network(x, other), x.shape), widest_spans(lambda y: network(x, y), other.shape))
    inputs = ["x".join(map(str, shape)) for shape in shapes]
    in_order = dl_depth.profile(Net(lambda m, x, other: network(x, other)), inputs).receptive_field
    swapped = dl_depth.profile(Net(lambda m, other, x: network(x, other)), inputs[::-1]).receptive_field
    assert (in_order.size, in_order.global_context) == (widest, False)
    assert swapped == in_order


def test_a_condition_of_one_position_gives_no_global_context():
    model = Net(lambda m, x, speaker: convolved(convolved(x, 3) + convolved(speaker), 3))
    field = dl_depth.profile(model, ["1x2x32", "1x4x1"]).receptive_field
    assert (field.size, field.global_context) == ([3 + 2], False)


def test_channels_that_a_flow_mixes_in_groups_are_no_spatial_axis():
    def forward(m, x):
        mixed = m.mix(x.view(1, 4, 3, 30)).view(1, 12, 30)
        return m.second(m.first(mixed))

    model = Net(forward, mix=nn.Conv2d(4, 4, 1), first=nn.Conv1d(12, 12, 5), second=nn.Conv1d(12, 12, 5))
    field = dl_depth.profile(model, ["1x12x30"]).receptive_field
    assert (field.size, field.global_context) == ([5 + 4], False)


def test_channels_that_another_branch_only_passes_along_are_no_spatial_axis():
    class Conditioning(nn.Module):
        def __init__(self):
            super().__init__()
            self.context, self.smooth = nn.Conv1d(8, 6, 5), nn.Conv2d(1, 1, (1, 3))

        def forward(self, frames):
            return self.smooth(frames.unsqueeze(1)).squeeze(1), self.context(frames)

    assert dl_depth.profile(Conditioning(), "2x8x9").receptive_field.size == [5]


SQUEEZES = [lambda x: x.squeeze(2), lambda x: x[:, :, 0], lambda x: x.mean(2), lambda x: x.flatten(1, 2)]


@pytest.mark.parametrize("squeeze", SQUEEZES)
def test_windows_still_count_once_another_axis_is_convolved_away(squeeze):
    parts = {"first": nn.Conv2d(1, 4, (8, 3), (1, 2)), "second": nn.Conv1d(4, 4, 5, 2)}
    model = Net(lambda m, x: m.second(squeeze(m.first(x))), **parts)
    field = dl_depth.profile(model, ["1x1x8x99"]).receptive_field
    assert (field.size, field.stride, field.global_context) == ([8, 3 + 4 * 2], [1, 4], False)


@pytest.mark.parametrize("order", [(0, 1, 2), (0, 2, 1)])
def test_a_flattened_map_ends_the_field_whichever_side_its_channels_are_on(order):
    model = Net(lambda m, x: m.head(convolved(x, 3, 2).permute(order).flatten(1)), head=nn.Linear(20, 6))
    field = dl_depth.profile(model, ["1x2x21"]).receptive_field
    assert (field.size, field.stride, field.global_context) == ([3], [2], False)


@pytest.mark.parametrize("projection", [nn.Linear(32, 32), nn.Identity()])
def test_features_in_heads_are_no_spatial_axis(projection):
    def forward(m, x):
        x = x + m.in_heads(m.projection(x).unflatten(-1, (4, 8))).flatten(2)
        return x + m.along_tokens(x.mT).mT

    parts = {"in_heads": nn.Linear(8, 8), "along_tokens": nn.Conv1d(32, 32, 7, padding=3)}
    field = dl_depth.profile(Net(forward, projection=projection, **parts), ["1x40x32"]).receptive_field
    assert (field.size, field.stride, field.global_context) == ([7], [1], False)
