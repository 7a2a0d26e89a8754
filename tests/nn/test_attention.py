"""`foveal.nn.Attention`."""

import copy
import json
import pickle

import numpy as np
import pytest
import torch
from torch.nn import functional

import foveal
from foveal import Causal, Lengths, Neighborhood, Packed, Window
from foveal.nn import Attention
from tests.support.paths import STORED
from tests.support.reference import dense_attention

VECTORS = STORED / "natten"
CASES = [
    "v014_module1d_padded",
    "v014_module2d_padded",
    "v017_module2d_rel_pos_bias",
    "v017_module3d_causal",
    "v021_module2d_stride",
]


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def device(request):
    return request.param


def biased(**options):
    return Attention(32, 4, Neighborhood((3, 5)), relative_bias=True, **options)


@pytest.mark.parametrize("case", CASES)
def test_natten_checkpoints(case, device):
    file = np.load(VECTORS / f"{case}.npz", allow_pickle=False)
    arrays = {name: torch.from_numpy(file[name]).to(device, torch.float32) for name in file if name != "params"}
    options, x = json.loads(str(file["params"]))["kwargs"], arrays["x"].requires_grad_()
    tokens = x.shape[1:-1]
    sizes, dilation = (np.broadcast_to(options.get(n, 1), len(tokens)).tolist() for n in ("kernel_size", "dilation"))
    module = Attention(
        x.shape[-1],
        options["num_heads"],
        Neighborhood(sizes, stride=options.get("stride", 1), dilation=dilation, causal=options.get("is_causal", False)),
        qkv_bias=options.get("qkv_bias", True),
        relative_bias=options.get("bias", options.get("rel_pos_bias", False)),
        device=device,
    )
    module.load_state_dict({n.removeprefix("state."): t for n, t in arrays.items() if n.startswith("state.")})

    # NATTEN 0.14 pads an axis that is shorter than its window.
    missing = [max(size * step - length, 0) for size, step, length in zip(sizes, dilation, tokens, strict=True)]
    padded = functional.pad(x, [0, 0, *(n for count in reversed(missing) for n in (0, count))])
    out = module(padded)[(slice(None), *map(slice, tokens))]
    out.backward(arrays["grad_out"])
    got = {"out": out, "grad_x": x.grad} | {f"grad_state.{name}": p.grad for name, p in module.named_parameters()}
    torch.testing.assert_close(got, {name: arrays[name] for name in got}, atol=2e-5, rtol=1e-5)


@pytest.mark.parametrize(("pattern", "tokens"), [(None, (2, 3, 4)), (Causal(), (9,)), (Neighborhood(3), (4, 5))])
def test_grouped_heads_and_scale(pattern, tokens):
    module = Attention(24, 6, pattern, kv_heads=2, scale=0.3, dtype=torch.float64)
    x = torch.randn(2, *tokens, 24, dtype=torch.float64)
    query, key, value = (part.unflatten(-1, (-1, 4)) for part in module.qkv(x).split([24, 8, 8], -1))
    want = module.proj(dense_attention(query, key, value, pattern, 0.3)[0].flatten(-2))
    torch.testing.assert_close(module(x), want)
    assert module(x[:0]).shape == (0, *tokens, 24)


def test_query_key_and_value_are_views(monkeypatch):
    module, storages = biased(kv_heads=2), []
    module.qkv.register_forward_hook(lambda _, __, out: storages.append(out.untyped_storage().data_ptr()))

    def spy(*arguments, **options):
        storages.extend(tensor.untyped_storage().data_ptr() for tensor in arguments[:3])
        return foveal.attention(*arguments, **options)

    monkeypatch.setattr("foveal.nn._attention.attention", spy)
    module(torch.randn(2, 4, 6, 32))
    assert storages == storages[:1] * 4


def test_a_pattern_in_forward():
    plain, causal, x = Attention(8, 2), Attention(8, 2, Causal()), torch.randn(1, 6, 8)
    causal.load_state_dict(plain.state_dict())
    assert torch.equal(plain(x, Causal()), causal(x))
    assert torch.equal(causal(x, Causal()), causal(x))
    assert not torch.equal(plain(x), causal(x))
    torch.testing.assert_close(causal(x, Window(2, 3)), plain(x, Window(2, 0)))
    documents = causal(x, Packed(torch.tensor([0, 2, 6])))
    torch.testing.assert_close(documents, torch.cat([causal(part) for part in x.split([2, 4], 1)], 1))
    for module in plain, causal:
        with pytest.raises(TypeError, match="pattern must be None or a pattern"):
            module(x, torch.ones(6, 6))


def test_dropout_acts_in_training_only():
    module, plain, x = Attention(8, 2, dropout=0.5), Attention(8, 2), torch.randn(1, 16, 8)
    plain.load_state_dict(module.state_dict())
    assert not torch.equal(module(x), module(x))
    assert torch.equal(module.eval()(x), plain(x))


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_initialisation_on_the_meta_device(dtype):
    module = Attention(64, 64, Neighborhood(7, dilation=(1, 2)), relative_bias=True, device="meta", dtype=dtype)
    assert all(p.is_meta and p.dtype == dtype for p in module.parameters())
    x = torch.empty(2, 7, 14, 64, device="meta", dtype=dtype)
    assert module(x).shape == x.shape
    for parameter in module.to_empty(device="cpu").parameters():
        parameter.detach().fill_(torch.nan)
    module.reset_parameters()
    assert all(p.isfinite().all() for p in module.parameters())
    assert module.rpb.shape == (64, 13, 13)
    assert module.rpb.float().std().item() == pytest.approx(0.02, rel=0.05)
    assert module.rpb.abs().max() < 0.15


