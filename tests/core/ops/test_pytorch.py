"""PyTorch's conventions."""

import concurrent.futures
import io
import pickle

import numpy as np
import pytest
import torch
from torch._dynamo.testing import CompileCounterWithBackend
from torch.utils.checkpoint import checkpoint

import foveal
from foveal import Causal, Neighborhood, Window
from foveal._core.patterns import Everything, encode
from tests.support.paths import STORED
from tests.support.reference import compare, dense_attention

PATTERNS = [None, Causal(), Window(7, None, "end"), Neighborhood((3, 4), stride=(1, 2), causal=(True, False))]


@pytest.fixture(autouse=True)
def _fresh_compiler():
    torch.compiler.reset()


def _leaves(target, *shape, **options):
    return [tensor.requires_grad_() for tensor in target.inputs(*shape, **options)]


@pytest.mark.parametrize("pattern", PATTERNS, ids=str)
def test_opcheck(native, pattern):
    leaves = _leaves(native, (6, 9), kv_heads=1, value_dim=16)
    options = *encode(Everything() if pattern is None else pattern), None, native.backend
    torch.library.opcheck(torch.ops.foveal.attention, (*leaves, *options))
    inputs = [leaf.detach() for leaf in leaves]
    out, lse = torch.ops.foveal.attention(*inputs, *options)
    for wanted in ([True] * 3, [False, True, False]):
        torch.library.opcheck(torch.ops.foveal.attention_backward, (*inputs, out, lse, out, lse, wanted, *options))


@pytest.mark.parametrize("pattern", PATTERNS, ids=str)
def test_compiles_once_for_dynamic_shapes(native, pattern):
    counter = CompileCounterWithBackend("aot_eager")

    @torch.compile(fullgraph=True, dynamic=True, backend=counter)
    def call(*tensors):
        return foveal.attention(*tensors, pattern, return_lse=True)

    for tokens in [(5, 7), (6, 11), (9, 13)]:
        compare(native.inputs(tokens, heads=4), pattern, call=call, through_lse=True)
    assert counter.frame_count == 1


