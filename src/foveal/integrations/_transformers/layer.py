"""The attention function, which a model calls in every layer."""

from __future__ import annotations

from types import NoneType
from typing import Any

import torch
from torch import Tensor
from transformers.utils import logging

from ..._core.ops.attention import attention
from ..._core.ops.repeats import can_repeat, repeat
from ..._core.ops.sdpa import compact
from ..._core.patterns import Mask
from ..._errors import UnsupportedError
from . import continuous
from .deferred import dense, pairs_of, shape_of
from .documents import KEYWORD, Offsets, given_offsets
from .pairs import Pairs

_LOGGER: Any = logging.get_logger("transformers.integrations.foveal")
# These change the result. Models also pass on every keyword of their own forward, so unknown ones cannot be refused.
_UNSUPPORTED = "block_indices", "cache", "head_mask"
_NUMBERS = NoneType, float, int
# Without a mask these are bidirectional, as under eager attention, though their flags say causal or windowed.
_MISFLAGGED = (
    "BridgeTowerSelfAttention",
    "LightGlueAttention",
    "Phi4MultimodalVisionAttention",
    "DiffusionGemmaDecoderTextAttention",
)


def attend(
    module: torch.nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Tensor | None = None,
    dropout: float = 0,
    scaling: float | None = None,
    *,
    softcap: float | None = None,
    s_aux: Tensor | None = None,
    sinks: Tensor | None = None,
    position_bias: Tensor | None = None,
    indices: Tensor | None = None,
    **kwargs: Any,
) -> tuple[Tensor, None]:
    """From `[batch, heads, tokens, dim]` to `[batch, tokens, heads, dim]`. There are no weights to return.

    `s_aux` has a sink for each head, and `sinks` one for each query. `indices` lists the keys of each query.
    """
    for name in _UNSUPPORTED:
        if kwargs.get(name) is not None:
            raise UnsupportedError(f"foveal cannot apply {name}, which {type(module).__name__} passes to its attention")
    if kwargs.get("output_attentions") and not torch.compiler.is_compiling():
        _LOGGER.warning_once("foveal computes no attention weights: output_attentions needs eager attention.")
    if s_aux is sinks is position_bias is indices is None and continuous.KEYWORD not in kwargs and not dropout:
        repeated = _attend_as_before(module, query, key, value, attention_mask, scaling, softcap, kwargs)
        if repeated is not None:
            return repeated, None
    query, key, value = query.transpose(1, 2), key.transpose(1, 2), value.transpose(1, 2)
    if continuous.KEYWORD in kwargs:
        if not (attention_mask is position_bias is sinks is indices is None):
            raise UnsupportedError(
                f"foveal cannot batch {type(module).__name__} continuously: it has a mask, bias or indices of its own"
            )
        options = {"scale": scaling, "softcap": softcap, "sink": None if s_aux is None else s_aux.flatten()}
        return continuous.attend_step(module, query, key, value, kwargs, dropout_p=dropout, **options), None
    if query.shape[0] == 1 and key.shape[0] != 1:  # Learned queries.
        query = query.expand(key.shape[0], -1, -1, -1)
    batch, queries, keys = query.shape[0], query.shape[1], key.shape[1]
    given = _offsets_to_apply(module, kwargs, attention_mask is None and queries == keys)
    biases = [] if position_bias is None else [position_bias]
    must_keep_batch = batch > 1 and (position_bias is not None or indices is not None)

    shared = None if attention_mask is None else _fitting_pairs(attention_mask, batch, queries, keys)
    if attention_mask is None:
        pairs = _implied_pairs(module, kwargs.get("is_causal"), kwargs.get("sliding_window"))
    elif shared is not None and not (shared.offsets is not None and must_keep_batch):
        pairs = shared
    elif (mask := _custom_mask(dense(attention_mask), keys)).dtype == torch.bool:
        pairs = Pairs(visible=mask)
    else:
        pairs, must_keep_batch = Pairs(), batch > 1
        biases.append(mask)

    if batch > 1 and (given is not None or pairs.offsets is not None):
        if must_keep_batch or not pairs.can_fold() or (pairs.visible is not None and pairs.visible.shape[0] != batch):
            raise UnsupportedError(
                f"cu_seq_lens_q needs a batch of 1 when there is a position bias or a custom mask, got {batch}"
            )
        query, key, value = (tensor.flatten(0, 1)[None] for tensor in (query, key, value))
    pattern = pairs.pattern(query, key, given, is_shared=pairs is shared and indices is None)
    if indices is not None:
        listed = Mask(_listed(indices, query.shape[2], keys))
        pattern = listed if pattern is None else pattern & listed
    results: Any = attention(
        query,
        key,
        value,
        pattern,
        scale=scaling,
        bias=tuple(biases) if biases else None,
        softcap=softcap,
        sink=None if s_aux is None else s_aux.flatten(),
        dropout_p=dropout,
        return_lse=sinks is not None,
    )
    out = results if sinks is None else results[0]
    if out.shape[0] != batch:
        out = out.view(batch, queries, *out.shape[2:])
    if sinks is not None:
        out = out * torch.sigmoid(results[1].view(*out.shape[:-1], 1) - sinks.transpose(1, 2)).to(out.dtype)
    return out, None


