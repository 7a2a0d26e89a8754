"""A call's allocations and launches as a value, and the builder that planning functions fill."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch

from .buffers import Buffer, Layout
from .kernel import Config, Kernel
from .tables import Tables


class Input(NamedTuple):
    """A slot for one of the call's tensors, or for an object that only `Compute` steps take."""

    layout: Layout | None
    is_aligned: bool


class Allocation(NamedTuple):
    """A slot for a result or for scratch memory. It comes from PyTorch's allocator at each call."""

    layout: Layout


class Computed(NamedTuple):
    """A slot for a tensor that a `Compute` step returns."""

    layout: Layout


class Counter(NamedTuple):
    """A slot for an int32 zero that no concurrent launch uses. Each kernel must leave it at zero."""


Slot = Input | Allocation | Computed | Counter | Tables


class Launch(NamedTuple):
    """A step that starts a kernel on a one-dimensional grid."""

    kernel: Kernel
    programs: int
    config: Config
    arguments: tuple[Any, ...]
    """Numbers, `Buffer`s and `Descriptor`s, in the tuples that the kernel takes."""


class Compute(NamedTuple):
    """A step in PyTorch's operations, such as a copy or a small sum. Its function gets tensors for the buffers."""

    function: Callable[..., Any]
    arguments: tuple[Any, ...]
    returns: int
    """How many new tensors. Several come as a tuple."""


class LaunchPlan(NamedTuple):
    """All that a call does on the device. It holds no tensor, and serves every call with the same layouts.

    Each *slot* is a piece of memory, which the steps' `Buffer`s refer to by its number.
    """

    slots: tuple[Slot, ...]
    steps: tuple[Launch | Compute, ...]
    results: Buffer | tuple[Buffer | None, ...] | None
    sequel: Callable[[], LaunchPlan] | None = None
    """Makes the plan that is likely to run next, such as backward's, so that both can be compiled at once."""


class Planner:
    """Collects a plan. Besides its arguments, a planning function may depend only on the attributes here."""

    def __init__(
        self,
        device: torch.device,
        *,
        allows_tf32: bool = False,
        is_deterministic: bool = False,
        is_exported: bool = False,
    ) -> None:
        self.device, self.allows_tf32, self.is_deterministic = device, allows_tf32, is_deterministic
        self.is_exported = is_exported
        """Whether the plan must serve any batch and any strides, without scratch memory."""
        self._slots: list[Slot] = []
        self._steps: list[Launch | Compute] = []
        self._sequel: Callable[[], LaunchPlan] | None = None

    def _add(self, slot: Slot, layout: Layout) -> Buffer:
        self._slots.append(slot)
        return Buffer(self, len(self._slots) - 1, *layout)

    def _shared(self, slot: Slot, layout: Layout) -> Buffer:
        known = next((number for number, each in enumerate(self._slots) if each is slot), None)
        return self._add(slot, layout) if known is None else Buffer(self, known, *layout)

    def is_aligned(self, slot: int) -> bool:
        return getattr(self._slots[slot], "is_aligned", True)

    def input(self, layout: Layout | None, is_aligned: bool = True) -> Buffer:
        """Declare the call's next tensor, or without a layout an object. All inputs come before any other slot."""
        return self._add(Input(layout, is_aligned), layout or _OBJECT)

    def empty(self, shape: Sequence[int], dtype: torch.dtype) -> Buffer:
        """Add a contiguous allocation. It is scratch memory unless the plan returns it."""
        layout = Layout.contiguous(shape, dtype)
        return self._add(Allocation(layout), layout)

    def counter(self) -> Buffer:
        """Return the counter from which a persistent kernel takes its tiles."""
        return self._shared(_COUNTER, Layout((1,), (1,), torch.int32))

    def read(self, tables: Tables) -> list[Buffer]:
        """Return a buffer for each of the tables, in device memory that all calls share."""
        whole = self._shared(tables, Layout.contiguous(tables.words.shape, torch.int32))
        layouts = (Layout.contiguous(array.shape, torch.int32) for array in tables.arrays)
        return [whole.as_strided(*layout[:2], start) for layout, start in zip(layouts, tables.starts, strict=True)]

    def launch(self, kernel: Kernel, programs: int, config: Config, *arguments: Any) -> None:
        self._steps.append(Launch(kernel, programs, config, arguments))

    def compute(self, function: Callable[..., Any], *arguments: Any) -> None:
        """Add a step that writes to its arguments."""
        self._steps.append(Compute(function, arguments, returns=0))

    def compute_new(
        self, shape: Sequence[int], dtype: torch.dtype, function: Callable[..., torch.Tensor], *arguments: Any
    ) -> Buffer:
        """Add a step that returns a tensor of this shape and dtype. The plan makes it contiguous and aligned."""
        return self.compute_several([Layout.contiguous(shape, dtype)], function, *arguments)[0]

    def compute_several(self, layouts: Sequence[Layout], function: Callable[..., Any], *arguments: Any) -> list[Buffer]:
        self._steps.append(Compute(function, arguments, returns=len(layouts)))
        return [self._add(Computed(layout), layout) for layout in layouts]

    def expect(self, function: Callable[..., Any], buffers: Sequence[Buffer], *arguments: Any) -> None:
        """Name the plan's sequel: that of `function(buffers, *arguments)`, on tensors that are laid out like these."""

        def plan() -> LaunchPlan:
            planner = Planner(self.device, allows_tf32=self.allows_tf32, is_deterministic=self.is_deterministic)
            return planner.finish(
                function([planner.input(Layout.of(each), each.is_aligned) for each in buffers], *arguments)
            )

        self._sequel = plan

    def finish(self, results: Buffer | Sequence[Buffer | None] | None) -> LaunchPlan:
        """Return the plan. A result that is a view gets a step that takes that view."""

        def whole(result: Buffer | None) -> Buffer | None:
            if result is None or result.is_whole:
                return result
            return self.compute_new(result.shape, result.dtype, torch.Tensor.contiguous, result)

        wholes: Any = tuple(map(whole, results)) if isinstance(results, Sequence) else whole(results)
        return LaunchPlan(tuple(self._slots), tuple(self._steps), wholes, self._sequel)


_COUNTER, _OBJECT = Counter(), Layout((), (), torch.uint8)
