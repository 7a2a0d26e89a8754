"""The examples in `examples/tile`, against PyTorch in float64."""

import functools
import importlib
import sys

import pytest
import torch
import torch.nn.functional as F

from foveal import tile
from foveal.tile import Tensor
from foveal.tile import language as ntl
from tests.support.paths import ROOT
from tests.support.tile_cases import assert_equal, poisoned, source

FOLDER = ROOT / "examples" / "tile"
on_cpu = functools.partial(pytest.param, "cpu", marks=pytest.mark.interpreter)
on_gpu = functools.partial(pytest.param, "cuda", marks=pytest.mark.gpu)
halves = pytest.mark.parametrize(
    ("device", "dtype"), [on_cpu(torch.float16), on_gpu(torch.float16), on_gpu(torch.bfloat16)], ids=str
)


@functools.cache
def example(name):
    sys.path.insert(0, str(FOLDER))
    try:
        return importlib.import_module(name)
    finally:
        sys.path.remove(str(FOLDER))


@functools.cache
def untuned(name):
    """An example's kernel with one candidate, since a GPU compiles every candidate for every kind of input."""
    module = example(name)
    tensors = {"matmul": [Tensor(2)] * 3, "addmm": example("addmm").tensors()}.get(name) or module.tensors
    application = example("matmul" if name == "conv2d" else name).application
    return tile.make(module.arrangement, application, tensors, num_warps=4, num_stages=3, max_num_configs=1)


@pytest.fixture
def function(device, monkeypatch):
    def load(name):
        if device == "cuda":
            monkeypatch.setattr(example(name), "kernel", untuned(name))
        return getattr(example(name), name)

    return load


def integers(*shape, device, dtype):
    """Products of these are exact in float32, so only the last rounding is left, and results must be equal."""
    return torch.randint(-4, 5, shape, device=device).to(dtype)


@halves
def test_add(device, dtype):
    for size, step in ((16384, 1), (9001, 2)) if dtype is torch.float16 else ((9001, 1),):
        x, y = torch.randn(2, size * step, device=device).to(dtype)[:, ::step]
        assert_equal(example("add").add(x, y), x + y)


@halves
def test_softmax(device, dtype):
    for x in torch.randn(3, 64, device=device), torch.randn(37, 5, device=device).T * 20 - 200:
        x = x.to(dtype)
        torch.testing.assert_close(example("softmax").softmax(x), x.double().softmax(1).to(dtype))


def among_nans(x):
    view = x.new_full((128, 128), torch.nan)[8 : 8 + x.shape[0], 8 : 8 + x.shape[1]]
    return view.copy_(x)


LAYOUTS = {
    "even": (128, 128, 64, lambda x: x),
    "ragged but aligned": (72, 88, 40, lambda x: x),
    "odd strides": (67, 69, 35, lambda x: x),
    "transposed": (72, 88, 40, lambda x: x.T.contiguous().T),
    "misaligned": (128, 128, 64, lambda x: F.pad(x, (1, 7), value=torch.nan)[:, 1:-7]),
    "a view among NaNs": (70, 67, 35, among_nans),
    "no terms": (3, 5, 0, lambda x: x),
}


def operands(layout, device, dtype):
    rows, columns, terms, laid_out = LAYOUTS[layout]
    return [laid_out(integers(*shape, device=device, dtype=dtype)) for shape in ((rows, terms), (terms, columns))]


@pytest.mark.parametrize("layout", LAYOUTS)
def test_matmul(device, function, layout):
    a, b = operands(layout, device, torch.float16)
    assert_equal(function("matmul")(a, b), (a.double() @ b.double()).half())


@pytest.mark.gpu
def test_float32_products_follow_pytorchs_switch(matmul):
    a, b, out = torch.randn(3, 256, 256, device="cuda")
    wanted, errors = a.double() @ b.double(), {}
    for switch in "ieee", "tf32", "ieee":
        matmul.fp32_precision = switch
        untuned("matmul")(a, b, out)
        errors[switch] = ((out - wanted).norm() / wanted.norm()).item()
        assert ("input_precision" in source(untuned("matmul"))) == (switch == "ieee")
    assert errors["ieee"] < 1e-5  # TF32 errs by 3e-4 or more.


@pytest.mark.gpu
def test_matmul_as_tuned():
    a, b = (integers(*shape, device="cuda", dtype=torch.bfloat16) for shape in ((520, 264), (264, 392)))
    assert_equal(example("matmul").matmul(a, b), (a.double() @ b.double()).bfloat16())


@pytest.mark.hopper
def test_only_aligned_products_load_through_descriptors():
    kernel = untuned("matmul")
    for layout in "even", "misaligned", "ragged but aligned", "odd strides":
        a, b = operands(layout, "cuda", torch.float16)
        out = a.new_empty(a.shape[0], b.shape[1])
        kernel(a, b, out)
        assert_equal(out, (a.double() @ b.double()).half())
        assert ("descriptor.load(" in source(kernel)) == (layout in ("even", "ragged but aligned")), layout


def test_a_product_with_many_rows_of_programs(device):
    """These run in bands, and the last band is short."""
    a, b = (integers(*shape, device=device, dtype=torch.float16) for shape in ((1160, 40), (40, 136)))
    out = poisoned(1160, 136, device=device, dtype=torch.float16)
    untuned("matmul")(a, b, out)
    assert_equal(out, (a.double() @ b.double()).half())


