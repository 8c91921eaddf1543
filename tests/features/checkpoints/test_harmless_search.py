"""What the search for a checkpoint's fix may try, and what it may ask."""

import torch
from torch import nn

import dl_depth
from dl_depth.features.checkpoints.keys import pair_by_names


def test_no_switch_is_tried_that_would_fetch_weights():
    tried = []

    def build(pretrained_backbone=False, refines=False):
        tried.append(pretrained_backbone)
        return nn.Sequential(nn.Linear(4, 4), *[nn.LayerNorm(4)] * refines)

    torch.save(build(refines=True).state_dict(), "run.pth")
    assert "refines=True" in str(dl_depth.shapecheck(build, weights="run.pth"))
    assert not any(tried)


def test_the_two_weight_norms_have_the_same_tensors():
    saved = {"a.parametrizations.weight.original0": [4, 1], "a.parametrizations.weight.original1": [4, 4]}
    assert list(pair_by_names(saved, {"a.weight_v": [4, 4], "a.weight_g": [4, 1]}).values()) == [
        "a.weight_g",
        "a.weight_v",
    ]


def test_a_layer_that_is_still_there_is_not_asked_about():
    torch.save(nn.Sequential(nn.Conv2d(3, 8, 3)).state_dict(), "folded.pth")
    model = nn.Sequential(nn.Conv2d(3, 8, 3, bias=False), nn.BatchNorm2d(8))
    assert "Is 0 now 1" not in str(dl_depth.shapecheck(model, weights="folded.pth"))


def test_a_template_that_the_model_keeps_on_the_meta_device_loads():
    def build():
        return nn.ModuleDict({"real": nn.Linear(4, 4), "template": nn.Linear(4, 4, device="meta")})

    torch.save(build().state_dict(), "run.pth")
    build().load_state_dict(torch.load("run.pth"))
    assert dl_depth.shapecheck(build, weights="run.pth").checkpoint.hollow == []


def test_a_quantity_in_another_form_is_no_renaming():
    assert pair_by_names({"std": [4]}, {"log_std": [4]}) == {}
    assert pair_by_names({"norm.gamma": [4]}, {"norm.weight": [4]}) == {"norm.gamma": "norm.weight"}


def test_a_longer_stack_is_not_taken_for_another_number_of_outputs():
    def build(outputs=3, pairs=2):
        body = [layer for _ in range(pairs) for layer in (nn.Linear(8, 8), nn.PReLU(8))]
        return nn.Sequential(*body, nn.Linear(8, outputs))

    torch.save(build(pairs=4).state_dict(), "run.pth")
    assert "outputs" not in dl_depth.shapecheck(build, weights="run.pth").checkpoint.args
