"""The GPU that device code is made for."""

from __future__ import annotations

from typing import Any, NamedTuple

import torch

from .._errors import UnsupportedError

_SHARED_KB = {75: 64, 80: 163, 86: 99, 87: 163, 89: 99, 90: 227, 100: 227, 103: 227, 110: 227, 120: 99, 121: 99}


class Architecture(NamedTuple):
    capability: int
    shared_memory: int
    """The most bytes that one program may use."""

    @property
    def name(self) -> str:
        return f"sm_{self.capability}"

    @property
    def target(self) -> Any:
        """For Triton's compiler."""
        from triton.backends.compiler import GPUTarget

        return GPUTarget("cuda", self.capability, 32)


def architecture_of(name: str | None = None) -> Architecture:
    """The one with a name such as `"sm_90"`, or else that of the current GPU."""
    if name is None:
        if torch.version.hip or not torch.cuda.is_available():
            raise UnsupportedError("there is no NVIDIA GPU here to export for; name an architecture, such as sm_90")
        gpu: Any = torch.cuda.get_device_properties(torch.cuda.current_device())
        return Architecture(10 * gpu.major + gpu.minor, gpu.shared_memory_per_block_optin)
    if not isinstance(name, str):
        raise TypeError(f"the architecture must be a string such as 'sm_90', got {name!r}")
    for capability, kilobytes in _SHARED_KB.items():
        if name == f"sm_{capability}" or (name == f"sm_{capability}a" and capability >= 90):
            return Architecture(capability, kilobytes << 10)
    raise ValueError(f"the architecture must be one of {', '.join(f'sm_{n}' for n in _SHARED_KB)}, got {name!r}")
