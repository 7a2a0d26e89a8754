"""What a layout remembers of the layouts and tables derived from it."""

from __future__ import annotations

import weakref
from collections.abc import Callable
from typing import Any, TypeVar

import torch

from .._core.ops.autograd import is_plain
from .._core.patterns.checks import is_capturing
from .._runtime.torch_compat import disable_dispatch_modes, dispatch_mode_count, dispatch_modes
from ._checks import Shape, is_same

T = TypeVar("T")
_COMPILED_PARTNERS = 4
"""Compiled code reads no more for one key. It is compiled again for each one's position, and Dynamo allows 8 tries."""


def is_selectively_checkpointed() -> bool:
    """That matches operations by their order, so work which its second run may find done must be hidden from it."""
    if torch.compiler.is_compiling() or not dispatch_mode_count():
        return False
    return all(type(mode).__module__ == "torch.utils.checkpoint" for mode in dispatch_modes())


class Memory:
    """Compiled code reads it and adds nothing. Nor does a CUDA graph, whose memory holds nothing until it runs."""

    def __init__(self) -> None:
        self._known: dict[str, list[tuple[Shape, Any, Any]]] = {}
        self._first: dict[str, list[tuple[Shape, Any, Any]]] = {}
        self._unfinished: list[Any] = []

    def recall(self, key: str, sizes: Shape, partner: object | None, device: torch.device, make: Callable[[], T]) -> T:
        """`make()`, once for a key, sizes and partner. Partners are held weakly, and no result may hold its own."""
        entries = self._first if partner is not None and torch.compiler.is_compiling() else self._known
        for own_sizes, reference, known in entries.get(key, ()):
            is_partner = partner is None if reference is None else partner is not None and reference() is partner
            if is_partner and is_same(own_sizes, sizes):
                if not torch.compiler.is_compiling() and self._unfinished:
                    self._wait(device)
                return known
        if is_selectively_checkpointed():
            with disable_dispatch_modes():
                return self.recall(key, sizes, partner, device, make)
        if not is_plain() or is_capturing(device):
            return make()
        with torch.inference_mode(False):
            made = make()
        if device.type == "cuda":
            self._unfinished = [*self._running(), torch.cuda.current_stream(device).record_event()]
        alive = [entry for entry in self._known.get(key, ()) if entry[1] is None or entry[1]() is not None]
        # Nothing is dropped while it can be asked for: a CUDA graph may read it.
        self._known[key] = [*alive, (sizes, None if partner is None else weakref.ref(partner), made)]
        self._first[key] = self._known[key][:_COMPILED_PARTNERS]
        return made

    def _running(self) -> list[Any]:
        return [event for event in self._unfinished if not event.query()]

    def _wait(self, device: torch.device) -> None:
        """For tables that another stream may still be writing. Starting a capture has waited for all streams."""
        if not is_capturing(device):
            self._unfinished = self._running()
            for event in self._unfinished:
                torch.cuda.current_stream(device).wait_event(event)
