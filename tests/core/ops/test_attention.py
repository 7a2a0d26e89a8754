"""Outputs and gradients against the float64 reference."""

import pytest
import torch

import foveal
from foveal import Causal, Neighborhood, Window
from tests.support.reference import compare

SEQUENCES = {
    "dense": (None, (200,), None),
    "dense-cross": (None, (70,), (260,)),
    "dense-across-ranks": (None, (5, 9), (3, 4, 11)),
    "causal": (Causal(), (261,), None),
    "causal-on-a-map": (Causal(), (9, 15), None),
    "causal-start-more-keys": (Causal("start"), (70,), (270,)),
    "causal-start-more-queries": (Causal("start"), (200,), (70,)),
    "causal-end-more-keys": (Causal("end"), (70,), (270,)),
    "causal-end-more-queries": (Causal("end"), (270,), (70,)),
    "window": (Window(70, 9), (300,), None),
    "window-of-one": (Window(0, 0), (130,), None),
    "window-open-left": (Window(None, 5), (140,), None),
    "window-open-right": (Window(5, None), (140,), None),
    "window-huge": (Window(2**70, 2**31), (140,), None),
    "window-end": (Window(40, 3, "end"), (50,), (333,)),
    "window-past-the-keys": (Window(10, 10, "start"), (333,), (50,)),
}
MAPS = {
    "1d": (Neighborhood(13), (150,)),
    "1d-even-dilated": (Neighborhood(8, dilation=3), (100,)),
    "1d-causal-strided": (Neighborhood(9, stride=4, causal=True), (141,)),
    "2d": (Neighborhood(7), (14, 19)),
    "2d-size-one": (Neighborhood((1, 4)), (5, 17)),
    "2d-whole": (Neighborhood((6, 17)), (6, 17)),
    "2d-strided": (Neighborhood((8, 6), stride=(4, 3)), (13, 17)),
    "2d-dilated-ragged": (Neighborhood(3, dilation=(2, 3), causal=(True, False)), (9, 11)),
    "2d-one-row": (Neighborhood((1, 5)), (1, 40)),
    "2d-one-column": (Neighborhood((5, 1)), (40, 1)),
    "3d": (Neighborhood((3, 4, 5)), (5, 6, 9)),
    "3d-everything": (
        Neighborhood((2, 3, 4), stride=(1, 2, 3), dilation=(2, 1, 1), causal=(True, False, False)),
        (5, 5, 7),
    ),
}
LARGE = {
    "dense": (None, (1500,), 128),
    "causal": (Causal(), (2100,), 128),
    "causal-64": (Causal(), (2100,), 64),
    "causal-256": (Causal(), (1100,), 256),
    "window": (Window(700, 130), (2100,), 128),
    "image": (Neighborhood((30, 36)), (50, 61), 128),
    "image-64": (Neighborhood((30, 36)), (50, 61), 64),
    "image-strided": (Neighborhood(32, stride=16), (48, 64), 128),
    "image-dilated": (Neighborhood(17, dilation=2), (49, 55), 32),
    "video": (Neighborhood((5, 18, 18), causal=(True, False, False)), (7, 21, 24), 128),
}


@pytest.mark.parametrize("case", SEQUENCES)
def test_sequences(target, case):
    pattern, queries, keys = SEQUENCES[case]
    compare(target.inputs(queries, keys, heads=1 if target.is_interpreted else 3), pattern, backend=target.backend)


@pytest.mark.parametrize("case", MAPS)
def test_neighborhoods(target, case):
    pattern, tokens = MAPS[case]
    compare(target.inputs(tokens, heads=1 if target.is_interpreted else 3), pattern, backend=target.backend)


@pytest.mark.parametrize("case", LARGE)
@pytest.mark.parametrize("repeatable", [False, True])
def test_more_tiles_than_multiprocessors(gpu, case, repeatable, request):
    pattern, tokens, dim = LARGE[case]
    inputs = gpu.inputs(tokens, batch=5, heads=4, kv_heads=2, dim=dim)
    if repeatable:
        request.getfixturevalue("deterministic")
    compare(inputs, pattern, backend=gpu.backend, through_lse=True)


