"""Branches that each warp takes by itself.

Gluon makes a scalar from a tensor only through shared memory, for all warps. Here it passes through a named register.
Nothing in such a branch may need a barrier, which would hang.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl


@gluon.jit
def prepare_votes() -> None:
    """Once, at the start of a kernel."""
    gl.inline_asm_elementwise(".reg .pred ballot; mov.b32 $0, 0;", "=r", [], gl.int32, is_pure=False, pack=1)


@gluon.jit
def any_above(values: gl.tensor, limits: gl.tensor) -> gl.tensor:
    """Whether any of this warp's values is NaN or above its limit. A thread must hold two."""
    gl.static_assert(values.numel == 2 * 32 * gl.num_warps())
    gl.inline_asm_elementwise(
        "setp.gtu.f32 ballot, $2, $4; setp.gtu.or.f32 ballot, $3, $5, ballot; mov.b32 $0, 0; mov.b32 $1, 0;",
        "=r,=r,f,f,f,f",
        [values, limits],
        gl.int32,
        is_pure=False,
        pack=2,
    )
    VOTE: gl.constexpr = "vote.sync.any.pred ballot, ballot, -1; selp.b32 $0, 1, 0, ballot;"
    return gl.inline_asm_elementwise(VOTE, "=r", [], gl.int32, is_pure=False, pack=1) != 0
