"""Operations on block-sparse matrices in Triton."""

from .indexing import gather, scatter_sum
from .moves import move, pool, take
from .product import product
from .rows import row_max, row_sum, softmax, softmax_backward

__all__ = [
    "gather",
    "move",
    "pool",
    "product",
    "row_max",
    "row_sum",
    "scatter_sum",
    "softmax",
    "softmax_backward",
    "take",
]