def test_inductor(native):
    """The pattern is made inside the graph, from a size that changes."""

    @torch.compile(fullgraph=True, dynamic=True)
    def call(query, key, value):
        return foveal.attention(query, key, value, Window(query.shape[1] // 2, 0), scale=0.2, return_lse=True)

    for tokens in (20, 50):
        compare(native.inputs((tokens,)), Window(tokens // 2, 0), call=call, scale=0.2)


def test_a_compiled_function_follows_its_pattern_argument(native):
    call = torch.compile(foveal.attention, fullgraph=True, backend="aot_eager")
    inputs = native.inputs((6, 9))
    for pattern in [*PATTERNS, Window(2, 1), Neighborhood(3), Neighborhood(5)]:
        assert torch.equal(call(*inputs, pattern), foveal.attention(*inputs, pattern))


@pytest.mark.parametrize("strict", [False, True])
@pytest.mark.parametrize("pattern", PATTERNS, ids=str)
def test_export_survives_saving(native, pattern, strict):
    class Model(torch.nn.Module):
        def forward(self, query, key, value):
            return foveal.attention(query, key, value, pattern, return_lse=True)

    sizes = {0: torch.export.Dim.DYNAMIC, 2: torch.export.Dim.DYNAMIC}
    inputs = tuple(native.inputs((6, 9), batch=3))
    file = io.BytesIO()
    torch.export.save(torch.export.export(Model(), inputs, dynamic_shapes=[sizes] * 3, strict=strict), file)
    file.seek(0)
    compare(native.inputs((6, 14), batch=4), pattern, call=torch.export.load(file).module())


@pytest.mark.parametrize(
    ("pattern", "stored"),
    [
        (Everything(), ("Everything", [])),
        (Causal("end"), ("Causal", [2])),
        (Window(7, None, "start"), ("Window", [7, -1, 1])),
        (PATTERNS[3], ("Neighborhood", [2, 3, 4, 2, 1, 2, 0, 1, 2, 1, 0])),
    ],
    ids=str,
)
def test_the_form_that_exported_programs_store_keeps_its_meaning(pattern, stored):
    inputs = [torch.randn(1, 6, 9, 2, 8) for _ in range(3)]
    out, _ = torch.ops.foveal.attention(*inputs, *stored, [], None, None)
    assert torch.equal(out, foveal.attention(*inputs, pattern))


def test_meta_tensors():
    inputs = [torch.empty(2, 5, 6, 4, dim, device="meta", requires_grad=True) for dim in (8, 8, 3)]
    out, lse = foveal.attention(*inputs, Neighborhood(3), return_lse=True)
    assert (out.shape, lse.shape, out.device.type) == ((2, 5, 6, 4, 3), (2, 5, 6, 4), "meta")
    assert [g.shape for g in torch.autograd.grad(out.sum(), inputs)] == [t.shape for t in inputs]


@pytest.mark.parametrize("compiled", [False, True])
def test_autocast(native, compiled):
    leaves = _leaves(native._replace(dtype=torch.float32), (40,))
    call = torch.compile(foveal.attention, fullgraph=True, backend="aot_eager") if compiled else foveal.attention
    with torch.autocast(native.device, torch.bfloat16):
        out = call(leaves[0].bfloat16(), *leaves[1:], Causal())
    assert torch.equal(out, foveal.attention(*(leaf.bfloat16() for leaf in leaves), Causal()))
    assert all(grad.dtype == torch.float32 for grad in torch.autograd.grad(out.sum(), leaves))


@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpointing(native, reentrant):
    leaves = _leaves(native, (40,))
    checkpoint(foveal.attention, *leaves, Causal(), use_reentrant=reentrant).square().sum().backward()
    want = torch.autograd.grad(foveal.attention(*leaves, Causal()).square().sum(), leaves)
    torch.testing.assert_close([leaf.grad for leaf in leaves], list(want))


def test_per_sample_gradients(native):
    query, key, value = native.inputs((20,), batch=3)

    def loss(query, key, value):
        return foveal.attention(query[None], key[None], value[None], Causal()).square().sum()

    got = torch.func.vmap(torch.func.grad(loss, (0, 2)), (0, None, 0))(query, key[0], value)
    leaves = query.requires_grad_(), value.requires_grad_()
    total = foveal.attention(query, key[:1].expand_as(key), value, Causal()).square().sum()
    torch.testing.assert_close(got, torch.autograd.grad(total, leaves))


def test_jacobians():
    inputs = tuple(torch.randn(1, 4, 1, 3, dtype=torch.float64) for _ in range(3))
    want = torch.autograd.functional.jacobian(lambda *t: dense_attention(*t, Causal())[0], inputs)
    torch.testing.assert_close(torch.func.jacrev(foveal.attention, (0, 1, 2))(*inputs, Causal()), want)


def test_transforms_of_an_exported_program(native):
    class Model(torch.nn.Module):
        def forward(self, x):
            return foveal.attention(x, x, x, Causal()).float().square().sum()

    x = native.inputs((9,))[0]
    exported = torch.export.export(Model(), (x,)).module()
    torch.testing.assert_close(torch.func.jvp(exported, (x,), (x,)), torch.func.jvp(Model(), (x,), (x,)))
    (want,) = torch.autograd.grad(Model()(x.requires_grad_()), x)
    torch.testing.assert_close(torch.func.grad(exported)(x.detach()), want)


def test_compiled_transforms_and_compiled_autograd(native):
    def loss(x):
        return foveal.attention(x, x, x, Window(3, 1)).float().square().sum()

    x = native.inputs((9,))[0].requires_grad_()
    (want,) = torch.autograd.grad(loss(x), x)
    compiled = torch.compile(torch.func.grad(loss), fullgraph=True, backend="aot_eager")
    torch.testing.assert_close(compiled(x.detach()), want)
    assert torch.equal(torch.func.functionalize(loss)(x), loss(x))
    with torch._dynamo.config.patch(compiled_autograd=True):
        torch.compile(lambda total: total.backward(), backend="aot_eager")(loss(x))
    torch.testing.assert_close(x.grad, want)


def test_numpy_scalars():
    x, pattern, scale = torch.randn(1, 9, 2, 8), Window(np.int64(3), 0), 1 / np.sqrt(5)

    def call(x):
        return foveal.attention(x, x, x, pattern, scale=scale)

    want = foveal.attention(x, x, x, Window(3, 0), scale=float(scale))
    assert torch.equal(call(x), want)
    assert torch.equal(torch.compile(call, fullgraph=True, backend="aot_eager")(x), want)


def test_saved_patterns_load():
    file = io.BytesIO()
    torch.save(PATTERNS, file)
    file.seek(0)
    assert torch.load(file, weights_only=True) == PATTERNS
    assert b"patterns" not in pickle.dumps(PATTERNS)
    assert torch.load(STORED / "patterns-0.1.pt", weights_only=True) == PATTERNS


def test_changing_an_input_before_backward_raises(native):
    query, key, value = native.inputs((9,))
    out = foveal.attention(query.requires_grad_(), key, value)
    key.mul_(2)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        out.sum().backward()


def test_a_plan_made_in_inference_mode_serves_training(target):
    inputs = target.inputs((37,), heads=1)
    with torch.inference_mode():
        foveal.attention(*inputs, Window(11, 2), backend=target.backend)
    compare(inputs, Window(11, 2), backend=target.backend)


def test_another_default_device_and_dtype(native):
    inputs = native.inputs((7, 9))
    torch.set_default_dtype(torch.float64)
    try:
        with torch.device("meta"):
            out = foveal.attention(*inputs, Neighborhood((5, 2)))
    finally:
        torch.set_default_dtype(torch.float32)
    assert torch.equal(out, foveal.attention(*inputs, Neighborhood((5, 2))))


@pytest.mark.usefixtures("deterministic")
def test_deterministic_backward(target):
    leaves = _leaves(target, (40,) if target.device == "cpu" else (3000,), heads=4, kv_heads=2, dim=64)
    out = foveal.attention(*leaves, Causal(), backend=target.backend)
    grad = torch.randn_like(out)
    first, *others = (torch.autograd.grad(out, leaves, grad, retain_graph=True) for _ in range(3))
    for other in others:
        assert all(map(torch.equal, first, other))


def test_threads(native):
    cases = [native.inputs((100 + 31 * n,)) for n in range(8)] * 4
    with concurrent.futures.ThreadPoolExecutor(8) as pool:
        got = list(pool.map(lambda inputs: foveal.attention(*inputs, Window(33, 1)), cases))
    for inputs, out in zip(cases, got, strict=True):
        assert torch.equal(out, foveal.attention(*inputs, Window(33, 1)))
