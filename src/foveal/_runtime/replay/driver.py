"""Launches whose parameters lie ready for NVIDIA's driver. Triton's launcher would convert them all each time."""

from __future__ import annotations

import ctypes
import functools
from collections.abc import Callable, Sequence
from ctypes import addressof, c_uint32, c_uint64, c_void_p
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

from ..._errors import UnsupportedError
from ..._export.kernels import SCRATCH_POINTERS, run_time_arguments, slots_of
from ..._export.model import POINTER, Slot, TensorMap

_LIBRARY = "libcuda.so.1"
_SCALARS: dict[str, Any] = {
    **{f"i{bits}": getattr(ctypes, f"c_int{bits}") for bits in (8, 16, 32, 64)},
    **{f"u{bits}": getattr(ctypes, f"c_uint{bits}") for bits in (8, 16, 32, 64)},
    "i1": ctypes.c_uint8,
    "fp32": ctypes.c_float,
    "fp64": ctypes.c_double,
}
_MAP_BYTES = 128  # And its alignment.
_NOT_INTERLEAVED, _PROMOTES_128_BYTES = 0, 2
_slots: WeakKeyDictionary[Any, tuple[Slot, ...]] = WeakKeyDictionary()


class Place(NamedTuple):
    buffer: int
    offset: int
    """In bytes."""


_Finder = Callable[[Any], Place | int]
"""Says where a tensor lies in each call, or gives an address that stays."""


@functools.cache
def _driver() -> ctypes.CDLL:
    try:
        return ctypes.CDLL(_LIBRARY)
    except OSError as error:
        raise UnsupportedError(f"the driver cannot be opened ({error})") from error


def _failure(code: int) -> RuntimeError:
    text = ctypes.c_char_p()
    _driver().cuGetErrorString(code, ctypes.byref(text))
    return RuntimeError(f"CUDA error {code} in a launch of foveal's: {(text.value or b'unknown').decode()}")


class _Map:
    """A TMA descriptor, for sm_90. Later GPUs would need the workaround that `export/driver.h` has."""

    def __init__(self, form: TensorMap, descriptor: Any, place: Place) -> None:
        self._memory = ctypes.create_string_buffer(2 * _MAP_BYTES)
        self.start = addressof(self._memory) + -addressof(self._memory) % _MAP_BYTES
        self._place, self._address, self._encode = place, c_void_p(), _driver().cuTensorMapEncodeTiled
        rank, strides = len(form.box), [stride * form.element_size for stride in descriptor.strides[-2::-1]]
        axes = [(c_uint64 * rank)(*each) for each in (descriptor.shape[::-1], strides)]
        axes += [(c_uint32 * rank)(*each) for each in (form.box[::-1], [1] * rank)]  # type: ignore[misc]
        codes = _NOT_INTERLEAVED, form.swizzle, _PROMOTES_128_BYTES, int(descriptor.padding == "nan")
        self._arguments = c_void_p(self.start), form.element_type, rank, self._address, *axes, *codes

    def move(self, addresses: Sequence[int]) -> None:
        """PyTorch's allocator often hands out the same address again."""
        address = addresses[self._place[0]] + self._place[1]
        if address != self._address.value:
            self._address.value = address
            if code := self._encode(*self._arguments):
                self._address.value = None
                raise _failure(code)


class Launch:
    def __init__(
        self,
        compiled: Any,
        programs: int,
        arguments: Sequence[Any],
        stream: int,
        place_of: _Finder,
    ) -> None:
        if compiled not in _slots:
            _slots[compiled] = slots_of(compiled)
        self._pointers: list[tuple[c_uint64, int, int]] = []
        self._maps: list[_Map] = []
        parameters: list[Any] = []
        for slot, argument in zip(_slots[compiled], run_time_arguments(compiled, arguments), strict=True):
            parameters += self._parameters(slot.type, argument, place_of)
        parameters += [c_uint64() for _ in range(SCRATCH_POINTERS)]
        starts = (each.start if isinstance(each, _Map) else addressof(each) for each in parameters)
        shape = programs, 1, 1, 32 * compiled.metadata.num_warps, 1, 1, compiled.metadata.shared
        table = (c_void_p * len(parameters))(*starts)
        self._arguments = c_void_p(compiled.function), *shape, c_void_p(stream), table, None
        self._launch, self._kept = _driver().cuLaunchKernel, (compiled, parameters)

    def _parameters(self, kind: str | TensorMap, argument: Any, place_of: _Finder) -> list[Any]:
        if kind in _SCALARS:
            return [_SCALARS[kind](argument)]  # type: ignore[index]
        if kind == POINTER:
            if not isinstance(place := place_of(argument), Place):
                return [c_uint64(place)]
            self._pointers.append((c_uint64(), *place))
            return [self._pointers[-1][0]]
        if isinstance(kind, TensorMap) and isinstance(place := place_of(argument.base), Place):
            self._maps.append(_Map(kind, argument, place))
            return [self._maps[-1], *map(ctypes.c_int32, argument.shape), *map(ctypes.c_int64, argument.strides)]
        raise UnsupportedError(f"it takes a parameter of type {kind}")

    def start(self, addresses: Sequence[int]) -> None:
        for pointer, buffer, offset in self._pointers:
            pointer.value = addresses[buffer] + offset
        for each in self._maps:
            each.move(addresses)
        if code := self._launch(*self._arguments):
            raise _failure(code)
