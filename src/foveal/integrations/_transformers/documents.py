"""Finds the documents that are packed into a call of a model, and carries them to its masks.

transformers gives its mask function the documents only when there is neither a cache nor an `attention_mask`. Its
attention function gets `position_ids` and `cu_seq_lens_q` from some models and not from others, and also in layers
that attend over something else, such as a vision tower's. Only the call of the model has them for certain, so every
model's `forward` is wrapped.
"""

from __future__ import annotations

import functools
import inspect
import threading
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from ..._errors import UnsupportedError
from ..._runtime import torch_compat
from . import NAME, continuous
from .mixing import mixing_layers, needs_offsets
from .reading import is_readable, on_host, to_device

KEYWORD = "foveal_documents"
"""Under this name a call's `Documents` go wherever its `cu_seq_lens_q` goes, also into a checkpoint's second run."""

Offsets = tuple[Tensor, Tensor]
"""Where sequences begin among the queries and among the keys, with the batch folded into the tokens."""

_thread = threading.local()


class Documents:
    """The documents of one call."""

    def __init__(self, config: Any, shape: tuple[int, int]) -> None:
        self.model_types = config.model_type, config.get_text_config().model_type
        self.shape = shape
        self.starts: Tensor | None = None
        """`[batch, tokens]` bools, true where a document follows another. None if the masks are to stay as they are."""
        self.is_causal_only = False
        """Whether bidirectional masks are to stay as they are."""
        self.is_applied = False
        """Whether a mask or a layer has kept the documents apart, or there is only one."""
        self.is_left_to_layers = False
        """Whether the call's offsets describe keys that masks know nothing of, or its mask is the caller's own."""
        self.missing_keywords: dict[str, Any] = {}
        """What else the model needs to be told of the documents."""

    def concern(self, config: Any) -> bool:
        """Whether the model or layer with this config works on the call's tokens, and not on images or sound."""
        return config is None or config.model_type in self.model_types


def current() -> Documents | None:
    """The documents of the call that this thread is in."""
    return getattr(_thread, "documents", None)


def given_offsets(kwargs: dict[str, Any]) -> Offsets | None:
    queries, keys = kwargs.get("cu_seq_lens_q"), kwargs.get("cu_seq_lens_k")
    if queries is None and keys is None:
        return None
    if queries is None or keys is None:
        raise ValueError("cu_seq_lens_q and cu_seq_lens_k must be given together, got only one of them")
    return queries, keys


def watch(model_class: type) -> None:
    """Wrap the class's own `forward`. Hooks would miss the direct calls of it that PEFT makes."""
    forward: Any = vars(model_class).get("forward")
    if not inspect.isfunction(forward):
        return
    names = tuple(inspect.signature(forward).parameters)[1:]

    @functools.wraps(forward)
    def watched(self: Any, *args: Any, **kwargs: Any) -> Any:
        if (not args and _is_one_token(kwargs)) or not _uses_foveal(self.config):
            return forward(self, *args, **kwargs)
        if continuous.is_step(kwargs):
            if continuous.KEYWORD not in kwargs:
                kwargs.update(continuous.start_step(kwargs))
            return forward(self, *args, **kwargs)
        outer = current()
        documents = _find(self, {**dict(zip(names, args, strict=False)), **kwargs}, "decoder_input_ids" in names, outer)
        if documents is None:
            return forward(self, *args, **kwargs)
        kwargs.update(documents.missing_keywords)
        if "cu_seq_lens_q" in kwargs and "cu_seq_lens_q" not in names:
            kwargs[KEYWORD] = documents
        _thread.documents = documents
        try:
            result = forward(self, *args, **kwargs)
        finally:
            _thread.documents = outer
        _check_applied(self, documents)
        if outer is not None:
            outer.is_applied = outer.is_applied or documents.is_applied
        return result

    model_class.forward = watched  # type: ignore[attr-defined]


def _is_one_token(kwargs: dict[str, Any]) -> bool:
    """Whether a call is a step of `generate`, which holds no documents. This is faster than reading a config."""
    if torch.compiler.is_compiling() or "cu_seq_lens_q" in kwargs or "cu_seq_lens_k" in kwargs:
        return False
    tokens = kwargs.get("input_ids") if kwargs.get("inputs_embeds") is None else kwargs["inputs_embeds"]
    return type(tokens) is Tensor and not torch_compat.is_jit_tracing() and tokens.shape[1:2] == (1,)


def _uses_foveal(config: Any) -> bool:
    if getattr(config, "_attn_implementation", None) == NAME:
        return True
    parts = [getattr(config, name, None) for name in config.sub_configs]
    return NAME in [getattr(part, "_attn_implementation", None) for part in parts]


