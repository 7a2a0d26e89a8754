"""The forward and backward passes behind every entry point. Tensors and the lse keep FlashAttention's shapes."""

from __future__ import annotations

import contextlib
import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from ..._core.kernels.dropout import kept
from ..._core.kernels.support import WIDEST
from ..._core.ops.attention import attention
from ..._core.ops.autograd import is_plain
from ..._core.ops.checks import FLOAT8
from ..._core.ops.seed import draw_seed
from ..._core.ops.shards import Options, attend_with_seed, make_deterministic, shard_gradients
from ..._core.patterns import Alibi, Pattern
from ..._core.patterns.joins import Intersection
from ..._runtime.calls import deterministically
from .._errors import ArgumentError
from .arguments import Scores, check_rank, translated
from .sequences import PACKED, Layout, Sequences

_HALF = torch.float16, torch.bfloat16
_ALWAYS_DETERMINISTIC = "portable"
"""The backend of a traced call with `deterministic`, since a graph records only its operators' arguments."""
_ROUNDED = 128
"""FlashAttention pads the token axes of its by-products to multiples of this."""


def attend(
    q: Any, k: Any, v: Any, sequences: Sequences, scores: Scores, wants_lse: bool = False, seed: Tensor | None = None
) -> Any:
    """Return the output, or with `wants_lse` also the lse: heads last, without a gradient, -inf for an empty row."""
    try:
        layout = _layout(q, k, v, sequences, scores)
        if _is_recast(q, k, v):
            with torch.autocast(q.device.type, enabled=False):
                return attend(q, k, v, sequences, scores, wants_lse, seed)
        _, queries, keys = layout
        q, k, v, pattern = queries.to_native(q), keys.to_native(k), keys.to_native(v), _pattern(layout, scores)
        is_recorded = scores.deterministic and (q.requires_grad or k.requires_grad or v.requires_grad)
        call = q, k, v, pattern, sequences.table, scores, wants_lse, seed
        if not (is_recorded and torch.is_grad_enabled() and _may_add_in_any_order(q, v)):
            results = _attend(*call, None)
        elif not is_plain(q, k, v, scores.slopes):
            results = _attend(*call, _ALWAYS_DETERMINISTIC)
        else:
            with deterministically():  # So that the right backward is compiled ahead.
                results = _attend(*call, None)
            make_deterministic(results[0] if wants_lse else results)
    except (TypeError, ValueError) as error:
        raise translated(error) from None
    if not wants_lse:
        return queries.from_native(results)
    return queries.from_native(results[0]), queries.from_native(results[1].detach())


def _attend(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    pattern: Pattern | None,
    table: Tensor | None,
    scores: Scores,
    wants_lse: bool,
    seed: Tensor | None,
    backend: str | None,
) -> Any:
    if seed is not None:
        return attend_with_seed(q, k, v, _options(pattern, scores, seed, backend))
    return attention(
        q,
        k,
        v,
        pattern,
        scale=scores.scale,
        bias=None if scores.slopes is None else _alibi(scores.slopes),
        softcap=scores.softcap,
        dropout_p=scores.dropout_p,
        return_lse=wants_lse,
        backend=backend,
        page_table=table,
    )


def _layout(q: Any, k: Any, v: Any, sequences: Sequences, scores: Scores) -> Layout:
    """Slopes for each sequence need a batch entry for each."""
    slopes = scores.slopes
    return sequences.layout(q, k, v, isinstance(slopes, Tensor) and slopes.ndim == 2 and slopes.shape[0] > 1)


def _pattern(layout: Layout, scores: Scores) -> Pattern | None:
    """Join as `&` would, without its checks, which bands that are aligned at the end always pass."""
    if layout.pattern is None or scores.band is None:
        return scores.band if layout.pattern is None else layout.pattern
    return Intersection((layout.pattern, *scores.band._conjuncts()))


