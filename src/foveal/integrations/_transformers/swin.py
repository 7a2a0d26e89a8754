"""Swin, whose layer rolls the map, cuts it into windows and builds a mask before it calls the attention interface.

Under `attn_implementation="foveal"` the layer attends on the map in place instead, with a `Partition`.
"""

from __future__ import annotations

import functools
import importlib
import inspect
from collections.abc import Callable
from typing import Any

from torch import Tensor

from ..._core.ops.attention import attention
from ..._core.patterns import Partition, RelativeBias
from ..._runtime.torch_compat import has_forward_hooks
from . import NAME

_ARGUMENTS = ["self", "hidden_states", "input_dimensions", "always_partition", "kwargs"]


def take_over() -> None:
    """Wrap the layer's `forward`. A transformers whose Swin is built in another way is left as it is."""
    module: Any = importlib.import_module("transformers.models.swin.modeling_swin")
    stock = module.SwinLayer.forward
    is_known = hasattr(module, "SwinRelativePositionBias") and list(inspect.signature(stock).parameters) == _ARGUMENTS
    if is_known and not hasattr(stock, "runs_on_foveal"):
        module.SwinLayer.forward = _wrapped(stock)


def _wrapped(stock: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(stock)
    def forward(
        self: Any, hidden_states: Tensor, input_dimensions: Any, always_partition: bool = False, **kwargs: Any
    ) -> Any:
        if self.attention.config._attn_implementation == NAME:
            if not always_partition:
                self.set_shift_and_window_size(input_dimensions)
            if _needs_no_windows(self, hidden_states, kwargs):
                return _run_layer(self, hidden_states, *input_dimensions), None
        return stock(self, hidden_states, input_dimensions, always_partition, **kwargs)

    forward.runs_on_foveal = True  # type: ignore[attr-defined]
    return forward


def _needs_no_windows(layer: Any, tokens: Tensor, options: dict[str, Any]) -> bool:
    """Return whether nothing watches the modules that take windows, and their table is at hand and fits."""
    block, bias = layer.attention, layer.attention.relative_position_bias
    is_watched = options.get("output_attentions") or has_forward_hooks(block) or has_forward_hooks(bias)
    is_loaded = bias.relative_position_bias_table.device == tokens.device  # An offloaded one comes with its call.
    return not is_watched and is_loaded and tuple(bias.window_size) == (layer.window_size,) * 2


def _run_layer(layer: Any, tokens: Tensor, height: int, width: int) -> Tensor:
    """Run one layer. Swin pads the map to whole windows, and those tokens are keys like any other."""
    block, size = layer.attention, layer.window_size
    grid = layer.layernorm_before(tokens).unflatten(1, (height, width))
    if height % size or width % size:
        grid, _ = layer.maybe_pad(grid, height, width)
    heads = [
        project(grid).unflatten(-1, (-1, block.head_dim)) for project in (block.q_proj, block.k_proj, block.v_proj)
    ]
    # Swin's table is indexed by the query's place minus the key's, the other way round from a RelativeBias.
    table = block.relative_position_bias.relative_position_bias_table.flip(0).T.unflatten(1, (2 * size - 1, -1))
    out = attention(
        heads[0],
        heads[1],
        heads[2],
        Partition(size, int(layer.shift_size)),
        scale=block.scaling,
        bias=RelativeBias(table),
        dropout_p=block.attention_dropout if block.training else 0,
    )
    out = layer.dropout(block.o_proj(out[:, :height, :width].flatten(-2).flatten(1, 2)))
    tokens = tokens + layer.drop_path(out)
    return tokens + layer.dropout(layer.mlp(layer.layernorm_after(tokens)))
