"""Morphological attention under PyTorch's compilers, transforms and modes."""

import functools

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.checkpoint import checkpoint

from foveal import Causal, Neighborhood
from foveal._core.patterns import encode
from foveal._morphology import dilation
from foveal.nn import MorphologicalAttention
from tests.support.graphs import captured
from tests.support.mask_cases import Data
from tests.support.morphology_reference import compare, fused, operands
from tests.support.targets import Target
from tests.support.unfused_reference import results

DOUBLE = Target("eager", "cpu", torch.float64)
both_forms = pytest.mark.parametrize("aggregate", ["softmax", "erosion"])


@pytest.fixture(autouse=True)
def _fresh_compiler():
    torch.compiler.reset()


@both_forms
def test_one_graph_serves_all_lengths_and_documents(native, aggregate):
    compiled = torch.compile(fused, fullgraph=True, dynamic=True, backend="aot_eager")
    for number, tokens in enumerate([30, 41]):
        tensors = operands(native, (tokens,), aggregate=aggregate, batch=1)
        with torch.compiler.set_stance("fail_on_recompile" if number else "default"):
            compare(tensors, Data(native.device).packed(0, 9, tokens - 3), aggregate=aggregate, call=compiled)


@pytest.mark.thorough
def test_inductor(native):
    compiled = torch.compile(fused, fullgraph=True)
    compare(operands(native, (5, 6)), Neighborhood(3), aggregate="dilation", call=compiled)


def test_numbers_that_change_under_compile():
    tensors, compiled = operands(DOUBLE, (9,))[:5], torch.compile(fused, fullgraph=True, backend="aot_eager")
    for number in 0.5, 2.0, 3.0:
        options = {"tau": number, "scale": number, "aggregate": "dilation"}
        torch.testing.assert_close(compiled(*tensors, **options), fused(*tensors, **options))


def test_compiled_code_refuses_a_bad_tau():
    compiled = torch.compile(fused, fullgraph=True, backend="aot_eager")
    with pytest.raises(ValueError, match="tau must be positive"):
        compiled(*operands(DOUBLE, (9,), taus=(1.0, -1.0)), aggregate="dilation")


@both_forms
def test_export(aggregate):
    module = MorphologicalAttention(12, 2, 5, Causal(), aggregate=aggregate)
    shapes = [{0: torch.export.Dim("batch"), 1: torch.export.Dim("tokens")}]
    exported = torch.export.export(module, (torch.randn(2, 9, 12),), dynamic_shapes=shapes).module()
    x = torch.randn(3, 20, 12)
    torch.testing.assert_close(exported(x), module(x))


def test_opcheck(native):
    per_head = [torch.tensor([0.5, 0.01], device=native.device) for _ in range(2)]
    tensors = [tensor.requires_grad_() for tensor in (*native.inputs((9,)), *per_head)]
    torch.library.opcheck(dilation.dilation, (*tensors, *encode(Causal()), 0.5, True))


@both_forms
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=str)
def test_autocast(native, dtype, aggregate):
    def by_hand(x, w_phi, gate_q, gate_k, w_v, *tau):
        return fused(x.to(dtype), w_phi.to(dtype), gate_q, gate_k, w_v.to(dtype), *tau, aggregate=aggregate)

    tensors = operands(native._replace(dtype=torch.float32), (9,), aggregate=aggregate)
    automatic = torch.autocast(native.device, dtype)(functools.partial(fused, aggregate=aggregate))
    got, want = (results(call, tensors, tensors[:1]) for call in (automatic, by_hand))
    assert [each.dtype for each in got] == [dtype, *[torch.float32] * len(tensors)]
    torch.testing.assert_close(got, want)


@both_forms
def test_any_one_gradient_and_checkpointing(native, aggregate, deterministic):
    tensors, call = operands(native, (9,), aggregate=aggregate), functools.partial(fused, aggregate=aggregate)
    for place, want in enumerate(results(call, tensors, tensors[:1])[1:]):
        leaves = [tensor.detach().requires_grad_(at == place) for at, tensor in enumerate(tensors)]
        out = checkpoint(call, *leaves, use_reentrant=False)
        assert torch.equal(torch.autograd.grad(out, leaves[place], tensors[0])[0], want)


