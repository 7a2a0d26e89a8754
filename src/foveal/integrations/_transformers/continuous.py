"""Continuous batching: `generate_batch` and its manager, which take only the attention implementations they know."""

from __future__ import annotations

import functools
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..._core.ops.attention import attention
from ..._core.patterns import Causal, Lengths, Packed, Pattern, Window
from ..._errors import UnsupportedError
from . import NAME

KEYWORD = "foveal_step"
"""Under this name a forward's `Step` goes to its layers."""

# These repeat or normalise what the cache returns, so they need a copy of it.
_CHANGING_KEYS = "diffllama", "idefics", "jetmoe"
_MOST_KEYS = 2**26  # That a table for packed queries has room for. Kernels would need a plan for many more.


class Paged(NamedTuple):
    """How the layers of one kind read the cache in place. `Lengths` means that each request has one query."""

    pattern: Pattern
    table: Tensor
    page_size: int
    slots: Tensor | None = None
    """The cache's rows for the new tokens, unless transformers stores those itself."""


class Step(NamedTuple):
    """What the layers of one forward share."""

    cache: Any
    paged: dict[str, Paged]
    """By the kind of layer. The others get the keys that transformers gathers."""


@functools.cache
def extend() -> None:
    """Let continuous batching keep foveal, with the block table and the CUDA graphs that it gives FlashAttention."""
    from transformers.generation.continuous_batching import ContinuousBatchingManager, initialization

    manager: Any = ContinuousBatchingManager
    setup: Any = initialization
    switch, ensure = manager.switch_to_cb_friendly_attn, setup.ensure_block_table_is_available
    is_flash = setup.is_flash_attention_requested

    @functools.wraps(switch)
    def switching(self: Any, model: Any, *args: Any, **kwargs: Any) -> None:
        if model.config._attn_implementation != NAME:
            switch(self, model, *args, **kwargs)

    @functools.wraps(ensure)
    def ensuring(config: Any, *args: Any, **kwargs: Any) -> None:
        allocators = (setup.ATTN_TYPE_TO_ALLOCATOR[kind] for kind in setup.group_layers_by_attn_type(config))
        is_paged = all(each.supports_block_table for each in allocators) and config.model_type not in _CHANGING_KEYS
        if config._attn_implementation != NAME or not is_paged:
            ensure(config, *args, **kwargs)

    def needs_no_mask(config: Any, **kwargs: Any) -> bool:
        return bool(config._attn_implementation == NAME or is_flash(config, **kwargs))

    manager.switch_to_cb_friendly_attn, setup.ensure_block_table_is_available = switching, ensuring
    setup.is_flash_attention_requested = needs_no_mask


def is_step(kwargs: dict[str, Any]) -> bool:
    """Whether these are the keywords with which continuous batching calls a model."""
    return "write_index" in kwargs and hasattr(kwargs.get("cache"), "layer_to_allocator")


@torch.compiler.disable
def start_step(kwargs: dict[str, Any]) -> dict[str, Any]:
    """Work out once what every layer needs, and return the keywords to add or replace.

    With an empty `read_index`, transformers stores the new tokens and gathers nothing.
    """
    cache, reads, paged = kwargs["cache"], list(kwargs["read_index"]), {}
    for kind, allocator in cache.cache_allocators.items():
        if kwargs.get("block_table") is not None:
            paged[kind] = _from_block_table(allocator, kwargs)
        elif _can_read_in_place(allocator, kwargs):
            paged[kind] = _from_read_index(allocator, kwargs)
            reads[allocator.index] = reads[allocator.index][:0]
    return {KEYWORD: Step(cache, paged), "read_index": reads}