def _find(model: Any, call: dict[str, Any], has_decoder: bool, outer: Documents | None) -> Documents | None:
    """Return the documents of a call, or None if it has none or the call around it has found them already."""
    tokens = call.get("input_ids") if call.get("inputs_embeds") is None else call["inputs_embeds"]
    if not isinstance(tokens, Tensor) or tokens.ndim < 2:
        return None
    shape = tokens.shape[0], tokens.shape[1]
    if outer is not None and not _looks_again(model.config, shape, outer):
        return None
    offsets = given_offsets(call)
    documents: Documents | None
    if offsets is not None:
        documents = _from_offsets(model.config, call, offsets, shape, tokens.device)
    else:  # The positions of a model with a decoder are the encoder's, and each finds its own.
        documents = None if has_decoder else _from_positions(model.config, call, shape, tokens.device)
    if documents is not None and documents.starts is not None:
        has_offsets = offsets is not None or bool(documents.missing_keywords)
        if layers := mixing_layers(model.config.get_text_config(), has_offsets, call.get("seq_idx")):
            _refuse(
                documents.starts.any(), f"{type(model).__name__} mixes tokens outside attention, in its {layers} layers"
            )
    return documents


def _looks_again(config: Any, shape: tuple[int, int], outer: Documents) -> bool:
    """Whether a model within another has documents to find: it has other tokens, or is a backbone of another type."""
    if outer.concern(config):
        return outer.shape != shape
    return outer.shape == shape and hasattr(config, "vocab_size")


def _from_offsets(
    config: Any, call: dict[str, Any], offsets: Offsets, shape: tuple[int, int], device: torch.device
) -> Documents:
    documents, memory = Documents(config, shape), call.get("encoder_hidden_states")
    if config.get_text_config()._attn_implementation != NAME:  # Only a tower runs on foveal.
        documents.is_applied = True
    elif isinstance(memory, Tensor) and tuple(memory.shape[:2]) != shape:
        raise UnsupportedError(
            f"foveal cannot apply one cu_seq_lens_q to {shape} tokens and to the {tuple(memory.shape[:2])} tokens "
            "of their encoder_hidden_states: pad the documents instead"
        )
    elif _has_own_mask(call) or not _is_empty(call):
        documents.is_left_to_layers = True
    elif (starts := _starts_at_offsets(offsets, shape, device)) is None:
        documents.is_applied = True
    else:
        documents.starts = starts
    return documents


def _from_positions(
    config: Any, call: dict[str, Any], shape: tuple[int, int], device: torch.device
) -> Documents | None:
    positions, mask = call.get("position_ids"), call.get("attention_mask")
    if not isinstance(positions, Tensor) or not _fits(positions, shape) or _has_own_mask(call):
        return None
    if is_readable(positions) and not positions.is_floating_point() and _rise(on_host(positions)):
        return None
    starts = _starts_at_positions(positions.to(device), mask, shape)
    if _is_false(starts.any()) or config.get_text_config()._attn_implementation != NAME:
        return None
    if not _is_empty(call):
        _refuse(starts.any(), "position_ids start a new document, but the cache holds tokens of unknown documents")
        return None
    documents = Documents(config, shape)
    documents.starts = starts
    # Encoders of sentence pairs restart positions too. FlashAttention leaves a masked batch of them whole.
    documents.is_causal_only = call.get("encoder_hidden_states") is not None or (mask is not None and shape[0] > 1)
    if needs_offsets(config.get_text_config()) and mask is None and shape[0] == 1 and is_readable(starts):
        offsets = torch.cat([starts.new_ones(1), starts[0, 1:], starts.new_ones(1)]).nonzero()[:, 0].int()
        documents.missing_keywords = {"cu_seq_lens_q": offsets, "cu_seq_lens_k": offsets}
    return documents


def _rise(positions: NDArray[Any]) -> bool:
    return bool((positions[..., 1:] > positions[..., :-1]).all())


def _has_own_mask(call: dict[str, Any]) -> bool:
    """Whether the caller has made the mask, so that the model makes none."""
    mask = call.get("attention_mask")
    return mask is not None and not (isinstance(mask, Tensor) and mask.ndim == 2)


def _fits(positions: Tensor, shape: tuple[int, int]) -> bool:
    """Whether they are `[batch or 1, tokens]`, or that for each axis of a multimodal model, of several tokens."""
    rows = positions.shape[-2] if positions.ndim > 1 else 1
    return 1 <= positions.ndim <= 3 and positions.shape[-1] == shape[1] > 1 and rows in (1, shape[0])


