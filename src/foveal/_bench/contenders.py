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
from .masks import Cache, DenseCausal, Documents
from .operands import options
from .reference import is_visible
from .row import Row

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
    if row.decoding_heads or row.kv_heads:
        call = functools.partial(call, enable_gqa=True)
    if row.decoding_heads:
        return call
    if isinstance(row.mask, DenseCausal):
        return functools.partial(call, attn_mask=row.mask.visible(row))
    if not row.mask and (row.pattern is None or isinstance(row.pattern, Causal)):
        return functools.partial(call, is_causal=row.pattern is not None)
    tokens = torch.arange(math.prod(row.tokens), device=row.device)
    mask = torch.where(is_visible(row)(tokens[:, None], tokens), 0, -math.inf)  # A bool one is converted on every call.
    return functools.partial(call, attn_mask=mask.to(row.dtype))


def _cudnn(row: Row) -> Attend:
    call = pytorch_call(row)

    def attend(*inputs: Tensor) -> Tensor:
        with sdpa_kernel(SDPBackend.CUDNN_ATTENTION):
            return call(*inputs)

    return _heads_first(attend)


def _natten(row: Row) -> Attend:
    import natten

    assert isinstance(row.pattern, Neighborhood)
    function = getattr(natten, f"na{len(row.tokens)}d")
    pattern = row.pattern
    return functools.partial(
        function, kernel_size=pattern.kernel_size, stride=pattern.stride, dilation=pattern.dilation
    )


def _flash(row: Row, name: str) -> Attend:
    given: dict[str, object] = {"causal": isinstance(row.pattern, Causal)}
    if isinstance(row.pattern, Window):
        given["window_size"] = row.pattern.left, row.pattern.right
    if row.softcap is not None:
        given["softcap"] = float(row.softcap)
    if row.decoding_heads:
        given["num_splits"] = 0  # It then chooses.
    module = importlib.import_module(_installed(name) or name)
    call: Callable[..., Any] = functools.partial(module.flash_attn_func, **given)
    if isinstance(row.mask, Cache):
        call = functools.partial(module.flash_attn_with_kvcache, cache_seqlens=row.mask.filled(row), causal=True)
    if isinstance(row.mask, Documents):
        offsets, longest = row.mask.offsets(row), max(row.mask.lengths)
        given = {
            f"{kind}_{side}": value
            for kind, value in (("cu_seqlens", offsets), ("max_seqlen", longest))
            for side in "qk"
        }
        call = functools.partial(module.flash_attn_varlen_func, causal=row.mask.is_causal, **given)

    def attend(*inputs: Tensor) -> Tensor:
        result = call(*inputs)
        return result[0] if isinstance(result, tuple) else result

    return attend


def _foveal(row: Row, backend: str | None = None) -> Attend:
    if row.call != "attention":
        return functools.partial(_UNFUSED[row.call], pattern=row.pattern)
    if row.mask:
        build = row.mask.builder(row)
        return lambda query, key, value: attention(query, key, value, build(), backend=backend)
    call = functools.partial(attention, pattern=row.pattern, backend=backend)
    if row.softcap is None and not row.bias and not row.extras:
        return call
    return lambda query, key, value, *terms: call(query, key, value, **options(row, terms))


MAKERS: dict[str, Callable[[Row], Attend]] = {
    "foveal": _foveal,
    "portable": functools.partial(_foveal, backend="portable"),
    "pytorch": lambda row: _heads_first(pytorch_call(row)),
    CONTIGUOUS: lambda row: _heads_first(pytorch_call(row)),
    "cudnn": _cudnn,
    "flex": lambda row: _heads_first(flex.call(row)),
    "natten": _natten,
    "flash3": functools.partial(_flash, name="flash3"),
    "flash4": functools.partial(_flash, name="flash4"),
}
_FORWARD_ONLY = "fa3_fwd_interface"
_MODULES = {"natten": ["natten"], "flash3": ["flash_attn_interface", _FORWARD_ONLY], "flash4": ["flash_attn.cute"]}
"""Of the peers that are timed only where they are installed."""


def _installed(name: str) -> str | None:
    for module in _MODULES.get(name, ["torch"]):
        with contextlib.suppress(ImportError):
            if importlib.util.find_spec(module):
                return module
    return None


def has_backward(name: str) -> bool:
    return _installed(name) != _FORWARD_ONLY


def names_for(row: Row) -> list[str]:
    """Those that compute the row, which a copy does not."""
    peers = [peer for peer in row.peers if peer in MAKERS and _installed(peer)]
    if row.decoding_heads and "pytorch" in peers:
        peers.append(CONTIGUOUS)
    return ["foveal", *(["portable"] if row.clock == "gpu" and row.call == "attention" else []), *peers]


def _is_unbatched(row: Row, name: str) -> bool:
    return name.startswith("flash") and isinstance(row.mask, Documents)


def arranged(row: Row, name: str, inputs: Sequence[Tensor]) -> Sequence[Tensor]:
    """The inputs as a contender takes them. Arranging them is not timed."""
    if _is_unbatched(row, name):
        return [tensor.squeeze(0) for tensor in inputs]
    if name == CONTIGUOUS:
        return [tensor.transpose(1, 2).contiguous().transpose(1, 2) for tensor in inputs]
    return flex.arranged(row, inputs) if name == "flex" else inputs


def restored(row: Row, name: str, out: Tensor) -> Tensor:
    """A contender's output as foveal gives it. That is not timed either."""
    if _is_unbatched(row, name):
        return out[None]
    return flex.restored(row, out) if name == "flex" else out


def compiling(row: Row, name: str) -> contextlib.AbstractContextManager[object]:
    """To hold during a contender's first forward and backward."""
    return flex.compiling(row) if name == "flex" else contextlib.nullcontext()
