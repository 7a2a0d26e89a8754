"""transformers' Swin on `Partition`, against the same weights with its own eager attention."""

import copy
import importlib.util
from unittest import mock

import pytest
import torch
from torch.testing import assert_close

from tests.integrations.test_transformers import registered

pytestmark = [
    pytest.mark.xdist_group("drop-ins"),
    pytest.mark.skipif(importlib.util.find_spec("transformers") is None, reason="needs transformers"),
]
SMALL = {"embed_dim": 12, "depths": [2, 2], "num_heads": [2, 3], "window_size": 3, "drop_path_rate": 0.0}


def swins(kind="AutoModelForImageClassification", device="cpu"):
    """A model on foveal, and its twin on eager attention."""
    transformers = registered()
    config = transformers.SwinConfig(**SMALL, initializer_range=0.3, num_labels=4)
    model = getattr(transformers, kind).from_config(config, attn_implementation="foveal").to(device).eval()
    for name, parameter in model.named_parameters():
        if name.endswith(("bias_table", "_proj.bias")):
            torch.nn.init.normal_(parameter)
    twin = copy.deepcopy(model)
    twin.set_attn_implementation("eager")
    return model, twin


def without_windows():
    return mock.patch("transformers.models.swin.modeling_swin.window_partition", side_effect=AssertionError)


@pytest.mark.parametrize("size", [(48, 72), (44, 28), (24, 24)], ids=["whole", "padded", "one window"])
def test_it_cuts_no_windows_and_equals_eager(native, size):
    model, twin = swins(device=native.device)
    images, labels = torch.randn(2, 3, *size, device=native.device), torch.tensor([1, 3], device=native.device)
    with without_windows():
        got = model(images, labels=labels)
    want = twin(images, labels=labels)
    assert_close(got.logits, want.logits, rtol=1e-4, atol=1e-4)
    grads = (torch.autograd.grad(out.loss, each.parameters()) for out, each in ((got, model), (want, twin)))
    assert_close(*grads, rtol=1e-4, atol=1e-4)


@pytest.mark.thorough
@torch.no_grad()
def test_a_pretrained_swin_gives_the_same_logits():
    """It downloads Swin-T."""
    from sklearn.datasets import load_sample_image

    photo = torch.tensor(load_sample_image("flower.jpg")).permute(2, 0, 1)[None] / 64 - 2
    images, kind = (
        torch.nn.functional.interpolate(photo, (224, 224), mode="area"),
        registered().SwinForImageClassification,
    )
    model, twin = (
        kind.from_pretrained("microsoft/swin-tiny-patch4-window7-224", attn_implementation=name)
        for name in ("foveal", "eager")
    )
    with without_windows():
        logits = model(images).logits
    assert_close(logits, twin(images).logits, rtol=0, atol=2e-5)
    assert logits.softmax(-1).max() > 0.1


def test_the_backbone_shifts_windows_on_a_map_smaller_than_they_are():
    (model, twin), images = swins("AutoBackbone"), torch.randn(1, 3, 16, 40)
    with without_windows():
        got = model(images).feature_maps
    assert_close(got, twin(images).feature_maps, rtol=1e-4, atol=1e-4)


def test_a_hook_on_the_attention_still_gets_windows():
    (model, twin), images, seen = swins("AutoModel"), torch.randn(1, 3, 48, 48), []
    model.encoder.layers[0].blocks[1].attention.register_forward_hook(lambda _, inputs, out: seen.append(out[0].shape))
    assert_close(model(images).last_hidden_state, twin(images).last_hidden_state, rtol=1e-4, atol=1e-4)
    assert seen == [(16, 9, 12)]


@pytest.mark.thorough
def test_it_compiles_whole():
    (model, twin), images = swins(), torch.randn(1, 3, 48, 48)
    got = torch.compile(model, fullgraph=True, backend="aot_eager")(images).logits
    assert_close(got, twin(images).logits, rtol=1e-4, atol=1e-4)
