"""Random options that change scores. Each set of them is a kernel to compile, so tests draw on the same few."""

import math

import pytest
import torch

from foveal import Alibi, RelativeBias
from tests.support.reference import compare, joined

EVERYTHING = "tensor table alibi softcap sink extras dropout"


def make_options(target, inputs, pattern, names, *, extras=5):
    """Keywords for `attention`. The table is left out unless the pattern has windows that take one."""
    (query, key, value), names = inputs, names.split()
    batch, *tokens, heads, _ = query.shape
    biases, options = [], {}
    if "tensor" in names:
        biases.append(target.randn(heads, math.prod(tokens), math.prod(key.shape[1:-2])))
    if "table" in names and (neighborhoods := joined(pattern, "Neighborhood", "Partition")):
        kernel_size = getattr(neighborhoods[0], "kernel_size", None) or neighborhoods[0].size
        sizes = kernel_size if isinstance(kernel_size, tuple) else [kernel_size] * len(tokens)
        biases.append(RelativeBias(target.randn(heads, *(2 * size - 1 for size in sizes))))
    if "alibi" in names:
        biases.append(Alibi(target.randn(heads).abs() / 16, "end"))
    if biases:
        options["bias"] = tuple(biases) if len(biases) > 1 else biases[0]
    if "softcap" in names:
        options["softcap"] = 2.5
    if "sink" in names:
        options["sink"] = target.randn(heads) + 2
    if "extras" in names:
        options["extra_key"], options["extra_value"] = (
            target.randn(batch, extras, *t.shape[-2:]) for t in (key, value)
        )
        options["extra_mask"] = torch.rand(batch, extras, device=target.device) < 0.7
    if "dropout" in names:
        options["dropout_p"] = 0.25
    return options


def check(target, inputs, pattern=None, names="", **options):
    """Compare with gradients through lse too, without which that of a bias that is constant along rows is 0."""
    options = make_options(target, inputs, pattern, names) | options
    return compare(inputs, pattern, backend=target.backend, through_lse=True, **options)


def slow_in_the_interpreter(target, request, when=True):
    if target.is_interpreted and when and not request.config.getoption("thorough"):
        pytest.skip("runs with --thorough")


def skip_the_interpreter(target, when=True):
    if target.is_interpreted and when:
        pytest.skip("too slow in Triton's interpreter")
