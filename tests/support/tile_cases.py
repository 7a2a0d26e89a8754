"""What the tests of the tile language's kernels share."""

import inspect
from pathlib import Path

import pytest
import torch

from foveal import tile
from foveal.tile import Tensor

POISON = -77
interpreted = pytest.mark.interpreter
"""For what the compiler settles before Triton sees it, and so is not worth compiling for a GPU."""


def in_blocks(*tensors, width=4):
    return tuple(tensor.tile((width,) * tensor.ndim) if tensor.ndim else tensor for tensor in tensors)


def blockwise(application, *tensors, width=4, **options):
    """Each program gets a block of each tensor. Without `tensors`, all parameters are vectors."""
    tensors = tensors or [Tensor(1) for _ in inspect.signature(application).parameters]
    return tile.make(lambda *roots: in_blocks(*roots, width=width), application, tensors, **options)


def rows_of_blocks(matrix, width=4):
    """Each program gets a row, as a sequence of blocks."""
    rows = matrix.tile((1, width)).tile((1, -1)).squeeze(1)
    rows.dtype = rows.dtype.squeeze(0)
    rows.dtype.dtype = rows.dtype.dtype.squeeze(0)
    return rows


def numbers(*shape, device="cpu", dtype=torch.float32):
    """Counts from 1. Sums and products of these are exact, so tests need no tolerance."""
    return torch.arange(1, torch.Size(shape).numel() + 1, device=device).reshape(shape).to(dtype)


def poisoned(*shape, device="cpu", dtype=torch.float32):
    return torch.full(shape, POISON, device=device, dtype=dtype)


def result(kernel, x, *arguments, **keywords):
    """Of a kernel whose last tensor is an output like `x`."""
    out = torch.full_like(x, POISON)
    assert kernel(x, *arguments, out, **keywords) is None
    return out


def assert_equal(actual, expected):
    if not isinstance(expected, torch.Tensor):
        expected = torch.tensor(expected, dtype=actual.dtype)
    torch.testing.assert_close(actual.cpu(), expected.cpu(), rtol=0, atol=0, equal_nan=True)


def source(kernel):
    return Path(kernel._source).read_text()
