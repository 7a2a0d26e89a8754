"""What `make` returns: a call looks its arguments' layouts up, and launches what was prepared for them."""

from __future__ import annotations

import threading
from collections.abc import Sequence
from enum import Enum
from types import NoneType
from typing import Any

import torch
from torch.autograd.graph import increment_version
from triton import knobs

from .._launcher import Launcher, Named
from .._lowering.functions import KernelError
from .._program import Program
from .._triton import allows_tf32
from .arguments import checked, integer_type, operands, ordered
from .candidates import Candidate
from .gpu import Gpu, Launch, addresses_of
from .variants import Variants

_MOST_LAUNCHES = 4096
_TENSOR, _SCALAR, _CONSTANT = range(3)
_NUMBERS = (bool, int, float)
_CONSTANTS = (*_NUMBERS, str, NoneType, Enum)


class Kernel(Launcher):
    """Takes an argument for each parameter of the application, and then the constexpr symbols. Returns nothing."""

    def __init__(self, name: str, application: Any, program: Program, candidates: list[Candidate]) -> None:
        super().__init__(name)
        self._application, self._program = application, program
        self._variants = Variants(program, candidates)
        roles = [
            _CONSTANT if each.root.constexpr else _SCALAR if each.is_scalar else _TENSOR for each in program.parameters
        ]
        self._roles = roles + [_CONSTANT] * len(program.interface.constexprs)
        self._launches: dict[tuple[Any, ...], tuple[Launch, tuple[int, ...]]] = {}
        """Each with the positions of the tensors that it writes."""
        self._gpus: dict[torch.device, Gpu] = {}
        self._lock = threading.RLock()

    @property
    def _source(self) -> str:
        """The path of the Triton source that was last launched. Before that, of one with every mask."""
        return str(self._variants.latest.path)

    def __repr__(self) -> str:
        return f"<foveal.tile kernel {self.__name__}({', '.join(each.name for each in self._program.parameters)})>"

    def _ordered(self, arguments: tuple[Any, ...], keywords: dict[str, Any]) -> Sequence[Any]:
        if keywords or len(arguments) != len(self._roles):
            return ordered(self._program, self.__name__, arguments, keywords)
        return arguments

    def _operands(self, given: Sequence[Any]) -> tuple[Named, Sequence[int]]:
        return operands(self._program, given)

    def _launch(self, given: Sequence[Any]) -> None:
        key: list[Any] = [allows_tf32()] if self._program.body.has_product else []
        leading = []
        try:
            for role, argument in zip(self._roles, given):  # noqa: B905  They are as many, and checking takes time.
                if role == _TENSOR:
                    value = argument.data_ptr()
                    key += argument.shape, argument.stride(), argument.dtype, argument.device, argument.is_neg()
                    key.append(value and value & 15 | 16)
                elif role == _CONSTANT and isinstance(value := argument, _CONSTANTS):
                    key += type(value), repr(value)
                elif type(value := argument) not in _NUMBERS:
                    raise TypeError
                else:
                    key.append(None if type(value) is float else integer_type(value))
                leading.append(value)
            found = self._launches.get(known := tuple(key))
        except (AttributeError, RuntimeError, TypeError):  # Unusual or wrong, which the checks will tell.
            return self._prepare(given, None)
        if found is None:
            return self._prepare(given, known)
        launch, changed = found
        increment_version([given[at] for at in changed])
        self._variants.latest = launch.loaded
        return launch.run(given, leading)

    def _prepare(self, given: Sequence[Any], key: tuple[Any, ...] | None) -> None:
        arguments = checked(self._program, given)
        written = [given[at] for at in arguments.changed]
        if arguments.device.type == "cpu" or knobs.runtime.interpret:
            from . import interpreting

            fit = self._variants.fits(arguments)[0]
            increment_version(written)
            return interpreting.run(self._variants, fit, arguments)
        with self._lock, torch.cuda.device(arguments.device):
            if arguments.device not in self._gpus:
                self._gpus[arguments.device] = Gpu(self._variants, arguments.device)
            gpu = self._gpus[arguments.device]
            try:
                launch, is_final = gpu.prepare(arguments)
            except KernelError:  # A float64 scalar would change the type of a loop's float32 variable.
                if "fp64" not in arguments.types(self._program):
                    raise
                launch, is_final = gpu.prepare(arguments._replace(is_double=False))
        if key is not None and is_final and not arguments.offsets:
            if len(self._launches) >= _MOST_LAUNCHES:
                self._launches.clear()
            self._launches[key] = launch, arguments.changed
        increment_version(written)
        self._variants.latest = launch.loaded
        values = [*arguments.slots, *arguments.offsets]
        return launch.run(values, addresses_of(values))
