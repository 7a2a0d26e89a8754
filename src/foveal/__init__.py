"""Fused attention for PyTorch over sequences, images and video, whose cost follows the pairs a pattern keeps.

The names in `__all__` are the public API. Every other submodule is private.
"""

from torch.serialization import add_safe_globals as _add_safe_globals

from . import (
    _flops,  # noqa: F401
    compat,
    distributed,
    integrations,
    nn,
    sparse,
    tile,
)
from ._core.ops.attention import attention
from ._core.ops.explain import explain
from ._core.ops.flex import flex_attention
from ._core.ops.merge import merge
from ._core.ops.prepare import prepare
from ._core.ops.sdpa import scaled_dot_product_attention
from ._core.ops.unfused import neighborhood_apply, neighborhood_scores
from ._core.patterns import (
    Adaptive,
    Alibi,
    Blocks,
    Causal,
    Lengths,
    Mask,
    Neighborhood,
    OnGrid,
    Packed,
    Partition,
    Pattern,
    Predicate,
    Prefix,
    RelativeBias,
    Window,
)
from ._core.patterns.base import Everything as _Everything
from ._core.patterns.cells import Cells as _Cells
from ._core.patterns.joins import Intersection as _Intersection
from ._core.patterns.joins import Union as _Union
from ._core.patterns.prepared import Prepared as _Prepared
from ._errors import UnsupportedError
from ._morphology.attention import morphological_attention
from ._plotting import plot

__version__ = "0.1.0"
__all__ = [
    "Adaptive",
    "Alibi",
    "Blocks",
    "Causal",
    "Lengths",
    "Mask",
    "Neighborhood",
    "OnGrid",
    "Packed",
    "Partition",
    "Pattern",
    "Predicate",
    "Prefix",
    "RelativeBias",
    "UnsupportedError",
    "Window",
    "attention",
    "compat",
    "distributed",
    "explain",
    "flex_attention",
    "integrations",
    "merge",
    "morphological_attention",
    "neighborhood_apply",
    "neighborhood_scores",
    "nn",
    "plot",
    "prepare",
    "scaled_dot_product_attention",
    "sparse",
    "tile",
]

# Pickles name a class by its module, and must not depend on the private ones.
_DATA: list[type] = [
    Adaptive,
    Alibi,
    Blocks,
    Causal,
    Lengths,
    Mask,
    Neighborhood,
    OnGrid,
    Packed,
    Partition,
    Prefix,
    RelativeBias,
    Window,
]
_UNNAMED: list[type] = [_Cells, _Everything, _Intersection, _Prepared, _Union]
for _class in _UNNAMED:
    _class.__qualname__ = f"_{_class.__name__}"
for _class in *_DATA, *_UNNAMED, Pattern, Predicate, UnsupportedError:
    _class.__module__ = __name__
_add_safe_globals([*_DATA, *_UNNAMED])