@both_forms
@pytest.mark.parametrize("is_compiled", [False, True])
def test_gradients_per_sample(aggregate, is_compiled):
    def loss(x, *others):
        return fused(x[None], *others, pattern=Causal(), aggregate=aggregate).square().sum()

    x, *others = operands(DOUBLE, (6,), aggregate=aggregate, batch=3)
    places = tuple(range(1 + len(others)))
    call = torch.func.vmap(torch.func.grad(loss, places), (0, *[None] * len(others)))
    got = (torch.compile(call, fullgraph=True, backend="aot_eager") if is_compiled else call)(x, *others)
    for entry, sample in enumerate(x):
        want = results(loss, [sample, *others], [torch.ones(())])[1:]
        torch.testing.assert_close([each[entry] for each in got], want)


def test_the_softmax_form_has_forward_mode_and_second_derivatives():
    leaves = [each.requires_grad_() for each in operands(DOUBLE, (6,), aggregate="softmax")]
    call = functools.partial(fused, aggregate="softmax")
    assert torch.autograd.gradcheck(call, leaves, check_forward_ad=True, fast_mode=True)
    assert torch.autograd.gradgradcheck(call, leaves, check_fwd_over_rev=True, fast_mode=True)


def test_missing_derivatives_raise():
    aggregate = "erosion"
    x, *others = operands(DOUBLE, (6,), aggregate=aggregate)
    with pytest.raises(NotImplementedError, match="forward-mode"):
        torch.func.jvp(lambda x: fused(x, *others, aggregate=aggregate), (x,), (x,))
    (grad,) = torch.autograd.grad(fused(x.requires_grad_(), *others, aggregate=aggregate).sum(), x, create_graph=True)
    with pytest.raises(NotImplementedError, match="second derivative"):
        grad.sum().backward()


@both_forms
def test_meta_tensors(aggregate):
    module = MorphologicalAttention(12, 2, 5, aggregate=aggregate, device="meta")
    module(torch.empty(2, 9, 12, device="meta")).sum().backward()
    assert all(parameter.grad.shape == parameter.shape for parameter in module.parameters())


def test_no_tensor_holds_all_pairs(monkeypatch):
    class Largest(TorchDispatchMode):
        elements = 0

        def __torch_dispatch__(self, function, types, args=(), kwargs=None):
            result = function(*args, **(kwargs or {}))
            if isinstance(result, torch.Tensor):
                self.elements = max(self.elements, result.numel())
            return result

    for module in (
        "foveal._morphology.dilation",
        "foveal._morphology.attention",
    ):  # Or the mode would see the operator alone.
        monkeypatch.setattr(f"{module}.is_plain", lambda *tensors: True)
    monkeypatch.setattr(torch, "get_num_threads", lambda: 1)
    tensors = operands(Target("eager", "cpu", torch.float32), (4096,), batch=1, dim=4)
    with Largest() as largest:
        results(functools.partial(fused, aggregate="dilation"), tensors, tensors[:1])
    assert 4096 * 64 < largest.elements <= 4096**2 // 8


@pytest.mark.gpu
@both_forms
def test_a_graph_follows_tau_from_warm_to_cold(aggregate, deterministic):
    tensors = operands(Target("hopper", "cuda", torch.bfloat16), (9, 9), aggregate=aggregate, taus=(1.0, 1.0))
    step = functools.partial(fused, pattern=Neighborhood(3), aggregate=aggregate)
    graph, got = captured(lambda: results(step, tensors, tensors[:1]))
    tensors[-1].mul_(0.01)
    graph.replay()
    for result, want in zip(got, results(step, tensors, tensors[:1]), strict=True):
        assert torch.equal(result, want)
