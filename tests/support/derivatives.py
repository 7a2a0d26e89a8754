"""Forward-mode and second derivatives of attention, and the routine that holds them to the dense reference."""

import functools
import math

import torch

import foveal
from tests.support.reference import dense_attention, differentiable, kept_pairs, substituted


def as_function(attend, names, options):
    """`attend` as a function of the tensors that `differentiable` names. Each call drops the same pairs."""

    def function(*tensors):
        inputs, own = substituted(options, dict(zip(names, tensors, strict=True)))
        with torch.random.fork_rng([inputs[0].device] if inputs[0].is_cuda else []):
            return tuple(attend(*inputs, **own))

    return function


def forward_mode(function, primals, tangents, grads):
    """The outputs, their tangents, and the gradients that the same call's outputs give."""
    leaves = tuple(tensor.detach().requires_grad_() for tensor in primals)
    outputs, output_tangents = torch.func.jvp(function, leaves, tangents)
    return *outputs, *output_tangents, *torch.autograd.grad(outputs, leaves, grads)


def reverse_twice(function, primals, tangents, grads):
    """A Hessian-vector product, and the gradients of the outputs' gradients."""
    leaves, grads = ([tensor.detach().requires_grad_() for tensor in each] for each in (primals, grads))
    first = torch.autograd.grad(function(*leaves), leaves, grads, create_graph=True)
    return torch.autograd.grad(first, leaves + grads, tangents, materialize_grads=True)


def forward_over_reverse(function, primals, tangents, grads):
    def gradients(primals, grads):
        return torch.func.vjp(function, *primals)[1](grads)

    return torch.func.jvp(gradients, (primals, grads), (tangents, tuple(grad.cos() for grad in grads)))[1]


def reverse_over_forward(function, primals, tangents, grads):
    leaves = tuple(tensor.detach().requires_grad_() for tensor in (*primals, *tangents))
    output_tangents = torch.func.jvp(function, leaves[: len(primals)], leaves[len(primals) :])[1]
    return torch.autograd.grad(output_tangents, leaves, grads, materialize_grads=True)


def _largest(tensor):
    return tensor.abs().max().item() if tensor.numel() else 0.0


def compare_derivative(derivative, inputs, pattern=None, *, backend=None, scale=None, tangents=None, **options):
    """Hold a derivative to twice plain PyTorch's error against float64, plus rounding, as `compare` does.

    Returns foveal's results and the exact ones.
    """
    (query, key, value), tensors = inputs, differentiable(inputs, options)
    primals, sums = tuple(tensors.values()), torch.promote_types(query.dtype, torch.float32)
    tangents = tuple(map(torch.randn_like, primals) if tangents is None else tangents)
    grads = (
        torch.randn(*query.shape[:-1], value.shape[-1]).to(query),
        torch.randn(query.shape[:-1]).to(query.device, sums),
    )
    ours = functools.partial(foveal.attention, pattern=pattern, scale=scale, return_lse=True, backend=backend)
    dense = functools.partial(dense_attention, pattern=pattern, scale=scale)
    if options.get("dropout_p"):
        columns = math.prod(key.shape[1:-2]) + (tensors["dextra_key"].shape[1] if "dextra_key" in tensors else 0)
        sizes = len(query), query.shape[-2], math.prod(query.shape[1:-2]), columns
        dense = functools.partial(dense, kept=kept_pairs(*sizes, options["dropout_p"], query.device))
    ours, dense = (as_function(each, tensors, options) for each in (ours, dense))
    dense(*primals)  # It caches its mask, which must not be made under a transform.
    got, plain = (derivative(each, primals, tangents, grads) for each in (ours, dense))
    exact = derivative(dense, *(tuple(tensor.double() for tensor in each) for each in (primals, tangents, grads)))
    for number, (result, usual, want) in enumerate(zip(got, plain, exact, strict=True)):
        assert (result.shape, result.dtype) == (usual.shape, usual.dtype), number
        finite = want.isfinite()
        assert not want.isnan().any(), number
        assert torch.equal(result[~finite].double(), want[~finite]), number
        error, plain_error = _largest((result - want)[finite]), _largest((usual - want)[finite].nan_to_num(0, 0, 0))
        rounding = (torch.finfo(query.dtype).eps + 16 * torch.finfo(sums).eps) * max(_largest(want[finite]), 1)
        assert error <= 2 * plain_error + rounding, (
            f"{number}: {error:.3g}, against {plain_error:.3g} for plain PyTorch"
        )
    return got, exact
