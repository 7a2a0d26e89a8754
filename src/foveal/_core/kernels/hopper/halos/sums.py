"""A program's sums of the logits' gradients, for a table.

A warp's upper line of queries meets the same entries in one line of keys as its lower line does in the next. Those two
share a *diagonal* of sums, which nearly halves their registers.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from .config import SUMMED_ROWS
from .lines import PRODUCT, Own, line_pairs
from .state import LINE, Program, Work

_SUMMED = gl.constexpr(SUMMED_ROWS)


@gluon.jit
def _upper_and_lower(pairs: gl.tensor) -> tuple:
    """Split a warp's pairs by its two lines of queries. Each thread has both, so nothing moves."""
    return gl.split(pairs.reshape([4, 2, 8, LINE]).permute((0, 2, 3, 1)))


@gluon.jit
def _own_sums(program: Program) -> gl.tensor:
    """Return the address of this program's `[entries of the table, rows]` sums."""
    return program.by_part[0] + gl.program_id(0).to(gl.int64) * program.score_mod.table_size * _SUMMED


@gluon.jit
def start_sums(program: Program, cfg: gl.constexpr) -> tuple:
    """Return zeros for the sums in registers, and clear those in memory, as a row meets only some entries.

    Each batch-head's barriers order these stores before the later ones.
    """
    size, along = program.score_mod.table_size * _SUMMED, gl.arange(0, 512, gl.BlockedLayout([4], [32], [4], [0]))
    for start in range(0, size, 512):
        gl.store(_own_sums(program) + start + along, 0.0, start + along < size)
    sums = ()
    for _diagonal in gl.static_range(cfg.most_lines + 1):
        sums = sums + (_upper_and_lower(gl.zeros([64, LINE], gl.float32, PRODUCT))[0],)
    return sums


@gluon.jit
def add_to_sums(sums: gl.tuple, lines: gl.tuple) -> tuple:
    added, pending = (), sums[0]
    for at in gl.static_range(len(lines)):
        upper, lower = _upper_and_lower(lines[at])
        added, pending = added + (pending + lower,), sums[at + 1] + upper
    return added + (pending,)


@gluon.jit
def _store_diagonal(sums: gl.tensor, entries: gl.tensor, program: Program) -> None:
    rows = gl.arange(0, 64, gl.SliceLayout(1, PRODUCT))[:, None].broadcast_to([64, LINE])
    rows = _upper_and_lower(rows // 16 * 8 + rows % 8)[0]
    counts = (entries >= 0) & (entries < program.score_mod.table_size)
    gl.store(_own_sums(program) + (entries * _SUMMED + rows), sums, counts)


@gluon.jit
def store_sums(sums: gl.tuple, program: Program, work: Work, own: Own, cfg: gl.constexpr) -> None:
    """Store each diagonal's sums at their table entries.

    A hidden pair gets the entry -1, as its own may be that of a pair that is seen.
    """
    upper = -1
    for at in gl.static_range(cfg.most_lines):
        pairs = line_pairs(program, work, own.first + at, cfg)
        entries = pairs.key_place + program.score_mod.table_size // 2 - pairs.query_place
        halves = _upper_and_lower(gl.where(own.shifts[at] != float("-inf"), entries, -1))
        _store_diagonal(sums[at], gl.maximum(halves[1], upper), program)
        upper = halves[0]
    _store_diagonal(sums[cfg.most_lines], upper, program)
