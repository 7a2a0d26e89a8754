"""A row in FlexAttention's terms."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn.attention.flex_attention import BlockMask, flex_attention
from torch.nn.functional import pad

from .reference import is_visible, table_entry
from .rows import Row

_BLOCK = 128


def block_mask(row: Row) -> BlockMask:
    """Built a strip at a time: `create_block_mask` would hold every pair."""
    rule, count = is_visible(row), math.prod(row.tokens)
    keys = torch.arange(count + row.extras, device=row.device)

    def in_blocks(queries: Tensor) -> Tensor:
        visible = pad(rule(queries[:, None], keys), (0, -len(keys) % _BLOCK, 0, -len(queries) % _BLOCK))
        return visible.view(len(visible) // _BLOCK, _BLOCK, -1, _BLOCK)

    strips = map(in_blocks, keys[:count].split(8 * _BLOCK))
    some, every = map(torch.cat, zip(*((strip.any((1, 3)), strip.all((1, 3))) for strip in strips), strict=True))

    def listed(blocks: Tensor) -> tuple[Tensor, Tensor]:
        blocks = blocks[None, None].int()
        return blocks.sum(-1).int(), blocks.argsort(dim=-1, descending=True, stable=True).int()

    return BlockMask.from_kv_blocks(
        *listed(some & ~every), *listed(every), mask_mod=lambda b, h, i, j: rule(i, j), seq_lengths=(count, len(keys))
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


def joined(row: Row, inputs: Sequence[Tensor]) -> list[Tensor]:
    """Flex takes extra tokens as more keys and values."""
    if not row.extras:
        return list(inputs)
    query, key, value, *bias, extra_key, extra_value = inputs
    return [query, *(torch.cat([t.flatten(1, -3), e], 1) for t, e in ((key, extra_key), (value, extra_value))), *bias]


def call(row: Row) -> Callable[..., Tensor]:
    """Of heads-first query, key and value, and the bias if there is one."""
    torch.compiler.reset()  # Past a few recompiles it would fall back on an unfused form.
    compiled: Callable[..., Any] = torch.compile(flex_attention, dynamic=False)
    mask, score_mod = None if row.pattern is None else block_mask(row), _score_mod(row)
    return lambda query, key, value, *bias: compiled(query, key, value, score_mod(*bias), mask)
