"""The descriptors of an export. `_runtime/descriptors.py` makes the same decisions for a launch from Python."""

from __future__ import annotations

from typing import NamedTuple

from ... import _export as export
from ..._runtime import expressions as ex
from .._runtime.compiling import VECTOR_BYTES, itemsize
from .._runtime.descriptors import BOX_DTYPES, BOX_SIDES
from .._triton import TYPES
from .arithmetic import Arithmetic
from .design import Design


class Described(NamedTuple):
    type: str
    descriptor: export.Descriptor
    conditions: list[ex.Integer]
    """Under which it may be used, given that sizes and strides fit 32 bits."""


def described(design: Design, arithmetic: Arithmetic, at: int, contiguous: int) -> Described | None:
    """None if the parameter can never go through a descriptor with that contiguous dimension."""
    program, dtype = design.program, design.types[at].removeprefix("*")
    parameter, box = program.parameters[at], program.boxes.get(at)
    if box is None or box.lanes[contiguous] is None or dtype not in (TYPES[each] for each in BOX_DTYPES):
        return None
    vector, order = VECTOR_BYTES // itemsize(dtype), box.order(contiguous)
    shape = [arithmetic(size) for size in parameter.shape]
    steps = [ex.where(shape[dim] > 1, ex.stride(at, dim), vector) for dim in order[:-1]]
    aligned = [*steps, *map(arithmetic, box.paces[contiguous]), *[shape[contiguous]] * box.is_stored]
    conditions = [ex.is_multiple(ex.pointer(at), VECTOR_BYTES), ex.equal(ex.stride(at, contiguous), 1)]
    conditions += [*(each > 0 for each in (*shape, *steps)), *(ex.is_multiple(each, vector) for each in aligned)]
    block = []
    for dim in order:
        if (lane := box.lanes[dim]) is None:
            block.append(1)
            continue
        size = parameter.block[lane].size
        side, padded = (design.fixed(each).evaluate({}) for each in (size, program.padded[size]))
        if padded not in BOX_SIDES or (side != padded and box.paces[dim]):
            return None
        if side != padded:  # A box's own padding is valid only where the tensor ends too.
            conditions.append(shape[dim] <= side)
        block.append(padded)
    descriptor = export.Descriptor(ex.pointer(at), tuple(shape[dim] for dim in order), (*steps, 1))
    return None if 0 in conditions else Described(f"tensordesc<{dtype}{block}>", descriptor, conditions)
