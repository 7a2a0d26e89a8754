"""Running a traced function in PyTorch's operations, on arguments that broadcast to a box of pairs."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from ..._runtime.torch_compat import assert_async
from .program import DIVISIONS, Program, Step
from .replay import Replay

OUT_OF_RANGE = "reads a tensor at an index that is out of range, or divides an integer by zero"
_FUNCTIONS: dict[str, Callable[..., Tensor]] = {"trunc_divide": functools.partial(torch.div, rounding_mode="trunc")}


class Evaluation:
    """A program's values for some pairs. Each is as small as the arguments that it depends on."""

    def __init__(self, program: Program, arguments: Sequence[Any], tensors: Sequence[Tensor]) -> None:
        self._program, self._arguments, self._tensors = program, arguments, tensors
        self._values: dict[int, Tensor] = {}
        self._device, self._failures = arguments[-1].device, list[Tensor]()

    def __getitem__(self, number: int) -> Tensor:
        for each in self._program.needed_for([number]):
            if each not in self._values:
                step = self._program.steps[each]
                self._values[each] = self._compute(step, *(self._values[operand] for operand in step.operands))
        return self._values[number]

    def _compute(self, step: Step, *operands: Tensor) -> Tensor:
        op, dtype, _, literals = step
        if op == "argument":
            return self._arguments[literals[0]].to(dtype)
        if op in ("constant", "size"):
            number = literals[0] if op == "constant" else self._tensors[literals[0]].shape[literals[1]]
            return torch.full((), number, dtype=dtype, device=self._device)
        if op == "index":
            index, size = operands
            index = torch.where(index < 0, index + size, index)
            return self._unless((index < 0) | (index >= size), 0, index)
        if op == "load":
            tensor = self._tensors[literals[0]]
            if not tensor.numel():
                return tensor.new_zeros(())
            return torch.ops.aten.index.Tensor(tensor, operands) if operands else tensor
        if op in DIVISIONS and not dtype.is_floating_point:
            operands = operands[0], self._unless(operands[1] == 0, 1, operands[1])
        return operands[0].to(dtype) if op == "cast" else (_FUNCTIONS.get(op) or getattr(torch, op))(*operands)

    def _unless(self, fails: Tensor, harmless: int, values: Tensor) -> Tensor:
        """Note which pairs fail, and give them a harmless value. Only a CPU can tell that none does without waiting."""
        if fails.is_cpu and not fails.any():
            return values
        self._failures.append(fails)
        return torch.where(fails, harmless, values)

    def check(self, subject: str, visible: Callable[[], Tensor] | None = None) -> None:
        """Fail if a value so far had a bad index or divisor for a pair that is visible."""
        if self._failures:
            fails = functools.reduce(torch.logical_or, self._failures)
            fails = (fails if visible is None else fails & visible()).any()
            if fails.is_cpu and fails:
                raise IndexError(f"{subject} {OUT_OF_RANGE}")
            assert_async(~fails, f"{subject} {OUT_OF_RANGE}")

    def add_gradient(self, tensor: int, total: Tensor, grads: Tensor, is_idle: Tensor) -> None:
        """Add to a captured tensor's gradient, given those of the results. `is_idle` marks the pairs without one."""
        for load, partial in self._program.partials_by(tensor) if total.numel() else ():
            indices = [self[each] for each in self._program.steps[load].operands]
            shape = torch.broadcast_shapes(*(index.shape for index in indices))
            values = (grads * self[partial]).masked_fill_(is_idle, 0).sum_to_size(shape).to(total.dtype)
            if indices:
                torch.ops.aten.index_put_(total, [index.expand(shape) for index in indices], values, True)
            else:
                total += values


def replay_pairs(function: Replay, arguments: Sequence[Tensor], tensors: Sequence[Tensor]) -> Tensor:
    """Return a replay's results, given vectors with the arguments of some pairs."""
    if not len(arguments[0]):
        return arguments[0]
    return torch.vmap(lambda *pair: function(pair, tensors).reshape(()))(*arguments)
