"""Sizes past which a call is refused, before anything is allocated for it."""

from __future__ import annotations

import math

import numpy as np
import torch

MOST_TOKENS = 2**31 - 2**20
"""Plans number tokens in int32, with room for a box past the end."""
MOST_CHANNELS = 2**20
_SURELY_FITS = 1 << 28  # Bytes.


def exceeds(size: int, most: int) -> bool:
    """Return whether `size` is known to be above `most`.

    A symbolic size gets no guard, so that it causes no recompilation. Operators check it again when they run.
    """
    if torch.compiler.is_compiling() or isinstance(size, torch.SymInt):
        from torch.fx.experimental.symbolic_shapes import statically_known_true  # It takes a second to import.

        return statically_known_true(size > most)
    return size > most


def check_tokens(name: str, tokens: tuple[int, ...]) -> None:
    if exceeds(math.prod(tokens), MOST_TOKENS):
        raise ValueError(f"{name} must have at most {MOST_TOKENS:,} tokens, got the token shape {tokens}")


def check_pairs(what: str, pairs: int, device: torch.device, hint: str) -> None:
    """Refuse to test so many pairs one by one that it would take the device more than minutes."""
    bits = 36 if device.type == "cpu" else 42
    if pairs >= 1 << bits:
        raise ValueError(f"{what} must have fewer than 2**{bits} pairs to test on {device.type}, got {pairs:,}; {hint}")


def check_room(what: str, nbytes: int, device: torch.device) -> None:
    """Refuse work that needs more of the host's memory than the system will grant.

    The system grants memory before any of it is used. Asking for all of it at once costs nothing, while work that
    allocates piece by piece would fill the memory first. A GPU's allocator fails quickly either way.
    """
    if device.type == "cpu" and nbytes > _SURELY_FITS:
        try:
            np.empty(nbytes, np.uint8)
        except (MemoryError, ValueError):
            raise ValueError(f"{what} must fit in memory, but {nbytes:,} bytes cannot be allocated") from None
