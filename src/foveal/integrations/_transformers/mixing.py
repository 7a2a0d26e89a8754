"""The layers through which one packed document would reach the next, whatever its attention mask says."""

from __future__ import annotations

from typing import Any

from torch import Tensor

_MASKED: tuple[str, ...] = (
    "full_attention",
    "sliding_attention",
    "reference_sliding_attention",
    "chunked_attention",
    "moe",
    "mlp",
)
_MASKED += ("deepseek_sparse_attention",)  # As long as transformers called it so, its indexer took the mask.
_INDEXED = "indexed_attention"
_RECURRENT = "linear_attention", "conv", "hybrid", "hybrid_sliding"
_IGNORING_SEQ_IDX = "inkling_text", "jamba", "minimax", "recurrent_gemma", "zamba", "zaya"
# Their configs list no kinds of layer.
_UNLISTED = {"blt": "n-gram", "mobilebert": "trigram", "led": "encoder"}
_UNLISTED |= dict.fromkeys(("canine", "convbert", "nystromformer"), "conv")


def _kinds(config: Any) -> list[str]:
    return list(getattr(config, "layer_types", None) or getattr(config, "layers_block_type", None) or ())


def needs_offsets(config: Any) -> bool:
    """Whether the model picks each query's keys by an indexer, which learns of documents only from `cu_seq_lens_q`."""
    return _INDEXED in _kinds(config)


def mixing_layers(config: Any, has_offsets: bool, seq_idx: Tensor | None) -> str:
    """Name the kinds of layer that would mix documents, if the model has any.

    transformers hands `seq_idx` to the GPU kernels of recurrent layers. Its code for the CPU takes no notice of it.
    """
    if config.model_type in _UNLISTED:
        return _UNLISTED[config.model_type]
    harmless = list(_MASKED)
    if has_offsets:
        harmless.append(_INDEXED)
    if seq_idx is not None and not seq_idx.is_cpu and config.model_type not in _IGNORING_SEQ_IDX:
        harmless.extend(_RECURRENT)
    return " and ".join(sorted({kind for kind in _kinds(config) if kind not in harmless}))