@pytest.mark.parametrize("kind", [Packed, Lengths])
def test_padding_reaches_no_gradient(device, kind):
    ends = torch.tensor([0, 4, 9] if kind is Packed else [9], device=device)
    module, x = Attention(8, 2, kind(ends, ends), device=device), torch.randn(1, 12, 8, device=device)
    results = []
    for padding in 0, torch.nan:
        x[:, 9:] = padding
        out = module(x)
        results.append([out, *torch.autograd.grad(out.square().sum(), list(module.parameters()))])
    torch.testing.assert_close(*results)


def test_padding_on_the_left_reaches_no_gradient(device):
    lengths, starts = torch.tensor([[7], [3]], device=device)
    module = Attention(8, 2, Lengths(lengths, lengths, key_starts=starts, query_starts=starts), device=device)
    x = torch.randn(1, 12, 8, device=device)
    x[:, :3], x[:, 10:] = torch.nan, torch.nan
    outs = module(x)[:, 3:10], module(x.nan_to_num())[:, 3:10]
    torch.testing.assert_close(*(torch.autograd.grad(out.square().sum(), list(module.parameters())) for out in outs))


def test_without_biases():
    module = Attention(8, 2, Neighborhood(3), qkv_bias=False)
    assert module.rpb is None
    assert list(module.state_dict()) == ["qkv.weight", "proj.weight", "proj.bias"]


def test_names_and_copies():
    assert (
        [name for name in vars(foveal.nn) if not name.startswith("_")]
        == foveal.nn.__all__
        == ["Attention", "MorphologicalAttention"]
    )
    module, x = biased(kv_heads=2, scale=0.5, dropout=0.1).eval(), torch.randn(1, 4, 6, 32)
    assert Attention(8, 2).extra_repr() == "dim=8, num_heads=2"
    assert module.extra_repr() == (
        f"dim=32, num_heads=4, pattern={module.pattern}, kv_heads=2, relative_bias=True, scale=0.5, dropout=0.1"
    )
    pickled = pickle.dumps(module)
    assert b"foveal.nn" in pickled
    assert b"_attention" not in pickled
    for twin in pickle.loads(pickled), copy.deepcopy(module):
        assert twin.rpb is not module.rpb
        assert torch.equal(twin(x), module(x))


def test_compilation(device):
    module = biased(kv_heads=2, device=device)
    compiled = torch.compile(module, fullgraph=True, dynamic=True, backend="aot_eager")
    for tokens in (6, 7), (9, 8):
        x = torch.randn(2, *tokens, 32, device=device, requires_grad=True)
        padding = Lengths(torch.tensor([40, 17], device=device))
        outs = compiled(x, padding), module(x, padding)
        torch.testing.assert_close(*outs)
        torch.testing.assert_close(*(torch.autograd.grad(out.sum(), [x, *module.parameters()]) for out in outs))


def test_autocast(device):
    module, x = biased(device=device), torch.randn(2, 6, 7, 32, device=device)
    with torch.autocast(device, torch.bfloat16):
        out = module(x)
    assert out.dtype == torch.bfloat16
    torch.testing.assert_close(out.float(), module(x), atol=torch.finfo(torch.bfloat16).eps, rtol=0)
    out.sum().backward()
    assert all(p.grad.dtype == torch.float32 and p.grad.any() for p in module.parameters())


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"dim": 0}, ValueError, "dim must be at least 1, got 0"),
        ({"num_heads": 2.0}, TypeError, "num_heads must be an integer, got 2.0"),
        ({"num_heads": 3}, ValueError, "num_heads must divide dim, got 3 and 8"),
        ({"kv_heads": 3}, ValueError, "kv_heads must divide num_heads, got 3 and 4"),
        ({"pattern": 7}, TypeError, "pattern must be None or a pattern"),
        ({"qkv_bias": None}, TypeError, "qkv_bias must be a bool, got None"),
        ({"scale": "1"}, TypeError, "scale must be a number"),
        ({"dropout": 1.5}, ValueError, "dropout must be from 0 to 1, got 1.5"),
        ({"relative_bias": True}, ValueError, "relative_bias=True needs a Neighborhood .* got None"),
        ({"relative_bias": True, "pattern": Neighborhood(7)}, ValueError, r"\(7, 7\) for an image"),
    ],
)
def test_bad_options(options, error, message):
    with pytest.raises(error, match=message):
        Attention(**{"dim": 8, "num_heads": 4} | options)


@pytest.mark.parametrize(
    ("x", "error", "message"),
    [
        ([1.0], TypeError, "x must be a tensor, got list"),
        (torch.zeros(6, 32), ValueError, r"x must be \[batch, \*tokens, 32\] .* got shape \(6, 32\)"),
        (torch.zeros(1, 32, 6, 6), ValueError, r"x must be \[batch, \*tokens, 32\]"),
        (torch.zeros(1, 36, 32), ValueError, r"has 2 axes, but the token shape is \(36,\)"),
        (torch.zeros(1, 4, 4, 32), ValueError, "must fit the token axis"),
    ],
)
def test_bad_input(x, error, message):
    with pytest.raises(error, match=message):
        biased()(x)


def test_an_integer_dtype():
    with pytest.raises(TypeError, match=r"dtype must be .* got torch\.int32"):
        foveal.nn.Attention(16, 2, dtype=torch.int32)
