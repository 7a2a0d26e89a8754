"""Fused attention for PyTorch over sequences, images and video, whose cost follows the pairs a pattern keeps.

The names in `__all__` are the public API. Every submodule is private.
"""

from ._errors import UnsupportedError
from .ops.attention import attention
from .ops.explain import explain
from .patterns import Causal, Neighborhood, Pattern, Window

__version__ = "0.1.0"
__all__ = ["Causal", "Neighborhood", "Pattern", "UnsupportedError", "Window", "attention", "explain"]
