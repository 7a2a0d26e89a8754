"""Forward-mode and second derivatives of attention, in each of the ways that PyTorch asks for them."""

import functools
import weakref

import pytest
import torch
from torch.autograd import forward_ad, functional
from torch.func import grad, hessian, jacfwd, jacrev, jvp, vmap
from torch.testing import assert_close
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.checkpoint import checkpoint

import foveal
from foveal import Causal, Lengths, Mask, Neighborhood
from foveal._core.patterns import encode
from tests.support.derivatives import (
    as_function,
    compare_derivative,
    forward_mode,
    forward_over_reverse,
    reverse_over_forward,
    reverse_twice,
)
from tests.support.reference import dense_attention, differentiable
from tests.support.score_options import EVERYTHING, make_options
from tests.support.targets import Target

DOUBLE = Target("eager", "cpu", torch.float64)
DERIVATIVES = [forward_mode, reverse_twice, forward_over_reverse, reverse_over_forward]


def _ours(x):
    return foveal.attention(x, x.sin(), x.cos(), Causal())


def _plain(x):
    """PyTorch's own softmax cannot backpropagate through a dual tensor's tangent."""
    weights = (torch.einsum("bihd,bjhd->bhij", x, x.sin()) * x.shape[-1] ** -0.5).exp().tril()
    return torch.einsum("bhij,bjhd->bihd", weights / weights.sum(-1, keepdim=True), x.cos())


def _loss(attend):
    return lambda x: attend(x).sin().sum()


def _small():
    return DOUBLE.randn(1, 4, 1, 3)


def _arguments(inputs, outputs):
    """The primals, tangents and gradients that a derivative takes."""
    return tuple(inputs), tuple(map(torch.randn_like, inputs)), tuple(map(torch.randn_like, outputs))


@pytest.mark.parametrize(
    "pattern", [Neighborhood(3), Neighborhood(3) & Lengths(torch.tensor([4, 3]))], ids=["", "rule"]
)
def test_gradcheck(pattern):
    inputs = DOUBLE.inputs((4,), kv_heads=1, dim=3, value_dim=2)
    options = make_options(DOUBLE, inputs, pattern, EVERYTHING, extras=2)
    tensors = differentiable(inputs, options)
    function = as_function(functools.partial(foveal.attention, pattern=pattern, return_lse=True), tensors, options)
    leaves = [tensor.requires_grad_() for tensor in tensors.values()]
    assert torch.autograd.gradcheck(function, leaves, check_forward_ad=True, fast_mode=True)
    assert torch.autograd.gradgradcheck(function, leaves, check_fwd_over_rev=True, fast_mode=True)


@pytest.mark.parametrize("derivative", [forward_over_reverse, reverse_over_forward])
def test_mixed_modes(native, derivative):
    inputs = native.inputs((9,), kv_heads=1)
    options = make_options(native, inputs, None, "tensor softcap sink")
    compare_derivative(derivative, inputs, Causal(), backend=native.backend, **options)


def _by_duals(attend, x):
    """A tangent, the gradients of the output and of that tangent, and a gradient's tangent."""
    leaf, direction = x.clone().requires_grad_(), x.cos().requires_grad_()
    with forward_ad.dual_level():
        out = attend(forward_ad.make_dual(leaf, direction))
        primal, tangent = forward_ad.unpack_dual(out)
        (gradient,) = torch.autograd.grad(out.sin().sum(), leaf, retain_graph=True)
        of_gradient = forward_ad.unpack_dual(gradient).tangent
    of_primal = torch.autograd.grad(primal.sin().sum(), leaf, retain_graph=True)
    return tangent, of_gradient, of_primal, torch.autograd.grad(tangent.sin().sum(), (leaf, direction))


def _penalty(attend, x):
    leaf = x.clone().requires_grad_()
    (gradient,) = torch.autograd.grad(attend(leaf).sum(), leaf, create_graph=True)
    return torch.autograd.grad(gradient.square().sum(), leaf)


def _dual_gradient(attend, x):
    """Forward mode starts only after the call."""
    out = attend(leaf := x.clone().requires_grad_())
    with forward_ad.dual_level():
        return tuple(forward_ad.unpack_dual(*torch.autograd.grad(out, leaf, forward_ad.make_dual(x, x.cos()))))


