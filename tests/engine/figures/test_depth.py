"""The depth figures, against path lengths listed by hand and by brute force."""

import copy
from collections import Counter

import pytest
import torch
import torch.nn.functional as F
from counting_cases import mixture
from hypothesis import given
from hypothesis import strategies as st
from nets import Block, Net, conv, linears, pair, weight
from torch import nn

import dl_depth

MAP, TOKENS = "1x8x6x6", "1x3x4"


def slices(m, x):
    out = torch.zeros_like(x)
    out[:, :4], out[:, 4:] = m.a(x), m.b(x)
    return out


def attention(m, x):
    return x + m.o((m.q(x) @ m.k(x).mT).softmax(-1) @ m.v(x))


def unrolled(m, x):
    state = None
    for step in x.unbind(1):
        state = m.cell(step, state)
    return state


def spiking_attention(m, x):
    q, k, v = ((layer(x) > 0).float() for layer in (m.q, m.k, m.v))
    return m.o(q @ k.mT @ v)


def masked_by_a_layer(m, x):
    return m.a(x) + torch.where(m.c(m.b(x)) > 0, 0.0, -torch.inf)


def quantiser(look_up):
    return Net(lambda m, x: m.b(look_up(m, m.a(x))), table=nn.Embedding(4, 4), **linears("a b"))


def stacked_experts():
    def forward(m, x):
        chosen = m.router(x).argmax(-1)
        return (x[:, None] @ m.w[chosen])[:, 0] + m.bias[chosen]

    return Net(forward, w=weight(4, 4, 4), bias=weight(4, 4), **linears("router"))


def with_positions():
    def forward(m, ids):
        real = ids.ne(0).long()
        return m.a(m.words(ids) + m.places(real.cumsum(1) * real))

    return Net(forward, words=nn.Embedding(9, 4), places=nn.Embedding(9, 4), **linears("a"))