def test_a_product_stores_nothing_around_its_result(device):
    """The rows start aligned and end in the middle of a vector."""
    a, b = operands("a view among NaNs", device, torch.float16)
    around, expected = poisoned(2, 128, 128, device=device, dtype=torch.float16)
    untuned("matmul")(a, b, around[8:78, 8:75])
    expected[8:78, 8:75] = a.double() @ b.double()
    assert_equal(around, expected)


def stored_twice(a, b, out):
    out = 1
    out = ntl.dot(a, b)


def stored_in_a_loop(a, b, out):
    for i in range(3):
        out = ntl.dot(a, b) * (i - 1)


def stored_before_the_start_too(a, b, out):
    for i in range(-1, 1):
        out[i] = ntl.dot(a, b)


@pytest.mark.parametrize("application", [stored_twice, stored_in_a_loop, stored_before_the_start_too])
def test_stores_whose_order_or_place_is_in_doubt_take_no_descriptor(device, application):
    def arrangement(*roots):
        a, b, out = (root.tile((64, 64)) for root in roots)
        if application is stored_before_the_start_too:
            out = out.tile((1, -1))
            out.dtype = out.dtype.squeeze(0)
        return a, b, out

    kernel = tile.make(arrangement, application, [Tensor(2)] * 3, num_warps=4)
    assert list(kernel._program.boxes) == [0, 1]
    a, b = integers(2, 64, 64, device=device, dtype=torch.float16)
    out = poisoned(64, 64, device=device, dtype=torch.float16)
    kernel(a, b, out)
    assert_equal(out, (a.double() @ b.double()).half())


EDITS = {
    "padded by a vector": (lambda a: a.pad(((5, 0), (8, 0))), lambda a: F.pad(a, (8, 0, 5, 0))),
    "padded by less": (lambda a: a.pad(((0, 0), (3, 5))), lambda a: F.pad(a, (3, 5))),
    "sliced at the start": (lambda a: a[3:, 8:], lambda a: a[3:, 8:]),
    "sliced at the end": (lambda a: a[:-3, :-8], lambda a: a[:-3, :-8]),
}


@pytest.mark.parametrize(("arrange", "compute"), EDITS.values(), ids=EDITS)
def test_a_product_of_an_arranged_operand(device, arrange, compute):
    matmul, a = example("matmul"), integers(72, 48, device=device, dtype=torch.float16)
    edited = compute(a)
    b, out = integers(edited.shape[1], 64, device=device, dtype=a.dtype), a.new_empty(edited.shape[0], 64)

    def arrangement(a, b, out):
        return matmul.arrangement(arrange(a), b, out, 64, 64, 32)

    tile.make(arrangement, matmul.application, [Tensor(2)] * 3, num_warps=4, num_stages=2)(a, b, out)
    assert_equal(out, (edited.double() @ b.double()).half())


@halves
def test_addmm(device, dtype, function):
    for layout in ("even", "odd strides") if dtype is torch.float16 else ("transposed",):
        a, b = operands(layout, device, dtype)
        x = integers(a.shape[0], b.shape[1], device=device, dtype=dtype)
        for beta, alpha in (0.5, -1.25), (0.0, 1.0):
            expected = torch.addmm(x.double(), a.double(), b.double(), beta=beta, alpha=alpha)
            assert_equal(function("addmm")(x, a, b, beta, alpha), expected.to(dtype))


@halves
def test_conv2d(device, dtype, function):
    ragged = (2, 5, 9, 7), (6, 5, 3, 2), 1, torch.contiguous_format
    even = (1, 16, 9, 9), (64, 16, 2, 2), 0, torch.channels_last
    for shape, filter_shape, padding, layout in (ragged, even) if dtype is torch.float16 else (ragged,):
        x = integers(*shape, device=device, dtype=dtype).contiguous(memory_format=layout)
        filters = integers(*filter_shape, device=device, dtype=dtype)
        expected = F.conv2d(x.cpu().double(), filters.cpu().double(), padding=padding)
        assert_equal(function("conv2d")(x, filters, padding), expected.to(dtype))


def check_attention(attention, device, dtype, is_causal, queries, keys, dim):
    q, k, v = (torch.randn(1, size, 2, dim, device=device).to(dtype).transpose(1, 2) for size in (queries, keys, keys))
    exact = functools.partial(F.scaled_dot_product_attention, q.double(), k.double(), is_causal=is_causal)
    error = (attention(q, k, v, is_causal) - exact(v.double())).abs()
    # The weights and the result are each rounded once, by at most half an epsilon.
    assert (error <= torch.finfo(dtype).eps * exact(v.double().abs())).all()


@halves
@pytest.mark.parametrize("is_causal", [False, True])
def test_attention(device, dtype, function, is_causal):
    for sizes in ((128, 128, 32), (70, 99, 24)) if dtype is torch.float16 else ((150, 45, 64),):
        check_attention(function("attention"), device, dtype, is_causal, *sizes)


@pytest.mark.gpu
def test_attention_as_tuned():
    check_attention(example("attention").attention, "cuda", torch.bfloat16, True, 300, 300, 64)
