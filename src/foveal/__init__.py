"""Fused attention for PyTorch over sequences, images and video, whose cost follows the pairs a pattern keeps.

The names in `__all__` are the public API. Every submodule but `nn` is private.
"""

from torch.serialization import add_safe_globals as _add_safe_globals

from . import nn
from ._errors import UnsupportedError
from .ops.attention import attention
from .ops.explain import explain
from .ops.halves import neighborhood_apply, neighborhood_scores
from .ops.merge import merge
from .patterns import Alibi, Causal, Neighborhood, Pattern, RelativeBias, Window
from .plotting import plot

__version__ = "0.1.0"
__all__ = [
    "Alibi",
    "Causal",
    "Neighborhood",
    "Pattern",
    "RelativeBias",
    "UnsupportedError",
    "Window",
    "attention",
    "explain",
    "merge",
    "neighborhood_apply",
    "neighborhood_scores",
    "nn",
    "plot",
]

# Pickles name a class by its module, and must not depend on the private ones.
for _class in Alibi, Causal, Neighborhood, Pattern, RelativeBias, UnsupportedError, Window:
    _class.__module__ = __name__
_add_safe_globals([Alibi, Causal, Neighborhood, RelativeBias, Window])
