"""foveal and its peers, each as a function of a row's inputs."""

from __future__ import annotations

import contextlib
import functools
import importlib.util
import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.functional import scaled_dot_product_attention

from .._core.ops.attention import attention
from .._core.ops.unfused import neighborhood_apply, neighborhood_scores
from .._core.patterns import Causal, Neighborhood, Window
from . import flex
from .masks import Cache, DenseCausal, Documents, Padded, offsets_of
from .operands import as_pool, options, page_table, score_mod_of
from .reference import is_visible
from .row import FLASH, Row

Attend = Callable[..., Tensor]
_UNFUSED: dict[str, Attend] = {"scores": neighborhood_scores, "apply": neighborhood_apply}
CONTIGUOUS = "pytorch-contiguous"
"""PyTorch on tensors that are heads-first in memory too. It is credited with the faster of its two layouts."""


def _heads_first(function: Attend) -> Attend:
    def attend(*inputs: Tensor) -> Tensor:
        out = function(*(tensor.flatten(1, -3).transpose(1, 2) for tensor in inputs[:3]), *inputs[3:])
        return out.transpose(1, 2).unflatten(1, inputs[0].shape[1:-2])

    return attend


def pytorch_call(row: Row) -> Attend:
    """PyTorch's own attention on heads-first tensors, with a dense mask where it needs one."""
    call: Attend = scaled_dot_product_attention
    if row.kv_heads:
        call = functools.partial(call, enable_gqa=True)
    if row.dropout_p:
        call = functools.partial(call, dropout_p=row.dropout_p)
    if row.is_decoding:
        return call
    if isinstance(row.mask, Padded):
        return functools.partial(call, attn_mask=row.mask.is_real(row)[:, None, None])
    if isinstance(row.mask, DenseCausal):
        return functools.partial(call, attn_mask=row.mask.visible(row))
    if not row.mask and (row.pattern is None or isinstance(row.pattern, Causal)):
        return functools.partial(call, is_causal=row.pattern is not None)
    tokens = torch.arange(math.prod(row.tokens), device=row.device)
    mask = torch.where(is_visible(row)(tokens[:, None], tokens), 0, -math.inf)  # A bool one is converted on every call.
    return functools.partial(call, attn_mask=mask.to(row.dtype))


def _pytorch_backend(row: Row, backend: SDPBackend) -> Attend:
    call = pytorch_call(row)

    def attend(*inputs: Tensor) -> Tensor:
        with sdpa_kernel(backend):
            return call(*inputs)

    return _heads_first(attend)


