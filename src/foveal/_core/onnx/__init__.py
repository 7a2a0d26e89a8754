"""Attention in operations that ONNX has, for `torch.onnx.export`.

Queries go in tiles, and each tile gathers the keys that its windows cover, so memory follows the window. All of it is
computed from the shapes within the graph, so those may be dynamic.
"""

from __future__ import annotations

import math
import sys
from collections.abc import Sequence

import torch
from torch import Tensor

from ..._runtime.torch_compat import assume_constant_result
from ..patterns import Pattern, Predicate
from ..patterns.joins import list_members
from ..patterns.windowed import Windowed
from ..planning import scoring as roles
from .tiles import Pairs, Tiles, covering_parts, sees, tiles_for

Terms = Sequence[tuple[str, Tensor]]
"""Each with its role."""
_EXPORTED = roles.TENSOR, roles.TABLE, roles.SLOPES, roles.END_SLOPES, roles.SINK
_EXTRAS = roles.EXTRA_KEY, roles.EXTRA_VALUE, roles.EXTRA_MASK


@assume_constant_result
def is_exporting() -> bool:
    """Whether `torch.onnx.export` is tracing. This does not import its package.

    After an error the exporter tries again through Dynamo, which would take the answer to be no, and hide that error.
    """
    return "torch.onnx" in sys.modules and torch.onnx.is_in_onnx_export()


def check_pattern(pattern: Pattern) -> None:
    """Refuse a `Predicate` before it becomes a mask, through an operator that ONNX lacks."""
    if any(isinstance(member, Predicate) for member in list_members(pattern)):
        raise NotImplementedError("ONNX export takes a Predicate only once it is prepared")


def attend(
    inputs: Sequence[Tensor], pattern: Pattern, scale: float | None, softcap: float | None, terms: Terms
) -> tuple[Tensor, Tensor]:
    """Return the output and the lse of a validated call."""
    named, dtype = dict(terms), inputs[0].dtype
    if not all(role in _EXPORTED + _EXTRAS for role in named):
        raise NotImplementedError("ONNX export takes no score_mod, dropout, block-sparse bias, or Alibi under OnGrid")
    if torch.jit.is_tracing():
        raise NotImplementedError("ONNX export of foveal needs dynamo=True, which is the default")
    shapes, sums = (inputs[0].shape[1:-2], inputs[1].shape[1:-2]), torch.promote_types(dtype, torch.float32)
    query, key, value = (tensor.flatten(1, -3).to(sums) for tensor in inputs)
    query = query * (query.shape[-1] ** -0.5 if scale is None else scale)
    results, parts = [], covering_parts(pattern)
    for number, part in enumerate(parts):
        tiles = tiles_for(part, *shapes, query.device)
        pairs = Pairs(tiles.rows[:, :, None], tiles.columns[:, None], *shapes)
        visible = tiles.exists[:, None] & sees(pattern, pairs)
        if len(parts) > 1:  # A pair belongs to the first part that has it.
            visible = visible & sees(part, pairs)
            for earlier in parts[:number]:
                visible = visible & ~sees(earlier, pairs)
        logits = _logits(query[:, tiles.rows], key[:, tiles.columns], softcap)
        for role, term in terms:
            logits = logits + _bias(role, term, pattern, pairs).to(sums) if role in roles.BIASES else logits
        results.append(_untiled(_weigh(logits.masked_fill(~visible, -math.inf), value[:, tiles.columns]), tiles))
    if roles.EXTRA_KEY in named:
        results.append(_attend_extras(query, named, softcap))
    if roles.SINK in named:
        results.append((torch.zeros_like(results[0][0]), named[roles.SINK].to(sums).expand_as(results[0][1])))
    out, lse = results[0]
    if len(results) > 1:
        shares, lse = _softmax(torch.stack([each[1] for each in results], -1))
        out = (torch.stack([each[0] for each in results], -1) * shares[..., None, :]).sum(-1)
    return out.to(dtype).unflatten(1, shapes[0]), lse.unflatten(1, shapes[0])


def _by_head(tokens: Tensor, heads: int) -> Tensor:
    """Turn `[batch, tiles, tokens, kv_heads, dim]` into `[batch, heads, tiles, tokens, dim]`."""
    tokens, group = tokens.permute(0, 3, 1, 2, 4), heads // tokens.shape[3]
    return tokens if group == 1 else tokens.index_select(1, torch.arange(heads, device=tokens.device) // group)


def _logits(query: Tensor, key: Tensor, softcap: float | None) -> Tensor:
    products = _by_head(query, query.shape[3]) @ _by_head(key, query.shape[3]).mT
    return products if softcap is None else softcap * (products / softcap).tanh()


def _softmax(logits: Tensor) -> tuple[Tensor, Tensor]:
    """Return the weights and the lse, which are 0 and -inf where all logits are -inf."""
    top = logits.amax(-1, keepdim=True)
    weights = (logits - top.masked_fill(top == -math.inf, 0)).exp()
    total = weights.sum(-1, keepdim=True).clamp_min(1)
    return weights / total, (top + total.log()).squeeze(-1)


def _weigh(logits: Tensor, value: Tensor) -> tuple[Tensor, Tensor]:
    """Return the output and the lse, with the tiles' rows on one axis before the heads."""
    weights, lse = _softmax(logits)
    return (weights @ _by_head(value, logits.shape[1])).flatten(2, 3).transpose(1, 2), lse.flatten(2).transpose(1, 2)


def _untiled(results: tuple[Tensor, Tensor], tiles: Tiles) -> tuple[Tensor, Tensor]:
    return results[0].index_select(1, tiles.places), results[1].index_select(1, tiles.places)


def _attend_extras(query: Tensor, named: dict[str, Tensor], softcap: float | None) -> tuple[Tensor, Tensor]:
    key, value = (named[role].to(query.dtype)[:, None] for role in _EXTRAS[:2])
    logits = _logits(query[:, None], key, softcap)
    if (seen := named.get(roles.EXTRA_MASK)) is not None:
        logits = logits.masked_fill(~seen[:, None, None, None], -math.inf)
        value = value.masked_fill(~seen[:, None, :, None, None], 0)
    return _weigh(logits, value)


def _bias(role: str, term: Tensor, pattern: Pattern, pairs: Pairs) -> Tensor:
    """Return a bias that broadcasts to `[batch, heads, tiles, rows, columns]`."""
    if role == roles.TENSOR:
        return pairs.look_up(term)
    if role != roles.TABLE:
        return -term[..., None, None, None] * pairs.ahead(role == roles.END_SLOPES).abs()
    (windowed,) = (part for part in pattern._conjuncts() if isinstance(part, Windowed))
    entries = pairs.rows.new_zeros(())
    for window, (query, key), size in zip(
        windowed._windows(term.ndim - 1), pairs.places(), term.shape[1:], strict=True
    ):
        entries = entries * size + (key // window.dilation - query // window.dilation + size // 2).clamp(0, size - 1)
    return term.flatten(1)[:, entries]
