"""The mask function, which a model calls once per forward for each kind of layer."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from transformers import masking_utils
from transformers.utils.import_utils import is_tracing

from ...patterns.checks import can_read
from . import rules
from .deferred import defer, labelled
from .pairs import Pairs, from_rule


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
    **_: Any,
) -> Tensor | None:
    """Eager attention's mask, together with the pairs it keeps. `use_vmap` marks a function of the caller's own."""
    device = torch.device(device)
    if isinstance(q_offset, Tensor):
        q_offset = q_offset.clone()  # A static cache counts on in place.
    padding = masking_utils.prepare_padding_mask(attention_mask, kv_length, kv_offset)
    if padding is not None and not is_tracing(padding) and can_read(padding) and padding.all():
        padding = None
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
    if q_length == 1 and not allow_is_causal_skip:
        # Decoding with a static cache. One row is cheap, and holds no position for compiled code to specialise on.
        row = visible()
        return labelled(_additive(row, dtype), Pairs(visible=row))

    rule = None if use_vmap else rules.read(mask_function)
    pairs = None if rule is None else from_rule(rule, (batch_size, q_length, kv_length), q_offset, kv_offset, device)
    if pairs is None and use_vmap:
        pairs = Pairs(visible=visible())
    else:
        if pairs is None:
            pairs = Pairs()
            pairs.predicate = functools.partial(_evaluate, mask_function, q_offset, kv_offset, device)
        if padding is not None:
            pairs.visible = padding[:, None, None, kv_offset : kv_offset + kv_length].bool()
    if torch.compiler.is_compiling():  # The compiler drops the mask if nothing reads it.
        return labelled(_additive(visible(), dtype), pairs)
    return defer(pairs, lambda: _additive(visible(), dtype), (batch_size, 1, q_length, kv_length), dtype, device)


def _additive(visible: Tensor, dtype: torch.dtype) -> Tensor:
    return torch.where(visible, visible.new_zeros((), dtype=dtype), torch.finfo(dtype).min)


def _evaluate(
    mask_function: Callable[..., Tensor], q_offset: int | Tensor, kv_offset: int, device: torch.device, *indices: Tensor
) -> Tensor:
    """On the device that holds the function's tensors. transformers makes one mask for all heads."""
    b, _, i, j = (index.to(device) for index in indices)
    return mask_function(b, b.new_zeros(()), i + q_offset, j + kv_offset).to(indices[0].device)
