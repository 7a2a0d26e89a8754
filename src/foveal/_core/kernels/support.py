"""Which problems each backend supports. Answering imports no Triton."""

from __future__ import annotations

import os
import re
from collections.abc import Callable

import torch

from ..planning.problem import Hardware, Problem

WIDEST = 256
"""The largest head dim that GPU kernels hold."""

_MOST_ITEMS = 2**30  # Tokens and work items are numbered in int32, with room for a box or a grid past the end.
MOST_ROWS = _MOST_ITEMS * 2 - _MOST_ITEMS // 16
"""Over all batch entries and heads."""
_HALF = (torch.float16, torch.bfloat16)


def interpreting() -> bool:
    """Whether Triton runs kernels in its interpreter, which also takes CPU tensors."""
    return os.environ.get("TRITON_INTERPRET") == "1"


def _beyond_kernels(problem: Problem) -> str | None:
    if not (1 <= problem.dim <= WIDEST and 1 <= problem.value_dim <= WIDEST):
        return f"needs head dims from 1 to {WIDEST}, got {problem.dim} and {problem.value_dim}"
    tokens = max(problem.queries, problem.keys)
    if tokens > _MOST_ITEMS:
        return f"takes at most {_MOST_ITEMS} tokens, got {tokens}"
    if problem.batch * problem.heads * tokens > MOST_ROWS:
        return f"cannot number {problem.batch} * {problem.heads} * {tokens} (batch * heads * tokens) rows"
    return None


def _hopper(problem: Problem) -> str | None:
    if problem.hardware is None or problem.hardware.architecture != "sm_90":
        found = problem.hardware.architecture if problem.hardware else problem.device.type
        return f"needs a Hopper GPU (sm_90), got {found}"
    if interpreting():
        return "cannot run in Triton's interpreter (TRITON_INTERPRET=1)"
    if problem.dtype not in _HALF:
        return f"needs float16 or bfloat16, got {problem.dtype}"
    if problem.dim % 8 or problem.value_dim % 8:
        return f"needs head dims that are multiples of 8, got {problem.dim} and {problem.value_dim}"
    return _beyond_kernels(problem)


def cannot_run_portable(device: torch.device, hardware: Hardware | None) -> str | None:
    """Why no portable kernel runs on this device, if none does."""
    if hardware is None:
        if not (interpreting() and device.type == "cpu"):
            return f"needs an NVIDIA or AMD GPU, got {device.type}"
    elif re.fullmatch(r"sm_[1-7]\d", hardware.architecture):
        return f"needs sm_80 or newer, got {hardware.architecture}"
    return None


def _portable(problem: Problem) -> str | None:
    if reason := cannot_run_portable(problem.device, problem.hardware):
        return reason
    if problem.dtype not in (*_HALF, torch.float32):
        return f"needs float16, bfloat16 or float32, got {problem.dtype}"
    if interpreting() and problem.dtype == torch.bfloat16:
        return "cannot multiply bfloat16 in Triton's interpreter"
    return _beyond_kernels(problem)


OBJECTIONS: dict[str, Callable[[Problem], str | None]] = {
    "hopper": _hopper,
    "portable": _portable,
    "eager": lambda problem: None,
}
"""Per backend, fastest first: why it cannot serve a problem, or None if it can."""
