"""The mask function, which a model calls once per forward for each kind of layer."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from transformers import masking_utils

from . import documents, rules
from .deferred import defer, labelled
from .padding import as_run, find_unpadded
from .pairs import Pairs, from_rule
from .reading import is_readable, on_host

# These take any mask for bools, and so would attend to just the keys that a float mask hides.
_NEEDING_BOOLS = ("nemotron_asr_streaming_encoder",)
_CAUSAL = rules.read(masking_utils.causal_mask_function)


def make_mask(
    batch_size: int,
    q_length: int,
    kv_length: int,
    q_offset: int | Tensor = 0,
    kv_offset: int = 0,
    mask_function: Callable[..., Any] = masking_utils.causal_mask_function,
    attention_mask: Tensor | None = None,
    *,
    allow_is_causal_skip: bool = True,
    allow_is_bidirectional_skip: bool = False,
    use_vmap: bool = False,
    dtype: torch.dtype = torch.float32,
    device: torch.device | str = "cpu",
    config: Any = None,
    **_: Any,
) -> Tensor | None:
    """Eager attention's mask, together with the pairs it keeps. `use_vmap` marks a function of the caller's own."""
    device = torch.device(device)
    if isinstance(q_offset, Tensor):
        q_offset = q_offset.clone()  # A static cache counts on in place.
    padding = masking_utils.prepare_padding_mask(attention_mask, kv_length, kv_offset)
    is_real = on_host(padding.bool()) if padding is not None and is_readable(padding) else None
    if is_real is not None and is_real.all():
        padding = None
    rule = None if use_vmap or (q_length == 1 and not allow_is_causal_skip) else _read(mask_function)
    starts = _take_starts(config, rule, (batch_size, q_length, kv_length))
    if starts is not None:
        q_offset = 0  # The cache is empty.
        mask_function, rule = _within_documents(mask_function, rule, starts.to(device), kv_length)
    if padding is None and allow_is_bidirectional_skip and mask_function is masking_utils.bidirectional_mask_function:
        return None
    visible = functools.partial(
        masking_utils.sdpa_mask,
        batch_size=batch_size,
        q_length=q_length,
        kv_length=kv_length,
        q_offset=q_offset,
        kv_offset=kv_offset,
        mask_function=mask_function,
        attention_mask=padding,
        allow_is_causal_skip=False,
        use_vmap=use_vmap,
        device=device,
    )
    if getattr(config, "model_type", None) in _NEEDING_BOOLS:
        return visible()
    if q_length == 1 and not allow_is_causal_skip:
        # Decoding with a static cache. One row is cheap, and holds no position for compiled code to specialise on.
        row = visible()
        own = Pairs(visible=row)
        has_no_gap = padding is None and not use_vmap and mask_function is masking_utils.causal_mask_function
        if has_no_gap:
            own.unpadded = as_run(row[:, 0, 0])
        elif is_readable(row):
            own.unpadded = find_unpadded(on_host(row[:, 0, 0]), 1, kv_length, (None, None), device)
        return labelled(_additive(row, dtype), own)

    pairs = None if rule is None else from_rule(rule, (batch_size, q_length, kv_length), q_offset, kv_offset, device)
    if pairs is None and use_vmap:
        pairs = Pairs(visible=visible())
    else:
        if pairs is None:
            pairs = Pairs()
            pairs.predicate = functools.partial(_evaluate, mask_function, q_offset, kv_offset, device)
        if padding is not None:
            pairs.visible = padding[:, None, None, kv_offset : kv_offset + kv_length].bool()
            if is_real is not None and pairs.offsets is None and pairs.predicate is None:
                filled = kv_length if pairs.filled is None else int(q_offset) - kv_offset + q_length
                own_keys, band = is_real[:, kv_offset : kv_offset + kv_length], (pairs.left, pairs.right)
                pairs.unpadded = find_unpadded(own_keys, q_length, min(filled, own_keys.shape[1]), band, device)
    if torch.compiler.is_compiling():  # The compiler drops the mask if nothing reads it.
        return labelled(_additive(visible(), dtype), pairs)
    return defer(pairs, lambda: _additive(visible(), dtype), (batch_size, 1, q_length, kv_length), dtype, device)


def _read(mask_function: Callable[..., Any]) -> rules.Rule | None:
    """Return a mask function's rule. That of plain causal attention is read only once."""
    return _CAUSAL if mask_function is masking_utils.causal_mask_function else rules.read(mask_function)


def _take_starts(config: Any, rule: rules.Rule | None, shape: tuple[int, int, int]) -> Tensor | None:
    """Return where the documents of the model's call start, if this mask is over its tokens, and note that."""
    found, (batch, queries, keys) = documents.current(), shape
    if found is None or found.starts is None or not found.concern(config) or found.shape != (batch, queries):
        return None
    is_bidirectional = rule is not None and rule.right != 0
    if keys < queries or (is_bidirectional and (found.is_causal_only or keys != queries)):
        return None
    found.is_applied = True
    return found.starts


def _within_documents(
    mask_function: Callable[..., Any], rule: rules.Rule | None, starts: Tensor, keys: int
) -> tuple[Callable[..., Any], rules.Rule | None]:
    """Narrow a mask function and its rule to the pairs within a document. Chunks then count from its first token."""
    starts = torch.constant_pad_nd(starts, (0, keys - starts.shape[1]))
    numbers, positions = starts.cumsum(1), None
    if rule is not None and rule.chunks is not None and rule.positions is None:
        places, first = torch.arange(keys, device=starts.device), rule.chunks[1][:, None]
        positions = places - torch.where(starts, places - first, 0).cummax(1).values.clamp(min=0)
        rule = rule._replace(positions=positions)
    if rule is not None:
        rule = rule._replace(documents=numbers if rule.documents is None else numbers + rule.documents)
    return functools.partial(_evaluate_within, mask_function, numbers, positions), rule


def _evaluate_within(
    mask_function: Callable[..., Tensor], numbers: Tensor, positions: Tensor | None, *indices: Tensor
) -> Tensor:
    b, h, i, j = indices
    pair = (i, j) if positions is None else (positions[b, i], positions[b, j])
    return mask_function(b, h, *pair) & (numbers[b, i] == numbers[b, j])


def _additive(visible: Tensor, dtype: torch.dtype) -> Tensor:
    return torch.where(visible, visible.new_zeros((), dtype=dtype), torch.finfo(dtype).min)


def _evaluate(
    mask_function: Callable[..., Tensor], q_offset: int | Tensor, kv_offset: int, device: torch.device, *indices: Tensor
) -> Tensor:
    """On the device that holds the function's tensors. transformers makes one mask for all heads."""
    b, _, i, j = (index.to(device) for index in indices)
    return mask_function(b, b.new_zeros(()), i + q_offset, j + kv_offset).to(indices[0].device)
