"""The exchange for neighborhoods and windows: each rank fetches only the keys that its queries see.

Its inner queries see only its own keys, and run while the halos are in flight. Its outer queries wait for the halos.
Backward takes the outer ones first, so that the halos' gradients are sent back while the inner ones run.
"""

from __future__ import annotations

import bisect
import functools
import itertools
from collections.abc import Sequence
from typing import Any, NamedTuple

from torch import Tensor

from .._core.kernels.contract import GradOutputs, Outputs
from .._core.planning import scoring as roles
from .._core.planning.problem import lse_dtype
from ._cropping import Cropper, overlap
from ._pieces import Job, Kernels, Piece, Trio, along, make_accumulator
from ._wire import Expected, Transfer, Wire

_BY_OFFSET = roles.TABLE, roles.SLOPES, roles.END_SLOPES


class _Held(NamedTuple):
    """A tensor, and where it lies on the first token axis."""

    tensor: Tensor
    rows: range

    def part(self, rows: range) -> Tensor:
        return along(self.tensor, 1, rows, self.rows.start)


class _Work(NamedTuple):
    """A piece, and the queries that it computes."""

    piece: Piece
    counted: range
    """The queries that it computes. Any other rows of the piece are padding, and see nothing."""


class _Round(NamedTuple):
    """The key heads whose halos are sent together, and the work that waits for them."""

    kv_heads: range
    outer: list[_Work]


class _Schedule(NamedTuple):
    """One rank's messages, as (peer, rows of keys), and its work."""

    sends: list[tuple[int, range]]
    receives: list[tuple[int, range]]
    inner: list[_Work]
    rounds: list[_Round]


def _find_inner_rows(cropper: Cropper, rows: range, keys: range) -> range:
    """Return the queries among `rows` that see only `keys`."""
    rest = rows[bisect.bisect(rows, False, key=lambda i: cropper.reach(range(i, rows.stop)).start >= keys.start) :]
    return rest[: bisect.bisect(rest, False, key=lambda i: cropper.reach(range(rest.start, i + 1)).stop > keys.stop)]


@functools.lru_cache(maxsize=256)
def can_exchange_halos(job: Job) -> bool:
    """Return whether halos can serve a spatial pattern. Pieces number their tokens anew, which some biases notice."""
    if job.queries != job.keys and not set(job.roles).isdisjoint(_BY_OFFSET):
        return False
    cropper = Cropper(job.pattern, job.queries, job.keys)
    if cropper.period is None:
        return True
    if any(role in roles.BIASES and role != roles.TABLE for role in job.roles):
        return False
    slices = zip(job.query_slices, job.key_slices, strict=True)  # No rank sends a halo to itself.
    return not any(overlap(cropper.reach(rows), lap) for rows, keys in slices for lap in cropper.laps(keys)[::2])


@functools.lru_cache(maxsize=256)
def _make_schedule(job: Job, rank: int) -> _Schedule:
    """Work out which keys a rank sends and receives, and cut its queries into inner and outer pieces."""
    cropper, rows, keys = Cropper(job.pattern, job.queries, job.keys), job.query_slices[rank], job.key_slices[rank]
    reaches, peers = [cropper.reach(each) for each in job.query_slices], range(len(job.query_slices))
    sends = [
        (peer, keys[part.start - lap.start : part.stop - lap.start])
        for peer, lap in itertools.product(peers, cropper.laps(keys))
        if peer != rank and (part := overlap(reaches[peer], lap))
    ]
    receives = [
        (peer, part)
        for peer in peers
        for lap in cropper.laps(job.key_slices[peer])
        if peer != rank and (part := overlap(reaches[rank], lap))
    ]
    inner = _find_inner_rows(cropper, rows, keys) if receives else rows
    outer = [range(rows.start, inner.start), range(inner.stop, rows.stop)] if inner else [rows]

    # Halos as large as a slice leave no inner queries. Then half the heads travel while the other half runs.
    halos = (len(seen) - len(overlap(seen, own)) for seen, own in zip(reaches, job.key_slices, strict=True))
    is_wide = any(0 < len(own) <= halo for own, halo in zip(job.query_slices, halos, strict=True))
    middle = job.kv_heads // 2 if is_wide else 0
    halves = [half for half in (range(middle), range(middle, job.kv_heads)) if half]

    # Kernels take a key's offset and residue from its place and the query's, which must then start together.
    is_square = cropper.dilation > 1 or any(role in _BY_OFFSET for role in job.roles)
    group, numbers = job.heads // job.kv_heads, iter(range(1 + len(outer) * len(halves)))

    def make_works(parts: list[range], kv_heads: range) -> list[_Work]:
        found, heads = [], range(kv_heads.start * group, kv_heads.stop * group)
        for counted in filter(None, parts):
            frames = (cropper.square(counted),) * 2 if is_square else (counted, cropper.reach(counted))
            found.append(_Work(Piece(cropper.crop(counted, *frames), *frames, heads, kv_heads, next(numbers)), counted))
        return found

    rounds = [_Round(half, make_works(outer, half)) for half in halves]
    return _Schedule(sends, receives, make_works([inner], range(job.kv_heads)), rounds)


