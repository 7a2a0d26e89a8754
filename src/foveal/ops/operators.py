"""The `torch.library` operators, which compiled and exported programs call.

Exported programs store these schemas: new arguments go last and have defaults.
"""

from __future__ import annotations

import re
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from .. import backends
from ..backends.contract import Incoming, Inputs, Outputs, Wanted
from ..patterns import decode
from ..planning.problem import Problem, describe, lse_dtype
from .checks import check_options, check_tensor, check_together, checked_scale

NAMESPACE = re.sub(r"\W", "_", __name__.rsplit(".", 2)[0])
"""The package's own name, so that a copy loaded under another name does not clash with this one."""

LIBRARY = torch.library.Library(NAMESPACE, "DEF")


def _operator(function: Callable[..., Any]) -> Any:
    """Define an operator for every device, with the function's name and signature. `autograd` adds its derivative."""
    name = function.__name__
    LIBRARY.define(name + torch.library.infer_schema(function, mutates_args=()), tags=(torch.Tag.pt2_compliant_tag,))
    LIBRARY.impl(name, torch._disable_dynamo(function), "CompositeExplicitAutograd")
    return getattr(getattr(torch.ops, NAMESPACE), name).default


def _problem(inputs: Inputs, pattern: tuple[Any, ...], scale: float | None, backend: str | None) -> Problem:
    """Validates again, since an exported program reaches the operator without the public function."""
    for name, tensor in zip(inputs._fields, inputs, strict=True):
        check_tensor(name, tensor)
    decoded = decode(*pattern)
    check_together(*inputs, decoded)
    check_options(False, backend)
    query = inputs.query
    return describe(query.shape, inputs.value.shape, query.dtype, query.device, decoded, checked_scale(scale))


@_operator
def attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    kind: str,
    numbers: Sequence[int],
    tensors: Sequence[Tensor],
    scale: float | None,
    backend: str | None,
) -> tuple[Tensor, Tensor]:
    inputs = Inputs(query, key, value)
    out, lse = backends.forward(_problem(inputs, (kind, numbers, tensors), scale, backend), backend, inputs)
    return out, lse


@torch.library.register_fake(attention, lib=LIBRARY)
def _(query: Tensor, key: Tensor, value: Tensor, *_options: Any) -> tuple[Tensor, ...]:
    rows = query.shape[:-1]
    return query.new_empty((*rows, value.shape[-1])), query.new_empty(rows, dtype=lse_dtype(query.dtype))


@_operator
def attention_backward(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    out: Tensor,
    lse: Tensor,
    grad_out: Tensor,
    grad_lse: Tensor | None,
    wanted: Sequence[bool],
    kind: str,
    numbers: Sequence[int],
    tensors: Sequence[Tensor],
    scale: float | None,
    backend: str | None,
) -> tuple[Tensor, Tensor, Tensor]:
    """A gradient that is not wanted comes back without elements."""
    inputs = Inputs(query, key, value)
    problem = _problem(inputs, (kind, numbers, tensors), scale, backend)
    grads = backends.backward(
        problem, backend, inputs, Outputs(out, lse), Incoming(grad_out, grad_lse), Wanted(*wanted)
    )
    dq, dk, dv = (g if want and g is not None else query.new_empty(0) for g, want in zip(grads, wanted, strict=True))
    return dq, dk, dv


@torch.library.register_fake(attention_backward, lib=LIBRARY)
def _(*arguments: Any) -> tuple[Tensor, ...]:
    inputs, wanted = arguments[:3], arguments[7]
    return tuple(t.new_empty(t.shape if want else 0) for t, want in zip(inputs, wanted, strict=True))


def _fold_into_batch(operator: Callable[..., tuple[Tensor, ...]]) -> Callable[..., Any]:
    """A `vmap` rule for an operator whose tensors all start with the batch axis."""

    def rule(info: Any, dims: tuple[Any, ...], *arguments: Any) -> tuple[tuple[Tensor, ...], tuple[int | None, ...]]:
        def in_front(tensor: Tensor, dim: int | None) -> Tensor:
            return tensor.expand(info.batch_size, *tensor.shape) if dim is None else tensor.movedim(dim, 0)

        mapped = [in_front(a, dim) if isinstance(a, Tensor) else a for a, dim in zip(arguments, dims, strict=True)]
        results = operator(*(a.flatten(0, 1) if isinstance(a, Tensor) else a for a in mapped))
        unfolded = tuple(r.unflatten(0, mapped[0].shape[:2]) if r.ndim > 1 else r for r in results)
        return unfolded, tuple(0 if r.ndim > 1 else None for r in results)

    return rule


torch.library.register_vmap(attention, _fold_into_batch(attention), lib=LIBRARY)
torch.library.register_vmap(attention_backward, _fold_into_batch(attention_backward), lib=LIBRARY)
