"""The helpers that models import when they carry their own copy of NATTEN's module."""

from __future__ import annotations

import logging
from typing import Any

from . import hints
from .arguments import window


def aliases() -> dict[str, Any]:
    """Of `natten.types`. Those that end in `OrDed` also take one value for all axes."""
    names: dict[str, Any] = {}
    for stem, item in (("Dimension", int), ("CausalArg", bool)):
        ranks = [tuple.__class_getitem__((item,) * rank) for rank in (1, 2, 3)]
        for infix, alias in (*zip(("1D", "2D", "3D"), ranks, strict=True), ("", ranks[0] | ranks[1] | ranks[2])):
            names |= {f"{stem}{infix}Type": alias, f"{stem}{infix}TypeOrDed": alias | item}
    return names


def check_unstrided(na_dim: int, kernel_size: Any, dilation: Any, is_causal: Any) -> tuple[Any, ...]:
    """The last three arguments as tuples."""
    pattern = window(na_dim, kernel_size, 1, dilation, is_causal, False)
    return pattern.kernel_size, pattern.dilation, pattern.causal


def check_strided(na_dim: int, kernel_size: Any, stride: Any, dilation: Any, is_causal: Any) -> tuple[Any, ...]:
    """The last four arguments as tuples."""
    pattern = window(na_dim, kernel_size, stride, dilation, is_causal, False)
    return pattern.kernel_size, pattern.stride, pattern.dilation, pattern.causal


def tiling() -> dict[str, dict[str, Any]]:
    """What comes with the tiling configs of 0.17's fused autograd functions."""
    shape = aliases()["DimensionType"]
    checks = {
        "check_tiling_config": hints.check_tiling_config,
        "check_backward_tiling_config": hints.check_backward_tiling_config,
    }
    types = {
        "FnaForwardConfigType": tuple.__class_getitem__((shape, shape)),
        "FnaBackwardConfigType": tuple.__class_getitem__((shape, shape, shape, bool)),
        "NoneType": type(None),
    }
    return {"types": types, "utils": checks, "utils.checks": checks}


def utilities(check_all_args: Any) -> dict[str, dict[str, Any]]:
    checks = {"check_all_args": check_all_args}
    return {"types": aliases(), "utils": checks, "utils.checks": checks, "utils.log": {"get_logger": logging.getLogger}}
