"""`foveal.nn.MorphologicalAttention`."""

from __future__ import annotations

import math

import torch
from torch import Tensor, nn

from .._core.ops.checks import checked_pattern
from .._core.patterns import Pattern
from .._core.patterns.checks import integer
from .._core.planning.problem import lse_dtype
from .._morphology.attention import checked_choices, checked_tau_number, morphological_attention
from ._shared import check_tokens, checked_heads, factory_kwargs, format_options, join_patterns


class MorphologicalAttention(nn.Module):
    """`foveal.morphological_attention` over `[batch, *tokens, dim]`, with its weights. There is no output projection.

    Its parameters have the names and layout of morphottention's module, whose checkpoints it loads.

    Args:
        dim: channels of the input and the output.
        num_heads: they divide `dim`.
        cube_dim: channels of each head's embedding.
        pattern: which keys each query sees. `None` means all of them.
        scale, projection, aggregate: as for the function.
        tau: the temperature with which dilation and erosion start.

    Attributes:
        W_phi: `[dim, num_heads * cube_dim]`.
        gate_q, gate_k: `[num_heads, cube_dim]`.
        W_V: `[dim, dim]`.
        log_tau: `[num_heads]` for dilation and erosion, and otherwise `None`.
    """

    log_tau: nn.Parameter | None

    def __init__(
        self,
        dim: int,
        num_heads: int,
        cube_dim: int,
        pattern: Pattern | None = None,
        *,
        scale: float = 1.0,
        projection: str = "sigmoid",
        aggregate: str = "softmax",
        tau: float = 1.0,
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__()
        self.dim, self.num_heads = checked_heads(dim, num_heads)
        self.cube_dim = integer("cube_dim", cube_dim, 1)
        checked_pattern(pattern)
        self.pattern = pattern
        self.scale = checked_choices(scale, projection, aggregate)
        self.projection, self.aggregate = projection, aggregate
        self._first_tau = checked_tau_number(tau)

        options = factory_kwargs(device, dtype)
        self.W_phi = nn.Parameter(torch.empty(self.dim, self.num_heads * self.cube_dim, **options))
        self.gate_q = nn.Parameter(torch.empty(self.num_heads, self.cube_dim, **options))
        self.gate_k = nn.Parameter(torch.empty(self.num_heads, self.cube_dim, **options))
        self.W_V = nn.Parameter(torch.empty(self.dim, self.dim, **options))
        log_tau = None if aggregate == "softmax" else nn.Parameter(torch.empty(self.num_heads, **options))
        self.register_parameter("log_tau", log_tau)
        self.reset_parameters()

    def reset_parameters(self) -> None:
        """Draw the weights anew, open the gates, and return to the first temperature."""
        for weight, gate in ((self.W_phi, self.gate_q), (self.W_V, self.gate_k)):
            nn.init.normal_(weight, std=self.dim**-0.5)
            nn.init.ones_(gate)
        if self.log_tau is not None:
            nn.init.constant_(self.log_tau, math.log(self._first_tau))

    def forward(self, x: Tensor, pattern: Pattern | None = None) -> Tensor:
        """Return a tensor of the shape of `x`. `pattern` is joined to the module's own by `&`."""
        check_tokens(x, self.dim)
        return morphological_attention(
            x,
            self.W_phi,
            self.gate_q,
            self.gate_k,
            self.W_V,
            join_patterns(self.pattern, pattern),
            scale=self.scale,
            projection=self.projection,
            aggregate=self.aggregate,
            tau=1 if self.log_tau is None else self.log_tau.to(lse_dtype(self.log_tau.dtype)).exp(),
        )

    def extra_repr(self) -> str:
        return format_options(
            ("dim", self.dim, None),
            ("num_heads", self.num_heads, None),
            ("cube_dim", self.cube_dim, None),
            ("pattern", self.pattern, None),
            ("scale", self.scale, 1.0),
            ("projection", repr(self.projection), "'sigmoid'"),
            ("aggregate", repr(self.aggregate), "'softmax'"),
        )
