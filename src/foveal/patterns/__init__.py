"""Which pairs count. Private: import patterns from `foveal`."""

from .base import Everything, Pattern, decode, encode
from .neighborhood import Neighborhood
from .sequence import Causal, Window

__all__ = ["Causal", "Everything", "Neighborhood", "Pattern", "Window", "decode", "encode"]
