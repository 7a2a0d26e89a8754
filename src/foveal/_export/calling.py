"""Calling a built library from Python."""

from __future__ import annotations

import ctypes
import enum
import numbers
import os
import struct
import threading
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch

from .._runtime.dtypes import DTYPES, NUMBERED
from . import signature
from .model import Kind, Scalar, Tensor, check_name

_INVALID_VALUE, _INVALID_CONTEXT = 1, 201
_CAUSES = {
    _INVALID_VALUE: "no variant serves these selectors, shapes, strides and alignments",
    2: "out of memory",
    _INVALID_CONTEXT: "no CUDA context is current",
    209: "it was exported for another GPU architecture",
    302: "the NVIDIA driver is older than CUDA 12",
    303: "the NVIDIA driver, libcuda.so.1, was not found",
    701: "this GPU has too little shared memory for it",
}
_TORCH = {name: getattr(torch, dtype.long_name) for name, dtype in DTYPES.items()}
_NUMBERS = {key: number for number, name in enumerate(NUMBERED) for key in (name, _TORCH[name])}

_libraries: dict[tuple[int, int], ctypes.CDLL] = {}
_opening = threading.Lock()


class LaunchError(RuntimeError):
    """An exported launcher returned `code`, a `CUresult` other than 0."""

    def __init__(self, name: str, code: int) -> None:
        super().__init__(name, code)
        self.name, self.code = name, code

    def __str__(self) -> str:
        return f"launch_{self.name} returned {self.code}: {_CAUSES.get(self.code, 'see CUresult in cuda.h')}"


class CTensor(ctypes.Structure):
    """`NineToothedTensor`. It keeps the arrays that it points to alive."""

    _fields_ = (
        ("data", ctypes.c_void_p),
        ("shape", ctypes.POINTER(ctypes.c_uint64)),
        ("strides", ctypes.POINTER(ctypes.c_int64)),
    )

    @classmethod
    def of(cls, address: int, shape: Sequence[int], strides: Sequence[int]) -> CTensor:
        return cls(address, (ctypes.c_uint64 * len(shape))(*shape), (ctypes.c_int64 * len(strides))(*strides))

    @classmethod
    def holding(cls, contents: bytes) -> CTensor:
        memory = ctypes.create_string_buffer(contents)
        scalar = cls(ctypes.addressof(memory))
        scalar.memory = memory
        return scalar


def encode_selector(value: Any) -> int:
    """As C takes it: bools as 1 and 0, None as 0, dtypes by `enum NineToothedDataType`, and enums by value."""
    plain = value.value if isinstance(value, enum.Enum) else value
    if isinstance(plain, (str, torch.dtype)) and plain in _NUMBERS:
        return _NUMBERS[plain]
    if plain is not None and not isinstance(plain, numbers.Integral):
        raise TypeError(f"a selector must be an int, a bool, None, a dtype or an enum of those, got {value!r}")
    number = int(plain or 0)
    if not -(2**31) <= number < 2**31:
        raise ValueError(f"a selector must fit a C int, got {value!r}")
    return number


def _scalar_bytes(name: str, value: Any, dtype: str) -> bytes:
    if isinstance(value, torch.Tensor):
        if value.ndim or not value.is_cpu:
            found = f"shape {tuple(value.shape)} on {value.device}"
            raise ValueError(f"{name} must be a number or a 0-dim CPU tensor, got {found}")
        value = value.item()
    size, limits = DTYPES[dtype].size, DTYPES[dtype].limits
    if not isinstance(value, numbers.Integral if limits else numbers.Real):
        raise TypeError(f"{name} must be {'an integer' if limits else 'a number'} ({dtype}), got {value!r}")
    if limits:
        if not limits[0] <= int(value) <= limits[1]:  # type: ignore[call-overload]
            raise ValueError(f"{name} must be from {limits[0]} to {limits[1]} ({dtype}), got {value}")
        return int(value).to_bytes(size, "little", signed=limits[0] < 0)  # type: ignore[call-overload]
    if size > 2:
        return struct.pack("d", value)
    return struct.pack("h", torch.tensor(float(value), dtype=_TORCH[dtype], device="cpu").view(torch.int16).item())


