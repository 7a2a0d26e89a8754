"""Spell patterns and options as text for ranks to compare. Tensors appear as their dtype, shape and checksum."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.autograd import forward_ad

from .._core.kernels.dropout import FIRST, SECOND, SPREAD
from .._core.ops.checks import check_tensor
from .._core.patterns import Alibi, Pattern, Predicate, RelativeBias
from .._core.patterns.blocks import unexpanded
from .._core.patterns.checks import check_device
from .._core.patterns.joins import Joined
from .._core.patterns.on_grid import OnGrid
from .._core.patterns.prepared import Prepared

_WORDS = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}
_AT_ONCE = 1 << 22  # Elements, each of which takes 16 bytes while it is summed.
_LOW = 2**32 - 1


def check_real(name: str, tensor: Tensor) -> None:
    """Raise unless this is a plain tensor that holds data and has no forward-mode tangent."""
    if tensor.is_meta or type(tensor) not in (Tensor, torch.nn.Parameter):
        got = "one on the meta device" if tensor.is_meta else type(tensor).__name__
        hint = "; pass its to_local()" if got == "DTensor" else ""
        raise TypeError(f"{name} must be a plain tensor that holds data, got {got}{hint}")
    if forward_ad.unpack_dual(tensor).tangent is not None:
        raise NotImplementedError(f"foveal's distributed attention has no forward-mode derivative, but {name} is dual")


def spell_pattern(pattern: Pattern, device: torch.device) -> str:
    """Return a pattern as text. The pairs that a predicate keeps are not part of it."""
    if isinstance(pattern, Joined):
        return f"({f' {pattern._sign} '.join([spell_pattern(part, device) for part in pattern.parts])})"
    if isinstance(pattern, Prepared):
        return f"prepare({spell_pattern(pattern.pattern, device)}, {pattern.queries}, {pattern.keys})"
    if isinstance(pattern, OnGrid):
        return f"OnGrid({spell_pattern(pattern.pattern, device)}, {pattern.shape}, {pattern.start})"
    if isinstance(pattern, Predicate):
        return "Predicate"
    if not pattern._tensors():
        return repr(pattern)
    name = type(pattern).__name__
    tensors = [_spell_tensor(f"{name}'s tensor", tensor, device) for tensor in pattern._tensors()]
    return f"{name}({', '.join([*tensors, *map(str, pattern._numbers())])})"


def spell_option(name: str, option: Any, device: torch.device) -> str:
    """Return an option that holds tensors as text. One of the wrong type is refused later, by all ranks alike."""
    if isinstance(option, Tensor):
        check_tensor(name, option, torch.bool if name == "extra_mask" else None)
        return _spell_tensor(name, option, device)
    if isinstance(option, RelativeBias):
        return f"RelativeBias({spell_option(name, option.table, device)})"
    if isinstance(option, Alibi):
        return f"Alibi({spell_option(name, option.slopes, device)}, {option.align!r})"
    if isinstance(option, (tuple, list)):
        return f"({', '.join([spell_option(name, part, device) for part in option])})"
    return "None" if option is None else f"a {type(option).__name__}"


def _spell_tensor(name: str, tensor: Tensor, device: torch.device) -> str:
    check_real(name, tensor)
    check_device(name, tensor, device)
    gradient = " that requires grad" if tensor.requires_grad and torch.is_grad_enabled() else ""
    return f"<{tensor.dtype} {tuple(tensor.shape)} with checksum {checksum(tensor):016x}{gradient}>"


def checksum(tensor: Tensor) -> int:
    """Return a checksum of the tensor's bits that does not depend on its strides. It is computed on the device.

    It is the sum, modulo 2**64, of each element times one odd weight per axis. So an expanded axis costs nothing: its
    weights are summed instead.
    """
    if tensor.numel() == 0:
        return 0
    words = unexpanded(tensor.detach().resolve_neg()).view(_WORDS[tensor.itemsize])
    mixed = torch.arange(1, sum(tensor.shape) + 1, device=tensor.device)
    for high, low in (SPREAD, FIRST), (FIRST, SECOND), (SECOND, SPREAD):
        mixed = _fold(mixed * (high << 32 | low & _LOW))
    weights = (mixed | 1).split(list(tensor.shape)) if tensor.ndim else ()
    folded = [each if len(each) == n else each.sum(0, True) for each, n in zip(weights, words.shape, strict=True)]
    return int(_weighted_sum(words, folded)) % 2**64


def _fold(words: Tensor) -> Tensor:
    """Mix the high bits into the low ones, where a multiplication cannot shift them out."""
    return words ^ (words >> 32) & _LOW


def _weighted_sum(words: Tensor, weights: Sequence[Tensor]) -> Tensor:
    """Sum `words` times one vector of weights per axis. Large tensors are halved, to bound the memory."""
    if words.numel() > _AT_ONCE:
        axis = max(range(words.ndim), key=words.size)
        first, second = (
            _weighted_sum(half, [*weights[:axis], own, *weights[axis + 1 :]])
            for half, own in zip(words.chunk(2, axis), weights[axis].chunk(2), strict=True)
        )
        return first + second
    total = _fold(words) if words.dtype == torch.int64 else words
    for each in reversed(weights):
        total = (total * each).sum(-1)
    return total
