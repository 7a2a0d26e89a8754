"""What attributes, subscripts and methods of a kernel's parameters mean."""

from __future__ import annotations

import ast
from collections.abc import Sequence
from typing import NamedTuple

from .._algebra.expressions import ONE, ZERO, Expr, Kind, Var, of, serials
from .._algebra.layout import Guard, guards_of
from .._algebra.printing import call, parsed, text
from .context import Context
from .interface import Parameter
from .nodes import Offsets, Place, Use
from .values import Code, Items, Level, Method, Source, Static, Value, View, size

Tile = View | Level | Source


class Index(NamedTuple):
    value: Expr
    is_from_end: bool
    """Only a negative number in the subscript itself is. One that is computed is out of range, as at run time."""


def is_block(view: View) -> bool:
    return len(view.indices) == len(view.parameter.middle)


def is_one_block(view: View) -> bool:
    """Levels of size 1 may be indexed, but need not be."""
    return all(axis.size == ONE for axis in view.parameter.middle[len(view.indices) :])


def free_axes(view: View) -> list[int]:
    """The positions of the block's axes that have no index yet."""
    return [at for at in range(len(view.parameter.block)) if not view.elements or view.elements[at] is None]


def attribute(context: Context, owner: Tile, name: str) -> Value | None:
    """None for an attribute of the loaded block."""
    parameter, levels = owner.parameter, owner.parameter.layout.levels
    depth = 0 if isinstance(owner, Source) else owner.depth if isinstance(owner, Level) else _depth(owner)
    if name in ("shape", "ndim", "size") and isinstance(owner, View) and _may_gather(context, owner):
        if free_axes(owner):
            raise context.error(f"the {name} of these elements depends on their index: use {parameter.name}.{name}")
        return None
    if name in ("shape", "ndim"):
        shape = _shape(owner)
        return Static(len(shape)) if name == "ndim" else Items(tuple(map(size, shape)))
    if name == "dtype":
        has_level = 0 < depth < len(levels) - 1
        return Level(parameter, depth + 1) if has_level else Code(parsed(f"{parameter.variable}.dtype.element_ty"))
    if name == "source":
        return Source(parameter)
    methods = {View: ("offsets", "size", "data_ptr"), Level: ("size",), Source: ("stride", "size", "data_ptr")}
    if name in methods[type(owner)]:
        return Method(owner, name)
    if isinstance(owner, View):
        return None
    raise context.error(f"{_name(owner)} has no attribute {name!r} in an application")


def _may_gather(context: Context, view: View) -> bool:
    """Whether an index into the block may be a block itself. Only Triton knows."""
    return any(index is not None and index.atom in context.body.opaque for index in view.elements)


def _name(owner: Tile) -> str:
    return owner.parameter.name + {View: "", Level: ".dtype", Source: ".source"}[type(owner)]


def _depth(view: View) -> int:
    """Of the level that the next index goes into."""
    levels, depth, count = view.parameter.layout.levels, 1, len(view.indices)
    while depth < len(levels) - 1 and count >= len(levels[depth]):
        depth, count = depth + 1, count - len(levels[depth])
    return depth


def _shape(owner: Tile) -> Sequence[Expr]:
    parameter, levels = owner.parameter, owner.parameter.layout.levels
    if isinstance(owner, Source):
        return parameter.shape
    if isinstance(owner, Level):
        return [axis.size for axis in levels[owner.depth]]
    if owner.elements:
        return [parameter.block[at].size for at in free_axes(owner)]
    axes = [axis for level in levels[1 : _depth(owner) + 1] for axis in level]
    return [axis.size for axis in axes[len(owner.indices) :]]


def called(context: Context, method: Method, arguments: Sequence[Value]) -> Value:
    owner, parameter = method.owner, method.owner.parameter
    if method.name == "data_ptr" and not arguments:
        context.use(parameter, "pointer")
        return Code(ast.Name(parameter.variable))
    sizes = _shape(owner) if method.name == "size" else [of(stride) for stride in parameter.strides]
    match arguments:
        case [] | [Static(None)]:
            dim = None
        case [Static(int(dim))] if method.name != "data_ptr":
            if not -len(sizes) <= dim < len(sizes):
                raise context.error(f"{_name(owner)}.{method.name}({dim}) needs a dim in [{-len(sizes)}, {len(sizes)})")
            dim %= len(sizes)
        case _:
            takes = "no arguments" if method.name == "data_ptr" else "at most a constant integer"
            raise context.error(f"{_name(owner)}.{method.name}() takes {takes}")
    if isinstance(owner, View) and method.name == "offsets":
        missing = (ZERO,) * (len(parameter.middle) - len(owner.indices))
        return Code(Offsets(place(context, owner._replace(indices=owner.indices + missing), "offsets"), dim))
    return Items(tuple(map(size, sizes))) if dim is None else size(sizes[dim])


def opaque_index(context: Context, node: ast.expr) -> Expr:
    variable = Var("index", Kind.INDEX, next(serials), least=None)
    context.body.opaque[variable] = context.temporary("index", call("tl.cast", node, parsed("tl.int64")))
    return of(variable)


