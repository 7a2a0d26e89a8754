"""Choosing a backend and running it. Private."""

from __future__ import annotations

import functools
import importlib
import warnings
from collections.abc import Callable
from typing import Any, NamedTuple, TypeVar
from weakref import WeakKeyDictionary

import torch

from .._errors import CompileError, UnsupportedError
from .._runtime.replay import allocate, replayed_as, this_thread
from .kernels.contract import Backend, Gradients, GradOutputs, Inputs, NeedsGrad, Outputs, Save
from .kernels.keyless import is_keyless, with_a_hidden_key
from .kernels.support import OBJECTIONS
from .kernels.terms import prepared, restored
from .planning.halos import halos_beat_tiles
from .planning.problem import Problem, lse_dtype
from .planning.shared_halos import halo_kernel_pays

NAMES = tuple(OBJECTIONS)
_R = TypeVar("_R")

_failures: WeakKeyDictionary[Problem, dict[str, str]] = WeakKeyDictionary()
"""Why backends that support a problem could not serve it."""
_warned: set[str] = set()


class Choice(NamedTuple):
    name: str
    backend: Backend
    declined: dict[str, str]
    """Why each faster backend was passed over."""


@functools.lru_cache(maxsize=1024)
def choose(problem: Problem, named: str | None) -> Choice:
    declined: dict[str, str] = {}
    for name in NAMES if named is None else (named,):
        reason = OBJECTIONS[name](problem) or _failures.get(problem, {}).get(name)
        if reason is None and named is None and name != "eager" and problem.hardware is None:
            reason = "runs in Triton's interpreter only when named"
        if reason is None and named is None and name == "hopper" and _is_small(problem):
            reason = "is slower than portable's kernel for small windows"
        if reason is None:
            try:
                return Choice(name, importlib.import_module(f".kernels.{name}", __package__), declined)
            except (ImportError, AttributeError) as error:  # No Triton, or one whose names have moved.
                reason = f"cannot be imported ({error})"
                if named is None:
                    _warn_once(name, reason)
        declined[name] = reason
    raise UnsupportedError("; ".join(f"backend {name!r} {reason}" for name, reason in declined.items()))


def _is_small(problem: Problem) -> bool:
    failed = "portable" in _failures.get(problem, {})
    return not failed and halos_beat_tiles(problem) and not halo_kernel_pays(problem)


def _warn_once(name: str, reason: str) -> None:
    if name not in _warned:
        _warned.add(name)
        warnings.warn(f"foveal: backend {name!r} {reason}; a slower one takes over", RuntimeWarning, stacklevel=2)


def _serve(problem: Problem, named: str | None, run: Callable[..., _R], *arguments: Any) -> _R:
    """Return `run(backend, problem, *arguments)` for the first backend whose kernels compile."""
    while True:
        choice = choose(problem, named)
        try:
            return run(choice.backend, problem, *arguments)
        except CompileError as error:
            if named is not None:
                raise UnsupportedError(f"backend {named!r} {error}") from error
            _failures.setdefault(problem, {})[choice.name] = str(error)
            choose.cache_clear()
            _warn_once(choice.name, str(error))


def _is_elsewhere(problem: Problem) -> bool:
    """Whether it is on a GPU other than the current one."""
    return problem.hardware is not None and problem.device.index != torch._C._cuda_getDevice()


def empty_outputs(backend: Backend, problem: Problem, query: torch.Tensor, save: Save) -> Outputs:
    out, lse = problem.output_layouts
    if allocate and query.is_cuda and this_thread.recorder is None and not torch._C._get_deterministic_algorithms():
        results = allocate(*out, problem.dtype), allocate(*lse, lse_dtype(problem.dtype))
    else:
        results = query.new_empty(out[0]), query.new_empty(lse[0], dtype=lse_dtype(problem.dtype))
    if not save:
        return Outputs(*results)
    has_residual = problem.is_half and (save == Save.FOR_MERGE or problem.is_empty or backend.reads_residual(problem))
    residual = query.new_empty(out[0], dtype=torch.int8) if has_residual else None
    return Outputs(*results, results[1].new_empty((*lse[0], 2)), residual)


