"""The backward kernel. It runs with keys and then queries as rows, and writes only its rows' gradients."""

import triton
import triton.language as tl

from ..common.bwd_preprocess import Statistics
from ..common.device_tables import BlockSchedule
from ..common.scores import boosted, kept
from ..common.softmax import Scale
from .boxes import VALUE, Box, Frame, store_rows
from .mainloop import Gather, after_loads, mainloop
from .pairs import (
    Recomputed,
    Rows,
    add_qk_gradient,
    hoist_shift,
    hold_rows,
    no_qk_gradient,
    probabilities,
    read_columns,
    recompute_from,
    store_qk_gradient,
)
from .products import over_tokens


@triton.jit
def _zero(cfg: tl.constexpr) -> tuple:
    return no_qk_gradient(cfg), tl.zeros([cfg.rows, cfg.value_width], tl.float32)


@triton.jit
def _add(state: tl.tuple, rows: Rows, pairs: Recomputed, frame: Frame, cfg: tl.constexpr) -> tuple:
    qk_grad, dov_grad = state
    if cfg.gives_value:
        weights = probabilities(pairs, cfg)
        if cfg.dropout:
            weights = tl.where(kept(frame.score_mod, pairs.pairs), weights, 0.0)
        grads = pairs.columns.dov_inputs
        dov_grad = over_tokens(weights.to(grads.dtype), grads, dov_grad, cfg)
    if cfg.gives_qk:
        qk_grad = add_qk_gradient(qk_grad, rows, pairs, frame, cfg)[0]
    return qk_grad, dov_grad


@triton.jit
def _step(state: tl.tuple, fixed: tl.tuple, frame: Frame, box: Box, cfg: tl.constexpr, KIND: tl.constexpr) -> tuple:
    columns = read_columns(fixed[0], frame, box, cfg, KIND)
    if not cfg.loads_first or after_loads():
        state = _add(state, fixed[1], recompute_from(columns, fixed, frame, box, cfg, KIND), frame, cfg)
    return state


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
    if cfg.gives_value:
        store_rows(boosted(state[1], frame.score_mod, cfg), operands[0][3], frame, batch, head, cfg, VALUE)
    if cfg.gives_qk:
        store_qk_gradient(state[0], operands, rows, frame, batch, head, cfg)


@triton.jit
def backward_kernel(
    rows: tl.tuple,
    columns: tl.tuple,
    stats: Statistics,
    group: tl.tensor,
    schedule: BlockSchedule,
    gather: Gather,
    score_mod: tl.tuple,
    scale: Scale,
    cfg: tl.constexpr,
) -> None:
    """Compute the rows' gradients.

    `rows` are a Q/K input and a dO/V input, and then their gradients. Queries have no gradient for dO.
    """
    mainloop(
        hoist_shift,
        _zero,
        hold_rows,
        _step,
        _finish,
        (rows, columns, stats),
        group,
        schedule,
        gather,
        score_mod,
        scale,
        cfg,
    )
