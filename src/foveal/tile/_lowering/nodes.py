"""The lowered body: Python syntax with a few nodes of our own, which stand for what differs between variants."""

from __future__ import annotations

import ast
from dataclasses import dataclass, field
from typing import Any, Literal

from .._algebra.expressions import Expr, Var
from .._algebra.layout import Guard
from .functions import Origin
from .interface import Parameter


@dataclass(frozen=True, eq=False)
class Place:
    """A block of a parameter, elements of that block, or elements of its root."""

    parameter: Parameter
    indices: tuple[Expr, ...]
    """One for each middle axis, or else for each dimension of the root."""
    guards: tuple[Guard, ...]
    """On those indices, and on the block's axes that `elements` index."""
    is_root: bool = False
    is_in_loop: bool = False
    elements: tuple[Expr | None, ...] = ()
    """For each axis of the block, an index into it, or None for all of it. Empty for the whole block."""

    @property
    def all_indices(self) -> tuple[Expr, ...]:
        return *self.indices, *(index for index in self.elements if index is not None)


@dataclass(eq=False)
class Size(ast.expr):
    value: Expr
    is_padded: bool = False
    """To a power of two, as a block's is."""


@dataclass(eq=False)
class Load(ast.expr):
    place: Place


@dataclass(eq=False)
class Offsets(ast.expr):
    place: Place
    dim: int | None


@dataclass(eq=False)
class Precision(ast.expr):
    """The `input_precision` of a product that names none."""


@dataclass(eq=False)
class Store(ast.stmt):
    place: Place
    value: ast.expr


Use = Literal["load", "store", "offsets", "pointer"]


@dataclass
class Body:
    statements: list[ast.stmt] = field(default_factory=list)
    origins: dict[ast.stmt, Origin] = field(default_factory=dict)
    places: list[tuple[Use, Place]] = field(default_factory=list)
    uses: dict[Parameter, set[Use]] = field(default_factory=dict)
    premises: dict[Parameter, list[tuple[Use, tuple[ast.expr, ...]]]] = field(default_factory=dict)
    """Each use, with the tests of constexpr scalars that it depends on."""
    counters: dict[Var, Expr | None] = field(default_factory=dict)
    """Loop variables, which have their own names, and bounds on their magnitudes where there are any."""
    limits: list[Expr] = field(default_factory=list)
    """The bounds of loops, which proofs take to be computed without overflow."""
    opaque: dict[Var, ast.expr] = field(default_factory=dict)
    """Indices of which nothing is known, in 64 bits."""
    padded: dict[Expr, None] = field(default_factory=dict)
    """Sizes that the body needs as powers of two."""
    imports: dict[str, Any] = field(default_factory=dict)
    """Modules and Triton functions that the source refers to."""
    conversions: set[ast.AST] = field(default_factory=set)
    """The casts that `int()` became."""
    has_product: bool = False
    may_read_program_id: bool = False

    def used(self, parameter: Parameter, *uses: Use) -> bool:
        return not self.uses.get(parameter, set()).isdisjoint(uses)

    def is_indexed_opaquely(self, place: Place) -> bool:
        return any(index.variables & self.opaque.keys() for index in place.all_indices)
