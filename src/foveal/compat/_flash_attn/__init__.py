"""FlashAttention: which names each generation has, and in which of its modules."""

from __future__ import annotations

from typing import Any

from . import older, padding, passes, rotary, three, two

_Tables = dict[str, dict[str, Any]]


def modules(release: tuple[int, ...] | None) -> _Tables:
    generation = (2, 8) if release is None else release[:2]
    if generation[0] == 3:
        return {"": {}, "flash_attn_interface": _named(three)}
    tables: _Tables = {
        "": _named(two),
        "flash_attn_interface": _named(two),
        "bert_padding": _named(padding),
        "layers": {},
        "layers.rotary": _named(rotary) | {"apply_rotary_emb_func": rotary.apply_rotary_emb},
        "ops": {},
        "ops.triton": {},
        "ops.triton.rotary": {"apply_rotary": rotary.apply_rotary},
    }
    if generation < (2, 8):
        tables["layers.rotary"]["RotaryEmbedding"] = older.RotaryEmbedding
    if generation < (2, 7):
        tables["bert_padding"]["unpad_input"] = older.unpad_input
        tables["flash_attn_interface"] |= older.PASSES
    else:
        passes.define_operators()
        tables["flash_attn_interface"] |= _named(passes) | _named(passes, "_wrapped")
    return tables


def _named(module: Any, prefix: str = "") -> dict[str, Any]:
    return {prefix + name: getattr(module, name) for name in module.__all__}
