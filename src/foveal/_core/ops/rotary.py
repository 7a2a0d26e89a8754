"""Rotary embedding, and appending to a KV cache with it. `kernels/rotation.py` says what their operands mean."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from ..._runtime.cache import PlanCache
from ..._runtime.torch_compat import disable_dynamo
from ..dispatch import Site, portable_or_eager
from ..kernels.rotation import AppendInputs, RotaryInputs, Rotation, cannot_rotate
from ..kernels.support import MOST_ROWS
from ..patterns.checks import check_device, check_held
from ..patterns.limits import MOST_TOKENS, exceeds
from .autograd import Derivatives, is_plain
from .checks import check_tensor
from .operators import LIBRARY, NAMESPACE, define, implement
from .primitives import Primitive

KERNELS = portable_or_eager("_core.kernels.common.rotary", "_core.kernels.eager.rotary", cannot_rotate)
_FLOATS = torch.float16, torch.bfloat16, torch.float32, torch.float64, torch.float8_e4m3fn
_INTEGERS = torch.int32, torch.int64
_WIDEST = 4096  # A program holds whole vectors.
_validated: PlanCache[tuple[Site, Rotation]] = PlanCache(most_entries=1024)


def rotate(inputs: RotaryInputs[Tensor], interleaved: bool, inverse: bool = False) -> Tensor:
    """Return a contiguous copy of `x` with its channels rotated. Only `x` gets a gradient."""
    x, cos, sin, positions, offsets = inputs
    if not is_plain(*inputs):
        _check_rotary(inputs)
    return _ROTATE(x, cos, sin, positions, offsets, interleaved, inverse)


def rotate_in_place(inputs: RotaryInputs[Tensor], interleaved: bool, inverse: bool = False) -> Tensor:
    """Rotate `x` itself. Autograd records it as it does any change in place."""
    x = inputs.x
    if not is_plain(*inputs) or (x.requires_grad and torch.is_grad_enabled()):
        return x.copy_(rotate(inputs, interleaved, inverse))
    _run("rotate", _check_rotary, inputs, 1, interleaved, inverse, True)
    return x


def append(inputs: AppendInputs[Tensor], interleaved: bool, advances_queries: bool) -> tuple[Tensor, Tensor | None]:
    """Write new keys and values into a cache, without gradients. On a GPU it is one launch, which waits for nothing.

    Returns the int32 lengths with the new tokens, 0 for idle sequences, and the rotated query if there are tables.
    """
    if is_plain(*inputs):
        return _append(inputs, interleaved, advances_queries)
    _check_append(inputs)
    totals, query = _append_operator(*inputs, interleaved, advances_queries)
    return totals, None if inputs.query is None else query


def _run(function: str, check: Callable[[Any], None], inputs: Any, written: int, *options: bool) -> Any:
    """Call a kernel's function, which writes to its first `written` inputs. Only new layouts are validated."""
    signature = options, *[x if x is None else (x.shape, x.stride(), x.dtype, x.device) for x in inputs]
    known = _validated.get(signature)
    if known is None:
        check(inputs)
        for name, tensor in zip(inputs._fields, inputs[:written], strict=False):
            if any(size > 1 and stride == 0 for size, stride in zip(tensor.shape, tensor.stride(), strict=True)):
                raise ValueError(f"{name} is written to, so it must not be expanded, got strides {tensor.stride()}")
        known = _validated.put(signature, (Site(inputs[0].device, inputs[0].dtype), Rotation(*options)))
    results = KERNELS.call(known[0], function, known[1], inputs)
    if written:
        torch.autograd.graph.increment_version(inputs[:written])
    return results


def _append(inputs: AppendInputs[Tensor], interleaved: bool, advances_queries: bool) -> tuple[Tensor, Tensor | None]:
    return _run("append", _check_append, inputs, 2, interleaved, False, False, advances_queries)


def _check_tokens(name: str, tensor: Any, like: Tensor | None = None) -> None:
    check_held(name, tensor, _FLOATS if like is None else (like.dtype,))
    if tensor.ndim != 4:
        raise ValueError(f"{name} must be [batch, tokens, heads, dim], got shape {tuple(tensor.shape)}")
    if exceeds(tensor.shape[3], _WIDEST) or exceeds(tensor.shape[0] * tensor.shape[1] * tensor.shape[2], MOST_ROWS):
        raise ValueError(
            f"{name} must have at most {MOST_ROWS:,} vectors and {_WIDEST} channels, got shape {tuple(tensor.shape)}"
        )


def _check_indices(name: str, tensor: Any, meaning: str, entries: int, ndim: int = 1) -> None:
    check_held(name, tensor, _INTEGERS)
    if tensor.ndim != ndim or tensor.shape[0] != entries:
        raise ValueError(f"{name} must be {meaning}, for {entries} of them, got shape {tuple(tensor.shape)}")


def _count_sequences(name: str, tensor: Tensor, offsets_name: str, offsets: Any) -> int:
    if offsets is None:
        return tensor.shape[0]
    check_held(offsets_name, offsets, _INTEGERS)
    if offsets.ndim != 1 or offsets.shape[0] == 0 or exceeds(offsets.shape[0], MOST_TOKENS):
        raise ValueError(f"{offsets_name} must be [sequences + 1], got shape {tuple(offsets.shape)}")
    if tensor.shape[0] != 1:
        raise ValueError(f"{name} must have a batch of 1 under {offsets_name}, got shape {tuple(tensor.shape)}")
    return offsets.shape[0] - 1


