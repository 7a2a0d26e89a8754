"""`foveal.distributed.attention`."""

from __future__ import annotations

import itertools
import math
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, Literal, Unpack, overload

import torch
from torch import Tensor

from .._core.ops.attention import _Options, _unpadded
from .._core.ops.seed import draw_seed
from .._core.patterns import Causal, Pattern, Window
from .._core.planning import scoring as roles
from .._runtime.torch_compat import disable_dynamo
from ._autograd import run_exchange
from ._checks import Checked, check_call
from ._halos import Halos, can_exchange_halos
from ._heads import Heads
from ._pieces import Job, along
from ._ring import Ring
from ._wire import Wire, checked_group

if TYPE_CHECKING:
    from torch.distributed import ProcessGroup


@overload
def attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    pattern: Pattern | None = None,
    *,
    group: ProcessGroup | None = None,
    return_lse: Literal[False] = False,
    **options: Unpack[_Options],
) -> Tensor: ...


@overload
def attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    pattern: Pattern | None = None,
    *,
    group: ProcessGroup | None = None,
    return_lse: Literal[True],
    **options: Unpack[_Options],
) -> tuple[Tensor, Tensor]: ...


@overload
def attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    pattern: Pattern | None = None,
    *,
    group: ProcessGroup | None = None,
    return_lse: bool,
    **options: Unpack[_Options],
) -> Tensor | tuple[Tensor, Tensor]: ...


@disable_dynamo
def attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    pattern: Pattern | None = None,
    *,
    group: ProcessGroup | None = None,
    **options: Any,
) -> Tensor | tuple[Tensor, Tensor]:
    """`foveal.attention` over tensors whose first token axis is spread across the ranks of a process group.

    Every rank of the group calls it, and every rank runs its backward.

    Args:
        query, key, value: this rank's slices of the first token axis. The whole tensors are all ranks' slices in the
            order of the ranks. Slices may be unequal or empty.
        pattern: of the whole tensors, and the same on every rank.
        group: the process group. `None` is the default one.
        options: those of `foveal.attention`, but for `page_table`, `return_max` and `precision`. They too speak of the
            whole tensors and are the same on every rank. The gradient of a tensor among them is this rank's part: the
            parts of all ranks add up to the whole.

    Returns:
        This rank's slice of the output, and with `return_lse` of the lse.

    Raises:
        ValueError, TypeError: on every rank, if an argument is wrong on any of them or they disagree. No token has been
            sent, and the group can be used again.
        UnsupportedError: likewise, if the named backend cannot serve the call on some rank.
    """
    wire = Wire(checked_group(group), query.device if isinstance(query, Tensor) else None)
    call = check_call(wire, (query, key, value), pattern, options)
    wire.open()
    kind = _choose_exchange(call, wire.size)
    is_flat = kind is not Heads and not call.pattern._is_spatial
    job, terms = _make_job(call, is_flat)
    if kind is Halos and not is_flat and not can_exchange_halos(job):
        kind = Heads
    query, key, value = (tensor.flatten(1, -3) if is_flat else tensor for tensor in call.inputs)
    unpadded = None if call.options["extra_key"] is None else _unpadded(call.wholes[0], call.wholes[1], call.pattern)
    if unpadded is not None:  # Kernels would show padded queries the extra tokens.
        unpadded = along(unpadded, 1, job.query_slices[wire.rank])
        query = torch.where(unpadded[..., None], query, 0)
    out, lse = run_exchange(kind(job, wire), job, wire.rank, query, key, value, *terms)
    if unpadded is not None:
        out = torch.where(unpadded[..., None], out, 0)
    shape = call.inputs[0].shape[:-1]
    out = out.view(*shape, value.shape[-1])
    if not job.return_lse:
        return out
    if unpadded is not None:
        sink = call.options["sink"]
        lse = torch.where(unpadded, lse, -torch.inf if sink is None else sink.to(lse.dtype))
    return out, lse.view(shape)


def _choose_exchange(call: Checked, ranks: int) -> type[Halos | Heads | Ring]:
    """Choose how ranks exchange tokens: halos for local patterns, and otherwise all-to-all over heads.

    The ring takes over where heads do not divide evenly among the ranks and the call has no bias.
    """
    query, key, _ = call.wholes
    heads, used = query.shape[-2], set(call.scored.roles.split() if call.scored else ())
    if heads == 0 or not call.pattern._has_geometry:
        return Heads
    if call.pattern._is_spatial:
        return Halos
    rows, columns = (math.prod(tensor.shape[1:-2]) for tensor in (query, key))
    has_alibi = not used.isdisjoint((roles.SLOPES, roles.END_SLOPES))
    if _is_bounded(call.pattern, max(rows, columns)) and (rows == columns or not has_alibi):
        return Halos
    return Ring if heads % ranks and used.isdisjoint(roles.BIASES) else Heads


def _is_bounded(pattern: Pattern, tokens: int) -> bool:
    """Return whether `Causal` or `Window` parts limit the pattern on both sides to fewer than `tokens` keys."""
    parts = [Window(None, 0) if isinstance(part, Causal) else part for part in pattern._conjuncts()]
    windows = [part for part in parts if isinstance(part, Window)]
    sides = [window.left for window in windows], [window.right for window in windows]
    return all(any(reach is not None and reach < tokens for reach in side) for side in sides)


def _make_job(call: Checked, is_flat: bool) -> tuple[Job, Sequence[Tensor]]:
    """Return the `Job` of a checked call, and its terms. With `is_flat`, the token axes are flattened into one."""
    query, key, _ = call.wholes
    shapes, slices = [], []
    for tensor, lengths in zip((query, key), call.lengths, strict=True):
        shape = tuple(tensor.shape[1:-2])
        unit = math.prod(shape[1:]) if is_flat else 1
        cuts = itertools.accumulate((length * unit for length in lengths), initial=0)
        shapes.append((math.prod(shape),) if is_flat else shape)
        slices.append(tuple(itertools.starmap(range, itertools.pairwise(cuts))))
    scored, options = call.scored, call.options
    if scored is not None and scored.dropout_p > 0:
        scored = scored.with_term(roles.SEED, draw_seed(query.device))
    job = Job(
        pattern=call.pattern,
        queries=shapes[0],
        keys=shapes[1],
        query_slices=slices[0],
        key_slices=slices[1],
        heads=query.shape[-2],
        kv_heads=key.shape[-2],
        roles=tuple(scored.roles.split() if scored else ()),
        **{name: options[name] for name in ("scale", "backend", "softcap", "dropout_p", "return_lse")},
    )
    return job, scored.terms if scored else ()
