"""Tracing a function of one pair, to its text and the tensors that it captures."""

from __future__ import annotations

import contextlib
import itertools
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..._runtime.torch_compat import innermost_saving_hooks
from . import program, replay
from .program import BATCH, MOST_STEPS, SCORE, Program, Scalar, TooLong, program_of
from .recording import Recorder, Untraceable, value_of
from .replay import Replay, replay_of
from .scalars import cast, is_constant, widened
from .symbols import Aliased, Overwritten, Symbol, Trace, in_isolation
from .torch_compat import set_grad_enabled

Function = Program | Replay
FAILED = "failed:"


class Signature(NamedTuple):
    """What kind of function is traced."""

    name: str
    """For errors."""
    score: torch.dtype | None
    """The dtype of its first argument and its result. A mask's function has no such argument, and returns a bool."""
    differentiates: bool = False
    must_lower: bool = False
    """Whether any failure, or a `Replay`, gives a text of `FAILED` and the reason, and no tensors."""


def parse(text: str) -> Function:
    """Return the traced function that has this text."""
    return replay.parse(text) if text.startswith(replay.PREFIX) else program.parse(text)


def _read_leaves(result: Symbol) -> tuple[list[Symbol], bool]:
    """Return the captured elements that autograd's graph of a result reaches, and whether it has a user's own node."""
    nodes, leaves, is_custom = [result.grad_fn], [result], False
    seen = set(nodes)
    for node in nodes:
        leaves += [node.variable] if hasattr(node, "variable") else []  # type: ignore[union-attr]
        is_custom |= isinstance(node, torch.autograd.function.BackwardCFunction)
        for earlier, _ in getattr(node, "next_functions", ()):
            if earlier not in seen:
                seen.add(earlier)
                nodes.append(earlier)
    return [leaf for leaf in leaves if leaf.is_read and leaf.requires_grad and leaf.is_leaf], is_custom


def _derivatives(result: Symbol, score: Symbol) -> tuple[Scalar, list[tuple[Scalar, Scalar]]]:
    """Trace autograd's backward pass, to the derivatives by the score and by each load."""
    slope, partials = cast(0, score.dtype), []
    if result.requires_grad:
        leaves = _read_leaves(result)[0]
        with Recorder(rounds_halves=False):
            seed = torch.ones_like(result)
            grads = torch.autograd.grad(result, [score, *leaves], seed, retain_graph=True, allow_unused=True)
        slope = slope if grads[0] is None else value_of(grads[0]).at(())
        for leaf, grad in zip(leaves, grads[1:], strict=True):
            if math.prod(leaf.shape) > MOST_STEPS:
                raise TooLong
            for position in itertools.product(*map(range, leaf.shape)) if grad is not None else ():
                partial = cast(value_of(grad).at(position), widened(score.dtype))
                partials += [] if is_constant(partial, 0) else [(value_of(leaf).at(position), partial)]
    return slope, partials


def _lower(result: Symbol, score: Symbol, signature: Signature) -> tuple[str, frozenset[int]]:
    """Return the text of a result, and the lengths that it depends on."""
    name, dtype, differentiates, _ = signature
    if result.numel() != 1:
        kind = "bool" if dtype is None else "number"
        raise ValueError(f"{name} must return one {kind} for one pair, got shape {tuple(result.shape)}")
    if result.dtype != torch.bool if dtype is None else result.dtype.is_complex:
        raise TypeError(f"{name} must return {'a real number' if dtype else 'a bool'}, got {result.dtype}")
    value = value_of(result)
    try:
        scalar = cast(value.at((0,) * result.ndim), dtype or torch.bool)
        text = program_of(scalar, *(_derivatives(result, score) if differentiates else (None, []))).text
    except (NotImplementedError, RecursionError) as error:
        obstacle = str(TooLong() if isinstance(error, RecursionError) else error)
        if differentiates and _read_leaves(result)[1]:
            raise NotImplementedError(f"{name} has an autograd.Function, and {obstacle} cannot be traced") from None
        text = replay_of(value, obstacle).text
    return text, value.fixed_sizes | set(value.shape)