def _assemble(frame: range, sources: Sequence[_Held]) -> Tensor:
    """Assemble the rows `frame` from the sources, with zeros where none has them. It is a view if one has them all."""
    shared = [(source, overlap(frame, source.rows)) for source in sources]
    for source, rows in shared:
        if len(rows) == len(frame):
            return source.part(frame)
    like = sources[0].tensor
    make = like.new_empty if sum(len(rows) for _, rows in shared) == len(frame) else like.new_zeros
    result = _Held(make((len(like), len(frame), *like.shape[2:])), frame)
    for source, rows in shared:
        if rows:
            result.part(rows).copy_(source.part(rows))
    return result.tensor


def _add(source: _Held, totals: Sequence[_Held]) -> None:
    """Add `source` to each of the accumulators, where their rows overlap."""
    for total in totals:
        if rows := overlap(source.rows, total.rows):
            total.part(rows).add_(source.part(rows))


class Halos:
    """The `Exchange` that sends only the keys near each rank's edges."""

    def __init__(self, job: Job, wire: Wire) -> None:
        self._wire, self._schedule = wire, _make_schedule(job, wire.rank)
        self._rows, self._keys = job.query_slices[wire.rank], job.key_slices[wire.rank]

    def forward(self, kernels: Kernels, inputs: Trio) -> tuple[Tensor, Tensor, Any]:
        schedule, (query, key, value) = self._schedule, inputs
        transfers = [self._fetch([along(t, -2, each.kv_heads) for t in (key, value)]) for each in schedule.rounds]
        out = query.new_empty((*query.shape[:-1], value.shape[-1]))
        lse = query.new_empty(query.shape[:-1], dtype=lse_dtype(query.dtype))
        statistics = {}

        def run(work: _Work, halos: Sequence[Tensor]) -> None:
            outputs = kernels.forward(work.piece, self._assemble_operands(work.piece, inputs, halos))
            self._store(out, work, outputs.out)
            self._store(lse[..., None], work, outputs.lse[..., None])
            statistics[work.piece.number] = outputs[1:]

        for work in schedule.inner:
            run(work, ())
        arrived = []
        for each, transfer in zip(schedule.rounds, transfers, strict=True):
            arrived.append(transfer.wait())
            for work in each.outer:
                run(work, arrived[-1])
        return out, lse, (list(inputs), out, arrived, statistics)

    def backward(self, kernels: Kernels, kept: Any, grad_outputs: GradOutputs) -> Sequence[Tensor | None]:
        schedule, (inputs, out, arrived, statistics) = self._schedule, kept
        query_grad = inputs[0].new_empty(inputs[0].shape) if kernels.needs_grad[0] else None
        sides = [side for side in (0, 1) if kernels.needs_grad[1 + side]]  # Of key and value.
        totals = {side: make_accumulator(inputs[1 + side]) for side in sides}

        def own(side: int, kv_heads: range) -> _Held:
            return _Held(along(totals[side], -2, kv_heads), self._keys)

        def run(work: _Work, halos: Sequence[Tensor], foreign: dict[int, list[_Held]]) -> None:
            piece = work.piece
            outputs = Outputs(self._pad(out, work), *statistics[piece.number])
            grad_lse = None if grad_outputs.lse is None else self._pad(grad_outputs.lse[..., None], work)[..., 0]
            coming = GradOutputs(self._pad(grad_outputs.out, work), grad_lse)
            grads: list[Any] = kernels.backward(piece, self._assemble_operands(piece, inputs, halos), outputs, coming)
            if query_grad is not None:
                self._store(query_grad, work, grads[0])
            for side in sides:
                _add(_Held(grads[1 + side], piece.columns), [own(side, piece.kv_heads), *foreign.get(side, ())])

        transfers = []
        for each, halos in zip(schedule.rounds, arrived, strict=True):
            foreign = {
                side: self._locate_halos([make_accumulator(t) for t in self._side(halos, side)]) for side in sides
            }
            for work in each.outer:
                run(work, halos, foreign)
            likes = [along(inputs[1 + side], -2, each.kv_heads) for side in sides]
            transfers.append(self._give_back(list(foreign.values()), likes))
        for work in schedule.inner:
            run(work, (), {})
        for each, transfer in zip(schedule.rounds, transfers, strict=True):
            places = [(side, rows) for side in sides for _, rows in schedule.sends]
            for (side, rows), grad in zip(places, transfer.wait(), strict=True):
                own(side, each.kv_heads).part(rows).add_(grad)
        return query_grad, totals.get(0), totals.get(1)

    def _fetch(self, tensors: Sequence[Tensor]) -> Transfer:
        """Start sending the keys and values that peers need, and receiving this rank's halos."""
        sends = [(peer, _Held(t, self._keys).part(rows)) for t in tensors for peer, rows in self._schedule.sends]
        return self._wire.swap(sends, _expect(tensors, self._schedule.receives))

    def _give_back(self, grads: Sequence[Sequence[_Held]], likes: Sequence[Tensor]) -> Transfer:
        """Start sending the halos' gradients to their owners, and receiving those of this rank's keys."""
        sends = [
            (peer, halo.tensor.to(like.dtype))
            for halos, like in zip(grads, likes, strict=True)
            for (peer, _), halo in zip(self._schedule.receives, halos, strict=True)
        ]
        return self._wire.swap(sends, _expect(likes, self._schedule.sends))

    @staticmethod
    def _side(halos: Sequence[Tensor], side: int) -> Sequence[Tensor]:
        """Return the key halos (`side` 0) or the value halos (1). All keys arrive first, then all values."""
        count = len(halos) // 2
        return halos[side * count : (side + 1) * count]

    def _locate_halos(self, tensors: Sequence[Tensor]) -> list[_Held]:
        """Pair each received halo with the rows that it holds."""
        return [_Held(tensor, rows) for tensor, (_, rows) in zip(tensors, self._schedule.receives, strict=False)]

    def _assemble_operands(self, piece: Piece, inputs: Trio, halos: Sequence[Tensor]) -> Trio:
        operands = [_assemble(piece.rows, [_Held(along(inputs[0], -2, piece.heads), self._rows)])]
        for side, tensor in enumerate(inputs[1:]):
            own = _Held(along(tensor, -2, piece.kv_heads), self._keys)
            operands.append(_assemble(piece.columns, [own, *self._locate_halos(self._side(halos, side))]))
        return operands

    def _slice_counted(self, tensor: Tensor, work: _Work) -> Tensor:
        """Return the heads and queries that a piece computes, of a tensor that has all the rank's queries."""
        return _Held(along(tensor, -2, work.piece.heads), self._rows).part(work.counted)

    def _store(self, target: Tensor, work: _Work, result: Tensor) -> None:
        self._slice_counted(target, work).copy_(_Held(result, work.piece.rows).part(work.counted))

    def _pad(self, tensor: Tensor, work: _Work) -> Tensor:
        return _assemble(work.piece.rows, [_Held(self._slice_counted(tensor, work), work.counted)])


def _expect(likes: Sequence[Tensor], parts: Sequence[tuple[int, range]]) -> list[Expected]:
    return [Expected(peer, (len(t), len(rows), *t.shape[2:]), t.dtype) for t in likes for peer, rows in parts]
