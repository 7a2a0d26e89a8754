"""The two ways to start a compiled kernel: NVIDIA's driver with packed parameters, or Triton's own launcher.

Both are steps of a bound plan. A step is called with the call's tensors, their addresses, and the stream.
"""

from __future__ import annotations

import copy
import ctypes
import struct
import threading
from collections.abc import Sequence
from ctypes import addressof, c_uint32, c_uint64, c_void_p
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

import torch

from .._errors import UnsupportedError
from . import cuda
from .buffers import Descriptor, Layout
from .parameters import SCRATCH_POINTERS, TensorMap, flatten_arguments, parameter_paths, parameters_of

_MAP_BYTES = 128  # And its alignment.
_STREAM_OFFSET = 32  # In a `CUlaunchConfig`, after the grid, the block and the shared memory.
_FORMATS = {"fp32": ("f4x", ctypes.c_float), "fp64": ("d", ctypes.c_double)}
_INTEGER = "q", ctypes.c_int64  # Narrower integers are its low bytes.
_NOT_INTERLEAVED, _PROMOTES_128_BYTES, _PADS_WITH_ZEROS = 0, 2, 0


class View(NamedTuple):
    """An argument that each call supplies: a view of one of its tensors, or without a layout that value itself."""

    place: int
    offset: int = 0
    """In bytes."""
    layout: Layout | None = None


