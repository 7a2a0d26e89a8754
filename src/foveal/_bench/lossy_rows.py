"""Rows for 8 bits and for blocks that each call chooses, set against the dense attention that they approximate."""

from __future__ import annotations

import functools
import importlib
import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Literal

import torch
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.functional import one_hot, scaled_dot_product_attention

from .._core.ops.attention import attention
from .._core.patterns import Adaptive
from .contenders import installed
from .masks import block_numbers
from .operations import Operation

_MOST_8BIT_ERROR = 0.06  # FlashAttention 3's float8 errs by 5.4%.


def dense(*inputs: Tensor) -> Tensor:
    """Return cuDNN's output, or on a CPU PyTorch's own, with its tokens flattened."""
    query, key, value = (tensor.flatten(1, -3).transpose(1, 2) for tensor in inputs)
    with sdpa_kernel(SDPBackend.CUDNN_ATTENTION if query.is_cuda else SDPBackend.FLASH_ATTENTION):
        return scaled_dot_product_attention(query, key, value).transpose(1, 2)


def flash_float8(query: Tensor, key: Tensor, value: Tensor) -> Callable[[], Tensor]:
    """Quantise with a scale for each head, and return a call of FlashAttention 3's float8 kernel alone."""
    attend = importlib.import_module(installed("flash3") or "flash_attn_interface").flash_attn_func
    inputs = [tensor.flatten(1, -3).float() for tensor in (query, key, value)]
    scales = [tensor.abs().amax((1, 3)) / torch.finfo(torch.float8_e4m3fn).max for tensor in inputs]
    narrow = [
        (tensor / scale[:, None, :, None]).to(torch.float8_e4m3fn) for tensor, scale in zip(inputs, scales, strict=True)
    ]
    return functools.partial(attend, *narrow, q_descale=scales[0], k_descale=scales[1], v_descale=scales[2])


class EightBit(Operation):
    """`sizes` are the batch, the three token axes, the heads and their width. Only foveal's quantisation is timed."""

    most_error = _MOST_8BIT_ERROR

    @property
    def flops(self) -> float:
        return 4 * math.prod(self.sizes) * math.prod(self.sizes[1:4])

    def problem(self) -> str:
        batch, *tokens, heads, dim = self.sizes
        beside = "FlashAttention 3's float8 kernel alone" if self.peer == "flash3" else "full precision"
        return f"{batch} × {'×'.join(map(str, tokens))}, {heads} heads, dim {dim}, in 8 bits, beside {beside}"

    def inputs(self) -> list[Tensor]:
        return self._random(self.sizes, self.sizes, self.sizes)

    def contenders(self) -> dict[str, Callable[..., Tensor]]:
        quantised = functools.cache(flash_float8)
        peer = dense if self.peer == "cudnn" else lambda *inputs: quantised(*inputs)()
        peers = {self.peer: peer} if installed(self.peer) else {}
        return {"foveal": functools.partial(attention, precision="8bit"), **peers}

    def on_a_slice(self, out: Tensor, *inputs: Tensor) -> tuple[Tensor, Tensor]:
        got, query, key, value = (tensor[-1, ..., -1, :].flatten(0, -2).double() for tensor in (out, *inputs))
        chosen = self._spread(len(query))
        return got[chosen], (query[chosen] @ key.T * query.shape[-1] ** -0.5).softmax(-1) @ value


@dataclass(frozen=True, kw_only=True)
class ChosenBlocks(Operation):
    """`sizes` are as for `EightBit`."""

    block: tuple[int, int, int] = (2, 8, 8)
    keep: float = 0.2
    precision: Literal["8bit"] | None = None

    @property
    def most_error(self) -> float:
        return _MOST_8BIT_ERROR if self.precision else super().most_error

    @property
    def flops(self) -> float:
        return 4 * self.keep * math.prod(self.sizes) * math.prod(self.sizes[1:4])

    def problem(self) -> str:
        batch, *tokens, heads, dim = self.sizes
        pattern = f"Adaptive({self.block}, keep={self.keep})" + ", in 8 bits" * bool(self.precision)
        return f"{batch} × {'×'.join(map(str, tokens))}, {heads} heads, dim {dim}, {pattern}, beside dense attention"

    def inputs(self) -> list[Tensor]:
        return self._random(self.sizes, self.sizes, self.sizes)

    def contenders(self) -> dict[str, Callable[..., Tensor]]:
        attend = functools.partial(attention, precision=self.precision)
        return {"foveal": lambda *inputs: attend(*inputs, Adaptive(self.block, keep=self.keep)), self.peer: dense}

    def on_a_slice(self, out: Tensor, *inputs: Tensor) -> tuple[Tensor, Tensor]:
        query, key, value = (tensor[-1, ..., -1, :].flatten(0, -2).double() for tensor in inputs)
        chosen = self._spread(len(query))
        logits = query[chosen] @ key.T * query.shape[-1] ** -0.5
        if out.ndim == len(self.sizes):
            blocks = block_numbers(self.sizes[1:4], self.block, self.device)
            pool = (members := one_hot(blocks).T.double()) / members.sum(1, keepdim=True)
            products = (pool @ query)[blocks[chosen]] @ (pool @ key).T
            least = products.topk(math.ceil(round(self.keep * len(pool), 6))).values[:, -1:]
            logits = logits.masked_fill((products < least)[:, blocks], -math.inf)
        return out[-1, ..., -1, :].flatten(0, -2)[chosen], logits.softmax(-1) @ value


_VIDEO = 1, 20, 32, 48, 12, 128
LOSSY_ROWS = [
    EightBit("8bit", _VIDEO, torch.bfloat16, "cudnn", 1.65),
    EightBit("8bit-kernel", _VIDEO, torch.bfloat16, "flash3", 1.0),
    ChosenBlocks("adaptive", _VIDEO, torch.bfloat16, "cudnn", 5),
    ChosenBlocks("adaptive-8bit", _VIDEO, torch.bfloat16, "cudnn", 6.5, precision="8bit"),
]