def _is_recast(q: Tensor, k: Tensor, v: Tensor) -> bool:
    """Whether autocast would change tensors that FlashAttention takes as they are."""
    kind = "cuda" if q.is_cuda else "cpu"
    if not torch.is_autocast_enabled(kind) or (kind == "cpu" and not q.is_cpu):
        return False
    return (
        q.dtype in _HALF
        and k.dtype == v.dtype
        and k.dtype in (q.dtype, FLOAT8)
        and q.dtype != torch.get_autocast_dtype(kind)
    )


def _may_add_in_any_order(q: Tensor, v: Tensor) -> bool:
    """Whether backward may be `hopper`'s single pass, which alone is not repeatable. Autocast may yet cast float32."""
    has_kernel = q.is_cuda and max(q.shape[-1], v.shape[-1]) <= WIDEST
    is_half = q.dtype in _HALF or (q.dtype == torch.float32 and torch.is_autocast_enabled("cuda"))
    return has_kernel and is_half and not torch.are_deterministic_algorithms_enabled()


def _alibi(slopes: Any) -> Alibi:
    return Alibi(slopes.detach() if isinstance(slopes, Tensor) and slopes.requires_grad else slopes, "end")


def _options(pattern: Pattern | None, scores: Scores, seed: Tensor | None, backend: str | None) -> Options:
    bias = None if scores.slopes is None else _alibi(scores.slopes)
    return Options(pattern, scores.scale, bias, scores.softcap, scores.dropout_p, seed, backend)


def attend_with_by_products(
    q: Any, k: Any, v: Any, sequences: Sequences, scores: Scores, wants_mask: bool
) -> tuple[Tensor, Tensor, Tensor, Tensor | None]:
    """Return FlashAttention 2's output, lse and `S_dmask`, and dropout's seed if there is one."""
    seed = None
    if scores.dropout_p != 0 and isinstance(q, Tensor):
        if sequences.table is not None:
            raise ArgumentError("foveal cannot return the lse of a call that has both dropout and a block_table")
        seed = draw_seed(q.device)
    out, lse = attend(q, k, v, sequences, scores, True, seed)
    mask = _dropout_signs(q, k, v, sequences, scores, seed) if wants_mask and seed is not None else out.new_empty(0)
    return out, lse_of_two(lse, q, k, sequences, scores), mask, seed


def lse_of_two(lse: Tensor, q: Tensor, k: Tensor, sequences: Sequences, scores: Scores) -> Tensor:
    """Return the lse as FlashAttention 2 does: heads before tokens, and +inf for an empty row."""
    lse = (lse + _lse_shift(q, k, sequences, scores) if scores.shifts_lse else lse).mT
    return torch.nan_to_num(lse, math.nan, math.inf, math.inf, out=lse.new_empty(lse.shape))


def _lse_shift(q: Tensor, k: Tensor, sequences: Sequences, scores: Scores) -> Tensor:
    assert scores.slopes is not None
    numbers, places = sequences.locate_queries(q)
    positions = places + (sequences.key_lengths(q, k) - sequences.query_lengths(q))[numbers]
    return scores.slopes.detach().float().expand(sequences.count(q), -1)[numbers] * positions[..., None]


def _dropout_signs(q: Tensor, k: Tensor, v: Tensor, sequences: Sequences, scores: Scores, seed: Tensor) -> Tensor:
    """Return `[sequences, heads, queries, keys]` with 1 for the pairs that dropout keeps and -1 for the others."""
    count, heads, is_batched = sequences.count(q), q.shape[-2], sequences.query_offsets is None
    lengths = (q.shape[1], k.shape[1]) if is_batched else (int(sequences.longest_queries), int(sequences.longest_keys))
    entries, each_head, rows, columns = (
        torch.arange(size, dtype=torch.int32, device=q.device) for size in (count, heads, *map(_rounded, lengths))
    )
    entries, rows = entries.view(-1, 1, 1, 1), rows[:, None]
    if _layout(q, k, v, sequences, scores).queries is PACKED:  # The kernels number all tokens of their one entry.
        rows, columns = rows + sequences.query_offsets[entries].int(), columns + sequences.key_offsets[entries].int()
        entries = entries * 0
    is_kept = kept(seed, entries * heads + each_head[:, None, None], rows, columns, scores.dropout_p)
    return is_kept.to(q.dtype) * 2 - 1


