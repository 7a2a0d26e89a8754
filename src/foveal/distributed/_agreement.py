"""Ranks compare their calls before any token is sent, so that all of them go on or all of them raise."""

from __future__ import annotations

import hashlib
import json
from collections.abc import Callable
from typing import Generic, NamedTuple, TypeVar

import torch

from .._errors import UnsupportedError
from ._wire import Wire

_T = TypeVar("_T")
_ERRORS = UnsupportedError, ValueError, TypeError, NotImplementedError, RuntimeError


class Claim(NamedTuple, Generic[_T]):
    """The result of one rank's check, and what the ranks compare."""

    result: _T
    facts: dict[str, str]
    """What must be the same on every rank, by name."""
    lengths: tuple[int, int] = (0, 0)
    """The lengths of the rank's slices of queries and keys, which may differ between ranks."""


def agree(wire: Wire, check: Callable[[], Claim[_T]]) -> tuple[_T, list[int], list[int]]:
    """Run `check` on every rank, and return its result with all ranks' lengths of queries and of keys.

    It raises on all ranks if a check fails or the facts differ. That takes one gather of four numbers. The facts
    themselves are sent only to word an error.
    """
    try:
        claim = check()
    except Exception as error:
        kind = next((kind for kind in _ERRORS if isinstance(error, kind)), None)
        message = str(error) if kind else f"{type(error).__name__}: {error}"
        _compare(wire, {"error": _ERRORS.index(kind or RuntimeError), "message": message}, (0, 0))
        raise
    records, reports = _compare(wire, {"facts": claim.facts}, claim.lengths)
    if reports:
        raise _make_error(reports)
    return claim.result, [record[2] for record in records], [record[3] for record in records]


def _compare(wire: Wire, report: dict, lengths: tuple[int, int]) -> tuple[list[list[int]], list[dict]]:
    """Gather each rank's digest and lengths, and also the reports themselves if the digests differ."""
    text = json.dumps(report).encode()
    digest = int.from_bytes(hashlib.blake2b(text, digest_size=8).digest(), signed=True)
    records = wire.gather([digest, len(text), *lengths], torch.int64)
    if all(record[0] == digest for record in records):
        return records, []
    texts = wire.gather(list(text.ljust(max(record[1] for record in records))), torch.uint8)
    return records, [json.loads(bytes(each)) for each in texts]


def _make_error(reports: list[dict]) -> Exception:
    """Return the first error that a rank reported, or else one that names the first fact on which two ranks differ."""
    for rank, report in enumerate(reports):
        if "error" in report:
            return _ERRORS[report["error"]](f"on rank {rank} of the group: {report['message']}")
    first, *others = (report["facts"] for report in reports)
    rank, other = next((rank, facts) for rank, facts in enumerate(others, 1) if facts != first)
    name = next(name for name in first | other if first.get(name) != other.get(name))
    return ValueError(
        f"all ranks must agree on {name}, got {first.get(name)} on rank 0 of the group "
        f"and {other.get(name)} on rank {rank}"
    )
