"""Patterns, which say which keys each query sees, and biases by position. Private: import them from `foveal`."""

from .adaptive import Adaptive
from .base import Call, Everything, Pattern
from .biases import Alibi, Bias, RelativeBias
from .blocks import Blocks, Mask
from .encoding import decode, encode
from .neighborhood import Neighborhood
from .on_grid import OnGrid
from .partition import Partition
from .predicate import Predicate
from .sequence import Causal, Prefix, Window
from .varlen import Lengths, Packed

__all__ = [
    "Adaptive",
    "Alibi",
    "Bias",
    "Blocks",
    "Call",
    "Causal",
    "Everything",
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
    "Window",
    "decode",
    "encode",
]