def _attend_as_before(
    module: torch.nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    mask: Tensor | None,
    scale: float | None,
    softcap: float | None,
    kwargs: dict[str, Any],
) -> Tensor | None:
    """Return the output of a call that needs no gradient and no plan, or None. It repeats an earlier layer's launches.

    The tensors are still heads first. A repeat needs only their addresses.
    """
    if not can_repeat((query, key, value)) or given_offsets(kwargs) is not None:
        return None
    batch, _, queries, _ = query.shape
    entries, _, keys, _ = key.shape
    if mask is None:
        pairs: Pairs | None = _implied_pairs(module, kwargs.get("is_causal"), kwargs.get("sliding_window"))
    else:
        pairs = _fitting_pairs(mask, batch, queries, keys)
    if pairs is None or batch != entries or type(scale) not in _NUMBERS or type(softcap) not in _NUMBERS:
        return None
    if (outlined := pairs.outlined(query, key)) is None:
        return None
    pattern, outline, bounds = outlined

    def call() -> Tensor:
        tensors = query.transpose(1, 2), key.transpose(1, 2), value.transpose(1, 2)
        return attention(*tensors, pattern, scale=scale, softcap=softcap)

    return repeat(call, (outline, scale, softcap), (query, key, value, *bounds), has_valid_bounds=True)


def _listed(indices: Tensor, heads: int, keys: int) -> Tensor:
    """From `[batch, queries, k]` or `[batch, groups of heads, queries, k]`, in which -1 fills unused places."""
    indices = indices[:, None] if indices.ndim == 3 else indices
    places = torch.where((indices >= 0) & (indices < keys), indices.long(), keys)
    visible = places.new_zeros(*places.shape[:-1], keys + 1, dtype=torch.bool).scatter(-1, places, True)[..., :keys]
    return visible if visible.shape[1] == 1 else visible.repeat_interleave(heads // visible.shape[1], 1)


def _offsets_to_apply(module: torch.nn.Module, kwargs: dict[str, Any], lacks_mask: bool) -> Offsets | None:
    """Return the layer's `cu_seq_lens`, unless they describe other tokens than its own or the masks hold them."""
    offsets, documents = given_offsets(kwargs), kwargs.get(KEYWORD)
    if offsets is None or documents is None:
        return offsets
    if not documents.concern(getattr(module, "config", None)):
        return None
    if not documents.is_left_to_layers and documents.is_applied and not lacks_mask:
        return None
    if not documents.is_applied and not torch.compiler.is_compiling():  # A compiled checkpoint may change nothing.
        documents.is_applied = documents.is_left_to_layers = True
    return offsets


def _fitting_pairs(mask: Any, batch: int, queries: int, keys: int) -> Pairs | None:
    """A mask that was made for other sizes is left to broadcast."""
    if not isinstance(mask, Tensor):
        raise TypeError(f"attention_mask must be a tensor or None, got {type(mask).__name__}")
    pairs = pairs_of(mask)
    return pairs if pairs is not None and tuple(shape_of(mask)) == (batch, 1, queries, keys) else None


def _implied_pairs(module: torch.nn.Module, is_causal: bool | None, window: int | tuple[int, int] | None) -> Pairs:
    """Without a mask, the flags decide, as they do for FlashAttention."""
    if type(module).__name__ in _MISFLAGGED:
        return Pairs()
    if is_causal is None:
        is_causal = getattr(module, "is_causal", False)
    reaches = window if isinstance(window, tuple) else (-1 if window is None else window - 1,) * 2
    left, right = (None if reach < 0 else reach for reach in reaches)
    return Pairs(left, 0 if is_causal else right)


def _custom_mask(mask: Tensor, keys: int) -> Tensor:
    if mask.ndim > 4 or not (mask.dtype == torch.bool or mask.is_floating_point()):
        raise ValueError(
            "attention_mask must be bools or floats that broadcast to [batch, heads, queries, keys], "
            f"got {mask.dtype} of shape {tuple(mask.shape)}"
        )
    return compact(mask[(None,) * (4 - mask.ndim)][..., :keys])