def _from_block_table(allocator: Any, kwargs: dict[str, Any]) -> Paged:
    """Every request decodes one token. Padding requests have no keys, and write to the cache's spare row."""
    table, size = kwargs["block_table"][allocator.index], allocator.tokens_per_page
    lengths = kwargs["cu_seq_lens_k"][allocator.layer_type].diff()
    last = (lengths.long() - 1).clamp_min(0)
    pages = table.gather(1, (last // size)[:, None])[:, 0].long()
    slots = torch.where(lengths > 0, pages * size + last % size, allocator.write_trash_index)
    return Paged(Lengths(lengths), table, size, slots)


def _can_read_in_place(allocator: Any, kwargs: dict[str, Any]) -> bool:
    """Whether the step has cached keys, and they are all in the cache once its new tokens are stored.

    A window's cache is a ring, in which a prompt's tokens overwrite keys that its first queries see. A latent cache
    holds no keys: the model computes them from it.
    """
    if not len(kwargs["read_index"][allocator.index]) or kwargs["cache"].config.model_type in _CHANGING_KEYS:
        return False
    if _decodes(kwargs):
        return bool(allocator.supports_block_table or hasattr(allocator, "sliding_window"))
    room = (len(kwargs["cu_seq_lens_q"]) - 1) * kwargs["max_length_k"][allocator.layer_type]
    return bool(allocator.supports_block_table and room <= _MOST_KEYS)


def _decodes(kwargs: dict[str, Any]) -> bool:
    """Whether each request has one query. transformers keeps CUDA graphs apart by this, and by `max_length_k`."""
    return bool(kwargs["max_length_q"] == 1)


def _from_read_index(allocator: Any, kwargs: dict[str, Any]) -> Paged:
    """Make a page table from the cache's rows of all requests' keys, end to end, by taking each page's first.

    A ring is listed from its oldest key, so there a page is one token. The new token has a marker in place of its row.
    """
    kind, window = allocator.layer_type, getattr(allocator, "sliding_window", None)
    rows, offsets = kwargs["read_index"][allocator.index], kwargs["cu_seq_lens_k"][kind]
    size = allocator.tokens_per_page if window is None else 1
    longest = min(kwargs["max_length_k"][kind], window or len(rows))
    places = offsets[:-1, None] + torch.arange(0, longest, size, device=rows.device)
    table = rows[places.clamp_max(len(rows) - 1)] // size
    if window is not None:
        table = torch.where(table == allocator.sentinel_index, kwargs["write_index"][allocator.index][:, None], table)
    pattern = Lengths(offsets.diff()) if _decodes(kwargs) else Packed(kwargs["cu_seq_lens_q"], offsets) & Causal("end")
    return Paged(pattern, table, size)


@torch.compiler.disable  # The compiler cannot write to the cache's overlapping views.
def attend_step(
    module: Any, query: Tensor, key: Tensor, value: Tensor, kwargs: dict[str, Any], **options: Any
) -> Tensor:
    """Attend over heads-last tensors that hold all requests' tokens end to end, in a batch of 1."""
    step, offsets = kwargs[KEYWORD], kwargs.get("cu_seq_lens_k")
    refusal = f"foveal cannot batch {type(module).__name__} continuously"
    if not isinstance(offsets, Tensor):
        raise UnsupportedError(f"{refusal}: it does not update the cache")
    allocator = step.cache.layer_to_allocator[module.layer_idx]
    if (paged := step.paged.get(allocator.layer_type)) is None:
        window = getattr(allocator, "sliding_window", None)
        band = Causal("end") if window is None else Window(window - 1, 0, "end")
        return attention(query, key, value, Packed(kwargs["cu_seq_lens_q"], offsets) & band, **options)
    pools = []
    for pool, new in zip(allocator._kv_page_views[module.layer_idx], (key, value), strict=True):
        if new.shape[2:] != pool.shape[2:]:
            raise UnsupportedError(f"{refusal}: it changes the keys or values that the cache returns")
        if paged.slots is not None:
            pool.view(-1, *pool.shape[2:]).index_copy_(0, paged.slots, new[0])
        pools.append(pool.view(-1, paged.page_size, *pool.shape[2:]))
    requests = int(isinstance(paged.pattern, Lengths))  # The axis that has them becomes the batch.
    out: Tensor = attention(
        query.transpose(0, requests), pools[0], pools[1], paged.pattern, page_table=paged.table, **options
    )
    return out.transpose(0, requests)