def checked_index(context: Context, node: ast.expr, is_of_block: bool, follows_slice: bool) -> Expr:
    """One that the user computes. Only Triton knows its type and shape, and the cast would cut a float short."""
    if context.repeated and follows_slice:
        raise context.error("in a comprehension, only a constant or a loop's counter can follow `:` in a subscript")
    if context.repeated:  # No statement fits here, but a float has no `|`.
        return opaque_index(context, ast.BinOp(node, ast.BitOr(), ast.Constant(0)))
    node = context.temporary("given", node)
    name = ast.unparse(node)
    rules = {f"hasattr({name}.dtype, 'int_bitwidth')": "an index must be an integer"}
    if is_of_block:  # NumPy would take it for a mask.
        rules[f"{name}.dtype != tl.int1"] = "an index into a block must be an integer, not a bool: use ntl.where"
    if follows_slice:
        rules[f"len({name}.shape) == 0"] = "an index after `:` must be a single integer: give a block for each axis"
    for test, rule in rules.items():
        context.emit(ast.Expr(call("tl.static_assert", parsed(test), ast.Constant(rule))))
    return opaque_index(context, node)


def _from_the_start(context: Context, index: Index, size: Expr) -> Expr:
    return index.value + size if index.is_from_end else _safe(context, index.value)


def _positions(context: Context, name: str, indices: Sequence[Index | None], sizes: Sequence[Expr]) -> tuple[Expr, ...]:
    """For the axes outside a block."""
    given = [index for index in indices if index is not None]
    if len(given) != len(indices):
        raise context.error(f"{name} must have an integer for each dimension here: `:` is for the axes of a block")
    return tuple(_from_the_start(context, index, size) for index, size in zip(given, sizes, strict=False))


def _safe(context: Context, index: Expr) -> Expr:
    """Arithmetic on a counter without a bound might overflow, so it has 64 bits and proves nothing."""
    if isinstance(index.atom, Var):
        return index
    unbounded = [each for each, most in context.body.counters.items() if most is None and each in index.variables]
    return index.substitute({each: opaque_index(context, ast.Name(each.name)) for each in unbounded})


def indexed(context: Context, view: View, indices: Sequence[Index | None]) -> View:
    """Indices go into the middle levels, and the rest into the block. None stands for `:`."""
    parameter, free = view.parameter, free_axes(view)
    sizes = [axis.size for axis in parameter.middle[len(view.indices) :]]
    if len(indices) > len(sizes) + len(free):
        raise context.error(f"{parameter.name} takes at most {len(sizes) + len(free)} indices here, got {len(indices)}")
    outer = view.indices + _positions(context, parameter.name, indices[: len(sizes)], sizes)
    elements = list(view.elements or [None] * len(parameter.block))
    for at, index in zip(free, indices[len(sizes) :], strict=False):
        if index is not None:
            elements[at] = _from_the_start(context, index, parameter.block[at].size)
    return View(parameter, outer, elements=tuple(elements) if any(elements) else ())


def place(context: Context, view: View, use: Use) -> Place:
    parameter, rest = view.parameter, view.parameter.middle[len(view.indices) :]
    if not is_one_block(view):
        shape = ", ".join(text(axis.size) for axis in rest)
        raise context.error(f"{parameter.name} holds blocks in the shape ({shape}): index it to {use} one")
    for axis in (parameter.block[at] for at in free_axes(view)):
        if axis.size.has(Kind.SIZE, Kind.LENGTH):
            raise context.error(
                f"a block of {parameter.name} has the size {text(axis.size)}, which is not known at compile time: use a"
                ' constexpr or meta symbol, or shape_options={"constexpr": True}'
            )
        context.body.padded[axis.size] = None
    indices = view.indices + (ZERO,) * len(rest)
    guards = _guards(context, indices, [axis.size for axis in parameter.middle])
    for axis, index in zip(parameter.block, view.elements, strict=False):
        if index is not None:
            guards += tuple(guard._replace(index=of(axis.index)) for guard in _guards(context, [index], [axis.size]))
    return _recorded(context, use, Place(parameter, indices, guards, False, context.is_in_loop, view.elements))


def root_place(context: Context, parameter: Parameter, indices: Sequence[Index | None], use: Use) -> Place:
    if len(indices) != len(parameter.shape):
        raise context.error(f"{parameter.name}.source takes {len(parameter.shape)} indices, got {len(indices)}")
    if parameter.jagged:
        raise context.error(f"{parameter.name} is jagged, so its source cannot be indexed: index its tiles")
    coordinates = _positions(context, f"{parameter.name}.source", indices, parameter.shape)
    guards = _guards(context, coordinates, parameter.shape)
    return _recorded(context, use, Place(parameter, coordinates, guards, True, context.is_in_loop))


def _guards(context: Context, indices: Sequence[Expr], sizes: Sequence[Expr]) -> tuple[Guard, ...]:
    return tuple(guard for pair in zip(indices, sizes, strict=True) for guard in guards_of(*pair, context.ranges))


def _recorded(context: Context, use: Use, place: Place) -> Place:
    context.body.places.append((use, place))
    context.use(place.parameter, use)
    return place