CASES = {
    "identity shortcut": (lambda: Net(lambda m, x: m.a(x).add_(x), a=pair()), MAP, [0, 2]),
    "projection shortcut": (lambda: Net(lambda m, x: m.a(x) + m.b(x), a=pair(8, 4), b=conv(8, 4, 1)), MAP, [0, 2]),
    "a projection into a stack that is averaged": (
        lambda: Net(lambda m, x: torch.stack([m.a(x), m.b(x)]).mean(0), a=pair(8, 4), b=conv(8, 4, 1)),
        MAP,
        [0, 2],
    ),
    "a projection into a stack spelled with cat": (
        lambda: Net(lambda m, x: torch.cat([m.a(x)[None], m.b(x)[None]]).sum(0), a=pair(8, 4), b=conv(8, 4, 1)),
        MAP,
        [0, 2],
    ),
    "a stack's maximum is no sum": (
        lambda: Net(lambda m, x: torch.cat([m.a(x)[None], m.b(x)[None]]).amax(0), a=pair(8, 4), b=conv(8, 4, 1)),
        MAP,
        [1, 2],
    ),
    "a 3x3 is no projection": (lambda: Net(lambda m, x: m.a(x) + m.b(x), a=pair(), b=conv()), MAP, [1, 2]),
    "nor is an activated 1x1": (
        lambda: Net(lambda m, x: m.a(x) + m.b(x).relu(), a=pair(), b=conv(kernel=1)),
        MAP,
        [1, 2],
    ),
    "nor is LoRA's base": (lambda: Net(lambda m, x: m.a(x) + m.c(m.b(x)), **linears("a b c")), TOKENS, [1, 2]),
    "swish spelled out": (lambda: Net(lambda m, x: m.b((h := m.a(x)) * h.sigmoid()), **linears("a b")), TOKENS, [2]),
    "gated MLP": (lambda: Net(lambda m, x: m.c(F.silu(m.a(x)) * m.b(x)), **linears("a b c")), TOKENS, [2]),
    "attention": (lambda: Net(attention, **linears("q k v o")), TOKENS, [0, 2]),
    "encoder layer": (lambda: nn.TransformerEncoderLayer(4, 2, 8), TOKENS, [0, 2, 2, 4]),
    "writes into slices": (lambda: Net(slices, a=conv(8, 4), b=pair(8, 4)), MAP, [1, 2]),
    "copies cut nothing": (
        lambda: Net(lambda m, x: copy.deepcopy(x) + m.b(copy.copy(m.a(x))), **linears("a b")),
        TOKENS,
        [0, 2],
    ),
    "detach cuts nothing": (lambda: Net(lambda m, x: m.b(m.a(x).detach()), **linears("a b")), TOKENS, [2]),
    "features beside logits": (lambda: Net(lambda m, x: (h := m.a(x), m.b(h)), **linears("a b")), TOKENS, [2]),
    "stacked lstm": (lambda: nn.LSTM(4, 4, 3, bidirectional=True), TOKENS, [3]),
    "cells unroll": (lambda: Net(unrolled, cell=nn.GRUCell(4, 4)), TOKENS, [1, 2, 3]),
    "routed experts are one": (mixture, "16x8", [2]),
    "a spike": (lambda: Net(lambda m, x: m.b((m.a(x) > 0).float()), **linears("a b")), TOKENS, [2]),
    "a spike by where": (
        lambda: Net(lambda m, x: m.b(torch.where(m.a(x) > 0, 1.0, 0.0)), **linears("a b")),
        TOKENS,
        [2],
    ),
    "a spike as the output": (lambda: Net(lambda m, x: x + m.a(x).ge(1).to(x), **linears("a")), TOKENS, [0, 1]),
    "spikes that attend": (lambda: Net(spiking_attention, **linears("q k v o")), TOKENS, [2]),
    "a binarised input": (lambda: Net(lambda m, x: m.a((x > 0).float()), **linears("a")), TOKENS, [1]),
    "a mask only chooses": (lambda: Net(lambda m, x: m.a(x) * (m.c(m.b(x)) > 0), **linears("a b c")), TOKENS, [1]),
    "so does one that is added": (lambda: Net(masked_by_a_layer, **linears("a b c")), TOKENS, [1]),
    "a codebook": (lambda: quantiser(lambda m, z: m.table(z.argmax(-1))), TOKENS, [3]),
    "a codebook by one-hot": (
        lambda: quantiser(lambda m, z: F.one_hot(z.argmax(-1), 4).float() @ m.table.weight),
        TOKENS,
        [3],
    ),
    "straight through": (
        lambda: quantiser(lambda m, z: z + (m.table.weight[z.argmax(-1)] - z).detach()),
        TOKENS,
        [2, 3],
    ),
    "a codebook in a buffer": (lambda: quantiser(lambda m, z: torch.eye(4)[z.argmax(-1)]), TOKENS, [2]),
    "experts' weights and biases are no codebook": (stacked_experts, "6x4", [1]),
    "positions counted from the padding": (with_positions, "1x3:int64", [2]),
    "embedding": (lambda: nn.Sequential(nn.Embedding(9, 4), nn.Linear(4, 2)), "1x3:int64", [2]),
}


def assert_lengths(depth, lengths):
    assert (depth.paths, depth.nominal, depth.shortest) == (str(len(lengths)), max(lengths), min(lengths))
    assert depth.effective == pytest.approx(sum(lengths) / len(lengths))
    assert depth.midpoint == (min(lengths) + max(lengths)) / 2
    assert depth.histogram == pytest.approx(
        {str(length): count / len(lengths) for length, count in Counter(lengths).items()}
    )


@pytest.mark.parametrize("name", CASES)
def test_paths_listed_by_hand(name):
    build, shape, lengths = CASES[name]
    assert_lengths(dl_depth.profile(build(), [shape]).depth, lengths)


def by_edge_list(x, edges):
    source, target = edges
    degrees = torch.zeros(len(x)).scatter_add_(0, target, torch.ones(len(target)))
    return torch.zeros_like(x).index_add_(0, target, x[source] * degrees[source, None].rsqrt()) / degrees[:, None]


