"""Products over a head dim that is no power of two.

Gluon's shapes are powers of two, so such a dim is cut into two *pieces*, such as 64 and 32 for 96. A config gives their
widths. Buffers keep the padded width, and products take slices of them. A sum with a channel axis is a tuple of pieces.
Where that padding would leave too little room, a box lies in *chunks*: buffers of 64 channels, one for each piece.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import warpgroup_mma

from .masks import product_layout


@gluon.jit
def zero_piece(PIECES: gl.constexpr, WHICH: gl.constexpr) -> gl.tensor:
    WIDTH: gl.constexpr = PIECES[WHICH]
    return gl.zeros([64, WIDTH], gl.float32, product_layout(WIDTH))


@gluon.jit
def channels_of(matrix: gl.shared_memory_descriptor, FIRST: gl.constexpr, COUNT: gl.constexpr) -> gl.base_value:
    """Return some channels of a `[tokens, width]` buffer."""
    return matrix if matrix.shape[1] == COUNT else matrix.slice(FIRST, COUNT, 1)


@gluon.jit
def piece_of(matrix: gl.shared_memory_descriptor, PIECES: gl.constexpr, WHICH: gl.constexpr) -> gl.base_value:
    FIRST: gl.constexpr = WHICH * PIECES[0]
    COUNT: gl.constexpr = PIECES[WHICH]
    return channels_of(matrix, FIRST, COUNT)


@gluon.jit
def pieces_of(matrix: gl.shared_memory_descriptor, PIECES: gl.constexpr) -> tuple:
    pieces: gl.tuple = ()
    for which in gl.static_range(len(PIECES)):
        pieces = pieces + (piece_of(matrix, PIECES, which),)
    return pieces


@gluon.jit
def zero_sums(PIECES: gl.constexpr) -> tuple:
    sums: gl.tuple = ()
    for which in gl.static_range(len(PIECES)):
        sums = sums + (zero_piece(PIECES, which),)
    return sums


@gluon.jit
def start_over_channels(rows: gl.tuple, columns: gl.tuple, sums: gl.tensor, ADDS: gl.constexpr) -> gl.base_value:
    """Start `rows @ columns.T`, added to `sums` if `ADDS`. It leaves one product in flight for each piece."""
    for which in gl.static_range(len(rows)):
        transposed = columns[which].permute((1, 0))
        sums = warpgroup_mma(rows[which], transposed, sums, use_acc=ADDS or which > 0, is_async=True)
    return sums


@gluon.jit
def start_over_tokens(
    weights: gl.tensor, columns: gl.shared_memory_descriptor, sums: gl.tuple, PIECES: gl.constexpr
) -> tuple:
    """Start `sums += weights @ columns`, with one product for each piece. `weights` must outlast them."""
    started: gl.tuple = ()
    for which in gl.static_range(len(PIECES)):
        operand = gl.convert_layout(
            weights, gl.DotOperandLayout(0, product_layout(PIECES[which]), 2), assert_trivial=True
        )
        started = started + (warpgroup_mma(operand, piece_of(columns, PIECES, which), sums[which], is_async=True),)
    return started


@gluon.jit
def per_row(values: gl.tensor, like: gl.tensor) -> gl.tensor:
    """Broadcast a number per row to the shape of `like`.

    It must move nothing between threads: a barrier in a warp's own branch would hang.
    """
    rows = gl.convert_layout(values, gl.SliceLayout(1, like.type.layout), assert_trivial=True)
    return rows[:, None].broadcast_to(like.shape)


@gluon.jit
def scaled(sums: gl.tuple, factors: gl.tensor) -> tuple:
    """Multiply every piece by a number, or by one for each row."""
    result: gl.tuple = ()
    for which in gl.static_range(len(sums)):
        result = result + (sums[which] * (per_row(factors, sums[which]) if len(factors.shape) > 0 else factors),)
    return result
