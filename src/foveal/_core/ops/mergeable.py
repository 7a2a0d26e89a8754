"""What a half-precision call that returns its lse leaves for `merge`, to keep merged gradients accurate.

Two roundings would spoil them. The gradients of the parts' lses are differences between their outputs, so `merge` needs
the outputs' residuals. And the parts' gradients for a shared query hold terms that cancel, so they must be added up in
float32. Both work wherever autograd runs on Python tensors: in eager mode, and while PyTorch traces a call.
"""

from __future__ import annotations

import weakref
from typing import Any

import torch
from torch import Tensor
from torch.utils.weak import WeakTensorKeyDictionary

from ..._runtime.torch_compat import tensor_version, view_base
from .autograd import Operation, apply_dispatched

_residuals = WeakTensorKeyDictionary()


def remember_residual(out: Tensor, residual: Tensor | None) -> None:
    """Keep a residual for as long as its output lives unchanged. Both must be new, contiguous tensors."""
    if residual is not None and out.dtype.itemsize == 2 and not out.is_inference():
        _residuals[out] = residual, tensor_version(out)


def claim_residual(out: Tensor) -> Tensor | None:
    """Return the residual of `out`, which may be any view, and tell the call that made it that it is being merged."""
    base = out if (viewed := view_base(out)) is None else viewed
    residual, version = _residuals.get(base, (None, 0))
    if residual is None or base.dtype != out.dtype or tensor_version(base) != version:
        return None
    if hasattr(base.grad_fn, "is_merged"):
        base.grad_fn.is_merged = True  # type: ignore[union-attr]
    return residual if base is out else residual.as_strided(out.shape, out.stride(), out.storage_offset())


def _float32_like(_ctx: Any, _unused: Any, tensor: Tensor) -> Tensor:
    return tensor.new_empty((), dtype=torch.float32).expand(tensor.shape)


# Its backward passes the gradient on, and autograd rounds that to the query's dtype.
_WIDEN = Operation("wide query", _float32_like, lambda _ctx, _needs_grad, grad: (grad,), _float32_like)


def widen_query(query: Tensor) -> Tensor | None:
    """Return a float32 tensor without data whose gradient goes to `query`, or None if that would gain nothing.

    All calls with this query get the same one, so autograd adds up their gradients before it rounds them.
    """
    if not query.requires_grad or query.dtype.itemsize != 2:
        return None
    if query.grad_fn is None and (base := view_base(query)) is not None and base.requires_grad:
        return None  # A view made under `no_grad` has no edge.
    edge = torch.autograd.graph.get_gradient_edge(query)
    known: Any = edge.node.metadata
    key = __name__, edge.output_nr
    if key not in known or (wide := known[key]()) is None:
        wide = apply_dispatched(_WIDEN, None, query)
        known[key] = weakref.ref(wide)
    return wide
