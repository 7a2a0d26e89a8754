"""Attention with relative embeddings, whose terms become a bias with the blocks of the attention layout."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad

from ... import sparse
from ..._core.ops.checks import autocast
from ...sparse import BlockSparse
from ...sparse import _autograd as ops
from ...sparse._builders import reached
from ...sparse._checks import Shape, check_alike, check_same
from ...sparse._conversion import full_beside
from .attention import Operands, attend, operands
from .checks import WrongType, check_flag, check_shape, check_whole, integers
from .operands import Cache, dense
from .rows import outer

_MOST_RELATIONS = 8
_NARROW = 256
"""Each query meets all of a table up to this long. For a longer one, the host waits to learn which blocks are read."""


def _checked_bounds(given: Any) -> list[Shape]:
    if not isinstance(given, (tuple, list)) or not 1 <= len(given) <= _MOST_RELATIONS:
        raise ValueError(f"relation_bounds must be 1 to {_MOST_RELATIONS} pairs (lowest, highest), got {given!r}")
    bounds = [integers("a relation's bounds", pair, 2, -(2**63)) for pair in given]
    for low, high in bounds:
        if low > high:
            raise ValueError(f"a relation's lower bound must not exceed its upper one, got {low} and {high}")
    return bounds


def _check_uniqueness(hints: Any, relations: int) -> None:
    if hints is not None:
        if not isinstance(hints, (tuple, list)) or len(hints) != relations:
            raise ValueError(f"key_relations_are_unique must be {relations} bools, one a relation, got {hints!r}")
        for hint in hints:
            check_flag("key_relations_are_unique", hint)


def _per_token(name: str, given: Any, relations: int, owner: BlockSparse) -> Tensor:
    tensor = dense(name, given)
    check_shape(name, tensor.shape, (relations, *owner.shape[:2]))
    check_same("device", "q", owner.device, name, tensor.device)
    return tensor


def _coordinates(name: str, given: Any, relations: int, owner: BlockSparse) -> Tensor:
    tensor = _per_token(name, given, relations, owner)
    check_whole(name, tensor)
    return tensor.long()


def _validity(name: str, given: Any, relations: int, owner: BlockSparse) -> Tensor:
    if given is None:
        raise ValueError(f"query_relation_validity and key_relation_validity must be given together, but not {name}")
    tensor = _per_token(name, given, relations, owner)
    if tensor.dtype != torch.bool:
        raise WrongType(f"{name} must be bool, got {tensor.dtype}")
    return tensor.to(torch.int8)


def _looked_up(query: BlockSparse, table: Tensor, index: BlockSparse) -> Tensor:
    """`query[b, i] · table[b, index[b, i, j]]`, and 0 where the index is negative."""
    block, (batch, rows, _) = query.block_size, query.layout.shape
    table = pad(table, (0, 0, 0, -table.shape[1] % block))
    if table.shape[1] <= _NARROW:
        read = full_beside(query.layout, (batch, rows, table.shape[1] // block))
    else:
        read = reached(index, -1, (batch, rows * block, table.shape[1]), False)
    products = sparse.matmul(query, table.mT, at=read)
    return ops.gather(products.values, index.values, index._index, products._index, -1)


def _bias(call: Operands, given: Any, bounds: list[Shape], places: tuple[Tensor, Tensor], valid: Any) -> BlockSparse:
    values, tables = autocast(call.query.values, dense("relative_embeddings", given))
    lengths, (batch, _, depth) = [high - low + 1 for low, high in bounds], call.query.shape
    check_shape("relative_embeddings", tables.shape, (batch, sum(lengths), depth))
    check_alike("q", values, "relative_embeddings", tables)
    wide = torch.promote_types(values.dtype, torch.float32)  # Scores are not rounded to half precision either.
    query, bias = BlockSparse._of(values.to(wide), call.query.layout), None
    with torch.autocast(values.device.type, enabled=False):
        for relation, table in enumerate(tables.to(wide).split(lengths, 1)):
            low, high = bounds[relation]
            distances = outer(places[0][relation], -places[1][relation], call.pairs, call.block)
            index = (distances.clamp(low, high) - low).int()
            if valid is not None:
                votes = outer(valid[0][relation], valid[1][relation], call.pairs, call.block)
                index = index.masked_fill(votes != 2, -1)
            term = _looked_up(query, table, BlockSparse._of(index, call.pairs))
            bias = term if bias is None else bias + term
    assert bias is not None
    return BlockSparse._of(bias, call.pairs)


def flash_attention_relative_embeddings(
    q: Tensor,
    sparsity_layout_q: Tensor,
    k: Tensor,
    sparsity_layout_k: Tensor,
    v: Tensor,
    sparsity_layout_v: Tensor,
    attention_layout: Tensor,
    sparsity_block_size: int,
    query_relations: Tensor,
    key_relations: Tensor,
    relative_embeddings: Tensor,
    relation_bounds: Sequence[tuple[int, int]],
    *,
    key_relations_are_unique: Sequence[bool] | None = None,
    causal_lengths: Tensor | None = None,
    query_relation_validity: Tensor | None = None,
    key_relation_validity: Tensor | None = None,
    scale: float | None = None,
    attention_mask: Tensor | None = None,
    sparsity_layout_mask: Tensor | None = None,
    layout_cache: Cache = None,
    sparsity_layout_o: Tensor | None = None,
) -> Tensor:
    """`flash_attention`, where each relation adds the query's unscaled product with one of its embeddings.

    That is the one for the difference of the two tokens' coordinates, clamped to the relation's bounds.
    `key_relations_are_unique` has no effect.
    """
    given = q, sparsity_layout_q, k, sparsity_layout_k, v, sparsity_layout_v, attention_layout
    call, bounds = operands(*given, sparsity_block_size, layout_cache), _checked_bounds(relation_bounds)
    mask = call.mask(attention_mask, sparsity_layout_mask)
    _check_uniqueness(key_relations_are_unique, len(bounds))
    places = (
        _coordinates("query_relations", query_relations, len(bounds), call.query),
        _coordinates("key_relations", key_relations, len(bounds), call.key),
    )
    valid = None
    if query_relation_validity is not None or key_relation_validity is not None:
        valid = (
            _validity("query_relation_validity", query_relation_validity, len(bounds), call.query),
            _validity("key_relation_validity", key_relation_validity, len(bounds), call.key),
        )
    bias = _bias(call, relative_embeddings, bounds, places, valid)
    return attend(call, scale, mask, bias, causal_lengths, sparsity_layout_o)


def flash_attention_relative_embedding(
    q: Tensor,
    sparsity_layout_q: Tensor,
    k: Tensor,
    sparsity_layout_k: Tensor,
    v: Tensor,
    sparsity_layout_v: Tensor,
    attention_layout: Tensor,
    sparsity_block_size: int,
    query_relations: Tensor,
    key_relations: Tensor,
    relative_embedding: Tensor,
    relation_min: int,
    relation_max: int,
    *,
    key_relations_are_unique: bool = False,
    causal_lengths: Tensor | None = None,
    scale: float | None = None,
    attention_mask: Tensor | None = None,
    sparsity_layout_mask: Tensor | None = None,
    layout_cache: Cache = None,
    sparsity_layout_o: Tensor | None = None,
) -> Tensor:
    """`flash_attention_relative_embeddings` for one relation, with `[batch, tokens]` coordinates."""
    return flash_attention_relative_embeddings(
        *(q, sparsity_layout_q, k, sparsity_layout_k, v, sparsity_layout_v, attention_layout, sparsity_block_size),
        dense("query_relations", query_relations, 2)[None],
        dense("key_relations", key_relations, 2)[None],
        relative_embedding,
        [(relation_min, relation_max)],
        key_relations_are_unique=[key_relations_are_unique],
        causal_lengths=causal_lengths,
        scale=scale,
        attention_mask=attention_mask,
        sparsity_layout_mask=sparsity_layout_mask,
        layout_cache=layout_cache,
        sparsity_layout_o=sparsity_layout_o,
    )
