"""`merge`."""

import math
import re

import numpy as np
import pytest
import torch

from foveal import attention, merge
from foveal._core.ops import merge_passes
from tests.support.paths import STORED
from tests.support.reference import compare
from tests.support.unfused_reference import hold, results


def _merge(*tensors):
    return merge(tensors[: len(tensors) // 2], tensors[len(tensors) // 2 :])


def _plain(*tensors):
    outs, lses = torch.stack(tensors[: len(tensors) // 2]), torch.stack(tensors[len(tensors) // 2 :])
    return (lses.softmax(0).to(outs.dtype)[..., None] * outs).sum(0), lses.logsumexp(0)


def _branches(count, shape=(2, 5, 3, 4), dtype=torch.float64, device="cpu"):
    """Outputs and lses, and gradients for the two results."""
    outs = [torch.randn(shape, device=device).to(dtype) for _ in range(count + 1)]
    lses = [torch.randn(shape[:-1], device=device).to(torch.promote_types(dtype, torch.float32)) * 3 for _ in outs]
    return [*outs[1:], *lses[1:]], [outs[0], lses[0]]


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float32, torch.float64], ids=str)
@pytest.mark.parametrize(
    ("count", "shape"), [(1, (2, 5, 3, 4)), (2, (0, 5, 6, 3, 4)), (5, (2, 3, 4, 5, 3, 7))], ids=str
)
def test_results_and_gradients(count, shape, dtype, device):
    hold(_merge, _plain, *_branches(count, shape, dtype, device))


@pytest.fixture(
    params=[
        "cpu",
        pytest.param("interpreter", marks=pytest.mark.interpreter),
        pytest.param("cuda", marks=pytest.mark.gpu),
    ]
)
def device(request, serve_by):
    """PyTorch's operations, and the kernels in the interpreter and on a GPU."""
    if request.param == "interpreter":
        serve_by("portable", merge_passes.KERNELS)
    return request.param.replace("interpreter", "cpu")


def test_views(device):
    inputs, grads = _branches(3, dtype=torch.float32, device=device)
    inputs = [tensor.transpose(1, 2).contiguous().transpose(1, 2) for tensor in inputs]
    inputs[1], inputs[4] = (inputs[place][:1].expand_as(inputs[place]) for place in (1, 4))
    hold(_merge, _plain, inputs, grads)


def test_branches_make_up_one_attention(native):
    def in_branches(query, key, value):
        parts = zip(key.split([40, 0, 30], 1), value.split([40, 0, 30], 1), strict=True)
        return merge(*zip(*(attention(query, k, v, return_lse=True) for k, v in parts), strict=True))

    compare(native.inputs((50,), (70,)), call=in_branches, through_lse=True)


def test_what_saw_nothing_has_no_effect(device):
    (*outs, first, second), grads = _branches(2, dtype=torch.float32, device=device)
    first[:, :2], outs[0][:, :2] = -math.inf, math.nan
    second[:, 0], outs[1][:, 0], grads[1][:, 0] = -math.inf, math.inf, math.nan
    out, lse, *gradients = results(_merge, [*outs, first, second], grads)
    assert not out[:, 0].any()
    assert lse[:, 0].isneginf().all()
    assert torch.equal(out[:, 1], outs[1][:, 1])
    assert torch.equal(lse[:, 1], second[:, 1])
    for gradient, unseen in zip(gradients, (2, 1, 2, 1), strict=True):
        assert gradient.isfinite().all()
        assert not gradient[:, :unseen].any()


@pytest.mark.parametrize("level", [1e4, -1e4, 1e30, torch.finfo(torch.float32).max, torch.finfo(torch.float32).min])
def test_huge_lses(level, device):
    (*outs, first, second), grads = _branches(2, dtype=torch.float32, device=device)
    hold(_merge, _plain, [*outs, first + level, second + level], [grads[0], grads[1] * (abs(level) <= 1e4)])
    out, lse = merge(outs, [first * 0 + abs(level), second * 0 - abs(level)])
    assert torch.equal(out, outs[0])
    assert (lse == abs(level)).all()


def test_nattens_results(device):
    arrays = np.load(STORED / "natten/v021_merge_attentions_three_way.npz", allow_pickle=False)
    names = [f"{kind}.{index}" for kind in ("outputs", "lse_tensors") for index in range(3)]

    def load(names):
        return [torch.from_numpy(arrays[name]).to(device, torch.float32) for name in names]

    got = results(_merge, load(names), [*load(["grad_out"]), torch.zeros(arrays["lse"].shape, device=device)])
    torch.testing.assert_close(got, load(["out", "lse", *(f"grad_{name}" for name in names)]), atol=2e-5, rtol=1e-5)


def test_gradcheck():
    inputs = [tensor.requires_grad_() for tensor in _branches(3, (1, 2, 2, 2))[0]]
    assert torch.autograd.gradcheck(_merge, inputs, check_forward_ad=True, fast_mode=True)
    assert torch.autograd.gradgradcheck(_merge, inputs, check_fwd_over_rev=True, fast_mode=True)


def test_vmap_over_one_branch():
    (first, second, *lses), (other, _) = _branches(2)
    mapped = torch.vmap(lambda out: merge([first, out], lses)[0])(torch.stack([second, other]))
    torch.testing.assert_close(mapped[1], merge([first, other], lses)[0])


def test_second_derivatives_and_batched_gradients(device):
    """One tensor is two of the branches, and one lse needs no gradient."""
    (out, other, *lses), _ = _branches(2, dtype=torch.float32, device=device)

    def derivatives(function):
        leaves = [tensor.detach().requires_grad_() for tensor in (out, lses[0])]
        results = function(leaves[0], other, leaves[0], leaves[1], leaves[1], lses[1])
        grads = torch.autograd.grad(sum(each.square().sum() for each in results), leaves, create_graph=True)
        batched = torch.autograd.grad(results[0], leaves, torch.stack([out, other]), True, is_grads_batched=True)
        return *grads, *batched, *torch.autograd.grad(sum(grad.square().sum() for grad in grads), leaves)

    torch.testing.assert_close(derivatives(_merge), derivatives(_plain), atol=1e-4, rtol=1e-4)


@pytest.mark.gpu
def test_a_gpu_takes_one_kernel_each_way():
    inputs, grads = _branches(2, (3, 1000, 4, 64), torch.bfloat16, "cuda")
    hold(_merge, _plain, inputs, grads)
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
        results(_merge, inputs, grads)
        torch.cuda.synchronize()
    launched = [event.name for event in profile.events() if event.device_type == torch.autograd.DeviceType.CUDA]
    assert launched == ["_merge", "_merge_backward"]


def test_backward_keeps_no_copy_of_an_output(device):
    inputs = [tensor.requires_grad_() for tensor in _branches(3, (2, 5, 3, 64), torch.bfloat16, device)[0]]
    saved = []
    with torch.autograd.graph.saved_tensors_hooks(saved.append, lambda _: None):
        _merge(*inputs)
    assert {t.data_ptr() for t in saved if t.numel() >= inputs[0].numel()} == {t.data_ptr() for t in inputs[:3]}


def test_autocast():
    inputs, _ = _branches(2, dtype=torch.float32)
    with torch.autocast("cpu", torch.bfloat16):
        got = _merge(inputs[0].bfloat16(), *inputs[1:])
    torch.testing.assert_close(got, _merge(inputs[0].bfloat16(), inputs[1].bfloat16(), *inputs[2:]), atol=0, rtol=0)


def test_one_compiled_graph_serves_every_size():
    torch.compiler.reset()
    compiled = torch.compile(_merge, fullgraph=True, dynamic=True, backend="aot_eager")
    for shape, stance in ((2, 5, 3, 4), "default"), ((3, 7, 4, 6), "fail_on_recompile"):
        inputs, grads = _branches(2, shape)
        inputs[2][0] = inputs[3][0, 0] = -math.inf
        with torch.compiler.set_stance(stance):
            torch.testing.assert_close(results(compiled, inputs, grads), results(_merge, inputs, grads))


OUT, LSE = torch.zeros(2, 5, 3, 4), torch.zeros(2, 5, 3)


@pytest.mark.parametrize(
    ("outs", "lses", "error", "message"),
    [
        (OUT, [LSE], TypeError, "outs must be a list or tuple"),
        ([OUT], [None], TypeError, "lses[0] must be a tensor"),
        ([], [], ValueError, "at least one, got 0 and 0"),
        ([OUT, OUT], [LSE], ValueError, "got 2 and 1"),
        ([LSE], [LSE[0]], ValueError, "outs[0] must be [batch, *tokens, heads, dim]"),
        ([OUT, OUT.half()], [LSE, LSE], TypeError, "outs[1] must have outs[0]'s dtype"),
        ([OUT, OUT[:1]], [LSE, LSE], ValueError, "outs[1] must have outs[0]'s shape (2, 5, 3, 4)"),
        ([OUT, OUT], [LSE, LSE.mT], ValueError, "lses[1] must be [batch, *tokens, heads], here (2, 5, 3)"),
        ([OUT], [LSE.to("meta")], ValueError, "lses[0] must be on outs[0]'s device"),
    ],
)
def test_bad_input(outs, lses, error, message):
    with pytest.raises(error, match=re.escape(message)):
        merge(outs, lses)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
def test_parts_of_attention_are_merged_with_the_bits_that_rounding_took(device, dtype):
    """The halves' mean values differ by half a step, and are rounded alike. The last merge takes a merged part."""
    step = torch.finfo(dtype).eps
    query, key, value = (
        torch.full((1, n, 1, 32), fill, dtype=dtype, device=device) for n, fill in ((1, 1), (4, 0), (4, 1))
    )
    value[:, 3] += step
    pairs = zip(key.requires_grad_().chunk(2, 1), value.chunk(2, 1), strict=True)
    first, second = (attention(query, *pair, scale=1.0, return_lse=True) for pair in pairs)
    out, _ = merge(*zip(first, merge([second[0]], [second[1]]), strict=True))
    assert torch.autograd.grad(out.sum(), key)[0][0, :, 0, 0].tolist() == [-2 * step] * 3 + [6 * step]