def _check_tables(inputs: Any, dim: int, sequences: int) -> None:
    cos, sin = inputs.cos, inputs.sin
    check_tensor("cos", cos)
    check_tensor("sin", sin)
    if cos.ndim != 2 or cos.shape != sin.shape or not 0 < 2 * cos.shape[1] <= dim or exceeds(cos.shape[0], MOST_TOKENS):
        raise ValueError(
            f"cos and sin must be [rows, pairs], with 1 to {dim // 2} pairs for the head dim {dim}, got shapes "
            f"{tuple(cos.shape)} and {tuple(sin.shape)}"
        )
    if inputs.positions is not None:
        _check_indices("positions", inputs.positions, "[sequences]", sequences)


def _check_devices(inputs: Any) -> None:
    for name, tensor in zip(inputs._fields, inputs, strict=True):
        if tensor is not None:
            check_device(name, tensor, inputs[0].device)


def _check_rotary(inputs: RotaryInputs[Tensor]) -> None:
    _check_tokens("x", inputs.x)
    _check_tables(inputs, inputs.x.shape[3], _count_sequences("x", inputs.x, "offsets", inputs.offsets))
    _check_devices(inputs)


def _check_append(inputs: AppendInputs[Tensor]) -> None:
    key_cache, value_cache, key, value, lengths, table, new_offsets, *_, query, query_offsets, _ = inputs
    _check_tokens("key_cache", key_cache)
    for name, tensor in (("value_cache", value_cache), ("key", key), ("value", value)):
        _check_tokens(name, tensor, key_cache)
    for name, tensor, shape in (
        ("value_cache", value_cache, (*key_cache.shape[:3], value_cache.shape[3])),
        ("key", key, (*key.shape[:2], *key_cache.shape[2:])),
        ("value", value, (*key.shape[:2], *value_cache.shape[2:])),
    ):
        if tuple(tensor.shape) != shape:
            raise ValueError(f"{name} must have shape {shape} to fit key_cache, got {tuple(tensor.shape)}")
    sequences = _count_sequences("key", key, "new_offsets", new_offsets)
    _check_indices("cache_lengths", lengths, "[sequences]", sequences)
    if table is not None:
        _check_indices("page_table", table, "[sequences, pages]", sequences, 2)
        if exceeds(table.shape[1] * key_cache.shape[1], MOST_TOKENS):
            raise ValueError(f"page_table must give a sequence at most {MOST_TOKENS:,} slots, got {tuple(table.shape)}")
    elif key_cache.shape[0] < sequences:
        raise ValueError(f"key_cache must have a row for each of {sequences} sequences, got {tuple(key_cache.shape)}")
    if query is not None or inputs.cos is not None or inputs.sin is not None:
        _check_tokens("query", query, key_cache)
        assert query is not None
        if (
            _count_sequences("query", query, "query_offsets", query_offsets) != sequences
            or query.shape[3] != key.shape[3]
        ):
            raise ValueError(
                f"query must have key's {sequences} sequences and head dim, got shape {tuple(query.shape)}"
            )
        _check_tables(inputs, key.shape[3], sequences)
    _check_devices(inputs)


def _compute(*arguments: Any) -> Tensor:
    return _run("rotate", _check_rotary, RotaryInputs(*arguments[:5]), 0, *arguments[5:], False)


@define
def rotary_embedding(
    x: Tensor,
    cos: Tensor,
    sin: Tensor,
    positions: Tensor | None,
    offsets: Tensor | None,
    interleaved: bool,
    inverse: bool,
) -> Tensor:
    return _compute(x, cos, sin, positions, offsets, interleaved, inverse)


@torch.library.register_fake(rotary_embedding, lib=LIBRARY)
def _(x: Tensor, *_others: Any) -> Tensor:
    return x.new_empty(x.shape)


def _backward(grad: Tensor, needs_grad: Sequence[bool], *arguments: Any) -> Derivatives:
    """The transpose of a rotation negates its sine, also if the tables are scaled."""
    return _ROTATE(grad, *arguments[:-1], not arguments[-1]), None, None, None, None


def _jvp(tangents: Sequence[Tensor | None], *arguments: Any) -> Tensor | None:
    return None if tangents[0] is None else _ROTATE(tangents[0], *arguments)


_ROTATE: Primitive = Primitive(rotary_embedding, 5, _compute, _backward, _jvp, saves=(1, 2, 3, 4))


def _append_kernel(*arguments: Any) -> tuple[Tensor, Tensor]:
    """Without tables, the query that it returns has no elements."""
    totals, query = _append(AppendInputs(*arguments[:-2]), *arguments[-2:])
    return totals, arguments[0].new_empty(0) if query is None else query


LIBRARY.define(
    "append_to_cache(Tensor(a!) key_cache, Tensor(b!) value_cache, Tensor key, Tensor value, Tensor cache_lengths, "
    "Tensor? page_table, Tensor? new_offsets, Tensor? cos, Tensor? sin, Tensor? query, Tensor? query_offsets, "
    "Tensor? positions, bool interleaved, bool advances_queries) -> (Tensor, Tensor)",
    tags=(torch.Tag.pt2_compliant_tag,),
)
_append_operator = getattr(torch.ops, NAMESPACE).append_to_cache.default
implement(_append_operator, disable_dynamo(_append_kernel), "CompositeExplicitAutograd")


@torch.library.register_fake(_append_operator, lib=LIBRARY)
def _(*arguments: Any) -> tuple[Tensor, Tensor]:
    inputs = AppendInputs(*arguments[:-2])
    query = inputs.key_cache.new_empty(0 if inputs.query is None else inputs.query.shape)
    return inputs.cache_lengths.new_empty(inputs.cache_lengths.shape, dtype=torch.int32), query
