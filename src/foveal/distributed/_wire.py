"""Messages between the ranks of a group.

NCCL has no tags, and runs a group's calls one after another on a stream of its own. So every rank starts its transfers
in one order, all sends and receives that depend on each other go in one batch, and a buffer lives until it is waited
for. On a GPU that wait holds up the current stream, not the host.
"""

from __future__ import annotations

import contextlib
import math
from collections.abc import Sequence
from typing import Any, NamedTuple
from weakref import WeakSet

import torch
import torch.distributed as dist
from torch import Tensor

from .._runtime.torch_compat import disable_dispatch_modes, disable_transforms

_CPU = torch.device("cpu")
_opened: WeakSet[Any] = WeakSet()


class Expected(NamedTuple):
    """A message that a rank is about to receive."""

    peer: int
    shape: tuple[int, ...]
    dtype: torch.dtype


class Transfer(NamedTuple):
    """Messages in flight, with the buffers that must outlive them."""

    works: list[Any]
    sent: list[Tensor]
    received: list[Tensor]
    device: torch.device

    def wait(self) -> list[Tensor]:
        """Wait, and return the received tensors. It releases the buffers, so call it only once."""
        for work in self.works:
            work.wait()
        arrived = [tensor.to(self.device) for tensor in self.received]
        for held in self.works, self.sent, self.received:
            held.clear()
        return arrived


def checked_group(group: Any) -> dist.ProcessGroup:
    """Return the process group that `group` names, or raise."""
    if not dist.is_available():
        raise RuntimeError("foveal.distributed needs torch.distributed, which this build of PyTorch lacks")
    if not dist.is_initialized():
        raise ValueError("there is no process group: call torch.distributed.init_process_group first")
    if isinstance(group, int) and group == dist.GroupMember.NON_GROUP_MEMBER:
        raise ValueError(f"group must hold this process, but rank {dist.get_rank()} is not one of its members")
    group = dist.group.WORLD if group is None else group
    if not isinstance(group, dist.ProcessGroup):
        hint = "; pass mesh.get_group(name)" if type(group).__name__ == "DeviceMesh" else ""
        raise TypeError(f"group must be None or a ProcessGroup, got {type(group).__name__}{hint}")
    return group


def _device_guard(device: torch.device) -> contextlib.AbstractContextManager[object]:
    return torch.cuda.device(device) if device.type == "cuda" else contextlib.nullcontext()


class Wire:
    """Sends tensors on `device` within a group. Ranks are numbered within the group.

    `device` is None if the query is no tensor, since that error must reach the other ranks too.
    """

    def __init__(self, group: dist.ProcessGroup, device: torch.device | None) -> None:
        self.group, self.rank, self.size, self.device = group, group.rank(), group.size(), device or _CPU
        self._backends = dict(item.split(":") for item in dist.get_backend_config(group).split(","))
        is_direct = self._backends.get(self.device.type, "gloo") != "gloo"  # gloo sends from host memory only.
        self._buffer_device = self.device if is_direct else _CPU

    def check(self) -> None:
        """Raise if the group cannot send tensors from this device."""
        if self._buffer_device.type not in self._backends:
            kinds = " or ".join(self._backends)
            raise ValueError(f"query must be on a device that the group serves ({kinds}), got {self.device}")
        if self._buffer_device != _CPU and self.group.bound_device_id not in (None, self.device):
            raise ValueError(f"query must be on the group's device {self.group.bound_device_id}, got {self.device}")

    def gather(self, values: Sequence[int], dtype: torch.dtype) -> list[list[int]]:
        """Wait for every rank's `values`, which must be equally many. It works even if the query's device is wrong."""
        device = _CPU
        if "cpu" not in self._backends:
            own = self.device if self.device.type in self._backends else torch.device(next(iter(self._backends)))
            device = self.group.bound_device_id or own
        with _device_guard(device), disable_dispatch_modes(), disable_transforms():
            everyone = torch.empty(self.size, len(values), dtype=dtype, device=device)
            dist.all_gather(list(everyone), torch.tensor(values, dtype=dtype, device=device), self.group)
            return everyone.tolist()

    def open(self) -> None:
        """Make the group's first NCCL call, which needs all ranks.

        A batch of sends and receives may leave some ranks out, and `gather` may have gone through the CPU.
        """
        if self._buffer_device != _CPU and "cpu" in self._backends and self.group not in _opened:
            with _device_guard(self._buffer_device), disable_dispatch_modes():
                dist.all_reduce(torch.zeros(1, device=self._buffer_device), group=self.group)
            _opened.add(self.group)

    def swap(self, sends: Sequence[tuple[int, Tensor]], receives: Sequence[Expected]) -> Transfer:
        """Start sending tensors to peers and receiving others. Two ranks list their messages in the same order."""
        sent = [tensor.contiguous().to(self._buffer_device) for _, tensor in sends]
        received = [torch.empty(shape, dtype=dtype, device=self._buffer_device) for _, shape, dtype in receives]
        kinds: list[tuple[Any, Any, Any]] = [(dist.irecv, receives, received), (dist.isend, sends, sent)]
        batch = [
            dist.P2POp(kind, buffer, group=self.group, group_peer=message[0])
            for kind, messages, buffers in kinds
            for message, buffer in zip(messages, buffers, strict=True)
            if buffer.numel()
        ]
        with _device_guard(self._buffer_device):
            return Transfer(dist.batch_isend_irecv(batch) if batch else [], sent, received, self.device)

    def all_to_all(self, flat: Tensor, sent: Sequence[Sequence[int]], received: Sequence[Sequence[int]]) -> Transfer:
        """Start sending each rank its part of `flat`, given the parts' shapes. One flat tensor arrives."""
        counts = [[math.prod(shape) for shape in shapes] for shapes in (received, sent)]
        flat = flat.to(self._buffer_device)
        arriving = flat.new_empty(sum(counts[0]))
        with _device_guard(self._buffer_device):
            work = dist.all_to_all_single(arriving, flat, counts[0], counts[1], self.group, async_op=True)
        return Transfer([work], [flat], [arriving], self.device)
