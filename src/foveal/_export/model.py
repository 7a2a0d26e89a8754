"""What a launcher is: a C function that picks a variant, checks its arguments and starts kernels."""

from __future__ import annotations

import re
from dataclasses import dataclass, field

from .._runtime.dtypes import check_dtype
from .._runtime.expressions import Expression, Integer
from .._runtime.parameters import Parameter

_LONGEST_NAME = 200  # File names end at 255 bytes.


def _check_identifier(what: str, name: str) -> None:
    if not isinstance(name, str):
        raise TypeError(f"{what} must be a string, got {type(name).__name__}")
    if not re.fullmatch(r"[A-Za-z_][A-Za-z0-9_]*", name):
        raise ValueError(f"{what} must be an identifier of ASCII letters, digits and underscores, got {name!r}")


def check_name(name: str) -> None:
    """Raise unless it can name a launcher and its files."""
    _check_identifier("the kernel's name", name)
    if len(name) > _LONGEST_NAME:
        raise ValueError(f"the kernel's name must have at most {_LONGEST_NAME} characters, got {len(name)}")
    if name.lower() == "ninetoothed":
        raise ValueError(f"the kernel's name cannot be {name!r}: its header would hide the shared ninetoothed.h")


@dataclass(frozen=True)
class Tensor:
    """A parameter in device memory."""

    dtype: str
    rank: int
    optional: bool = False
    """Whether its data may be null. Its sizes and strides then count as 0."""

    def __post_init__(self) -> None:
        check_dtype(self.dtype)


@dataclass(frozen=True)
class Scalar:
    """A parameter in host memory."""

    dtype: str

    def __post_init__(self) -> None:
        check_dtype(self.dtype)


@dataclass(frozen=True)
class Ignored:
    """A parameter whose value was compiled in."""


Kind = Tensor | Scalar | Ignored


@dataclass(frozen=True)
class Kernel:
    """Device code, as `embed` makes it."""

    name: str
    capability: int
    cubin: bytes = field(repr=False)
    threads: int
    shared_memory: int
    slots: tuple[Parameter, ...]
    null_pointers: int
    """The parameters for scratch memory that Triton appends, and this kernel does not use."""

    def __post_init__(self) -> None:
        _check_identifier("a kernel's entry", self.name)


@dataclass(frozen=True)
class ScalarValue:
    """As a kernel's argument: the value of the `Scalar` parameter with this number."""

    parameter: int


@dataclass(frozen=True, eq=False)
class Descriptor:
    """As a kernel's argument: a TMA descriptor that pads with zeros. Strides count elements, and the last is 1."""

    address: Integer
    shape: tuple[Integer, ...]
    strides: tuple[Integer, ...]


Argument = Expression | int | float | ScalarValue | Descriptor


@dataclass(frozen=True, eq=False)
class Launch:
    kernel: Kernel
    programs: Integer
    """With 0, the kernel is not started."""
    arguments: tuple[Argument, ...]
    """One for each of the kernel's slots. An integer that does not fit its slot is an error at the call."""

    def __post_init__(self) -> None:
        if len(self.arguments) != len(self.kernel.slots):
            raise ValueError(f"{self.kernel.name} takes {len(self.kernel.slots)} arguments, got {len(self.arguments)}")


@dataclass(frozen=True, eq=False)
class Variant:
    """One way to serve a call. Conditions and checks can depend on the call's arguments, but not on the device."""

    kinds: tuple[Kind, ...]
    """Of the launcher's parameters. They may differ between selections."""
    launches: tuple[Launch, ...]
    """None starts unless the arguments of all are good."""
    conditions: tuple[Integer, ...] = ()
    """Unless all hold, the next variant is tried."""
    checks: tuple[Integer, ...] = ()
    """Unless all hold, the call fails."""
    selection: tuple[int, ...] = ()
    """The values of the selectors that it serves."""


@dataclass(frozen=True, eq=False)
class Launcher:
    name: str
    parameters: tuple[str, ...]
    """Their names reach C only inside comments, so keywords do no harm."""
    variants: tuple[Variant, ...]
    selectors: tuple[str, ...] = ()
    """The names of the trailing `int` parameters."""
    summary: str = ""
    """For the header's comment."""

    def __post_init__(self) -> None:
        check_name(self.name)
        for name in (*self.parameters, *self.selectors):
            _check_identifier("a parameter's name", name)
        if not self.variants:
            raise ValueError(f"{self.name} needs at least one variant")
        for variant in self.variants:
            if (len(variant.kinds), len(variant.selection)) != (len(self.parameters), len(self.selectors)):
                raise ValueError(
                    f"{self.name} has {len(self.parameters)} parameters and {len(self.selectors)} selectors, "
                    f"but a variant has {len(variant.kinds)} and {len(variant.selection)}"
                )
            if not all(isinstance(value, int) and -(2**31) <= value < 2**31 for value in variant.selection):
                raise ValueError(f"selectors must fit a C int, got {variant.selection}")
        forms = self.forms
        for variant in self.variants:
            if tuple(variant.kinds) != forms[tuple(variant.selection)]:
                raise ValueError(f"the variants for selectors {variant.selection} disagree on dtypes or ranks")

    @property
    def forms(self) -> dict[tuple[int, ...], tuple[Kind, ...]]:
        """The parameters' kinds, by selection."""
        return {tuple(variant.selection): tuple(variant.kinds) for variant in self.variants}

    @property
    def kernels(self) -> list[Kernel]:
        return list(dict.fromkeys(launch.kernel for variant in self.variants for launch in variant.launches))
