"""Operations on block-sparse matrices through PyTorch's calls, on any device and in any dtype."""

from .indexing import gather, scatter_sum, winners
from .moves import move, pool, take
from .product import product
from .rows import outer, row_max, row_sum, softmax, softmax_backward

__all__ = [
    "gather",
    "move",
    "outer",
    "pool",
    "product",
    "row_max",
    "row_sum",
    "scatter_sum",
    "softmax",
    "softmax_backward",
    "take",
    "winners",
]
