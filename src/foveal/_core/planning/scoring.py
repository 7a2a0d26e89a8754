"""`Scoring`: what a call does to its scores beyond scaling and masking them, without the data.

The auxiliary tensors that this needs are the call's terms, and each has a role. Exported programs store the roles by
name.
"""

from __future__ import annotations

import functools
from dataclasses import dataclass
from typing import NamedTuple

import torch

from ..tracing import Function, Program

TENSOR = "bias"
TABLE = "table"
SLOPES = "slopes"
END_SLOPES = "end_slopes"  # With align="end".
BLOCKS = "block_bias"  # `[blocks, size, size]`, at least one.
BLOCK_SLOTS = "block_slots"  # `[batch or 1, heads or 1, query blocks, key blocks]` int32 indices, or -1 for zeros.
SINK = "sink"
EXTRA_KEY = "extra_key"
EXTRA_VALUE = "extra_value"
EXTRA_MASK = "extra_mask"
SEED = "seed"  # Dropout's seed, as two int32.
CAPTURED = "captured"  # By the `score_mod`. One that captures nothing gets a tensor that it never reads.
FUNCTION = "score_mod:"  # The first captured tensor has this role instead, followed by the function's text.

_FEW_LOADS = 6

BIASES = (TENSOR, TABLE, SLOPES, END_SLOPES, BLOCKS)
"""The roles that a call may have several of."""
SINGLES = (SINK, EXTRA_KEY, EXTRA_VALUE, EXTRA_MASK, SEED, BLOCK_SLOTS)


class Term(NamedTuple):
    """The role, shape and dtype of one auxiliary tensor."""

    role: str
    shape: tuple[int, ...]
    dtype: torch.dtype


@dataclass(frozen=True)
class Scoring:
    softcap: float | None = None
    dropout: float = 0.0
    terms: tuple[Term, ...] = ()
    function: Function | None = None
    """The traced `score_mod`."""

    @functools.cached_property
    def captured(self) -> tuple[int, ...]:
        """The indices of the function's tensors among the terms."""
        return tuple(place for place, term in enumerate(self.terms) if term.role == CAPTURED)

    @property
    def program(self) -> Program:
        """The function, for a backend that takes it only as a program."""
        assert isinstance(self.function, Program)
        return self.function

    @functools.cached_property
    def has_slope(self) -> bool:
        """Whether the function does more than add to a score."""
        return isinstance(self.function, Program) and self.function.has_slope

    @functools.cached_property
    def has_many_loads(self) -> bool:
        """Whether the function's loads would spill registers in a kernel whose threads hold many pairs."""
        return isinstance(self.function, Program) and sum(s.op == "load" for s in self.function.steps) > _FEW_LOADS

    @functools.cached_property
    def is_positional(self) -> bool:
        """Whether a score depends on where its pair lies, through a bias or the function."""
        return bool(self.biases) or self.function is not None

    @functools.cached_property
    def biases(self) -> tuple[int, ...]:
        """The indices of the biases among the terms."""
        return tuple(place for place, term in enumerate(self.terms) if term.role in BIASES)

    @functools.cached_property
    def places(self) -> dict[str, int]:
        """The index of each term that is not a bias, by role."""
        return {term.role: place for place, term in enumerate(self.terms) if term.role in SINGLES}

    @functools.cached_property
    def extras(self) -> int:
        """The number of extra tokens."""
        return self.terms[self.places[EXTRA_KEY]].shape[1] if EXTRA_KEY in self.places else 0
