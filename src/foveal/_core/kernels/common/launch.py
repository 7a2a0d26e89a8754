"""Compiling a kernel once per config, and launching it directly.

Triton would compile again whenever an integer argument became 1 or a multiple of 16, and spends tens of microseconds
per launch finding that out. Here a kernel is compiled for stand-in arguments that promise nothing, so its config
alone must settle every argument's type.
"""

from __future__ import annotations

import contextlib
import threading
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol

import torch
import triton.language as tl
from triton import knobs

from ...._errors import CompileError
from ...._runtime.replay import Address, this_thread
from ..support import interpreting
from .operands import Bits, MatrixStrides, PairStrides, Strides
from .streams import Stream


class Config(Protocol):
    """The compile-time choices of a kernel, which receives them as its last argument. Frozen and hashable."""

    @property
    def aligned(self) -> bool:
        """Whether every tensor argument starts on a multiple of 16 bytes, outside tuples that say otherwise."""

    @property
    def options(self) -> dict[str, int]:
        """For Triton's compiler."""


@dataclass(frozen=True)
class _Constants:
    """A config whose fields are `constexpr`, as Triton needs them to be inside shapes."""

    config: Config

    def __getattr__(self, name: str) -> tl.constexpr:
        return tl.constexpr(getattr(self.config, name))


@dataclass
class _Pointer:
    dtype: torch.dtype
    address: int

    def data_ptr(self) -> int:
        return self.address


def _stand_in(argument: Any, aligned: bool) -> Any:
    if isinstance(argument, (Strides, PairStrides, MatrixStrides, Bits)):
        return type(argument)(*[2**32 + 1] * len(argument))
    if isinstance(argument, tuple):
        aligned = aligned and not hasattr(argument, "may_be_misaligned")
        items = [_stand_in(item, aligned) for item in argument]
        return type(argument)(*items) if hasattr(argument, "_fields") else tuple(items)
    if isinstance(argument, torch.Tensor):
        return _Pointer(argument.dtype, 16 if aligned else 17)
    if isinstance(argument, Address):
        return _Pointer(torch.int32, 16 if aligned else 17)
    return 3 if isinstance(argument, int) else argument


class Call(NamedTuple):
    programs: int
    config: Config
    arguments: tuple[Any, ...]


class Kernel:
    def __init__(self, function: Any) -> None:
        self._function = function
        self._loaded: dict[tuple[torch.device, Config], Any] = {}
        self._failed: dict[tuple[torch.device, Config], str] = {}

    def compile(self, config: Config, arguments: tuple[Any, ...]) -> Any:
        # Fusing is off because the softmax relies on which products are rounded; kernels ask for each FMA they want.
        stand_ins = *_stand_in(arguments, config.aligned), _Constants(config)
        return self._function.warmup(*stand_ins, grid=(1,), enable_fp_fusion=False, **config.options)

    def launch(self, stream: Stream, programs: int, config: Config, *arguments: Any) -> None:
        key = stream.device, config
        compiled = self._loaded.get(key)
        if compiled is None:
            if interpreting():
                self._function[(programs,)](*arguments, config)
                return
            compiled = self._loaded[key] = self._load(stream.device, config, arguments)
        if this_thread.recorder is not None:
            this_thread.recorder.note(compiled, programs, arguments)
        if getattr(knobs.runtime.launch_enter_hook, "calls", True):  # A profiler is listening.
            compiled[programs, 1, 1](*arguments, config, stream=stream.handle)
        else:
            metadata = compiled.function, compiled.packed_metadata, None, None, None
            compiled.run(programs, 1, 1, stream.handle, *metadata, *arguments, config)

    def launch_all(self, stream: Stream, calls: Sequence[Call]) -> None:
        """Launch the calls in order. New configs compile side by side, as most of that time is spent outside Python."""
        keyed = (((stream.device, call.config), call) for call in calls)
        new = {key: call for key, call in keyed if key not in self._loaded and key not in self._failed}
        if len(new) > 1 and stream.handle is not None:
            threads = [threading.Thread(target=self._warm, args=(stream.device, call)) for call in new.values()]
            for thread in threads:
                thread.start()
            for thread in threads:
                thread.join()
        for programs, config, arguments in calls:
            self.launch(stream, programs, config, *arguments)

    def _warm(self, device: torch.device, call: Call) -> None:
        """Fill Triton's cache. A failure recurs in `_load`, which reports it."""
        with contextlib.suppress(Exception), torch.cuda.device(device):
            self.compile(call.config, call.arguments)

    def _load(self, device: torch.device, config: Config, arguments: tuple[Any, ...]) -> Any:
        if (device, config) in self._failed:
            raise CompileError(self._failed[device, config])
        try:
            compiled = self.compile(config, arguments)
            compiled[1, 1, 1]  # Loads it, without a launch.
        except Exception as error:  # Triton has no common base class for what can go wrong here.
            if isinstance(error, MemoryError) or "out of memory" in str(error):
                raise
            root: BaseException = error
            while root.__cause__ is not None:  # Each inlined function wraps the error in one that only shows a line.
                root = root.__cause__
            cause = str(root).strip().rpartition("\n")[2]
            self._failed[device, config] = f"cannot compile under this Triton ({type(root).__name__}: {cause})"
            raise CompileError(self._failed[device, config]) from error
        return compiled