WAYS = {
    "duals": _by_duals,
    "penalty": _penalty,
    "dual gradient": _dual_gradient,
    "jacfwd": lambda f, x: jacfwd(f)(x),
    "hessian": lambda f, x: hessian(_loss(f))(x),
    "jacrev twice": lambda f, x: jacrev(grad(_loss(f)))(x),
    "jacrev of jacfwd": lambda f, x: jacrev(jacfwd(_loss(f)))(x),
    "jvp of vmap": lambda f, x: jvp(vmap(f), (torch.stack([x, -x]),), (torch.stack([x.cos(), x]),)),
    "vmap of jvp": lambda f, x: vmap(lambda y: jvp(f, (y,), (x,)))(torch.stack([x, -x])),
    "grad of the primal": lambda f, x: grad(lambda y: jvp(f, (y,), (x,))[0].sin().sum())(x),
    "target under no_grad": lambda f, x: grad(lambda y: (y * torch.no_grad()(jvp)(f, (y,), (y,))[1]).sum())(x),
    "call under no_grad": lambda f, x: jacrev(grad(lambda y: (y.sin() * torch.no_grad()(f)(y)).sum()))(x),
    "outer level only": lambda f, x: jvp(lambda x: grad(lambda y: y * _loss(f)(x))(x.sum()), (x,), (x,)),
    "linearize": lambda f, x: torch.func.linearize(f, x)[1](x.cos()),
    "functional jvp": lambda f, x: functional.jvp(f, x, x.cos()),
    "functional vhp": lambda f, x: functional.vhp(_loss(f), x, x.cos()),
    "functional hvp": lambda f, x: functional.hvp(_loss(f), x, x.cos()),
    "functional hessian": lambda f, x: functional.hessian(_loss(f), x),
    "checkpointed penalty": lambda f, x: _penalty(functools.partial(checkpoint, f, use_reentrant=False), x),
}


@pytest.mark.filterwarnings("ignore:Attempted to insert a get_attr Node")
@pytest.mark.parametrize("name", WAYS)
def test_ways_to_differentiate(name):
    x = _small()
    assert_close(WAYS[name](_ours, x), WAYS[name](_plain, x))


def test_what_is_not_implemented_raises():
    x, loss = _small(), _loss(_ours)
    with pytest.raises(NotImplementedError, match="forward-mode derivative of a forward-mode"):
        jacfwd(jacfwd(loss))(x)
    for outer, middle, inner in [
        (jacrev,) * 3,
        (jacfwd, jacrev, jacrev),
        (jacrev, jacfwd, jacrev),
        (jacrev, jacrev, jacfwd),
    ]:
        with pytest.raises(NotImplementedError, match="no third derivative"):
            outer(middle(inner(loss)))(x)
    (first,) = torch.autograd.grad(_ours(x.requires_grad_()).sum(), x, create_graph=True)
    (second,) = torch.autograd.grad(first.sum(), x, create_graph=True)
    with pytest.raises(NotImplementedError, match="no third derivative"):
        second.sum().backward()


