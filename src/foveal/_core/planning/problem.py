"""`Problem`: a validated call's shapes, dtype, pattern and options, without its tensors."""

from __future__ import annotations

import functools
import math
from dataclasses import dataclass
from typing import Any

import torch

from ..._runtime import memoize
from ..patterns import Pattern
from ..patterns.geometry import Geometry, Triple, padded
from ..patterns.rules import Rule
from .scoring import Scoring

PLAIN = Scoring()


@dataclass(frozen=True)
class Hardware:
    """The properties of a GPU that kernel configs depend on."""

    architecture: str
    """The target's name, such as `sm_90` or `gfx942`."""
    multiprocessors: int
    shared_memory: int
    """The most bytes of shared memory that one thread block may use."""

    @staticmethod
    @functools.cache
    def of(device: torch.device) -> Hardware | None:
        """Return the properties of `device`, or None if it is not a GPU."""
        if device.type != "cuda":
            return None
        gpu: Any = torch.cuda.get_device_properties(device)
        if torch.version.hip:
            return Hardware(gpu.gcnArchName.split(":")[0], gpu.multi_processor_count, gpu.shared_memory_per_block)
        return Hardware(f"sm_{gpu.major}{gpu.minor}", gpu.multi_processor_count, gpu.shared_memory_per_block_optin)


@dataclass(frozen=True, eq=False)
class Problem:
    """Everything about an attention call that choosing a kernel and planning it depend on.

    Problems compare by identity, which makes them cheap cache keys: `describe` returns one object for equal calls.
    """

    shapes: tuple[tuple[int, ...], ...]
    """The shapes of query, key and value."""
    batch: int
    heads: int
    kv_heads: int
    dim: int
    value_dim: int
    geometry: Geometry
    scale: float
    scoring: Scoring
    """What the call does to its scores. If it does nothing, this is the object `PLAIN`, so `is` can test for it."""
    dtype: torch.dtype
    device: torch.device
    hardware: Hardware | None
    rule: Rule | None = None
    """The mask expression of a pattern that has no geometry of its own.

    With a rule, `geometry` covers all pairs, and each call passes the rule's tensors as a `Selection`.
    """

    @functools.cached_property
    def queries(self) -> int:
        return math.prod(self.geometry.row_shape)

    @functools.cached_property
    def keys(self) -> int:
        return math.prod(self.geometry.column_shape)

    @functools.cached_property
    def output_layouts(self) -> tuple[tuple[tuple[int, ...], tuple[int, ...]], ...]:
        """The shapes and contiguous strides of the output and lse."""
        shapes = (*self.shapes[0][:-1], self.value_dim), self.shapes[0][:-1]
        return tuple((s, tuple(math.prod(max(n, 1) for n in s[a + 1 :]) for a in range(len(s)))) for s in shapes)

    @functools.cached_property
    def pairs(self) -> int:
        """The number of pairs in the geometry, for one batch entry and head."""
        return self.geometry.pairs()

    @functools.cached_property
    def neighborhood(self) -> tuple[Triple, Triple]:
        """The neighborhood's kernel size and dilation on each axis, which a `RelativeBias` is indexed by."""
        if self.rule is None:
            return self.geometry.window or (), self.geometry.dilation
        axes = self.rule.neighbors
        return padded(tuple(axis.size for axis in axes), 1), padded(tuple(axis.dilation for axis in axes), 1)

    @functools.cached_property
    def group(self) -> int:
        """The number of query heads that share one key head."""
        return self.heads // self.kv_heads

    @functools.cached_property
    def logit_scale(self) -> float:
        """The factor of `q·k` in a logit. Under a softcap it is the factor of the tanh."""
        return self.scale if self.scoring.softcap is None else self.scoring.softcap

    @functools.cached_property
    def folds_scale(self) -> bool:
        """Whether kernels fold the scale into the softmax's exponent, which saves a multiplication for each pair.

        If so, scores stay unscaled until then. If not, scores are logits.
        """
        return self.is_half and not self.scoring.biases and 1e-20 < self.logit_scale < 1e20

    @functools.cached_property
    def score_scale(self) -> float:
        """The factor that turns a score into its logit."""
        return self.logit_scale if self.folds_scale else 1.0

    @functools.cached_property
    def is_half(self) -> bool:
        return self.dtype.itemsize == 2

    @functools.cached_property
    def is_empty(self) -> bool:
        return 0 in (self.batch, self.heads, self.queries, self.keys)


def width_of(dim: int, least: int = 1) -> int:
    """Return the padded head dim: the smallest power of two that holds `dim`, and no less than `least`."""
    return max(1 << (dim - 1).bit_length(), least)


def lse_dtype(dtype: torch.dtype) -> torch.dtype:
    """Return the dtype in which inputs of `dtype` are accumulated, which is also that of `lse`."""
    return torch.float64 if dtype == torch.float64 else torch.float32


@memoize
def describe(
    query: tuple[int, ...],
    value: tuple[int, ...],
    dtype: torch.dtype,
    device: torch.device,
    pattern: Pattern | Rule,
    scale: float | None,
    scoring: Scoring = PLAIN,
) -> Problem:
    """Return the `Problem` of a validated call, given the concrete shapes of its query and value."""
    dim, tokens = query[-1], (tuple(query[1:-2]), tuple(value[1:-2]))
    return Problem(
        shapes=(tuple(query), (*value[:-1], dim), tuple(value)),
        batch=query[0],
        heads=query[-2],
        kv_heads=value[-2],
        dim=dim,
        value_dim=value[-1],
        geometry=pattern.geometry if isinstance(pattern, Rule) else pattern._geometry(*tokens),
        scale=max(dim, 1) ** -0.5 if scale is None else scale,
        scoring=scoring,
        dtype=dtype,
        device=device,
        hardware=Hardware.of(device),
        rule=pattern if isinstance(pattern, Rule) else None,
    )