def _bmm(row: Row) -> Attend:
    """Two batched products, for one query whose heads all read one key head."""

    def attend(query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        logits = torch.bmm(query[:, 0] * row.dim**-0.5, key[:, :, 0].mT)
        return torch.bmm(logits.softmax(-1), value[:, :, 0])[:, None]

    return attend


def _natten(row: Row) -> Attend:
    import natten

    assert isinstance(row.pattern, Neighborhood)
    function = getattr(natten, f"na{len(row.tokens)}d")
    pattern = row.pattern
    return functools.partial(
        function, kernel_size=pattern.kernel_size, stride=pattern.stride, dilation=pattern.dilation
    )


def _flash(row: Row, name: str) -> Attend:
    module, mask = importlib.import_module(installed(name) or name), row.mask
    if row.is_latent:  # Only FA3 takes it. The channels that the values share go as `qv`.
        cut = row.value_dim
        return lambda q, k, v: module.flash_attn_with_kvcache(q[..., cut:], k[..., cut:], v, qv=q[..., :cut])
    call: Callable[..., Any] = module.flash_attn_func
    given: dict[str, object] = {"causal": isinstance(row.pattern, Causal) or isinstance(mask, Cache)}
    window = mask.window if isinstance(mask, Documents) else row.pattern
    if isinstance(window, Window):
        given["window_size"] = window.left, window.right
    if row.softcap is not None:
        given["softcap"] = float(row.softcap)
    if row.is_decoding:
        given["num_splits"] = 0  # It then chooses.
    if row.is_deterministic and not row.is_decoding:
        given["deterministic"] = True
    if isinstance(mask, Cache | Padded) and name == "flash3" and (row.is_decoding or not has_backward(name)):
        call, given["cache_seqlens"] = module.flash_attn_with_kvcache, mask.filled(row)
    elif isinstance(mask, Cache | Padded):
        call, given["seqused_k"] = module.flash_attn_varlen_func, mask.filled(row)
        given |= {"cu_seqlens_q": None, "cu_seqlens_k": None, "max_seqlen_q": None, "max_seqlen_k": None}
    elif isinstance(mask, Documents):
        call, given["causal"] = module.flash_attn_varlen_func, mask.is_causal and window is None
        for side, lengths in ("q", mask.query_lengths or mask.lengths), ("k", mask.lengths):
            given |= {f"cu_seqlens_{side}": offsets_of(row, lengths), f"max_seqlen_{side}": max(lengths)}

    def attend(*inputs: Tensor) -> Tensor:
        result = call(*inputs, **given)
        return result[0] if isinstance(result, tuple) else result

    return attend


def _foveal(row: Row, backend: str | None = None) -> Attend:
    if row.call != "attention":
        return functools.partial(_UNFUSED[row.call], pattern=row.pattern)
    if row.mask:
        build, table = row.mask.builder(row), page_table(row) if row.page_size else None
        return lambda query, key, value: attention(query, key, value, build(), page_table=table, backend=backend)
    call = functools.partial(attention, pattern=row.pattern, backend=backend)
    if (score_mod := score_mod_of(row)) is not None:
        return lambda query, key, value, *terms: call(query, key, value, score_mod=score_mod(*terms))
    if row.softcap is None and not (row.bias or row.extras or row.dropout_p):
        return call
    return lambda query, key, value, *terms: call(query, key, value, **options(row, terms))


MAKERS: dict[str, Callable[[Row], Attend]] = {
    "foveal": _foveal,
    "portable": functools.partial(_foveal, backend="portable"),
    "pytorch": lambda row: _heads_first(pytorch_call(row)),
    CONTIGUOUS: lambda row: _heads_first(pytorch_call(row)),
    "cudnn": functools.partial(_pytorch_backend, backend=SDPBackend.CUDNN_ATTENTION),
    "flash2": functools.partial(_pytorch_backend, backend=SDPBackend.FLASH_ATTENTION),
    "bmm": _bmm,
    "flex": lambda row: _heads_first(flex.call(row)),
    "natten": _natten,
    "flash3": functools.partial(_flash, name="flash3"),
    "flash4": functools.partial(_flash, name="flash4"),
}
_FORWARD_ONLY = "fa3_fwd_interface"
_MODULES = {"natten": ["natten"], "flash3": ["flash_attn_interface", _FORWARD_ONLY], "flash4": ["flash_attn.cute"]}
"""Of the peers that are timed only where they are installed."""


def installed(name: str) -> str | None:
    for module in _MODULES.get(name, ["torch"]):
        with contextlib.suppress(ImportError):
            if importlib.util.find_spec(module):
                return module
    return None


def has_backward(name: str) -> bool:
    return installed(name) != _FORWARD_ONLY


def names_for(row: Row) -> list[str]:
    """Those that compute the row, which a copy does not."""
    peers = [peer for peer in row.peers if peer in MAKERS and installed(peer)]
    if row.is_decoding and "pytorch" in peers:
        peers.append(CONTIGUOUS)
    return ["foveal", *(["portable"] if row.clock == "gpu" and row.call == "attention" else []), *peers]


def arranged(row: Row, name: str, inputs: Sequence[Tensor]) -> Sequence[Tensor]:
    """The inputs as a contender takes them. Arranging them is not timed."""
    if row.is_float8 and name in ("foveal", "portable"):
        return [inputs[0], *(tensor.to(torch.float8_e4m3fn) for tensor in inputs[1:])]
    if row.page_size and name in ("foveal", "portable"):
        return [inputs[0], *(as_pool(row, tensor) for tensor in inputs[1:])]
    if name == CONTIGUOUS:
        return [tensor.transpose(1, 2).contiguous().transpose(1, 2) for tensor in inputs]
    return flex.arranged(row, inputs) if name == "flex" else [like_output(row, name, tensor) for tensor in inputs]


def like_output(row: Row, name: str, tensor: Tensor) -> Tensor:
    """Give a tensor the shape of a contender's output. FlashAttention takes packed documents without a batch."""
    return tensor.squeeze(0) if name in FLASH and isinstance(row.mask, Documents) else tensor


def restored(row: Row, name: str, out: Tensor) -> Tensor:
    """A contender's output as foveal gives it. That is not timed either."""
    if name in FLASH and isinstance(row.mask, Documents):
        return out[None]
    return flex.restored(row, out) if name == "flex" else out


def compiling(row: Row, name: str) -> contextlib.AbstractContextManager[object]:
    """To hold during a contender's first forward and backward."""
    return flex.compiling(row) if name == "flex" else contextlib.nullcontext()
