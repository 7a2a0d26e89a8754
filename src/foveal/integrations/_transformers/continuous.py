"""Continuous batching: `generate_batch` and its manager, which take only the attention implementations they know."""

from __future__ import annotations

import functools
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..._core.ops.attention import attention
from ..._core.patterns import Causal, Lengths, Packed, Window
from ..._errors import UnsupportedError
from . import NAME

KEYWORD = "foveal_step"
"""Under this name a forward's `Step` goes to its layers."""


class Step(NamedTuple):
    """What the layers of one forward share."""

    cache: Any
    lengths: Lengths | None = None
    slots: Tensor | None = None
    """If every request decodes one token through the block table: their keys, and the cache's rows for the new ones."""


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
        if config._attn_implementation != NAME or not all(each.supports_block_table for each in allocators):
            ensure(config, *args, **kwargs)

    def needs_no_mask(config: Any, **kwargs: Any) -> bool:
        return bool(config._attn_implementation == NAME or is_flash(config, **kwargs))

    manager.switch_to_cb_friendly_attn, setup.ensure_block_table_is_available = switching, ensuring
    setup.is_flash_attention_requested = needs_no_mask


def is_step(kwargs: dict[str, Any]) -> bool:
    """Whether these are the keywords with which continuous batching calls a model."""
    return "write_index" in kwargs and hasattr(kwargs.get("cache"), "layer_to_allocator")


@torch.compiler.disable
def start_step(kwargs: dict[str, Any]) -> Step:
    """Work out once what every layer needs. Padding requests have no keys, and write to the cache's spare row."""
    cache, tables = kwargs["cache"], kwargs.get("block_table")
    if tables is None:
        return Step(cache)
    (allocator,) = cache.cache_allocators.values()  # Only full attention takes a block table.
    lengths, size = kwargs["cu_seq_lens_k"][allocator.layer_type].diff(), allocator.tokens_per_page
    last = (lengths.long() - 1).clamp_min(0)
    pages = tables[allocator.index].gather(1, (last // size)[:, None])[:, 0].long()
    return Step(
        cache, Lengths(lengths), torch.where(lengths > 0, pages * size + last % size, allocator.write_trash_index)
    )


@torch.compiler.disable  # The compiler cannot write to the cache's overlapping views.
def attend_step(
    module: Any, query: Tensor, key: Tensor, value: Tensor, kwargs: dict[str, Any], **options: Any
) -> Tensor:
    """Attend over heads-last tensors that hold all requests' tokens end to end, in a batch of 1."""
    step, offsets = kwargs[KEYWORD], kwargs.get("cu_seq_lens_k")
    if not isinstance(offsets, Tensor):
        raise UnsupportedError(
            f"foveal cannot batch {type(module).__name__} continuously: it does not update the cache"
        )
    if step.lengths is None:  # transformers has stored the new tokens, and gathered each request's keys.
        window = getattr(step.cache.layer_to_allocator[module.layer_idx], "sliding_window", None)
        band = Causal("end") if window is None else Window(window - 1, 0, "end")
        return attention(query, key, value, Packed(kwargs["cu_seq_lens_q"], offsets) & band, **options)
    keys, values = kwargs["k_cache"], kwargs["v_cache"]
    for pool, new in (keys, key), (values, value):
        pool.view(-1, *pool.shape[2:]).index_copy_(0, step.slots, new[0])
    out: Tensor = attention(
        query.transpose(0, 1), keys, values, step.lengths, page_table=kwargs["block_table"], **options
    )
    return out.transpose(0, 1)
