"""The values' factor of a warm head's sums, and which heads are warm. Written in the tile language."""

from __future__ import annotations

import math
from typing import Any

import torch
from torch import Tensor

from ....tile import language as ntl
from ...heat import Heat
from .. import by_column
from .common import to_tf32


def _raise(tf32: Any, rate: Any, reach: Any, value: Any, powers: Any) -> None:
    exponents = value.to(ntl.float32) * rate
    raised = ntl.exp2(exponents)
    if tf32:
        raised = to_tf32(raised)
    powers, reach = raised, ntl.max(ntl.abs(exponents), 0)[None, :]


def powers_of(value: Tensor, heat: Heat, tf32: bool) -> tuple[Tensor, Tensor]:
    """`exp(sign * value / tau)` in a dtype with float32's range, and each head's largest exponent in base 2."""
    powers = value.new_empty(value.shape, dtype=torch.bfloat16 if value.dtype == torch.bfloat16 else torch.float32)
    rates = (heat.sign * math.log2(math.e)) / heat.tau[:, None].expand(value.shape[-2:])
    return powers, by_column.summarise(_raise, tf32, rates, (value, powers)).amax((0, 2))
