"""Choosing a backend for an operation on block-sparse matrices, and running it. Calls have been validated.

A backend has a function for each operation, whose first argument is the result: a `Matrix` with new memory and at
least one element, all of which it writes. `portable` leaves out those that are one broadcasting call of PyTorch's.
"""

from __future__ import annotations

import functools
import importlib
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .._core.dispatch import Backend, Candidate, Choice, KernelTable, portable_or_eager
from .._core.kernels.support import cannot_run_portable, cannot_sum
from .._core.planning.problem import Hardware
from .._runtime import Buffer, run_function
from .._runtime.lifetimes import use
from .._runtime.torch_compat import FakeTensor, current_raw_stream, is_deterministic
from ._index import Matrix, check_blocks, check_range
from ._kernels import eager


class _Problem(NamedTuple):
    device: torch.device
    dtype: torch.dtype
    is_deterministic: bool

    @property
    def hardware(self) -> Hardware | None:
        return Hardware.of(self.device)


def _cannot_move(problem: _Problem) -> str | None:
    return (
        "moves no complex numbers"
        if problem.dtype.is_complex
        else cannot_run_portable(problem.device, problem.hardware)
    )


def _cannot_scatter(problem: _Problem) -> str | None:
    return "adds in any order, which deterministic mode forbids" if problem.is_deterministic else cannot_sum(problem)


SUMMING, MOVING, SCATTERING = (
    portable_or_eager("sparse._kernels.portable", "sparse._kernels.eager", cannot_serve)
    for cannot_serve in (cannot_sum, _cannot_move, _cannot_scatter)
)
EAGER_ONLY = KernelTable({"eager": Backend([Candidate("eager", "sparse._kernels.eager")])})


def serve_from(table: KernelTable, function: Callable[..., Tensor]) -> Callable[..., Tensor]:
    """Return an operator's function, with the backend chosen from `table`. For `portable` it runs on buffers."""

    @functools.wraps(function)
    def served(*arguments: Any) -> Tensor:
        like = arguments[0] if arguments[0] is not None else next(each for each in arguments if each is not None)
        if like.is_cuda and current_raw_stream(like.get_device()):  # A side stream, or a capture.
            use(table for argument in arguments if isinstance(argument, (list, tuple)) for table in argument)
        problem = _Problem(like.device, like.dtype, is_deterministic())
        return table.serve(problem, None, _serve, function, arguments)

    return served


def _serve(choice: Choice, problem: _Problem, function: Callable[..., Tensor], arguments: tuple[Any, ...]) -> Tensor:
    return function(*arguments) if choice.backend == "eager" else run_function(function, *arguments)


def _check(operation: str, out: Matrix, *arguments: Any) -> None:
    """For what gets past the public functions: values that came through a pytree, and tangents of another dtype."""
    if operation in ("take", "pool"):
        source, route = arguments
        check_blocks(source.data, len(route.sources) if operation == "pool" else len(route.starts) - 1)
    elif operation == "outer" and arguments[0] is not None:
        Matrix(arguments[0], out.index).check()
    for matrix in arguments:
        if isinstance(matrix, Matrix):
            matrix.check()
            if matrix.data.dtype != out.data.dtype and operation in ("product", "softmax_backward"):
                raise ValueError(f"operands must have one dtype, got {out.data.dtype} and {matrix.data.dtype}")


def run(operation: str, out: Matrix, *arguments: Any) -> Any:
    """Fill `out`, unless it is fake, and return its data. If it is a buffer, `portable` plans that."""
    data: Any = out.data
    is_planned = isinstance(data, Buffer)
    if not is_planned and (type(data) is FakeTensor or data.is_meta):
        return data
    _check(operation, out, *arguments)
    if data.numel():
        kernels = importlib.import_module("._kernels.portable", __package__) if is_planned else eager
        getattr(kernels, operation)(out, *arguments)
    elif operation == "scatter_sum" and arguments[2].checks:  # It has indices even so.
        (functools.partial(data.planner.compute, check_range) if is_planned else check_range)(
            arguments[1].data, arguments[2].size
        )
    return data
