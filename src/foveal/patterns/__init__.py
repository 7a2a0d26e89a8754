"""Which pairs count, and biases by position. Private: import them from `foveal`."""

from .base import Everything, Pattern, decode, encode
from .biases import Alibi, Bias, RelativeBias
from .neighborhood import Neighborhood
from .sequence import Causal, Window

__all__ = [
    "Alibi",
    "Bias",
    "Causal",
    "Everything",
    "Neighborhood",
    "Pattern",
    "RelativeBias",
    "Window",
    "decode",
    "encode",
]
