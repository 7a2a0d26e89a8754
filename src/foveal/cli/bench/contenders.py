"""foveal and its peers, each as a function of heads-last query, key and value."""

from __future__ import annotations

import functools
import importlib.util
import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.attention.flex_attention import BlockMask, flex_attention
from torch.nn.functional import scaled_dot_product_attention

from ...ops.attention import attention
from ...patterns import Causal, Neighborhood
from .reference import is_visible
from .rows import Row

Attend = Callable[..., Tensor]
_BLOCK = 128  # FlexAttention's.


def _heads_first(function: Attend) -> Attend:
    def attend(*inputs: Tensor) -> Tensor:
        out = function(*(tensor.flatten(1, -3).transpose(1, 2) for tensor in inputs))
        return out.transpose(1, 2).unflatten(1, inputs[0].shape[1:-2])

    return attend


def pytorch_call(row: Row) -> Attend:
    """PyTorch's own attention on heads-first tensors, with a dense mask where it needs one."""
    if row.pattern is None or isinstance(row.pattern, Causal):
        return functools.partial(scaled_dot_product_attention, is_causal=row.pattern is not None)
    tokens = torch.arange(math.prod(row.tokens), device=row.device)
    mask = torch.where(is_visible(row)(tokens[:, None], tokens), 0, -math.inf)  # A bool one is converted on every call.
    return functools.partial(scaled_dot_product_attention, attn_mask=mask.to(row.dtype))


def _cudnn(row: Row) -> Attend:
    call = pytorch_call(row)

    def attend(*inputs: Tensor) -> Tensor:
        with sdpa_kernel(SDPBackend.CUDNN_ATTENTION):
            return call(*inputs)

    return _heads_first(attend)


def _block_mask(row: Row) -> BlockMask:
    """Built a strip at a time: `create_block_mask` would hold every pair."""
    rule, tokens = is_visible(row), torch.arange(math.prod(row.tokens), device=row.device)
    strips = (
        rule(strip[:, None], tokens).view(-1, _BLOCK, len(tokens) // _BLOCK, _BLOCK) for strip in tokens.split(1024)
    )
    some, every = map(torch.cat, zip(*((strip.any((1, 3)), strip.all((1, 3))) for strip in strips), strict=True))

    def listed(blocks: Tensor) -> tuple[Tensor, Tensor]:
        blocks = blocks[None, None].int()
        return blocks.sum(-1).int(), blocks.argsort(dim=-1, descending=True, stable=True).int()

    return BlockMask.from_kv_blocks(*listed(some & ~every), *listed(every), mask_mod=lambda b, h, i, j: rule(i, j))


def _flex(row: Row) -> Attend:
    torch.compiler.reset()  # Past a few recompiles it would fall back on an unfused form.
    compiled: Callable[..., Any] = torch.compile(flex_attention, dynamic=False)
    return _heads_first(functools.partial(compiled, block_mask=None if row.pattern is None else _block_mask(row)))


def _natten(row: Row) -> Attend:
    import natten

    assert isinstance(row.pattern, Neighborhood)
    function = getattr(natten, f"na{len(row.tokens)}d")
    return functools.partial(function, kernel_size=row.pattern.kernel_size, stride=row.pattern.stride)


def _foveal(row: Row, backend: str | None = None) -> Attend:
    return functools.partial(attention, pattern=row.pattern, backend=backend)


MAKERS: dict[str, Callable[[Row], Attend]] = {
    "foveal": _foveal,
    "portable": functools.partial(_foveal, backend="portable"),
    "pytorch": lambda row: _heads_first(pytorch_call(row)),
    "cudnn": _cudnn,
    "flex": _flex,
    "natten": _natten,
}


def names_for(row: Row) -> list[str]:
    peers = [peer for peer in row.peers if peer != "natten" or importlib.util.find_spec("natten")]
    return ["foveal", *(["portable"] if row.clock == "gpu" else []), *peers]
