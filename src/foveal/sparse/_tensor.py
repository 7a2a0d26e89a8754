"""`sparse.BlockSparse`."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any, Self

import torch
from torch import Tensor, nn

from .._core.patterns.base import PACKAGE
from .._runtime.torch_compat import own_buffers, pytree
from . import _autograd as ops
from . import _bsr, _conversion, _indexing, _products, _rearranging, _rows
from ._arithmetic import Arithmetic
from ._builders import layout_of
from ._checks import FORMAT, check_dense, check_format, check_same, checked_block_size, negative_dim
from ._layout import Layout, as_layout, layout_shape
from ._module import Convertible, Registered
from ._overrides import OVERRIDES
from ._stored import Stored, check_sparse
from ._tracing import call_operator_method


class BlockSparse(Arithmetic, Convertible):
    """A `[*batch, rows, columns]` tensor that stores only some of its square blocks. The others hold 0.

    Every operation is differentiable in the values. Wherever a layout is taken, a mask will do, but it is counted anew
    on each call, which waits for the device.

    A module registers one whose values are an `nn.Parameter` or `nn.Buffer`, and saves its values and layout.

    Args:
        values: `[blocks, block_size, block_size]` with any dtype and strides, in row-major order of the layout. It is
            not copied.
        layout: which blocks these are.
        block_size: a power of two from 16. Left out, it is that of `values`.
    """

    def __init__(self, values: Tensor, layout: Layout | Tensor, block_size: int | None = None) -> None:
        check_dense("values", values)
        if values.ndim != 3 or values.shape[1] != values.shape[2]:
            raise ValueError(f"values must be [blocks, block_size, block_size], got shape {tuple(values.shape)}")
        block = checked_block_size(values.shape[2] if block_size is None else block_size)
        if block != values.shape[2]:
            raise ValueError(f"values must have blocks of block_size {block}, got shape {tuple(values.shape)}")
        layout_shape("layout", layout, block)
        check_same("device", "values", values.device, "layout", layout.device)
        known = as_layout("layout", layout)
        check_same("number of blocks", "values", values.shape[0], "layout", known.count)
        self._values, self._layout = values, known
        if not torch.compiler.is_compiling() and isinstance(values, (nn.Parameter, nn.Buffer)):
            self._become_module(values)

    def _become_module(self, values: Tensor) -> None:
        layout = self._layout
        del self._values, self._layout
        self.__class__ = _module_class(type(self))  # type: ignore[arg-type]
        self._register(values, layout)  # type: ignore[attr-defined]

    # `nn.Parameter(x)` and `nn.Buffer(x)` detach an object that is no plain tensor, and set these on the result.
    _is_param = property(fset=lambda x, _: x._become_module(nn.Parameter(x._values, x.requires_grad)))
    _is_buffer = property(fset=lambda x, _: x._become_module(nn.Buffer(x._values, persistent=x.persistent)))

    @classmethod
    def from_dense(cls, x: Tensor, layout: Layout | Tensor | None, block_size: int) -> Self:
        """The blocks of `x` that `layout` names, whose batch may broadcast. None names those that are not all 0."""
        check_dense("x", x, 2)
        return _conversion.from_dense(cls, x, layout_of(x, block_size) if layout is None else layout, block_size)

    def to_dense(self, fill_value: float = 0) -> Tensor:
        """With `fill_value` in the absent blocks."""
        return _conversion.to_dense(self, fill_value)

    @classmethod
    def from_bsr(cls, tensor: Tensor) -> Self:
        """From a `torch.sparse_bsr` tensor with square blocks. It waits for the device."""
        return _bsr.from_bsr(cls, tensor)

    def to_bsr(self) -> Tensor:
        """As a `torch.sparse_bsr` tensor. It waits for the device.

        That format needs as many blocks in every batch entry, so those with fewer get blocks of zeros.
        """
        return _bsr.to_bsr(self)

    def to(self, *args: Any, **kwargs: Any) -> Self:
        """As `Tensor.to`. The layout moves with the values."""
        given: list[Any] = [other._values if isinstance(other, Stored) else other for other in args]
        return self._converted(self._values.to(*given, **kwargs))

    def detach(self) -> Self:
        return self._of(self._values.detach(), self._layout)

    def clone(self) -> Self:
        return self._of(self._values.clone(), self._layout)

    @property
    def requires_grad(self) -> bool:
        return self._values.requires_grad

    def requires_grad_(self, requires_grad: bool = True) -> Self:
        self._values.requires_grad_(requires_grad)
        return self

    @property
    def grad(self) -> Self | None:
        """The gradient of the values, under the same layout."""
        return None if self._values.grad is None else self._of(self._values.grad, self._layout)

    @grad.setter
    def grad(self, grad: Stored | None) -> None:
        if grad is not None:
            check_sparse("grad", grad)
            if grad._layout is not self._layout:
                raise ValueError(f"grad must share the tensor's {self._layout!r}, got another {grad._layout!r}")
        self._values.grad = None if grad is None else grad._values

    def __matmul__(self, other: Any) -> Any:
        return (
            _products.matmul(type(self), self, other, None) if isinstance(other, (Stored, Tensor)) else NotImplemented
        )

    def __rmatmul__(self, other: Any) -> Any:
        return _products.matmul(type(self), other, self, None) if isinstance(other, Tensor) else NotImplemented

    @property
    def mT(self) -> Self:
        """A copy with the last two axes swapped."""
        return _conversion.transpose(self)

    def transpose(self, dim0: int, dim1: int) -> Self:
        """`mT`, for the last two axes."""
        if negative_dim(dim0, self.ndim) + negative_dim(dim1, self.ndim) != -3:
            raise ValueError(
                f"only the last two axes of shape {tuple(self.shape)} can be swapped, got {dim0} and {dim1}"
            )
        return self.mT

    def softmax(self, dim: int = -1) -> Self:
        """Over the stored elements of each row or column. One that holds only -inf gives 0."""
        return _rows.softmax(self, dim)

    def sum(self, dim: int, keepdim: bool = False) -> Tensor:
        """The dense sums of the rows or columns."""
        return _rows.reduced(ops.row_sum, self, dim, keepdim)

    def amax(self, dim: int, keepdim: bool = False) -> Tensor:
        """The dense maxima of the stored elements of the rows or columns, and -inf for one without any."""
        return _rows.reduced(ops.row_max, self, dim, keepdim)

    def map_rows(self, function: Callable[[Tensor], Tensor]) -> Self:
        """Apply a function of rows, such as a normalisation, and keep the blocks of this layout.

        It gets the block rows that hold any block as one dense `[rows, columns]` tensor, and must keep that shape.
        """
        return _rows.map_rows(self, function)

    def gather(self, dim: int, index: BlockSparse) -> Self:
        """`torch.gather` at the blocks of `index`. Indices into absent blocks read 0.

        An index out of range raises `IndexError` on a CPU, and fails an assertion on a GPU.
        """
        return _indexing.gather(self, dim, index)

    def scatter_sum(self, dim: int, index: BlockSparse, layout: Layout | Tensor) -> Self:
        """Add the elements at the blocks of `index` to zeros under `layout`, as `Tensor.scatter_add` does its source.

        Only the blocks of `layout` are kept. An index out of range is an error, as in `gather`.
        """
        return _indexing.scatter(self, dim, index, layout, True)

    def scatter(self, dim: int, index: BlockSparse, layout: Layout | Tensor) -> Self:
        """As `scatter_sum`, but of the elements that go to one place, the last in the order of the values is kept."""
        return _indexing.scatter(self, dim, index, layout, False)

    def repeat(self, *repeats: Any, at: Layout | Tensor | None = None) -> Self:
        """As `Tensor.repeat`. With `at`, only the blocks that it has too are made."""
        return _rearranging.repeat(self, repeats, at)

    def repeat_interleave(self, repeats: int, dim: int = 0, *, at: Layout | Tensor | None = None) -> Self:
        """As `Tensor.repeat_interleave` along a batch axis, and `at` as for `repeat`."""
        return _rearranging.repeat_interleave(self, repeats, dim, at)

    def split(self, partitions: int) -> Self:
        """From `[..., b, m, n]` to `[..., b * partitions, m, n / partitions]`: slabs of columns join the batch."""
        return _rearranging.split(self, partitions)

    def merge(self, partitions: int) -> Self:
        """The inverse of `split`."""
        return _rearranging.merge(self, partitions)

    def reshape(self, *shape: Any) -> Self:
        """The same values under another batch shape. The last two sizes stay."""
        return _rearranging.reshape(self, shape)

    def reblock(self, block_size: int, *, at: Layout | Tensor | None = None) -> Self:
        """In blocks of this size: those that cover the present ones, or those of `at`, outside which all is dropped."""
        return _conversion.reblock(self, block_size, at)

    @classmethod
    def __torch_function__(cls, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if (result := call_operator_method(args, _OPERATOR_METHODS)) is not None:
            return result
        if function not in OVERRIDES:
            name = getattr(function, "__name__", function)
            raise TypeError(f"{name} does not take a BlockSparse; pass its values or to_dense(), or use map")
        return OVERRIDES[function](*args, **(kwargs or {}))

    def __repr__(self) -> str:
        layout = self._layout
        if not isinstance(self._values, Tensor) or self._values.shape[:-2] != (
            layout.count,
        ):  # A tree of other things.
            return f"BlockSparse({self._values!r}, {layout!r})"
        return (
            f"BlockSparse(shape={tuple(self.shape)}, block_size={self.block_size}, blocks={layout.count}, "
            f"density={layout.density:.3g}, dtype={self.dtype}, device='{self.device}'"
            f"{', requires_grad=True' if self.requires_grad else ''})"
        )

    def __getstate__(self) -> dict[str, Any]:
        return {"version": FORMAT, "values": self._values, "layout": self._layout}

    def __setstate__(self, state: dict[str, Any]) -> None:
        check_format(state, "BlockSparse")
        if not (isinstance(state.get("values"), Tensor) and isinstance(state.get("layout"), Layout)):
            raise ValueError("a saved BlockSparse is damaged: it must hold values and a layout")
        BlockSparse.__init__(self, state["values"], state["layout"])


_OPERATOR_METHODS = (*vars(Arithmetic), "__matmul__", "__rmatmul__")


def _unflatten(leaves: Any, layout: Layout) -> BlockSparse:
    """A tree may hold anything, so nothing is checked."""
    (values,) = leaves
    moved = isinstance(values, Tensor) and values.device != layout.device
    return BlockSparse._of(values, layout.to(values.device) if moved else layout)


def _register_pytree(kind: type[BlockSparse], name: str | None) -> None:
    pytree.register_pytree_node(
        kind,
        lambda x: ([x._values], x._layout),
        _unflatten,
        serialized_type_name=name,
        flatten_with_keys_fn=lambda x: ([(pytree.GetAttrKey("values"), x._values)], x._layout),
    )


@functools.cache
def _module_class(kind: type[BlockSparse]) -> type[BlockSparse]:
    """The class of a `BlockSparse`, or of a subclass of it, that is a module. Results and pickles are of `kind`.

    It has `kind`'s name, by which `torch.func` tells whether primals and tangents have one structure.
    """

    def reduce(self: Any, protocol: int) -> tuple[Any, ...]:
        values = self._values
        if "values" in own_buffers(self):  # Moving a buffer drops its mark.
            values = nn.Buffer(values, persistent=self._is_saved())
        return kind, (values, self._layout)

    names = {name: vars(Registered)[name] for name in ("_values", "_layout", "_take_layout")}
    names |= {"_of": kind._of, "__reduce_ex__": reduce, "__module__": kind.__module__, "__doc__": kind.__doc__}
    module_class = type(kind.__name__, (kind, Registered), names)
    _register_pytree(module_class, None)
    return module_class


_register_pytree(BlockSparse, f"{PACKAGE}.sparse.BlockSparse")
