"""Stages and blocks are found once, and every table means the same by them."""

import pytest

import dl_depth


@pytest.mark.parametrize(
    ("model", "stages", "counts"),
    [
        ("torchvision:resnet50", ["layer1", "layer2", "layer3", "layer4"], [3, 4, 6, 3]),
        ("torchvision:vit_b_32", ["encoder.layers"], [12]),
        ("torchvision:convnext_tiny", ["features.1", "features.3", "features.5", "features.7"], [3, 3, 9, 3]),
    ],
)
def test_stacks_have_the_lengths_in_the_papers(model, stages, counts):
    report = dl_depth.profile(model)
    stacks = [block.stack or "" for block in report.blocks.blocks.values()]
    assert set(stages) <= set(report.blocks.stages)
    assert [sum(stack.rpartition(".")[0] == stage for stack in stacks) for stage in stages] == counts
    ranked = dl_depth.bottleneck(report).blocks
    assert {cost.module for cost in ranked if not cost.is_stage} == report.blocks.blocks.keys()
    assert {cost.module for cost in ranked if cost.is_stage} == set(stages)


def test_a_block_with_a_projection_is_unlike_the_rest_of_its_stack():
    repeats = dl_depth.profile("resnet34").blocks.repeats()
    assert [repeats[path] for path in ("stage1.0", "stage3.0", "stage3.1")] == [3, 1, 5]


def test_a_convolution_with_its_activation_is_no_block():
    assert list(dl_depth.profile("vgg16").blocks.blocks) == [*(f"stage{n}" for n in range(1, 6)), "head"]