@pytest.mark.parametrize("case", ["causal", "image"])
def test_eager_in_many_steps(case):
    pattern, tokens, _ = LARGE[case]
    inputs = [torch.randn(1, *tokens, heads, 8) for heads in (2, 1, 1)]
    compare(inputs, pattern, backend="eager")


@pytest.mark.parametrize("pattern", [Causal(), Neighborhood(5)], ids=["causal", "neighborhood"])
def test_dtypes(any_target, pattern):
    inputs = any_target.inputs((9, 10), heads=2, kv_heads=1, dim=64)
    compare(inputs, pattern, backend=any_target.backend, through_lse=True)


@pytest.mark.parametrize(
    ("dim", "value_dim"),
    [(1, 1), (7, 3), (8, 8), (40, 40), (64, 64), (72, 24), (100, 100),
     (128, 128), (32, 128), (192, 128), (64, 256), (256, 256), (16, 304)],
)  # fmt: skip
def test_head_dims(target, dim, value_dim):
    inputs = target.inputs((40,) if target.is_interpreted else (300,), dim=dim, value_dim=value_dim)
    if target.backend == "hopper" and (dim % 8 or value_dim % 8):
        with pytest.raises(foveal.UnsupportedError, match="multiples of 8"):
            foveal.attention(*inputs, backend="hopper")
        compare(inputs, Causal())
    else:
        compare(inputs, Causal(), backend=target.backend, through_lse=True)


def test_head_dim_beyond_the_kernels(native):
    compare(native.inputs((50,), dim=640), Causal())


@pytest.mark.parametrize(("heads", "kv_heads"), [(4, 2), (3, 1)])
def test_grouped_heads(target, heads, kv_heads):
    compare(target.inputs((70,), heads=heads, kv_heads=kv_heads), Window(20, 3), backend=target.backend)


@pytest.mark.parametrize("wanted", ["q", "k", "v", "qk", "qv", "kv"])
@pytest.mark.parametrize("dim", [32, 256])
def test_any_subset_of_gradients(target, wanted, dim):
    inputs = target.inputs((20,) if target.is_interpreted else (150,), heads=1, dim=dim)
    grad = torch.randn_like(inputs[0])
    everything = compare(inputs, Causal(), backend=target.backend, grad=grad)
    leaves = [tensor.requires_grad_(name in wanted) for tensor, name in zip(inputs, "qkv", strict=True)]
    foveal.attention(*leaves, Causal(), backend=target.backend).backward(grad)
    for leaf, name in zip(leaves, "qkv", strict=True):
        if name in wanted:
            torch.testing.assert_close(
                leaf.grad, everything[f"d{name}"], atol=4 * torch.finfo(leaf.dtype).eps, rtol=0.02
            )
        else:
            assert leaf.grad is None


def test_gradient_through_lse_alone(target):
    inputs = target.inputs((40,), heads=1)

    def call(*tensors):
        out, lse = foveal.attention(*tensors, Causal(), return_lse=True, backend=target.backend)
        return out.detach().requires_grad_(), lse

    compare(inputs, Causal(), call=call, grad=torch.zeros_like(inputs[0]), through_lse=True)


@pytest.mark.parametrize("pattern", [None, Window(2, 1), Neighborhood(2, dilation=(1, 2))], ids=str)
def test_gradcheck(pattern):
    inputs = [torch.randn(1, 3, 4, heads, 3, dtype=torch.float64, requires_grad=True) for heads in (2, 1, 1)]
    assert torch.autograd.gradcheck(lambda *tensors: foveal.attention(*tensors, pattern, return_lse=True), inputs)


@pytest.mark.gpu
def test_tf32_follows_pytorch(matmul):
    inputs = [torch.randn(1, 300, 2, 64, device="cuda") for _ in range(3)]
    exact = foveal.attention(*(tensor.double() for tensor in inputs))
    errors = {}
    for precision in ("ieee", "tf32"):
        matmul.fp32_precision = precision
        errors[precision] = (foveal.attention(*inputs, backend="portable") - exact).abs().max()
    assert errors["ieee"] < 5e-6
    assert 1e-5 < errors["tf32"] < 5e-3
