"""transformers' DiNAT, against the same model with the dense reference as its attention."""

import copy
import functools
import importlib.util
import sys

import pytest
import torch
from torch.testing import assert_close

import foveal
from foveal import Neighborhood, RelativeBias
from tests.compat.test_natten_switches import Operators
from tests.integrations.test_transformers import registered
from tests.support.reference import dense_attention
from tests.support.replacing import replaced

pytestmark = [
    pytest.mark.xdist_group("drop-ins"),
    pytest.mark.skipif(importlib.util.find_spec("transformers") is None, reason="needs transformers"),
]
SMALL = {
    "embed_dim": 12,
    "depths": [2, 2],
    "num_heads": [2, 3],
    "kernel_size": 3,
    "dilations": [[1, 2], [1, 3]],  # The last layer pads its input.
    "drop_path_rate": 0.0,
    "initializer_range": 0.3,
    "num_labels": 4,
}


def dinat(kind="AutoModelForImageClassification", device="cpu", attention=None, **options):
    transformers = registered()
    model = getattr(transformers, kind).from_config(transformers.DinatConfig(**SMALL | options), **attention or {})
    for layer in layers(model):
        torch.nn.init.normal_(layer.rpb)
    return model.to(device, torch.float64)


def layers(model):
    return [module for module in model.modules() if hasattr(module, "rpb")]


def dense(layer, x, output_attentions=False):
    heads = [part(x).unflatten(-1, (layer.num_attention_heads, -1)) for part in (layer.query, layer.key, layer.value)]
    pattern = Neighborhood(layer.kernel_size, dilation=layer.dilation)
    return (dense_attention(*heads, pattern, bias=RelativeBias(layer.rpb))[0].flatten(-2),)


@pytest.mark.parametrize("attention", [None, {"attn_implementation": "foveal"}], ids=["default", "named"])
def test_it_runs_fused_and_equals_the_reference(native, attention):
    model = dinat(device=native.device, attention=attention)
    twin = copy.deepcopy(model)
    for layer in layers(twin):
        layer.forward = functools.partial(dense, layer)
    images, labels = (
        torch.randn(2, 3, 32, 40).to(native.device, torch.float64),
        torch.tensor([1, 3], device=native.device),
    )
    with Operators() as seen:
        got = model(images, labels=labels)
    assert seen.names == {"attention_forward"}
    want = twin(images, labels=labels)
    assert_close(got.logits, want.logits)
    assert_close(torch.autograd.grad(got.loss, model.parameters()), torch.autograd.grad(want.loss, twin.parameters()))


def test_it_trains(native):
    model = dinat(device=native.device, attention_probs_dropout_prob=0.05).train()
    images, labels = torch.randn(4, 3, 24, 24).to(native.device, torch.float64), torch.arange(4, device=native.device)
    optimizer, first = torch.optim.Adam(model.parameters(), 0.01), layers(model)[0].rpb.clone()
    losses = []
    for _ in range(10):
        optimizer.zero_grad()
        losses.append(model(images, labels=labels).loss)
        losses[-1].backward()
        optimizer.step()
    assert losses[-1] < losses[0] / 4
    assert not torch.equal(layers(model)[0].rpb, first)


def test_attention_weights_and_the_backbone():
    model, images = dinat("AutoModel"), torch.randn(1, 3, 32, 40, dtype=torch.float64)
    watched = model(images, output_attentions=True)
    assert_close(watched.last_hidden_state, model(images).last_hidden_state)
    assert watched.attentions[0].shape == (1, 2, 8, 10, 9)
    seen = []
    layers(model)[1].dropout.register_forward_hook(lambda _module, _inputs, weights: seen.append(weights))
    model(images)
    assert_close(seen[0], watched.attentions[0])
    assert dinat("AutoBackbone")(images).feature_maps[-1].shape == (1, 24, 4, 5)


def test_a_natten_without_its_functions_does_no_harm(monkeypatch):
    package = registered().models.dinat
    monkeypatch.setattr(package, "modeling_dinat", sys.modules[name := f"{package.__name__}.modeling_dinat"])
    monkeypatch.delitem(sys.modules, name)
    with replaced("natten", "0.21"):
        monkeypatch.setattr("transformers.utils.is_natten_available", lambda: True)
        foveal.integrations.transformers.register()
    assert sys.modules[name].NeighborhoodAttention.forward.__module__.startswith("foveal")