def forward(problem: Problem, named: str | None, inputs: Inputs, save: Save = Save.NOTHING) -> Outputs:
    if problem.is_empty and is_keyless(problem):
        problem, inputs = with_a_hidden_key(problem, inputs)
    if inputs.terms:  # Outside the replay, which could not repeat a conversion.
        inputs = inputs._replace(terms=prepared(problem, inputs.terms))
    query, key, value, terms, selection = inputs
    arguments = problem, named, _forward, inputs, save
    if selection is not None:
        return _serve(*arguments)
    return Outputs._make(replayed_as((problem, named, save), (query, key, value, *terms), _serve, arguments))


def _forward(backend: Backend, problem: Problem, inputs: Inputs, save: Save) -> Outputs:
    if _is_elsewhere(problem):
        with torch.cuda.device(problem.device):
            return _forward(backend, problem, inputs, save)
    outputs = empty_outputs(backend, problem, inputs.query, save)
    if problem.is_empty:
        for tensor in outputs:
            if tensor is not None:
                tensor.fill_(-torch.inf if tensor is outputs.lse else 0)
    else:
        backend.forward(problem, inputs, outputs)
    return outputs


def backward(
    problem: Problem,
    named: str | None,
    inputs: Inputs,
    outputs: Outputs,
    grad_outputs: GradOutputs,
    needs_grad: NeedsGrad,
) -> Gradients:
    terms = inputs.terms
    if problem.is_empty:
        grads = _empty_backward(problem, named, inputs, outputs, grad_outputs, needs_grad)
    else:
        ready = inputs._replace(terms=prepared(problem, terms)) if terms else inputs
        grads = _replayed_backward(problem, named, ready, outputs, grad_outputs, needs_grad)
    return grads._replace(terms=restored(terms, grads.terms, needs_grad.terms)) if terms else grads


def _empty_backward(
    problem: Problem,
    named: str | None,
    inputs: Inputs,
    outputs: Outputs,
    grad_outputs: GradOutputs,
    needs_grad: NeedsGrad,
) -> Gradients:
    dq, dk, dv = (tensor.new_zeros(tensor.shape) for tensor in inputs[:3])
    if not is_keyless(problem):
        return Gradients(dq, dk, dv, [None] * len(inputs.terms))
    reach = [want and place not in problem.scoring.biases for place, want in enumerate(needs_grad.terms)]
    problem, inputs = with_a_hidden_key(problem, inputs)
    grads = backward(
        problem, named, inputs, outputs, grad_outputs, needs_grad._replace(key=False, value=False, terms=reach)
    )
    return Gradients(grads.query, dk, dv, grads.terms)


def _replayed_backward(
    problem: Problem,
    named: str | None,
    inputs: Inputs,
    outputs: Outputs,
    grad_outputs: GradOutputs,
    needs_grad: NeedsGrad,
) -> Gradients:
    arguments = problem, named, inputs, outputs, grad_outputs, needs_grad
    if inputs.selection is not None:
        return _backward(*arguments)
    options = (
        problem,
        named,
        outputs.residual is None,
        grad_outputs.lse is None,
        needs_grad.wide_query,
        *needs_grad[:3],
        *needs_grad.terms,
    )
    tensors = [tensor for tensor in (*inputs[:3], *inputs.terms, *outputs, *grad_outputs) if tensor is not None]
    query, key, value, *terms = replayed_as(options, tensors, _all_gradients, arguments)
    return Gradients(query, key, value, terms)


def _all_gradients(*arguments: Any) -> tuple[Any, ...]:
    *usual, terms = _backward(*arguments)
    return *usual, *terms


def _backward(
    problem: Problem,
    named: str | None,
    inputs: Inputs,
    outputs: Outputs,
    grad_outputs: GradOutputs,
    needs_grad: NeedsGrad,
) -> Gradients:
    if _is_elsewhere(problem):
        with torch.cuda.device(problem.device):
            return _backward(problem, named, inputs, outputs, grad_outputs, needs_grad)
    outputs = Outputs._make(None if tensor is None else tensor.contiguous() for tensor in outputs)
    if inputs.selection is not None and inputs.selection.rule.has_padding:
        query, grad = (inputs.selection.cleared(tensor, of_keys=False) for tensor in (inputs.query, grad_outputs.out))
        inputs, grad_outputs = inputs.cleared()._replace(query=query), grad_outputs._replace(out=grad)
    return _serve(
        problem, named, lambda backend, *call: backend.backward(*call), inputs, outputs, grad_outputs, needs_grad
    )