def _rounded(tokens: int) -> int:
    return (tokens + _ROUNDED - 1) // _ROUNDED * _ROUNDED


def differentiate(
    inputs: Sequence[Any],
    results: Sequence[Any],
    targets: Sequence[Any],
    sequences: Sequences,
    scores: Scores,
    rng_state: Any = None,
) -> Tensor:
    """Overwrite `dq, dk, dv` with these keys' share of the gradients, and return the padded sums of `dout * out`.

    `inputs` are `q, k, v`, and `results` are `dout, out, softmax_lse`, which may be merged over more keys.
    """
    (q, k, v), (dout, out, lse) = inputs, results
    try:
        _, queries, keys = layout = _layout(q, k, v, sequences, scores)
        _check_backward(inputs, results, targets)
        is_forced = scores.deterministic and _may_add_in_any_order(q, v)
        backend = _ALWAYS_DETERMINISTIC if is_forced and not is_plain(q, k, v) else None
        mode = deterministically() if is_forced and backend is None else contextlib.nullcontext()
        options = _options(_pattern(layout, scores), scores, _seed_of(rng_state, q, scores), backend)
        with mode, torch.no_grad(), torch.autocast(q.device.type, enabled=False):
            lse = lse.mT - _lse_shift(q, k, sequences, scores) if scores.shifts_lse else lse.mT
            sides = queries, keys, keys
            native = [side.to_native(tensor) for side, tensor in zip(sides, inputs, strict=True)]
            merged = queries.to_native(out), queries.to_native(lse), queries.to_native(dout)
            grads = shard_gradients(native, options, *merged, [target is not None for target in targets])
            for side, target, grad in zip(sides, targets, grads, strict=True):
                if target is not None:
                    target.copy_(side.from_native(grad))
            sums = (dout.float() * out).sum(-1, dtype=torch.float32).mT
    except (TypeError, ValueError) as error:
        raise translated(error) from None
    tokens = sums.shape[-1]
    padding = _rounded(tokens) - tokens if sequences.query_offsets is None else _ROUNDED * sequences.count(q)
    return torch.constant_pad_nd(sums, (0, padding)).contiguous()


def _seed_of(rng_state: Any, q: Tensor, scores: Scores) -> Tensor | None:
    if scores.dropout_p == 0:
        return None
    if not isinstance(rng_state, Tensor) or rng_state.shape != (2,):
        raise ArgumentError(f"backward with dropout_p needs the rng_state that forward returned, got {rng_state!r}")
    return rng_state.to(q.device, torch.int32)


def _check_backward(inputs: Sequence[Tensor], results: Sequence[Any], targets: Sequence[Any]) -> None:
    q, _, v = inputs
    out = (*q.shape[:-1], v.shape[-1])
    shapes = out, out, (*q.shape[:-3], q.shape[-2], q.shape[-3]), *[tuple(each.shape) for each in inputs]
    names = "dout", "out", "softmax_lse", "dq", "dk", "dv"
    for place, (name, tensor, shape) in enumerate(zip(names, (*results, *targets), shapes, strict=True)):
        if tensor is not None or place < 3:
            check_rank(name, tensor, len(shape), "of as many axes as forward's")
            if tuple(tensor.shape) != shape or tensor.device != q.device:
                raise ArgumentError(
                    f"{name} must have shape {shape} on {q.device}, got {tuple(tensor.shape)} on {tensor.device}"
                )