def _starts_at_positions(positions: Tensor, mask: Tensor | None, shape: tuple[int, int]) -> Tensor:
    """A document starts where positions fall or are back at their least. Padding does not count.

    Positions with several axes fall within an image, so there a document starts where all are at their least.
    """
    batch, tokens = shape
    axes = positions.expand(*positions.shape[:-2], batch, tokens).reshape(-1, batch, tokens)
    places = torch.arange(tokens, device=axes.device).expand(batch, tokens)
    if mask is not None and mask.shape[0] == batch and mask.shape[1] >= tokens:
        is_real = mask[:, mask.shape[1] - tokens :].to(axes.device) != 0
    else:
        is_real = places >= 0
    latest = torch.where(is_real, places, -1).cummax(1).values
    previous = torch.cat([latest.new_full((batch, 1), -1), latest[:, :-1]], 1)
    least = torch.where(is_real, axes, axes.amax(2, keepdim=True)).amin(2, keepdim=True)
    starts = (axes == least).all(0)
    if axes.shape[0] == 1:
        starts = starts | (axes[0] < axes[0].gather(1, previous.clamp(min=0)))
    return starts & is_real & (previous >= 0)


def _starts_at_offsets(offsets: Offsets, shape: tuple[int, int], device: torch.device) -> Tensor | None:
    """Offsets count tokens through the whole batch. Tokens past the last are one more document.

    Return None if each row is known to be one document.
    """
    for name, each in zip(("cu_seq_lens_q", "cu_seq_lens_k"), offsets, strict=True):
        if not isinstance(each, Tensor) or each.dtype not in (torch.int32, torch.int64):
            raise TypeError(f"{name} must be a tensor of int32 or int64, got {getattr(each, 'dtype', type(each))}")
        if each.ndim != 1 or each.shape[0] == 0 or each.shape != offsets[0].shape:
            raise ValueError(f"{name} must be [documents + 1], got shape {tuple(each.shape)}")
    total, is_read = shape[0] * shape[1], is_readable(offsets[0]) and is_readable(offsets[1])
    queries: Any = on_host(offsets[0]) if is_read else offsets[0].to(device)
    keys: Any = on_host(offsets[1]) if is_read else offsets[1].to(device)
    rises = (queries[1:] >= queries[:-1]).all()
    is_valid = (queries == keys).all() & (queries[0] == 0) & rises & (queries[-1] <= total)
    rule = "cu_seq_lens_q and cu_seq_lens_k must be equal without a cache, and rise from 0 to at most the tokens"
    if is_read:
        if not is_valid:
            raise ValueError(f"{rule}, here {total}; got {offsets[0]} and {offsets[1]}")
        marks = np.zeros(shape, np.bool_)
        marks.flat[queries[queries < total]] = True
        marks[:, :1] = False
        return to_device(marks, device) if marks.any() else None
    torch_compat.assert_async(is_valid, rule)
    places = torch.arange(total, dtype=queries.dtype, device=device).view(shape)
    starts = torch.searchsorted(queries, places, right=True) != torch.searchsorted(queries, places)
    return starts & (torch.arange(shape[1], device=device) > 0)


def _is_empty(call: dict[str, Any]) -> bool:
    """Whether the call is known to have no tokens in a cache."""
    cache: Any = call.get("past_key_values") if call.get("cache") is None else call["cache"]
    length = cache.get_seq_length() if hasattr(cache, "get_seq_length") else 0
    return _is_false(length != 0) if isinstance(length, Tensor) else length == 0


def _is_false(flag: Tensor) -> bool:
    """Whether it is known to be false. Asking waits for its device."""
    return is_readable(flag) and not flag


def _refuse(is_packed: Tensor, reason: str) -> None:
    """Raise if the call is packed. Where that cannot be read, as in compiled code, the device asserts it."""
    message = f"foveal cannot keep packed documents apart: {reason}. Give each document a row of the batch"
    if not is_readable(is_packed):
        torch_compat.assert_async(~is_packed, message)
    elif is_packed:
        raise UnsupportedError(message)


def _check_applied(model: Any, documents: Documents) -> None:
    """Refuse the result of a model that has passed the documents neither to a mask nor to its attention."""
    if documents.is_applied or documents.is_causal_only:
        return
    reason = f"{type(model).__name__} does not tell its attention where they begin"
    if documents.starts is not None:
        _refuse(documents.starts.any(), reason)
    elif not torch.compiler.is_compiling():  # Compiled layers leave no note.
        _refuse(torch.tensor(True), reason)