def finish(trace: Trace, result: Any, signature: Signature) -> str:
    """Return the text of a trace's result. A shared symbol remembers it."""
    if not isinstance(result, Symbol):
        raise TypeError(f"{signature.name} must return a tensor or a number, got {type(result).__name__}")
    known = vars(result).get(signature)  # type: ignore[call-overload]
    if known is None:
        known = vars(result)[signature] = in_isolation(_lower, result, trace.arguments[SCORE], signature)  # type: ignore[index]
    if known[1]:
        trace.fix_sizes(known[1])
    return known[0]


def _tracing_state(differentiates: bool) -> contextlib.ExitStack:
    """Turn autograd on if needed, and keep a checkpoint from taking the symbols that an `autograd.Function` saves.

    Inference mode is left, so that the tensors which the function makes have versions, and its writes show.
    """
    stack = contextlib.ExitStack()
    stack.callback(set_grad_enabled, torch.is_grad_enabled())
    if torch.is_inference_mode_enabled():
        stack.enter_context(torch.inference_mode(False))
    set_grad_enabled(differentiates)
    if innermost_saving_hooks() is not None:
        stack.enter_context(torch.autograd.graph.saved_tensors_hooks(Tensor.detach, lambda tensor: tensor))
    return stack


def run(fn: Callable[..., Any], signature: Signature, device: torch.device, shares: bool) -> tuple[str, list[Any]]:
    """Call the function on symbols. Return its text, and the tensors and symbolic numbers that it has captured."""
    if not signature.must_lower:
        return _run(fn, signature, device, shares)
    try:
        text, captured = _run(fn, signature, device, shares)
    except (ArithmeticError, LookupError, RuntimeError, TypeError, ValueError) as error:
        return FAILED + str(error.__cause__ or error).partition("\n")[0], []
    return (FAILED + replay.parse(text).obstacle, []) if text.startswith(replay.PREFIX) else (text, captured)


def _run(
    fn: Callable[..., Any], signature: Signature, device: torch.device, shares: bool, copies: bool = False
) -> tuple[str, list[Any]]:
    trace = Trace(device, signature.score or torch.float32, signature.differentiates, shares, copies)
    arguments = trace.arguments if signature.score else trace.arguments[BATCH:]
    try:
        if torch.is_inference_mode_enabled() or (
            signature.differentiates and (not torch.is_grad_enabled() or innermost_saving_hooks() is not None)
        ):
            with _tracing_state(signature.differentiates):
                result = trace.run(fn, arguments)
        else:
            result = trace.run(fn, arguments)
        return finish(trace, result, signature), trace.tensors
    except Aliased:
        return _run(fn, signature, device, False, copies)
    except Overwritten:
        return _run(fn, signature, device, shares, copies=True)
    except Untraceable as error:
        raise ValueError(
            f"{signature.name} must take one pair, as tensors without axes, and run under torch.vmap: "
            f"{error} cannot be traced"
        ) from error


def dtype_of(number: Any) -> torch.dtype:
    """Return the dtype in which a symbolic number is captured."""
    return {torch.SymInt: torch.int64, torch.SymBool: torch.bool}.get(type(number), torch.get_default_dtype())


def on_device(captured: Sequence[Any], device: torch.device) -> list[Tensor]:
    """Turn what a function has captured into tensors. As in PyTorch, one without axes may come from the CPU."""
    tensors = []
    for each in captured:
        if not isinstance(each, Tensor):
            each = torch.full((), each, dtype=dtype_of(each), device=device)
        elif each.ndim == 0 and each.device != device and each.is_cpu:
            each = each.to(device, non_blocking=True)
        tensors.append(each)
    return tensors
