"""Validating a paged call. The other checks see keys and values in the shapes that they would have without pages."""

from __future__ import annotations

from typing import Any, NoReturn

import torch
from torch import Tensor

from ..kernels.contract import Inputs
from ..patterns import Packed, Pattern
from ..patterns.checks import check_device, check_held
from ..patterns.joins import sequences_in
from .checks import check_operands


def check_paged(query: Any, key: Any, value: Any, pattern: Pattern, page_table: Any) -> None:
    """Require pools of pages, and a table with a row for each sequence. Sizes may be symbolic."""
    check_operands(query, key, value, takes_float8=True)
    check_held("page_table", page_table, (torch.int32, torch.int64))
    check_device("page_table", page_table, query.device)
    k, v, table = tuple(key.shape), tuple(value.shape), tuple(page_table.shape)
    if len(k) != 4 or k[1] < 1:
        raise ValueError(
            f"with page_table, key must be [pages, page_size, kv_heads, dim] with a page_size from 1, got shape {k}"
        )
    if len(v) != 4 or v[:-1] != k[:-1]:
        raise ValueError(f"value must have key's pages, page_size and heads {k[:-1]}, got shape {v}")
    sequences = sequences_in(pattern)
    rows = sequences.query_offsets.shape[0] - 1 if isinstance(sequences, Packed) else (*query.shape, 0)[0]
    if len(table) != 2 or table[0] != rows:
        raise ValueError(f"page_table must be [sequences, most pages] with {rows} sequences, got shape {table}")


def without_pages(pool: Tensor, pattern: Pattern, page_table: Tensor | None) -> Tensor:
    """Return a tensor without data in the shape that a pool's tokens have for the pattern, biases and kernels.

    That is `[sequences, most pages * page_size, heads, dim]`. `Packed` lays those end to end, in a batch of 1.
    """
    if page_table is None:
        return pool
    batch, tokens = page_table.shape[0], page_table.shape[1] * pool.shape[1]
    if isinstance(sequences_in(pattern), Packed):
        batch, tokens = 1, batch * tokens
    return pool.new_empty(()).expand(batch, tokens, *pool.shape[2:])


def unpaged_inputs(inputs: Inputs, pattern: Pattern) -> Inputs:
    """Return the inputs with `without_pages` for key and value, from which a call's problem is described."""
    key, value = (without_pages(pool, pattern, inputs.page_table) for pool in inputs[1:3])
    return Inputs(inputs.query, key, value, inputs.terms)


def refuse_gradients() -> NoReturn:
    raise NotImplementedError(
        "attention with page_table has no gradients, but an input requires one: call it under torch.no_grad()"
    )
