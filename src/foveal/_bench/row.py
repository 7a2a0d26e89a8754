"""A problem of attention, with its peers and targets."""

from __future__ import annotations

import abc
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Literal

import torch
from torch import Tensor

from .._core.patterns import Neighborhood, Pattern, Window
from .._core.patterns.slots import window

MOST_ERROR = {torch.bfloat16: 1e-2, torch.float16: 2e-3, torch.float32: 1e-5}
"""Relative to float64, in the check of a contender."""
FLASH = "flash3", "flash4"
Rule = Callable[[Tensor, Tensor], Tensor]
"""Over the numbers of queries and keys, in the last head. Extra tokens follow the keys."""


class RowMask(abc.ABC):
    """Tensors are made when a row runs, on its device, and are the same every time."""

    @abc.abstractmethod
    def pattern(self, row: Row) -> Pattern: ...

    def builder(self, row: Row) -> Callable[[], Pattern]:
        """Return what a timed call runs to get its pattern. The tensors are made beforehand."""
        pattern = self.pattern(row)
        return lambda: pattern

    @abc.abstractmethod
    def rule(self, row: Row) -> Rule: ...

    @abc.abstractmethod
    def pairs(self, row: Row) -> float:
        """The visible ones of a batch entry, averaged over heads."""


@dataclass(frozen=True)
class Row:
    name: str
    batch: int
    tokens: tuple[int, ...]
    heads: int
    dim: int
    pattern: Pattern | None
    peers: tuple[str, ...]
    target: tuple[float | None, ...]
    """Forward and backward: the least ratio of a peer's time to ours, or the most milliseconds on Hopper."""
    unit: Literal["ratio", "ms"] = "ratio"
    clock: Literal["gpu", "host", "cpu"] = "gpu"
    softcap: float | None = None
    bias: Literal["table", "tensor", "distance"] | None = None
    """The last is a table that a `score_mod` reads."""
    decays: bool = False
    """Whether a `score_mod` lowers the scores with the time between two tokens."""
    extras: int = 0
    call: Literal["attention", "unfused", "scores", "apply"] = "attention"
    mask: RowMask | None = None
    """In place of `pattern`."""
    query_count: int | None = None
    """The number of queries, where it is not that of `tokens`, which then counts the keys."""
    kv_heads: int | None = None
    value_dim: int | None = None
    is_latent: bool = False
    """Whether the values are the first channels of the keys."""
    page_size: int | None = None
    """Gives foveal the keys and values in shuffled pages. Peers get them contiguous."""
    is_float8: bool = False
    """Gives foveal the keys and values in float8. Peers get the same numbers in the row's dtype."""
    gpu_dtype: torch.dtype = torch.bfloat16
    dropout_p: float = 0
    is_deterministic: bool = False
    is_graphed: bool = False
    """Whether forward is replayed from a CUDA graph."""
    is_against_fastest: bool = False
    """Whether a ratio is to the fastest peer's time, and not to the first's."""
    is_heads_first: bool = False
    """In memory."""
    spread: float = 1
    """The standard deviation of the logits."""

    @property
    def queries(self) -> tuple[int, ...]:
        return (self.query_count,) if self.query_count else self.tokens

    @property
    def is_decoding(self) -> bool:
        """Whether a few queries read a cache."""
        return self.queries < self.tokens

    @property
    def parts(self) -> tuple[Row, ...]:
        """What is timed: the row itself, or each of its two operations."""
        return (replace(self, call="scores"), replace(self, call="apply")) if self.call == "unfused" else (self,)

    @property
    def window(self) -> list[int]:
        assert isinstance(self.pattern, Neighborhood)
        return window(self.pattern, len(self.tokens))

    @property
    def device(self) -> str:
        return "cpu" if self.clock == "cpu" else "cuda"

    @property
    def dtype(self) -> torch.dtype:
        return torch.float32 if self.clock == "cpu" else self.gpu_dtype

    @property
    def most_error(self) -> float:
        return MOST_ERROR[self.dtype]

    @property
    def passes(self) -> tuple[str, ...]:
        return ("forward", "backward")[: len(self.target)]

    def __str__(self) -> str:
        tokens, heads, dim = _by(self.tokens), f"{self.heads} heads", f"dim {self.dim}"
        if self.query_count:
            queries = "one query" if self.query_count == 1 else f"{self.query_count} queries"
            tokens = f"{queries} over {tokens} keys"
        if self.kv_heads:
            heads += f" on {self.kv_heads}"
        if self.value_dim:
            dim += f" with values of {self.value_dim}"
        facts = [f"{self.batch} × {tokens}, {heads}, {dim}"]
        if self.mask:
            facts.append(str(self.mask))
        elif isinstance(self.pattern, Neighborhood):
            steps = {"stride": self.pattern.stride, "dilation": self.pattern.dilation}
            facts += [f"window {_by(self.pattern.kernel_size)}", *(f"{n} {_by(s)}" for n, s in steps.items() if s != 1)]
        elif isinstance(self.pattern, Window):
            facts.append(f"Window({self.pattern.left}, {self.pattern.right})")
        elif self.pattern is not None:
            facts.append("causal")
        options = {
            f"softcap {self.softcap}": self.softcap is not None,
            "a learned RelativeBias": self.bias == "table",
            "a learned bias per head and pair": self.bias == "tensor",
            "a learned table by distance in a score_mod": self.bias == "distance",
            "a decay with time in a score_mod": self.decays,
            f"{self.extras} extra tokens": self.extras > 0,
            "scores and apply": self.call == "unfused",
            f"logits of standard deviation {self.spread}": self.spread != 1,
            "heads first": self.is_heads_first,
            "values within the keys": self.is_latent,
            f"in shuffled pages of {self.page_size}": self.page_size is not None,
            "keys and values in float8": self.is_float8,
            f"dropout {self.dropout_p}": self.dropout_p > 0,
            "in deterministic mode": self.is_deterministic,
            "in a CUDA graph": self.is_graphed,
            str(self.gpu_dtype).removeprefix("torch."): self.gpu_dtype != torch.bfloat16,
        }
        return ", ".join(facts + [fact for fact, holds in options.items() if holds])


def _by(sizes: object) -> str:
    return "×".join(map(str, sizes)) if isinstance(sizes, tuple) else str(sizes)
