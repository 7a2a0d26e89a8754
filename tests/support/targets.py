"""A backend, a device and a dtype for a test to run on."""

from typing import NamedTuple

import pytest
import torch


class Target(NamedTuple):
    backend: str
    device: str
    dtype: torch.dtype

    @property
    def is_interpreted(self):
        return self.backend != "eager" and self.device == "cpu"

    def randn(self, *shape):
        return torch.randn(shape, device=self.device).to(self.dtype)

    def inputs(self, queries, keys=None, *, batch=2, heads=2, kv_heads=None, dim=32, value_dim=None):
        """The interpreter is slow, so it gets one batch entry where the default is asked for."""
        batch = 1 if self.is_interpreted and batch == 2 else batch
        keys = (batch, *(queries if keys is None else keys), heads if kv_heads is None else kv_heads)
        shapes = (batch, *queries, heads, dim), (*keys, dim), (*keys, dim if value_dim is None else value_dim)
        return [self.randn(*shape) for shape in shapes]


def on(backend, device, dtype):
    marks = [pytest.mark.hopper if backend == "hopper" else pytest.mark.gpu] if device == "cuda" else []
    if backend == "portable" and device == "cpu":
        marks.append(pytest.mark.interpreter)
    return pytest.param(Target(backend, device, getattr(torch, dtype)), id=f"{backend}-{device}-{dtype}", marks=marks)
