"""The rows of `foveal.sparse`. Their sizes are the side of a square matrix and the block size."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, Literal

import torch
from torch import Tensor

from ..sparse import BlockSparse, Layout
from .operations import Operation


@dataclass(frozen=True)
class _Sparse(Operation):
    density: float = field(default=0.1, kw_only=True)

    @property
    def _count(self) -> int:
        side, block = self.sizes
        return round(self.density * (side // block) ** 2)

    def _matrix(self) -> str:
        side, block = self.sizes
        return f"a {side}×{side} matrix with a random {self.density:.0%} of its {block}-blocks"

    def _operand(self) -> tuple[BlockSparse, Tensor]:
        """And the same as a tensor, made without the code that is timed."""
        side, block = self.sizes
        mask = (torch.randperm((side // block) ** 2, device=self.device) < self._count).view(side // block, -1)
        (values,) = self._random((self._count, block, block))
        blocks = values.new_zeros(*mask.shape, block, block).index_put_((mask,), values)
        return BlockSparse(values, Layout(mask)), blocks.transpose(1, 2).reshape(side, side)

    def _buffers(self, moved: int) -> list[Tensor]:
        """For a copy that reads and writes so many elements in all."""
        return self._random((moved // 2,), (moved // 2,))


def _copy(*inputs: Tensor) -> Tensor:
    return inputs[-1].copy_(inputs[-2])


class SparseMatmul(_Sparse):
    @property
    def flops(self) -> float:
        side, block = self.sizes
        return 2 * self._count * block**2 * side

    def problem(self) -> str:
        return f"{self._matrix()}, times a dense one"

    def inputs(self) -> list[Any]:
        return [*self._operand(), *self._random((self.sizes[0],) * 2)]

    def contenders(self) -> dict[str, Callable[..., Any]]:
        return {"foveal": lambda x, _, right: x @ right, self.peer: lambda _, dense, right: dense @ right}

    def on_a_slice(self, out: Tensor, *inputs: Any) -> tuple[Tensor, Tensor]:
        (_, dense, right), chosen = inputs, self._spread(len(out))
        return out[chosen], dense[chosen].double() @ right.double()


class SparseSoftmax(_Sparse):
    def problem(self) -> str:
        return f"the softmax of {self._matrix()}"

    def inputs(self) -> list[Any]:
        x, dense = self._operand()
        return [x, dense, *self._buffers(2 * x.values.numel())]

    def contenders(self) -> dict[str, Callable[..., Any]]:
        return {"foveal": lambda x, *_: x.softmax(), "copy": _copy}

    def on_a_slice(self, out: Any, *inputs: Any) -> tuple[Tensor, Tensor]:
        (x, dense, *_), chosen, block = inputs, self._spread(self.sizes[0]), self.sizes[1]
        stored = x.layout.mask[chosen // block].repeat_interleave(block, 1)
        return out.to_dense()[chosen], dense[chosen].double().where(stored, -torch.inf).softmax(-1).nan_to_num()


@dataclass(frozen=True)
class SparseMove(_Sparse):
    move: Literal["to_dense", "from_dense", "mT"] = field(kw_only=True)

    def problem(self) -> str:
        return f"`{self.move}` of {self._matrix()}"

    def inputs(self) -> list[Any]:
        x, dense = self._operand()
        return [x, dense, *self._buffers(x.values.numel() + (dense if self.move == "to_dense" else x.values).numel())]

    def contenders(self) -> dict[str, Callable[..., Any]]:
        moves: dict[str, Callable[..., Any]] = {
            "to_dense": lambda x, *_: x.to_dense(),
            "from_dense": lambda x, dense, *_: BlockSparse.from_dense(dense, x.layout, x.block_size),
            "mT": lambda x, *_: x.mT,
        }
        return {"foveal": moves[self.move], "copy": _copy}

    def on_a_slice(self, out: Any, *inputs: Any) -> tuple[Tensor, Tensor]:
        dense, chosen = inputs[1].mT if self.move == "mT" else inputs[1], self._spread(self.sizes[0])
        return (out if self.move == "to_dense" else out.to_dense())[chosen], dense[chosen].double()
