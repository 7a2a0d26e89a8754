"""DiNAT, which does not use transformers' attention interface.

Its own layer needs NATTEN 0.14's functions, and hands them `[batch, width, height, heads, dim]` tensors where they take
`[batch, heads, height, width, dim]`. No stand-in for them can mend that, so the layer's `forward` is replaced.
"""

from __future__ import annotations

import importlib
import inspect
from typing import Any
from unittest import mock

import transformers.utils
from torch import Tensor

from ..._core.ops.module_dropout import attend_through
from ..._core.patterns import Neighborhood

_MODULE = "transformers.models.dinat.modeling_dinat"


def take_over() -> None:
    """A transformers that has no DiNAT, or whose layer is called in another way, is left as it is."""
    try:
        # Its import would fail on a NATTEN that is installed but lacks those functions.
        with mock.patch.object(transformers.utils, "is_natten_available", return_value=False, create=True):
            module: Any = importlib.import_module(_MODULE)
    except ImportError:
        return
    layer = getattr(module, "NeighborhoodAttention", None)
    if layer is not None and _arguments(layer.forward) == _arguments(forward):
        layer.forward, module.requires_backends = forward, _requires_others


def _arguments(function: Any) -> list[str]:
    return list(inspect.signature(function).parameters)


def _requires_others(model: Any, backends: list[str]) -> None:
    transformers.utils.requires_backends(model, [backend for backend in backends if backend != "natten"])


def forward(self: Any, hidden_states: Tensor, output_attentions: bool | None = False) -> tuple[Tensor | None, ...]:
    size, pattern = self.attention_head_size, Neighborhood(self.kernel_size, dilation=self.dilation)
    heads = tuple([project(hidden_states).unflatten(-1, (-1, size)) for project in (self.query, self.key, self.value)])
    out, weights = attend_through(self.dropout, heads, pattern, size**-0.5, self.rpb, not output_attentions)
    return (out, weights) if output_attentions else (out,)
