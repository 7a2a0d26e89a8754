"""A row in FlexAttention's terms."""

from __future__ import annotations

import contextlib
import math
import types
from collections.abc import Callable, Sequence
from typing import Any
from unittest import mock

import torch
from torch import Tensor
from torch.nn.attention.flex_attention import BlockMask, create_block_mask, flex_attention
from torch.nn.functional import pad

from .._runtime import torch_compat
from .masks import BlockSparse, DocumentIds
from .operands import score_mod_of
from .reference import is_visible, table_entry
from .row import Row

_BLOCK = 128
_SMALL_TILES = {"fwd_BLOCK_M": 64, "fwd_BLOCK_N": 64, "fwd_num_stages": 3, "fwd_num_warps": 4}


def _listed(blocks: Tensor) -> tuple[Tensor, Tensor]:
    blocks = blocks.int()
    return blocks.sum(-1).int(), blocks.argsort(dim=-1, descending=True, stable=True).int()


def block_mask(row: Row) -> BlockMask:
    """Built a strip at a time: `create_block_mask` would hold every pair."""
    if isinstance(row.mask, BlockSparse):  # Every listed block is full, so no pair needs a `mask_mod`.
        layout = row.mask.layout(row)
        return BlockMask.from_kv_blocks(*_listed(torch.zeros_like(layout)), *_listed(layout), BLOCK_SIZE=row.mask.size)
    rule, count = is_visible(row), math.prod(row.tokens)
    keys = torch.arange(count + row.extras, device=row.device)

    def in_blocks(queries: Tensor) -> Tensor:
        visible = pad(rule(queries[:, None], keys), (0, -len(keys) % _BLOCK, 0, -len(queries) % _BLOCK))
        return visible.view(len(visible) // _BLOCK, _BLOCK, -1, _BLOCK)

    strips = map(in_blocks, keys[:count].split(8 * _BLOCK))
    some, every = map(torch.cat, zip(*((strip.any((1, 3)), strip.all((1, 3))) for strip in strips), strict=True))
    partial, full = _listed((some & ~every)[None, None]), _listed(every[None, None])
    return BlockMask.from_kv_blocks(
        *partial, *full, mask_mod=lambda b, h, i, j: rule(i, j), seq_lengths=(count, len(keys))
    )


def _score_mod(row: Row) -> Callable[..., Callable[..., Tensor] | None]:
    """As a function of the bias, if there is one."""
    softcap, entry = row.softcap, table_entry(row) if row.bias == "table" else None

    def given(bias: Tensor | None = None) -> Callable[..., Tensor] | None:
        if softcap is None and bias is None:
            return None

        def change(score: Tensor, b: Tensor, h: Tensor, i: Tensor, j: Tensor) -> Tensor:
            if softcap is not None:
                score = softcap * torch.tanh(score * (1 / softcap))
            if bias is None:
                return score
            return score + (bias[h, i, j] if entry is None else bias[h, *entry(i, j)])

        return change

    return given


def _reordered(tensor: Tensor, order: Tensor) -> Tensor:
    return tensor.flatten(1, -3).index_select(1, order).view(tensor.shape)


def arranged(row: Row, inputs: Sequence[Tensor]) -> list[Tensor]:
    """Flex takes tokens block by block, and extra tokens as more keys and values."""
    if isinstance(row.mask, BlockSparse):
        order = row.mask.blocks(row).argsort(stable=True)
        return [_reordered(tensor, order) for tensor in inputs]
    if not row.extras:
        return list(inputs)
    query, key, value, *bias, extra_key, extra_value = inputs
    return [query, *(torch.cat([t.flatten(1, -3), e], 1) for t, e in ((key, extra_key), (value, extra_value))), *bias]


def restored(row: Row, out: Tensor) -> Tensor:
    """In the row's order of tokens."""
    if isinstance(row.mask, BlockSparse):
        return _reordered(out, row.mask.blocks(row).argsort(stable=True).argsort())
    return out


def _has_small_blocks(row: Row) -> bool:
    return isinstance(row.mask, BlockSparse) and row.mask.size < _BLOCK


def compiling(row: Row) -> contextlib.AbstractContextManager[object]:
    """To hold while the row's backward compiles.

    Inductor drops its one backward configuration if that does not divide the blocks, before it reads `kernel_options`.
    """
    if not _has_small_blocks(row):
        return contextlib.nullcontext()
    tiles = types.SimpleNamespace(block_m1=64, block_n1=64, block_m2=64, block_n2=64, num_stages=2, num_warps=4)
    return mock.patch.object(torch_compat.inductor_choices(), "get_flex_attention_bwd_configs", return_value=[tiles])


def call(row: Row) -> Callable[..., Tensor]:
    """Of heads-first query, key and value, and the bias if there is one."""
    torch.compiler.reset()  # Past a few recompiles it would fall back on an unfused form.
    compiled: Callable[..., Any] = torch.compile(flex_attention, dynamic=False)
    if isinstance(row.mask, DocumentIds):
        create: Callable[..., Any] = torch.compile(create_block_mask, dynamic=False)
        arguments = row.mask.mask_mod(row), None, None, *row.tokens, *row.tokens, row.device
        return lambda *inputs: compiled(*inputs, None, create(*arguments))
    mask = None if row.pattern is None and row.mask is None else block_mask(row)
    score_mod = score_mod_of(row) or _score_mod(row)
    options: dict[str, Any] = {"kernel_options": _SMALL_TILES} if _has_small_blocks(row) else {}
    if row.kv_heads:
        options["enable_gqa"] = True
    return lambda query, key, value, *bias: compiled(query, key, value, score_mod(*bias), mask, **options)
