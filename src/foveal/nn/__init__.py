"""Modules. The names in `__all__` are public."""

from ._attention import Attention
from ._morphological import MorphologicalAttention

__all__ = ["Attention", "MorphologicalAttention"]

# Pickles name a class by its module, and must not depend on the private one.
Attention.__module__ = MorphologicalAttention.__module__ = __name__
