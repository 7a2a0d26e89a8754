"""The relative errors of gradients against float64."""

import functools
import math

import torch

import foveal
from tests.support.reference import _results, dense_attention, differentiable, kept_pairs

MOST_ERROR = {torch.bfloat16: 6e-3, torch.float16: 1e-3}


def relative_error(got, want):
    return ((got.double() - want).norm() / want.norm()).item()


def gradient_errors(inputs, pattern=None, *, backend=None, call=None, through_lse=False, wanted=None, **options):
    """The relative error of each gradient, by the names of `differentiable`. `call` replaces `foveal.attention`."""
    query, key, value = inputs
    grads = [torch.randn(*query.shape[:-1], value.shape[-1]).to(query), torch.randn(query.shape[:-1]).to(query.device)]
    grads, tensors = grads[: 1 + through_lse], differentiable(inputs, options)
    wanted, dense = wanted or list(tensors), functools.partial(dense_attention, pattern=pattern)
    if options.get("dropout_p"):
        sizes = len(query), query.shape[-2], math.prod(query.shape[1:-2]), math.prod(key.shape[1:-2])
        dense = functools.partial(dense, kept=kept_pairs(*sizes, options["dropout_p"], query.device))
    call = call or functools.partial(foveal.attention, pattern=pattern, return_lse=through_lse, backend=backend)

    def with_lse(*arguments, **keywords):
        result = call(*arguments, **keywords)
        return result if isinstance(result, tuple) else (result, result)

    got = _results(with_lse, tensors, options, grads, wanted)
    exact = _results(dense, {name: tensor.double() for name, tensor in tensors.items()}, options, grads, wanted)
    return {name: relative_error(got[name], exact[name]) for name in wanted}


def assert_accurate(inputs, pattern=None, **options):
    errors = gradient_errors(inputs, pattern, **options)
    print({name: f"{error:.3%}" for name, error in errors.items()})
    assert all(error <= MOST_ERROR[inputs[0].dtype] for error in errors.values()), errors
