"""Users' functions of one pair, traced to programs that kernels can run. It knows nothing of attention."""

from __future__ import annotations

import warnings
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from ..._runtime.torch_compat import assume_constant_result, disable_dynamo, never_compile_alone
from .compiled import trace_in_dynamo
from .functions import FAILED, Function, Signature, on_device, parse
from .guards import run_unless_known
from .program import Program
from .replay import PREFIX, Replay
from .torch_compat import frame_callback

__all__ = [
    "Function",
    "Program",
    "Replay",
    "Signature",
    "frame_callback",
    "parse",
    "trace",
    "try_to_lower",
    "warn_of_replay",
    "warn_untraced",
]

_run_uncompiled = disable_dynamo(run_unless_known)
_warned: set[tuple[object, str]] = set()


def trace(
    fn: Callable[..., Any], signature: Signature, device: torch.device, sources: Sequence[Tensor] = ()
) -> tuple[str, list[Tensor]]:
    """Return the function's text, which `parse` reads, and the tensors that it captures.

    `sources` are the tensors that the score is computed from.
    """
    if torch.compiler.is_dynamo_compiling():
        _keep_whole()
        text, captured = trace_in_dynamo(fn, signature, device, sources)
    else:  # Where Dynamo has given up on the caller, it would still compile `fn`.
        shares = not torch.compiler.is_compiling()
        run = run_unless_known if frame_callback() is None else _run_uncompiled
        text, captured = run(fn, signature, device, shares)
    return text, on_device(captured, device) if captured else captured


@assume_constant_result
def _keep_whole() -> None:
    """Have `trace` run uncompiled after a graph break in the function, which would leave half of it in each graph."""
    never_compile_alone(trace)  # type: ignore[arg-type]


def try_to_lower(fn: Callable[..., Any], signature: Signature, device: torch.device) -> tuple[str, list[Tensor] | None]:
    """Do as `trace` with a signature that `must_lower`. If the function is no `Program`, return the reason and None.

    The caller then maps the function itself over the pairs, which raises again if the fault is the function's.
    """
    text, tensors = trace(fn, signature, device)
    return (text[len(FAILED) :], None) if text.startswith(FAILED) else (text, tensors)


def warn_untraced(fn: Callable[..., Any], name: str, obstacle: str) -> None:
    """Warn, once for each function's code, that it will run under `torch.vmap`."""
    if (key := (getattr(fn, "__code__", type(fn)), obstacle)) not in _warned:
        _warned.add(key)
        message = f"foveal: {name} runs under torch.vmap, which is slow, since no kernel can run {obstacle}"
        warnings.warn(message, RuntimeWarning, stacklevel=2)


def warn_of_replay(fn: Callable[..., Any], text: str, signature: Signature) -> None:
    """Do that if the text is a replay's."""
    if text.startswith(PREFIX) and not torch.compiler.is_dynamo_compiling():
        warn_untraced(fn, signature.name, parse(text).obstacle)  # type: ignore[union-attr]
