"""Block-sparse tensors, whose time and memory follow the blocks that are present."""

from torch.serialization import add_safe_globals as _add_safe_globals

from ._builders import causal_layout, full_layout, layout_of, product_layout, reached_layout
from ._functions import attention, broadcast_add, broadcast_sub, causal_mask, linear, matmul
from ._layout import Layout
from ._tensor import BlockSparse

__all__ = [
    "BlockSparse",
    "Layout",
    "attention",
    "broadcast_add",
    "broadcast_sub",
    "causal_layout",
    "causal_mask",
    "full_layout",
    "layout_of",
    "linear",
    "matmul",
    "product_layout",
    "reached_layout",
]

# Pickles name a class by its module, and must not depend on the private ones.
BlockSparse.__module__ = Layout.__module__ = __name__
_add_safe_globals([BlockSparse, Layout])