def materialize(argument: Any, values: Sequence[Any]) -> Any:
    """Return nested arguments with tensors in place of views, and Triton's descriptors in place of ours."""
    if isinstance(argument, View):
        value = values[argument.place]
        if argument.layout is None:
            return value
        shape, strides, dtype = argument.layout
        start = value.storage_offset() * value.itemsize + argument.offset
        if value.itemsize != dtype.itemsize:
            value = value.as_strided((0,), (1,), 0)
        return value.view(dtype).as_strided(shape, strides, start // dtype.itemsize)
    if isinstance(argument, Descriptor):
        descriptor = copy.copy(argument.form)
        descriptor.base = materialize(argument.base, values)
        descriptor.shape, descriptor.strides = list(argument.shape), list(argument.strides)
        return descriptor
    if isinstance(argument, tuple):
        items = [materialize(item, values) for item in argument]
        return tuple.__new__(type(argument), items) if hasattr(argument, "_fields") else tuple(items)
    return argument


class TritonLaunch(NamedTuple):
    """A launch through Triton: in its interpreter, on AMD, and for kernels that need more than a plain launch."""

    kernel: Any
    programs: int
    arguments: tuple[Any, ...]

    def bind(self) -> Any:
        return self._start

    def _start(self, tensors: Sequence[Any], addresses: Sequence[Any], stream: int | None) -> None:
        if self.programs:
            self.kernel[self.programs, 1, 1](*materialize(self.arguments, tensors))


class _MapCell(NamedTuple):
    """Where a TMA descriptor lies in a block, with room for the arguments that encode it."""

    start: c_void_p
    form: TensorMap
    fields: Any
    """The shape and the strides in bytes, innermost first."""
    constants: tuple[Any, ...]


class _Block:
    """The memory from which the driver copies one kernel's launch: its `CUlaunchConfig`, descriptors and parameters.

    All launches of the kernel take turns in it, so that a new layout needs no new memory.
    """

    def __init__(self, compiled: Any) -> None:
        from triton import knobs

        self.parameters, self.paths = parameters_of(compiled), parameter_paths(compiled)
        forms = [each.type for each in self.parameters if isinstance(each.type, TensorMap)]
        cells = len(self.parameters) + sum(2 * len(form.box) for form in forms) + SCRATCH_POINTERS
        first_cell = _MAP_BYTES * (1 + len(forms))
        self._storage = ctypes.create_string_buffer(first_cell + 8 * cells + _MAP_BYTES)
        skipped = -addressof(self._storage) % _MAP_BYTES
        start = addressof(self._storage) + skipped
        self.memory = memoryview(self._storage).cast("B")[skipped : skipped + first_cell + 8 * cells]
        self.stream = c_void_p.from_address(start + _STREAM_OFFSET)
        self.cells: list[Any] = []
        formats, pointers, cell, maps = [], [], start + first_cell, start
        for parameter in self.parameters:
            if isinstance(form := parameter.type, TensorMap):
                maps, count = maps + _MAP_BYTES, 2 * len(form.box)
                self.cells.append(_map_cell(maps, form))
                pointers += [maps, *range(cell, cell + 8 * count, 8)]
                formats.append("q" * count)
            else:
                (code, kind), count = _FORMATS.get(form, _INTEGER), 1
                self.cells.append(kind.from_address(cell))
                pointers.append(cell)
                formats.append(code)
            cell += 8 * count
        pointers += range(cell, cell + 8 * SCRATCH_POINTERS, 8)
        rest = len(self.memory) - (cell - start)
        self.pack = struct.Struct(f"<7I{first_cell - 28}x{''.join(formats)}{rest}x").pack
        self.shape = 1, 1, 32 * compiled.metadata.num_warps, 1, 1, compiled.metadata.shared
        self.call = c_void_p(start), c_void_p(compiled.function), (c_void_p * len(pointers))(*pointers), None
        self.launch, self.move = cuda.library().cuLaunchKernelEx, cuda.library().cuTensorMapReplaceAddress
        self.address, self.lock, self.knobs = c_void_p(), threading.Lock(), knobs.runtime


def _map_cell(start: int, form: TensorMap) -> _MapCell:
    rank = len(form.box)
    box, steps = ((c_uint32 * rank)(*each) for each in (form.box[::-1], [1] * rank))
    codes = _NOT_INTERLEAVED, form.swizzle, _PROMOTES_128_BYTES, _PADS_WITH_ZEROS
    return _MapCell(c_void_p(start), form, ((c_uint64 * rank)(), (c_uint64 * (rank - 1))()), (box, steps, *codes))


class DriverLaunch(NamedTuple):
    """A launch through NVIDIA's driver. Triton's launcher would convert every argument at every call."""

    compiled: Any
    block: _Block
    numbers: tuple[Any, ...]
    """The fields of the block that stay the same from call to call."""
    cells: tuple[tuple[Any, int, Any], ...]
    """For each of the others: where it lies, its place among the call's addresses, and what to add to that."""
    maps: tuple[tuple[_MapCell, int, int, tuple[int, ...], tuple[int, ...]], ...]
    """The same for each descriptor, and then its shape and strides as the driver takes them."""

    def bind(self) -> Any:
        return _Packed(self).start


class _Packed:
    __slots__ = "_encoded", "_image", "_launch"

    def __init__(self, launch: DriverLaunch) -> None:
        self._launch, self._image = launch, launch.block.pack(*launch.numbers)
        self._encoded: list[tuple[c_void_p, int, int, int]] | None = None if launch.maps else []
        """The descriptors in the image, each with the address that it was encoded for."""

    def _encode(self, addresses: Sequence[int]) -> list[tuple[c_void_p, int, int, int]]:
        """Encode the descriptors into the image. They are for sm_90: later GPUs need `_export/driver.h`'s fix."""
        block, encoded = self._launch.block, []
        for (start, form, fields, constants), place, offset, shape, strides in self._launch.maps:
            fields[0][:], fields[1][:], block.address.value = shape, strides, addresses[place] + offset
            cuda.call(
                "cuTensorMapEncodeTiled", start, form.element_type, len(shape), block.address, *fields, *constants
            )
            encoded.append((start, place, offset, addresses[place]))
        self._image, self._encoded = bytes(block.memory), encoded
        return encoded

    def start(self, tensors: Sequence[Any], addresses: Sequence[Any], stream: int) -> None:
        compiled, block, numbers, cells, _ = self._launch
        if not numbers[0]:
            return
        # Profilers listen through Triton's hooks.
        hooks = block.knobs
        if is_watched := getattr(hooks.launch_enter_hook, "calls", hooks.launch_enter_hook):
            hooks.launch_enter_hook(metadata := compiled.launch_metadata((numbers[0], 1, 1), stream))
        with block.lock:
            block.memory[:] = self._image
            for start, place, offset, encoded in self._encode(addresses) if self._encoded is None else self._encoded:
                if addresses[place] != encoded:
                    block.address.value = addresses[place] + offset
                    if code := block.move(start, block.address):
                        raise cuda.error(code)
            block.stream.value = stream
            for cell, place, offset in cells:
                cell.value = addresses[place] + offset
            if code := block.launch(*block.call):
                raise cuda.error(code)
        if is_watched and hooks.launch_exit_hook is not None:
            hooks.launch_exit_hook(metadata)


_blocks: WeakKeyDictionary[Any, _Block | None] = WeakKeyDictionary()


def _block_of(compiled: Any) -> _Block | None:
    """Return the kernel's block, or None if only Triton can launch it."""
    if compiled not in _blocks:
        try:
            _blocks[compiled] = None if torch.version.hip else _Block(compiled)
        except UnsupportedError:
            _blocks[compiled] = None
    return _blocks[compiled]


def is_packable(compiled: Any) -> bool:
    return _block_of(compiled) is not None


def launch_of(compiled: Any, programs: int, arguments: tuple[Any, ...]) -> DriverLaunch | TritonLaunch:
    """Lay out a loaded kernel's launch. `arguments` are nested as the kernel takes them, with `View`s for tensors."""
    block = _block_of(compiled)
    if block is None:
        return TritonLaunch(compiled, programs, arguments)
    numbers, cells, maps = [programs, *block.shape], [], []
    for cell, argument in zip(block.cells, flatten_arguments(block.paths, arguments), strict=True):
        if isinstance(argument, Descriptor):
            strides = tuple(stride * cell.form.element_size for stride in argument.strides[-2::-1])
            maps.append((cell, argument.base.place, argument.base.offset, argument.shape[::-1], strides))
            numbers += *argument.shape, *argument.strides
        elif isinstance(argument, View):
            cells.append((cell, argument.place, argument.offset if isinstance(cell, ctypes.c_int64) else -0.0))
            numbers.append(0)
        else:
            numbers.append(argument)
    return DriverLaunch(compiled, block, tuple(numbers), tuple(cells), tuple(maps))
