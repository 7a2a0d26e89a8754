"""Name a pattern for a figure's heading."""

from __future__ import annotations

import dataclasses
from typing import Any

from torch import Tensor

from .._core.patterns import Blocks, Everything, Pattern
from .._core.patterns.cells import Cells
from .._core.patterns.joins import Joined
from .._core.patterns.prepared import Prepared


def name_of(pattern: Pattern) -> str:
    """Return the expression that makes the pattern, without default arguments. Tensors appear as their names."""
    if isinstance(pattern, Prepared):
        return name_of(pattern.pattern)
    if isinstance(pattern, Joined):
        parts = (f"({name_of(part)})" if isinstance(part, Joined) else name_of(part) for part in pattern.parts)
        return f" {pattern._sign} ".join(parts)
    if isinstance(pattern, Blocks):
        call = "Blocks(layout" if pattern.indices is None else "Blocks.from_indices(indices"
        keys = "" if pattern.key_block_shape is None else f", key_block_shape={pattern.key_block_shape}"
        return f"{call}, {pattern.block_shape}{keys})"
    if isinstance(pattern, (Everything, Cells)):
        return "Every key" if isinstance(pattern, Everything) else "<prepared mask>"
    assert dataclasses.is_dataclass(pattern)
    arguments = (_format_argument(field, getattr(pattern, field.name)) for field in dataclasses.fields(pattern))
    return f"{type(pattern).__name__}({', '.join(filter(None, arguments))})"


def _format_argument(field: dataclasses.Field[Any], value: Any) -> str | None:
    if isinstance(value, Tensor):
        return field.name
    if isinstance(value, Pattern):
        return "None" if isinstance(value, Everything) else name_of(value)
    if callable(value):
        return getattr(value, "__name__", field.name)
    if field.default is dataclasses.MISSING:
        return repr(value)
    return None if value == field.default else f"{field.name}={value!r}"
