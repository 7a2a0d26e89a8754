"""`foveal info`: versions, devices, and which backends work on each."""

from __future__ import annotations

import argparse
import platform
from collections.abc import Iterator

import torch

from .. import UnsupportedError, __version__, attention
from .._core.dispatch import BACKENDS

_DTYPES = ("float16", "bfloat16", "float32", "float64")


def configure(parser: argparse.ArgumentParser) -> None:
    """The command takes no arguments."""


def run(args: argparse.Namespace) -> int:
    for name, version in _versions().items():
        print(f"{name:<9}{version}")
    for device, description in _devices():
        print(f"\n{device}: {description}", flush=True)
        for backend in BACKENDS:
            for index, verdict in enumerate(_verdicts(device, backend)):
                print(f"  {'' if index else backend:<10}{verdict}", flush=True)
    return 0


def _versions() -> dict[str, str]:
    toolkit, version = ("HIP", torch.version.hip) if torch.version.hip else ("CUDA", torch.version.cuda)
    if version and not torch.cuda.is_available():
        version += ", but PyTorch finds no GPU"
    return {
        "foveal": __version__,
        "Python": platform.python_version(),
        "PyTorch": torch.__version__,
        "Triton": _triton_version(),
        toolkit: version or "not in this build of PyTorch",
    }


def _triton_version() -> str:
    try:
        import triton
    except ModuleNotFoundError as error:
        return "not installed" if error.name == "triton" else f"cannot be imported ({_first_line(error)})"
    except Exception as error:
        return f"cannot be imported ({_first_line(error)})"
    return str(triton.__version__)


def _devices() -> Iterator[tuple[torch.device, str]]:
    threads = torch.get_num_threads()
    yield torch.device("cpu"), f"{platform.machine()}, {threads} thread{'' if threads == 1 else 's'}"
    accelerator = torch.accelerator.current_accelerator(check_available=True)
    if accelerator is None:
        return
    for index in range(torch.accelerator.device_count()):
        device = torch.device(accelerator.type, index)
        if device.type == "cuda":
            gpu = torch.cuda.get_device_properties(device)
            architecture = gpu.gcnArchName if torch.version.hip else f"sm_{gpu.major}{gpu.minor}"
            yield device, f"{gpu.name}, {architecture}, {gpu.total_memory / 2**30:.0f} GiB"
        else:
            yield device, "accelerator"


def _verdicts(device: torch.device, backend: str) -> list[str]:
    """A line for the dtypes that work, and one for each reason why others do not."""
    by_reason: dict[str | None, list[str]] = {}
    for dtype in _DTYPES:
        by_reason.setdefault(_obstacle(device, backend, getattr(torch, dtype)), []).append(dtype)
    working = by_reason.pop(None, None)
    lines = [f"works for {', '.join(working)}"] if working else []
    for reason, dtypes in by_reason.items():
        lines.append(f"no: {reason}" if len(dtypes) == len(_DTYPES) else f"not for {', '.join(dtypes)}: {reason}")
    return lines


def _obstacle(device: torch.device, backend: str, dtype: torch.dtype) -> str | None:
    """Why a small call fails, or None if it gives the right result."""
    try:
        ones = torch.ones(1, 128, 1, 64, dtype=dtype, device=device)
        out = attention(ones, ones, ones, backend=backend)
        return None if torch.allclose(out, ones, atol=0.01) else "a trial call gave a wrong result"
    except UnsupportedError as error:
        return _first_line(error).removeprefix(f"backend {backend!r} ")
    except Exception as error:  # Drivers and compilers fail in many ways, and this command is there to show them.
        return f"a trial call raised {type(error).__name__}: {_first_line(error)}"


def _first_line(error: Exception) -> str:
    return str(error).strip().partition("\n")[0]