@pytest.mark.parametrize(
    ("aggregate", "edges"),
    [
        (by_edge_list, torch.tensor([[0, 1, 2], [1, 2, 0]])),
        (lambda x, edges: edges @ x, torch.eye(3).to_sparse()),
        (lambda x, edges: torch.sparse.mm(edges * 0.5, x), torch.eye(3).to_sparse_csr()),
        (lambda x, edges: torch.sparse_coo_tensor(edges, torch.ones(3), (3, 3)) @ x, torch.arange(3).repeat(2, 1)),
    ],
)
def test_a_graph_starts_no_path_however_it_is_given(aggregate, edges):
    model = Net(lambda m, x, edges: m.b(aggregate(m.a(aggregate(x, edges)).relu(), edges)), **linears("a b"))
    assert_lengths(dl_depth.profile(model, ["3x4", edges]).depth, [2])


def test_sparse_features_start_paths():
    assert_lengths(dl_depth.profile(Net(lambda m, x: x @ m.w, w=weight(3, 2)), [torch.eye(3).to_sparse()]).depth, [1])


def test_strict_depth_counts_the_projection():
    assert dl_depth.profile(CASES["projection shortcut"][0](), [MAP]).depth.effective_strict == 1.5


def test_a_model_without_a_path_has_null_depths():
    assert set(dl_depth.profile(nn.ReLU(), [MAP]).depth._asdict().values()) == {None}


def test_a_tower_is_counted_without_listing_its_paths():
    depth = dl_depth.profile(nn.Sequential(*(Block(8) for _ in range(400))), [MAP]).depth
    assert (depth.paths, depth.effective, depth.nominal) == (str(2**400), 400, 800)


STEPS = st.lists(
    st.tuples(st.sampled_from(["layer", "layer", "sum", "concat", "relu"]), st.integers(0, 3), st.integers(0, 9)),
    min_size=1,
    max_size=14,
)


@given(STEPS)
def test_random_networks_agree_with_brute_force(steps):
    steps = [("layer", 0, 0), *steps]
    paths, widths, layers, plan = [{()}], [2], nn.ModuleDict(), []
    for number, (kind, back, other) in enumerate(steps):
        first, second = max(len(paths) - 1 - back, 0), other % len(paths)
        kind = "concat" if kind == "sum" and widths[first] != widths[second] else kind
        plan.append((kind, first, second))
        if kind == "layer":
            layers[str(number)] = conv(widths[first], 2)
        merged = paths[first] | (paths[second] if kind in ("sum", "concat") else set())
        paths.append({(*path, number) for path in merged} if kind == "layer" else merged)
        widths.append(2 if kind == "layer" else widths[first] + widths[second] * (kind == "concat"))

    def forward(m, x):
        values = [x]
        for number, (kind, first, second) in enumerate(plan):
            a, b = values[first], values[second]
            values.append(
                m.layers[str(number)](a)
                if kind == "layer"
                else a + b
                if kind == "sum"
                else torch.cat([a, b], 1)
                if kind == "concat"
                else a.relu()
            )
        return values[-1]

    depth = dl_depth.profile(Net(forward, layers=layers), ["1x2x4x4"]).depth
    lengths = [len(path) for path in paths[-1]]
    assert_lengths(depth, lengths)
    assert depth.core == pytest.approx(depth.effective - len(set.intersection(*map(set, paths[-1]))))


def test_layers_that_reach_no_output_are_named():
    model = nn.Sequential(Net(lambda m, x: x * (m.a(x) > 0).float(), **linears("a")))
    assert "No path leads from 0.a to an output" in repr(dl_depth.profile(model, [TOKENS]))
    noted = [name for name, (build, shape, _) in CASES.items() if "No path" in repr(dl_depth.profile(build(), [shape]))]
    assert noted == ["a mask only chooses", "so does one that is added"]


def test_a_mask_starts_paths_only_if_a_layer_reads_it_as_a_number():
    """In the product, the first layer reads the mask, so the mask also has a path through the second alone."""
    multiplied = Net(lambda m, x, mask: m.b(m.a(x * mask) * mask), **linears("a b"))
    filled = Net(lambda m, x, mask: m.b(m.a(x.masked_fill(mask == 0, 0)).masked_fill(mask == 0, 0)), **linears("a b"))
    assert_lengths(dl_depth.profile(multiplied, [TOKENS, "1x3x1"]).depth, [2, 1])
    assert_lengths(dl_depth.profile(filled, [TOKENS, "1x3x1"]).depth, [2])
