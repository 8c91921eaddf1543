"""Two chains of views get one key only if PyTorch picks the same elements with both."""

import random

import pytest
import torch
from nets import Net

import dl_depth


def random_view(generator, x):
    axis, other = generator.randrange(x.dim()), generator.randrange(x.dim())
    size, start = x.shape[axis], generator.randrange(2)
    return generator.choice(
        [
            lambda x: x.transpose(axis, other),
            lambda x: x.flatten(min(axis, other), max(axis, other)),
            lambda x: x.unflatten(axis, (2, -1)) if size % 2 == 0 else x,
            lambda x: x.chunk(2, axis)[-start],
            lambda x: x.narrow(axis, 0, (size + 1) // 2),
            lambda x: x.unbind(axis)[-start][None],
            lambda x: x.select(axis, -start).unsqueeze(axis),
            lambda x: x.contiguous(),
        ]
    )


@pytest.mark.parametrize("seed", range(3))
def test_equal_digests_mean_equal_elements(seed):
    generator, by_digest, by_elements = random.Random(seed), {}, {}
    for _ in range(100):
        x, views = torch.arange(48).view(2, 4, 6), []
        for _ in range(generator.randint(1, 4)):
            views.append(random_view(generator, x))
            x = views[-1](x)

        def forward(m, x, views=views):
            x = x.relu()
            for view in views:
                x = view(x)
            return x

        digest = dl_depth.profile(Net(forward), ["2x4x6"]).returned[0].digest
        elements = x.flatten().tolist()
        assert by_digest.setdefault(digest, elements) == elements
        by_elements.setdefault(tuple(elements), set()).add(digest)
    assert by_elements[tuple(range(48))] == {""}
    assert len(by_digest) <= 1.1 * len(by_elements)
