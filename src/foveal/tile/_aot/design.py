"""A program with everything settled that an export compiles in, or the reason why it cannot be exported."""

from __future__ import annotations

import collections
from dataclasses import dataclass
from typing import Any

import torch

from ... import _export as export
from ..._runtime.dtypes import DTYPES
from .._algebra.expressions import Expr, Kind, Var, of
from .._algebra.printing import text
from .._lowering.interface import Parameter
from .._program import Program, padded
from .._runtime.arguments import scalar
from .._runtime.candidates import Candidate, candidates
from .._triton import TYPES

ParameterKind = export.Tensor | export.Scalar | export.Ignored

# A kernel computes with a narrow scalar as it does when Python launches it.
_WIDENED = {"fp16": "fp32", "bf16": "fp32", "i8": "i32", "i16": "i32", "u8": "i32", "u16": "i32"}


@dataclass(frozen=True, eq=False)
class Design:
    program: Program
    candidate: Candidate
    kinds: tuple[ParameterKind, ...]
    constants: dict[str, Any]
    """The values of constexpr tensors, by their names in the generated source."""
    known: dict[Var, Expr]
    """The sizes that are pinned to integers, and the padded ones."""
    idle: frozenset[Parameter]
    """The tensors that go unused, whose sizes are not checked."""

    @property
    def parameters(self) -> tuple[str, ...]:
        """In ASCII, for the header."""
        return tuple("".join(c if c.isascii() else "_" for c in each.name) for each in self.program.parameters)

    @property
    def types(self) -> tuple[str, ...]:
        """Triton's, for the parameters."""
        return tuple(map(_type, self.kinds))

    def fixed(self, expr: Expr) -> Expr:
        return expr.substitute(self.known)

    def at_size(self, expr: Expr, size: int) -> int:
        """Its value if every size that is not known is this one."""
        expr = self.fixed(expr)
        return expr.evaluate(dict.fromkeys(expr.variables, size))


def designs_of(
    program: Program,
    num_warps: Any = None,
    num_stages: Any = None,
    max_num_configs: Any = None,
    *,
    is_tuned: bool = False,
) -> list[Design]:
    """One for each choice of warps and stages, of which only tuning allows several."""
    kinds, known = tuple(map(_kind, program.parameters)), _pinned(program)
    _refuse_symbols(program, known)
    known |= {each: of(padded(size.substitute(known).evaluate({}))) for each, size in program.derived.items()}
    constants = {each.variable: scalar(each, each.root.value) for each in program.parameters if each.root.constexpr}
    idle = program.idle(constants)
    for parameter, need in program.needs:
        if (value := need.value.substitute(known).constant) is not None and value < need.least:
            raise parameter.origin.error(f"{parameter.name}: {need.complaint(value)} for {text(need.value)}")
    found = candidates(program, num_warps, num_stages, max_num_configs)
    if len(found) > 1 and not is_tuned:
        raise program.origin.error(
            f"an export takes one num_warps and one num_stages, got {len(found)} combinations:"
            " choose one, or tune them with build and meta_parameters"
        )
    return [Design(program, candidate, kinds, constants, known, idle) for candidate in found]


def dtype_name(dtype: Any) -> Any:
    """The C interface's name for one of PyTorch's dtypes. Anything else stays as it is."""
    if dtype is torch.bool:
        return "i1"
    return TYPES.get(dtype, dtype) if isinstance(dtype, torch.dtype) else dtype


def _kind(parameter: Parameter) -> ParameterKind:
    root, name, error = parameter.root, parameter.name, parameter.origin.error
    if parameter.jagged:
        raise error(f"{name} is jagged, which cannot be exported: a NineToothedTensor has no offsets")
    if root.constexpr:
        if root.value is None:
            raise error(f"{name} needs a value to be exported: Tensor(0, constexpr=True, value=...)")
        return export.Ignored()
    if root.dtype is None:
        raise error(f"{name} needs a dtype to be exported, as in Tensor({root.ndim}, dtype=tile.float16)")
    dtype = dtype_name(root.dtype)
    if not isinstance(dtype, str) or dtype not in DTYPES:
        rule = f"one of {', '.join(map(repr, DTYPES))}, or PyTorch's for those"
        raise error(f"the dtype of {name} must be {rule}, got {root.dtype!r}")
    return export.Scalar(dtype) if parameter.is_scalar else export.Tensor(dtype, len(parameter.shape))


def _type(kind: ParameterKind) -> str:
    if isinstance(kind, export.Ignored):
        return "constexpr"
    dtype = "u1" if kind.dtype == "i1" else kind.dtype
    return f"*{dtype}" if isinstance(kind, export.Tensor) else _WIDENED.get(dtype, dtype)


def _pinned(program: Program) -> dict[Var, Expr]:
    """The variables that must equal an integer, because both are sizes of one dimension."""
    dimensions = collections.defaultdict(list)
    for at, dim, size in (*program.interface.read, *program.interface.checked):
        dimensions[at, dim].append(size)
    known: dict[Var, Expr] = {}
    while True:
        count = len(known)
        for sizes in dimensions.values():
            sizes = [size.substitute(known) for size in sizes]
            if (value := next((size for size in sizes if size.constant is not None), None)) is not None:
                known |= {size.atom: value for size in sizes if isinstance(size.atom, Var)}
        if len(known) == count:
            return known


def _refuse_symbols(program: Program, known: dict[Var, Expr]) -> None:
    interface = program.interface
    for symbol in (*interface.metas, *interface.constexprs.values()):
        if symbol not in known:
            users = (p for p in program.parameters if any(symbol in each.variables for each in p.layout.expressions()))
            kind = "meta" if symbol.kind is Kind.META else "constexpr"
            raise next((each.origin for each in users), program.origin).error(
                f"the {kind} symbol {symbol.name} has no value in an export: use an integer, or make it a parameter"
                " of build's premake"
            )
    for at, dim, size in interface.read:
        if size.has(Kind.CONSTEXPR) and size.atom not in known:
            parameter = program.parameters[at]
            raise parameter.origin.error(
                f"size {dim} of {parameter.name} is constexpr, so an export needs its value: give it in the shape"
            )
