"""However a mixture is spelled, a token pays for the experts that it is routed to."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import dl_depth

TOKENS, WIDTH, HIDDEN, EXPERTS, CHOSEN = 12, 8, 20, 6, 2
ROUTER, EXPERT = WIDTH * EXPERTS, 2 * WIDTH * HIDDEN


class Mixture(nn.Module):
    def __init__(self, mix, stacked):
        super().__init__()
        self.mix, self.router = mix, nn.Linear(WIDTH, EXPERTS, bias=False)
        if stacked:
            self.up = nn.Parameter(torch.randn(EXPERTS, WIDTH, HIDDEN))
            self.down = nn.Parameter(torch.randn(EXPERTS, HIDDEN, WIDTH))
        else:
            self.experts = nn.ModuleList(
                nn.Sequential(nn.Linear(WIDTH, HIDDEN, bias=False), nn.ReLU(), nn.Linear(HIDDEN, WIDTH, bias=False))
                for _ in range(EXPERTS)
            )

    def forward(self, x):
        scores = self.router(x).softmax(-1)
        weights, indices = scores.topk(CHOSEN)
        return x + self.mix(self, x, torch.zeros_like(scores).scatter(1, indices, weights), indices)


def masked_inputs(m, x, gate, indices):
    return ((x * gate.T[..., None]) @ m.up).relu().bmm(m.down).sum(0)


def masked_results(m, x, gate, indices):
    return ((x.expand(EXPERTS, -1, -1).bmm(m.up).relu() @ m.down) * gate.T[..., None]).sum(0)


def einsums(m, x, gate, indices):
    hidden = torch.einsum("td,edh->teh", x, m.up).relu()
    return (torch.einsum("teh,ehd->ted", hidden, m.down) * gate[..., None]).sum(1)


def stacked_results(m, x, gate, indices):
    return (torch.stack([expert(x) for expert in m.experts], -1) * gate[:, None]).sum(-1)


def one_by_one(m, x, gate, indices):
    return sum(gate[:, number, None] * expert(x) for number, expert in enumerate(m.experts))


def one_hots(m, x, gate, indices):
    mask = F.one_hot(indices, EXPERTS).sum(1)
    return sum(expert(x) * mask[:, number : number + 1] for number, expert in enumerate(m.experts))


def picked_rows(m, x, gate, indices):
    result = torch.zeros_like(x)
    for number, expert in enumerate(m.experts):
        (rows,) = torch.where((indices == number).any(-1))
        result.index_add_(0, rows, expert(x[rows]) * gate[rows, number, None])
    return result


def picked_weights(m, x, gate, indices):
    return ((x[:, None, None] @ m.up[indices]).relu() @ m.down[indices]).sum((1, 2))


@pytest.mark.parametrize(
    ("mix", "stacked", "masked"),
    [
        (masked_inputs, True, True),
        (masked_results, True, True),
        (einsums, True, True),
        (stacked_results, False, True),
        (one_by_one, False, True),
        (one_hots, False, True),
        (picked_rows, False, False),
        (picked_weights, True, False),
    ],
)
def test_every_spelling_costs_the_routed_experts(mix, stacked, masked):
    report = dl_depth.profile(Mixture(mix, stacked), [f"{TOKENS}x{WIDTH}"])
    assert report.macs.total == sum(layer.macs for layer in report.layers) == TOKENS * (ROUTER + CHOSEN * EXPERT)
    assert report.macs.masked_experts == (TOKENS * (EXPERTS - CHOSEN) * EXPERT if masked else 0)
    assert (report.params.total, report.params.active) == (ROUTER + EXPERTS * EXPERT, ROUTER + CHOSEN * EXPERT)


def test_a_soft_mixture_pays_for_every_expert():
    def soft(m, x, gate, indices):
        return masked_results(m, x, m.router(x).softmax(-1), indices)

    report = dl_depth.profile(Mixture(soft, stacked=True), [f"{TOKENS}x{WIDTH}"])
    assert report.macs.total == TOKENS * (2 * ROUTER + EXPERTS * EXPERT)
    assert report.params.active == report.params.total


def test_a_top_k_of_features_is_no_mixture():
    class Autoencoder(nn.Module):
        def __init__(self):
            super().__init__()
            self.encode, self.decode = nn.Linear(8, 32), nn.Linear(32, 8)

        def forward(self, x):
            features = self.encode(x)
            values, indices = features.topk(4)
            return self.decode(torch.zeros_like(features).scatter(1, indices, values))

    report = dl_depth.profile(Autoencoder(), ["5x8"])
    assert (report.macs.total, report.params.active) == (5 * 2 * 8 * 32, report.params.total)


def test_the_best_proposals_are_no_mixture():
    class Detector(nn.Module):
        def __init__(self):
            super().__init__()
            self.score, self.decoder = nn.Linear(8, 3), nn.Sequential(*(nn.Linear(8, 8) for _ in range(3)))

        def forward(self, x):
            return self.decoder(x[self.score(x).max(-1).values.topk(4).indices])

    params = dl_depth.profile(Detector(), ["10x8"]).params
    assert params.active == params.total