class _Operators(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.names = []

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        if function.namespace == "foveal":
            self.names.append(function.name().removeprefix("foveal::"))
        return function(*args, **kwargs or {})


def test_training_on_a_detached_tangent_takes_two_passes():
    x = _small().requires_grad_()
    with _Operators() as seen:
        out, tangent = jvp(_ours, (x,), (x.detach(),))
        (out - tangent.detach()).square().sum().backward()
    assert seen.names == ["attention_with_tangents", "attention_gradients"]


def test_results_are_freed_without_the_cycle_collector():
    x = _small().requires_grad_()
    jvp(_ours, (x,), (x,))  # A first call imports modules, which leaves its frames in cycles.
    results = [weakref.ref(each.untyped_storage()) for each in jvp(_ours, (x,), (x,))]
    with forward_ad.dual_level():
        dual = forward_ad.make_dual(x, _small())
        storages = [weakref.ref(each.untyped_storage()) for each in forward_ad.unpack_dual(_ours(dual))]
    assert [each() for each in storages + results] == [None] * 4


def test_jacfwd_leaves_the_primal_unmapped():
    def function(x):
        return torch.zeros_like(x).add_(_ours(x).detach()) * x

    x = _small()
    assert_close(jacfwd(function)(x), jacrev(function)(x))


@pytest.mark.parametrize("derivative", DERIVATIVES)
def test_with_the_largest_logits(derivative):
    inputs = DOUBLE.inputs((5,), dim=3)
    arguments = _arguments(inputs, dense_attention(*inputs))
    got = derivative(lambda *x: foveal.attention(*x, return_lse=True, return_max=True)[:2], *arguments)
    assert_close(got, derivative(dense_attention, *arguments))


@pytest.mark.parametrize("dtype", [torch.float64, torch.bfloat16])
@pytest.mark.parametrize("derivative", DERIVATIVES)
def test_through_a_merge(derivative, dtype):
    """In half precision the parts share a float32 query."""

    def merged(query, key, value):
        parts = zip(key.split(4, 1), value.split(4, 1), strict=True)
        return foveal.merge(*zip(*(foveal.attention(query, *part, return_lse=True) for part in parts), strict=True))

    inputs = Target("eager", "cpu", dtype).inputs((7,), dim=8)
    arguments = _arguments(inputs, dense_attention(*inputs))
    exact = derivative(dense_attention, *(tuple(x.double() for x in each) for each in arguments))
    for got, want in zip(derivative(merged, *arguments), exact, strict=True):
        assert (got - want).norm() <= (2 * torch.finfo(dtype).eps + 1e-14) * want.norm()


@pytest.mark.parametrize("derivative", DERIVATIVES)
def test_the_drop_in_for_pytorch(derivative):
    inputs = [*DOUBLE.randn(3, 2, 2, 5, 3), DOUBLE.randn(5, 5)]
    arguments = _arguments(inputs, inputs[:1])
    with torch.nn.attention.sdpa_kernel(torch.nn.attention.SDPBackend.MATH):
        want = derivative(lambda *x: (torch.nn.functional.scaled_dot_product_attention(*x),), *arguments)
    assert_close(derivative(lambda *x: (foveal.scaled_dot_product_attention(*x),), *arguments), want)


def test_the_module():
    module, x = foveal.nn.Attention(8, 2, Neighborhood(3)).double(), DOUBLE.randn(1, 4, 8).requires_grad_()
    assert torch.autograd.gradcheck(module, x, check_forward_ad=True, fast_mode=True)
    assert torch.autograd.gradgradcheck(module, x, check_fwd_over_rev=True, fast_mode=True)


def test_a_pattern_that_changed_before_the_second_backward_raises():
    x, visible = _small().requires_grad_(), torch.ones(4, 4, dtype=torch.bool)
    (gradient,) = torch.autograd.grad(foveal.attention(x, x, x, Mask(visible)).sum(), x, create_graph=True)
    visible[0, 1] = False
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        gradient.square().sum().backward()


@pytest.mark.parametrize("backend", ["aot_eager", pytest.param("inductor", marks=pytest.mark.thorough)])
def test_compiled(native, backend):
    def step(x):
        out, tangent = jvp(_ours, (x,), (x.detach().cos(),))
        return out, tangent.detach(), jvp(grad(_loss(_ours)), (x.detach(),), (x.detach(),))[1]

    x = native.randn(1, 9, 2, 32).requires_grad_()
    got, want = torch.compile(step, fullgraph=True, backend=backend, dynamic=False)(x), step(x)
    tolerance = {} if native.device == "cpu" else {"rtol": 0.05, "atol": 0.05}  # Inductor rounds less often.
    assert_close(got, want, **tolerance)
    assert_close(*(torch.autograd.grad(each[0].sum(), x) for each in (got, want)), **tolerance)


def test_a_level_of_forward_mode_that_compiled_code_opens():
    def tangent_of(x):
        with forward_ad.dual_level():
            dual = forward_ad.make_dual(x, x.cos())
            return forward_ad.unpack_dual(foveal.attention(dual, x, x) + dual).tangent

    x = torch.randn(1, 9, 2, 8)
    assert_close(torch.compile(tangent_of, fullgraph=True, backend="aot_eager")(x), tangent_of(x))


@pytest.mark.thorough
def test_opcheck():
    query, key, value, tangent = (_small().requires_grad_() for _ in range(4))
    call = query, key, value, [], *encode(Causal()), None, None, "", None, 0.0, tangent, None, None, [], []
    torch.library.opcheck(torch.ops.foveal.attention_with_tangents, call)
    call = tuple(each.detach() if isinstance(each, torch.Tensor) else each for each in call)
    outputs = torch.ops.foveal.attention_with_tangents(*call)
    torch.library.opcheck(torch.ops.foveal.attention_hessian, (*call, *outputs, [True, False, True]))


def test_an_operator_refuses_a_tangent_of_another_shape():
    x = _small()
    call = x, x, x, [], *encode(Causal()), None, None, "", None, 0.0, x[:, :2], None, None, [], []
    with pytest.raises(ValueError, match="a tangent must have its primal's shape"):
        torch.ops.foveal.attention_with_tangents(*call)
