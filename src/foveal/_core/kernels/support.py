"""Which problems each backend supports. Answering imports no Triton."""

from __future__ import annotations

import math
import re
from typing import Any

import torch

from ..._runtime.kernel import interpreting
from ..planning.problem import Hardware, Problem
from ..planning.scoring import TENSOR
from ..tracing import Replay

WIDEST = 256
"""The largest head dim that all GPU kernels hold. A larger one is *wide*, and only `portable`'s attention takes it."""
_WIDEST_KEY, _WIDEST_VALUE = 576, 512

_MOST_ITEMS = 2**30  # Tokens and work items are numbered in int32, with room for a box or a grid past the end.
MOST_ROWS = _MOST_ITEMS * 2 - _MOST_ITEMS // 16
"""Over all batch entries and heads."""
_HALF = (torch.float16, torch.bfloat16)
_MOST_PACKED_HEADS = 8
_FEW_QUERIES, _MANY_KEYS = 16, 512  # Of decoding.
_CHUNK_QUERIES, _CHUNK_KEYS = 64, 2048  # Of speculative decoding and chunked prefill.
_8BIT_DIMS = 64, 128
_FEW_KEYS = 16  # In the average packed sequence.


def widest_value(dim: int) -> int:
    """Return how many of the value's channels one call of a kernel takes. Narrow heads are faster in narrow slices."""
    return WIDEST if dim <= WIDEST else _WIDEST_VALUE


def _beyond_kernels(problem: Problem, widest: int) -> str | None:
    if not (1 <= problem.dim <= widest and 1 <= problem.value_dim <= widest_value(problem.dim)):
        return f"needs head dims from 1 to {widest}, got {problem.dim} and {problem.value_dim}"
    if isinstance(function := problem.scoring.function, Replay):
        return f"cannot run a score_mod that has {function.obstacle}"
    tokens = max(problem.queries, problem.keys)
    if tokens > _MOST_ITEMS:
        return f"takes at most {_MOST_ITEMS} tokens, got {tokens}"
    if problem.page_size and problem.reach is not None:  # Only the room in a table is that large, and has no rows.
        tokens = problem.queries
    if problem.batch * problem.heads * tokens > MOST_ROWS:
        return f"cannot number {problem.batch} * {problem.heads} * {tokens} (batch * heads * tokens) rows"
    return None


def hopper_cannot_serve(problem: Problem) -> str | None:
    if problem.hardware is None or problem.hardware.architecture != "sm_90":
        found = problem.hardware.architecture if problem.hardware else problem.device.type
        return f"needs a Hopper GPU (sm_90), got {found}"
    if interpreting():
        return "cannot run in Triton's interpreter (TRITON_INTERPRET=1)"
    if problem.dtype not in _HALF:
        return f"needs float16 or bfloat16, got {problem.dtype}"
    if problem.dim % 8 or problem.value_dim % 8:
        return f"needs head dims that are multiples of 8, got {problem.dim} and {problem.value_dim}"
    return _beyond_kernels(problem, WIDEST)


def cannot_run_portable(device: torch.device, hardware: Hardware | None) -> str | None:
    """Why no portable kernel runs on this device, if none does."""
    if hardware is None:
        if not (interpreting() and device.type == "cpu"):
            return f"needs an NVIDIA or AMD GPU, got {device.type}"
    elif re.fullmatch(r"sm_[1-7]\d", hardware.architecture):
        return f"needs sm_80 or newer, got {hardware.architecture}"
    return None


def cannot_sum(site: Any) -> str | None:
    """Return why no portable kernel that sums in float32 serves this device and dtype, if none does."""
    is_summed = site.dtype in (*_HALF, torch.float32)
    wrong_dtype = None if is_summed else f"needs float16, bfloat16 or float32, got {site.dtype}"
    return cannot_run_portable(site.device, site.hardware) or wrong_dtype


def portable_cannot_serve(problem: Problem, widest: int = _WIDEST_KEY) -> str | None:
    if reason := cannot_sum(problem):
        return reason
    if interpreting() and problem.dtype == torch.bfloat16:
        return "cannot multiply bfloat16 in Triton's interpreter"
    return _beyond_kernels(problem, widest)


def narrow_cannot_serve(problem: Problem) -> str | None:
    """Return why the portable kernels that take no wide heads cannot serve a problem, if they cannot."""
    return portable_cannot_serve(problem, WIDEST)


def is_decoding(problem: Problem) -> bool:
    """Whether a few queries meet so many keys that forward should split those among programs."""
    if problem.is_invariant:
        return False
    geometry = problem.geometry
    is_plain = geometry.is_sequence and len(geometry.parts) == 1 and not problem.scoring.extras
    if problem.reach is not None and problem.sequences.query_starts is not None:
        return False  # The padding before the queries needs a tile of its own.
    if is_plain and problem.queries <= _FEW_QUERIES:
        return problem.keys >= _MANY_KEYS
    is_chunk = is_plain and problem.is_half and problem.queries <= _CHUNK_QUERIES and problem.keys >= _CHUNK_KEYS
    if problem.dim > WIDEST:  # Not every GPU has room for a chunk's rows.
        return False
    # A tiled kernel has one program for each batch-head, which is faster if they fill half of the GPU.
    return is_chunk and 2 * problem.batch * problem.heads <= (
        problem.hardware.multiprocessors if problem.hardware else 4
    )


def takes_8_bits(problem: Problem) -> bool:
    """Whether `hopper` multiplies in 8 bits.

    Decoding would spend longer on the copies than on its products, and very short packed sequences would each fill a
    box of them. In deterministic mode a result must not depend on pages, which are read in full precision.
    """
    scoring, sequences = problem.scoring, problem.rule and problem.rule.sequences
    if not problem.is_8bit or problem.is_invariant or is_decoding(problem):
        return False
    if scoring.is_positional or scoring.softcap is not None or scoring.dropout:
        return False
    if (
        sequences
        and sequences.is_packed
        and not (problem.geometry.is_sequence and 0 < sequences.total * _FEW_KEYS <= problem.keys)
    ):
        return False
    return problem.dim in _8BIT_DIMS and problem.value_dim in _8BIT_DIMS


def heads_per_tile(problem: Problem) -> int:
    """Return how many heads of a group `hopper` packs into a tile, so that a few queries fill it and read keys once."""
    scoring = problem.scoring
    if (problem.band or problem.reach) is None or scoring.is_positional or scoring.extras or scoring.dropout:
        return 1
    return math.gcd(problem.group, _MOST_PACKED_HEADS)


def is_grouped_chunk(problem: Problem) -> bool:
    """Whether a tile of packed heads has more rows than a decoding program. Products then set the speed."""
    return bool(heads_per_tile(problem) * problem.queries > _CHUNK_QUERIES)


def can_skip_padding(problem: Problem) -> bool:
    """Whether forward can keep off padded keys without a copy. A bias for every pair wants its boxes aligned."""
    if problem.rule is None or not problem.rule.has_padding or problem.geometry.column_shape[:-1] != (1, 1):
        return False
    if problem.is_invariant:  # Its boxes must be those of the same sequence without padding.
        return False
    if problem.sequences.key_starts is not None:  # A box is only ever moved back.
        return False
    return not any(term.role == TENSOR and 1 not in (1, 1, *term.shape)[-2:] for term in problem.scoring.terms)