def _converted(name: str, value: Any, kind: Kind) -> CTensor:
    if isinstance(kind, Scalar):
        return CTensor.holding(_scalar_bytes(name, value, kind.dtype))
    if not isinstance(kind, Tensor) or (kind.optional and value is None):
        return CTensor()
    if not isinstance(value, torch.Tensor):
        raise TypeError(f"{name} must be a tensor, got {type(value).__name__}")
    if value.is_nested or value.layout != torch.strided or value.is_neg():
        raise TypeError(f"{name} must be a dense tensor that holds its values as they are")
    if value.dtype != _TORCH[kind.dtype]:
        raise TypeError(f"{name} must be {_TORCH[kind.dtype]}, got {value.dtype}")
    if value.ndim != kind.rank:
        raise ValueError(f"{name} must have {kind.rank} dimensions, got shape {tuple(value.shape)}")
    return CTensor.of(value.data_ptr(), value.shape, value.stride())


def _device_of(tensors: Sequence[tuple[str, torch.Tensor]]) -> torch.device | None:
    for name, tensor in tensors:
        if not tensor.is_cuda:
            raise ValueError(f"{name} must be on a CUDA device, got {tensor.device}")
        if tensor.device != tensors[0][1].device:
            raise ValueError(f"{name} must be on {tensors[0][0]}'s device {tensors[0][1].device}, got {tensor.device}")
    return tensors[0][1].device if tensors else None


def _open(path: Path) -> ctypes.CDLL:
    """The loader answers a path that it has seen with the library that was there then. So each file is opened through a
    descriptor that is never closed, which makes both its name and its inode unique."""
    with _opening, open(path, "rb") as file:
        status = os.fstat(file.fileno())
        key = status.st_dev, status.st_ino
        if key not in _libraries:
            handle = os.dup(file.fileno())
            try:
                _libraries[key] = ctypes.CDLL(f"/proc/self/fd/{handle}")
            except OSError as error:
                os.close(handle)
                raise OSError(f"{path} cannot be loaded: {str(error).partition(': ')[2]}") from None
        return _libraries[key]


class Exported:
    """`launch_N` as a function of tensors, scalars and then selectors, on their device's current stream."""

    def __init__(self, library: ctypes.CDLL, name: str) -> None:
        describe, self.name = library[signature.symbol_of(name)], name
        describe.restype = ctypes.c_char_p
        self.signature = parameters, selectors, _ = signature.decode(describe())
        self.function = library[f"launch_{name}"]
        self.function.argtypes = [ctypes.c_void_p, *[CTensor] * len(parameters), *[ctypes.c_int] * len(selectors)]

    def __deepcopy__(self, memo: dict[int, Any]) -> Exported:
        return self

    def __call__(self, *arguments: Any) -> None:
        parameters, selectors, forms = self.signature
        if len(arguments) != len(parameters) + len(selectors):
            names = ", ".join((*parameters, *selectors))
            raise TypeError(f"{self.name}({names}) got {len(arguments)} arguments")
        selection = tuple(map(encode_selector, arguments[len(parameters) :]))
        if selection not in forms:
            raise LaunchError(self.name, _INVALID_VALUE)
        named = list(zip(parameters, arguments, forms[selection], strict=False))
        converted = [*(_converted(*each) for each in named), *selection]
        device = _device_of([(name, v) for name, v, kind in named if isinstance(kind, Tensor) and v is not None])
        with torch.cuda.device(-1 if device is None else device):
            stream = torch.cuda.current_stream()
            code = self.function(stream.cuda_stream, *converted)
            if code == _INVALID_CONTEXT:  # A new thread has none until its first call of the CUDA runtime.
                stream.query()
                code = self.function(stream.cuda_stream, *converted)
        if code:
            raise LaunchError(self.name, code)


def load(folder: str | os.PathLike[str], name: str) -> Exported:
    """The launcher in `N.so`, as that file is now."""
    check_name(name)
    path = Path(folder, f"{name}.so")
    try:
        return Exported(_open(path), name)
    except AttributeError:
        raise ValueError(f"{path} holds no launcher named {name} that foveal exported") from None
