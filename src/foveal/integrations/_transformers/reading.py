"""Reading a call's small tensors on the host, where a few NumPy calls replace dozens of launches."""

from __future__ import annotations

from typing import Any

import torch
from numpy.typing import NDArray
from torch import Tensor

from ..._core.patterns.checks import can_read
from ..._runtime import torch_compat

_PLAIN = Tensor, torch.nn.Parameter


def is_readable(tensor: Tensor) -> bool:
    """Whether the host may read it. No tracer may be recording, since its graph must serve other values too."""
    if torch.compiler.is_compiling() or torch_compat.is_jit_tracing() or type(tensor) not in _PLAIN:
        return False
    return torch_compat.proxy_mode() is None and can_read(tensor)


def on_host(tensor: Tensor) -> NDArray[Any]:
    """Return the values of a readable tensor. It waits for the device."""
    while torch_compat.is_transform_wrapper(tensor):
        tensor = torch_compat.unwrap_transform(tensor)
    with torch_compat.disable_transforms():
        return tensor.numpy(force=True)


def to_device(values: NDArray[Any], device: torch.device) -> Tensor:
    """Return the values as a tensor. CUDA stages pageable memory before it returns, so this need not wait."""
    return torch.from_numpy(values).to(device, non_blocking=device.type == "cuda")
