"""What the backends of soft dilation share.

Dilation is `tau * log(sum_j exp((s_ij + v_jc) / tau))`, and erosion the same with a `sign` of -1 on the values and the
result. The sum is a matrix product of `exp((s_ij - row_max_i) / tau)` and `exp(v_jc / tau)`. Only *warm* heads, whose
values are small beside `tau`, take it that way. *Cold* ones take an exponential for every pair and channel.
"""

from __future__ import annotations

from typing import NamedTuple

from torch import Tensor

WARM = 40
"""The largest `|v| / tau` of a warm head, in base 2.

The key with a row's maximum then adds at least 2**-40 to each of its sums, and a term that underflows in float32 is
below 2**-86. Backward's products stay within 2**80 of the incoming gradient.
"""


class Heat(NamedTuple):
    """The options of a call: the scores' shift, the temperature, and -1 for erosion or 1 for dilation."""

    shift: Tensor
    """`[heads]` or `[batch, *tokens, heads]`, in the dtype of sums."""
    tau: Tensor
    """`[heads]`, contiguous and in that dtype."""
    sign: float


class Dilated(NamedTuple):
    """The results of forward, all contiguous."""

    out: Tensor
    rise: Tensor
    row_max: Tensor
    """A row's largest score without the shift, so that `out = sign * (shift + row_max + rise)`. A row that sees
    nothing has -inf and 0. Both have the dtype of sums and stay apart: backward divides their rounding by `tau`."""


class Sums(NamedTuple):
    """The results of a backend's backward."""

    query: Tensor
    key: Tensor
    value: Tensor
    shift: Tensor
    """`[batch, *tokens, heads]`: the incoming gradient `g` summed over the channels, or 0 if the row sees nothing."""
    moment: Tensor
    """`[heads]`: over all rows that see something and all channels, the sum of
    `g * sum_j p_ijc * (s_ij + v_jc - row_max_i - rise_ic)`, where `p` are the weights."""
