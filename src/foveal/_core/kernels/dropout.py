"""Which pairs dropout keeps: a hash of the seed and the pair, the same in every backend and pass.

All arithmetic is on 32-bit words and wraps. With `mix` as below:

    batch_head = mix(seed[0] + batch * heads + head)
    row = mix(mix(batch_head ^ query) + seed[1])
    column = mix(key * SPREAD + mix(batch_head + seed[1]))
    word = (row ^ column) * FIRST;  word = (word ^ word >> 16) * SECOND

A pair is kept if its word, read as signed, is at least `threshold(p)`. Extra tokens are numbered after the keys. No
counter runs over all pairs, so nothing wraps round at 2**32 of them: in a batch-head all rows and columns differ.
"""

from __future__ import annotations

from torch import Tensor

# Odd, and as signed words. The multipliers are those of MurmurHash3's finaliser; SPREAD is 2**32 over the golden ratio.
FIRST, SECOND, SPREAD = 0x85EBCA6B - 2**32, 0xC2B2AE35 - 2**32, 0x9E3779B9 - 2**32


def threshold(p: float) -> int:
    return min(round(p * 2**32), 2**32 - 1) - 2**31


def boost(p: float) -> float:
    """The factor of the weights that are kept."""
    return 1 / (1 - p) if p < 1 else 0.0


def _fold(words: Tensor, bits: int) -> Tensor:
    return words ^ (words >> bits).bitwise_and_((1 << 32 - bits) - 1)


def _mix(words: Tensor) -> Tensor:
    return _fold(_fold(_fold(words, 16) * FIRST, 13) * SECOND, 16)


def kept(seed: Tensor, batch_heads: Tensor, queries: Tensor, keys: Tensor, p: float) -> Tensor:
    """All are int32, and the last three broadcast against each other. `batch_head` is `batch * heads + head`."""
    batch_head = _mix(batch_heads + seed[0])
    row, column = _mix(_mix(batch_head ^ queries) + seed[1]), _mix(keys * SPREAD + _mix(batch_head + seed[1]))
    return _fold((row ^ column).mul_(FIRST), 16).mul_(SECOND) >= threshold(p)
