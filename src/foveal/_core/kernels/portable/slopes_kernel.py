"""Each query's share of the gradient of Alibi's slopes.

Distances would multiply a delta's rounding error by hundreds. But the gradients of a row's logits have a known sum. By
as much as they miss it the delta is off, and that is taken out again.
"""

import triton
import triton.language as tl

from ..common.bwd_preprocess import DS_SUM, Statistics
from ..common.device_tables import BlockSchedule
from ..common.operands import Operand
from ..common.scores import distances
from ..common.softmax import Scale
from .boxes import EXTRA, Box, Frame, store_per_row
from .mainloop import Gather, mainloop
from .pairs import hoist_shift, hold_rows, probabilities, recompute, result_gradients


@triton.jit
def _zero(cfg: tl.constexpr) -> tuple:
    return tl.zeros([cfg.rows], tl.float32), tl.zeros([cfg.rows], tl.float32), tl.zeros([cfg.rows], tl.float32)


@triton.jit
def _step(state: tl.tuple, fixed: tl.tuple, frame: Frame, box: Box, cfg: tl.constexpr, KIND: tl.constexpr) -> tuple:
    total, moment, mean_distance = state
    pairs = recompute(fixed, frame, box, cfg, KIND)
    grads = result_gradients(fixed[1], pairs, frame, cfg)
    if KIND != EXTRA:
        apart = distances(frame.score_mod.biases[cfg.bias], pairs.pairs, cfg)
        if len(pairs.slope) > 0:
            apart = tl.where(pairs.weights == 0.0, 0.0, apart * pairs.slope[0])
        moment += tl.sum(grads * apart, 1)
        mean_distance += tl.sum(probabilities(pairs, cfg) * apart, 1)
    return total + tl.sum(grads, 1), moment, mean_distance


@triton.jit
def _finish(
    state: tl.tuple,
    operands: tl.tuple,
    rows: tl.tuple,
    frame: Frame,
    batch: tl.tensor,
    head: tl.tensor,
    cfg: tl.constexpr,
) -> None:
    total, moment, mean_distance = state
    if not cfg.refined:
        moment -= (total - rows.numbers[DS_SUM]) * mean_distance
    store_per_row(moment * -1.0, operands[3], frame, batch, head)


@triton.jit
def slopes_kernel(
    rows: tl.tuple,
    columns: tl.tuple,
    stats: Statistics,
    group: tl.tensor,
    sums: Operand,
    schedule: BlockSchedule,
    gather: Gather,
    score_mod: tl.tuple,
    scale: Scale,
    cfg: tl.constexpr,
) -> None:
    operands = (rows, columns, stats, sums)
    mainloop(hoist_shift, _zero, hold_rows, _step, _finish, operands, group, schedule, gather, score_mod, scale, cfg)
