"""What is to be exported."""

from __future__ import annotations

import dataclasses
import math
from typing import NamedTuple

import torch

from ..._core.kernels.contract import Inputs
from ..._core.kernels.support import MOST_ROWS, WIDEST
from ..._core.ops.checks import checked_scale
from ..._core.ops.operators import describe_call
from ..._core.patterns import Pattern
from ..._core.patterns.selection import Selection
from ..._core.planning.problem import Hardware, Problem
from ..._export import Architecture

_OLDEST = 80
_MOST_TOKENS = 2**24  # The plan is embedded, and grows with them.
_MOST_LISTED_TOKENS = 2**18  # The host looks at every pair that a rule keeps.


class Request(NamedTuple):
    pattern: Pattern
    tokens: tuple[int, ...]
    heads: int
    kv_heads: int
    dim: int
    value_dim: int
    dtype: torch.dtype
    scale: float | None
    architecture: Architecture

    @property
    def shapes(self) -> dict[str, tuple[int, ...]]:
        """Of the launcher's parameters, without the batch."""
        rows, columns = (*self.tokens, self.heads), (*self.tokens, self.kv_heads)
        return {
            "query": (*rows, self.dim),
            "key": (*columns, self.dim),
            "value": (*columns, self.value_dim),
            "out": (*rows, self.value_dim),
            "lse": rows,
        }

    @property
    def largest_batch(self) -> int:
        return MOST_ROWS // (self.heads * math.prod(self.tokens))

    def check(self) -> None:
        if self.heads % self.kv_heads:
            raise ValueError(f"--kv-heads must divide --heads, got {self.kv_heads} and {self.heads}")
        if max(self.dim, self.value_dim) > WIDEST:
            raise ValueError(f"--dim and --value-dim must be at most {WIDEST}, got {self.dim} and {self.value_dim}")
        most = _MOST_TOKENS if self.pattern._has_geometry else _MOST_LISTED_TOKENS
        if math.prod(self.tokens) > most:
            raise ValueError(f"--tokens must come to at most {most} for this pattern, got {math.prod(self.tokens)}")
        if not self.largest_batch:
            raise ValueError(f"--heads times --tokens must be at most {MOST_ROWS}, got {self.heads} heads")
        checked_scale(self.scale)
        self.pattern._check(self.tokens, self.tokens)
        if self.architecture.capability < _OLDEST:
            raise ValueError(f"attention's kernels need sm_{_OLDEST} or newer, got {self.architecture.name}")

    def describe(self) -> tuple[Problem, Selection | None]:
        """For a batch of 1. No choice of kernel depends on the batch, or on the number of multiprocessors."""
        nothing = torch.empty((), dtype=self.dtype, device="cpu")
        query, key, value, *_ = (nothing.expand(1, *shape) for shape in self.shapes.values())
        problem, inputs = describe_call(Inputs(query, key, value), self.pattern, self.scale)
        hardware = Hardware(self.architecture.name, 1, self.architecture.shared_memory)
        return dataclasses.replace(problem, hardware=hardware), inputs.selection
