"""The gradients of biases, sinks and captured tensors, from backward's statistics. `hopper` uses them too."""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch

from ...._runtime import Buffer, Kernel
from ...._runtime.tables import make_tables
from ...patterns.geometry import RANK
from ...patterns.rules import Neighbors
from ...planning import scoring as roles
from ...planning.cuts import ragged
from ...planning.device_plan import envelope
from ...planning.plan import Run, Tile, Tiling, make_plans
from ...planning.problem import Problem
from ..common.bwd_preprocess import Statistics, sink_gradient
from ..common.extras import extra_tensors
from ..common.function_source import partials_source
from ..common.functions import compiled
from ..common.operands import Bits, per_row
from ..common.score_mod import Bias, ScoreMod, pair_strides, pair_unit, scale_of, setting_of, table_shape
from ..contract import Inputs, NeedsGrad, Outputs
from .bias_kernels import block_gradients_kernel, box_sums_kernel, row_sums_kernel, table_kernel
from .captured_kernel import FLOATS, INTEGERS, PEAKS, Sums, captured_kernel
from .config import INTERPRETER, Config, Pass, cut_for
from .delta_kernel import delta_kernel
from .launches import Launches, prepare
from .slopes_kernel import slopes_kernel

_row_sums, _box_sums, _table = Kernel(row_sums_kernel), Kernel(box_sums_kernel), Kernel(table_kernel)
_block_gradients, _slopes = Kernel(block_gradients_kernel), Kernel(slopes_kernel)
_captured, _deltas = Kernel(captured_kernel), Kernel(delta_kernel)
_MOST_COPIES, _MOST_COPIED = 256, 1 << 20  # Of a captured tensor's gradient, and the elements of all of them.
_WARPS = 32  # Per multiprocessor, among which a table's work is divided. More would add sums and gain no speed.


@dataclass(frozen=True)
class _TableConfig:
    rows: int
    columns: int
    aligned: bool = True

    @property
    def jobs(self) -> int:
        return 2048 // self.rows

    @property
    def options(self) -> dict[str, int]:
        return {"num_warps": 4}


class Backward(NamedTuple):
    """What a backward pass has worked out before it comes to the terms."""

    problem: Problem
    inputs: Inputs
    outputs: Outputs
    grad: Buffer
    stats: Statistics
    score_mod: ScoreMod | tuple[()]

    def prepare(self, which: Pass, *written: Buffer) -> Launches:
        query_side, key_side = (self.inputs.query, self.grad, *written), self.inputs[1:3]
        rows, columns = (key_side, query_side) if which == "key sums" else (query_side, key_side)
        unit = pair_unit(self.problem, self.inputs.terms)
        extras = extra_tensors(self.problem, self.inputs.terms) if which == "slopes" else ()
        return prepare(self.problem, which, rows, columns, extras, unit_of_pairs=unit, selection=self.inputs.selection)


def table_gives_queries(problem: Problem, needs_grad: NeedsGrad) -> bool:
    """Whether the pass for a table's gradient can give the query's as well."""
    scoring = problem.scoring
    if len(scoring.biases) != 1 or scoring.extras or needs_grad.wide_query:
        return False
    return needs_grad.query and needs_grad.terms[scoring.biases[0]] and cut_for(problem, "table").lone


def term_gradients(call: Backward, needs_grad: NeedsGrad, query_grad: Buffer | None = None) -> list[Buffer | None]:
    """Return a gradient for each term, but none for extra tokens.

    It also fills in `query_grad`, which needs `table_gives_queries`.
    """
    problem, inputs, scoring = call.problem, call.inputs, call.problem.scoring
    grads: list[Buffer | None] = [None] * len(inputs.terms)
    for number, place in enumerate(scoring.biases):
        role, bias = scoring.terms[place].role, inputs.terms[place]
        if not needs_grad.terms[place]:
            continue
        if role == roles.TABLE:
            grads[place] = _of_table(call, bias, query_grad)
        elif role == roles.BLOCKS:
            grads[place] = _of_blocks(call, bias, number)
        elif role != roles.TENSOR:
            grads[place] = _along_rows(call, "slopes", number).apply(_sum_rows_to, bias.shape)
        elif bias.shape[3] == 1:
            grads[place] = _along_rows(call, "query sums")[..., None].apply(torch.Tensor.sum_to_size, bias.shape)
        elif bias.shape[2] == 1:
            grads[place] = _along_rows(call, "key sums")[:, :, None].apply(torch.Tensor.sum_to_size, bias.shape)
        else:
            grads[place] = _of_tensor(call, bias, number)
    for place, grad in _of_captured(call, needs_grad).items():
        grads[place] = grad
    sink = scoring.places.get(roles.SINK)
    if sink is not None and needs_grad.terms[sink]:
        assert call.outputs.row_stats is not None
        grads[sink] = sink_gradient(call.stats, problem, inputs.terms[sink], call.outputs.row_stats)
    return grads


def _of_captured(call: Backward, needs_grad: NeedsGrad) -> dict[int, Buffer]:
    """Return the gradients of the captured tensors that need and have one, by their index among the terms."""
    problem, terms, places = call.problem, call.inputs.terms, call.problem.scoring.captured
    wanted = [number for number, at in enumerate(places) if needs_grad.terms[at] and terms[at].numel()]
    wanted = [number for number in wanted if problem.scoring.program.partials_by(number)]
    if not wanted:
        return {}
    targets = tuple(at for at, number in enumerate(wanted) for _ in problem.scoring.program.partials_by(number))
    source = problem.decide(lambda each: partials_source(each.scoring.program, setting_of(each), wanted))
    if problem.is_half:  # Like the slopes' pass, it needs the extra tokens too.
        call.prepare("slopes").add(_deltas, (call.stats, problem.group), call.score_mod)
    launches = call.prepare("captured").variant(partials=compiled(source), targets=targets)
    is_deterministic = launches.planner.is_deterministic
    bits = 62 - (problem.batch * problem.heads * problem.pairs * len(targets)).bit_length()
    sums = tuple(_empty_sums(terms[places[number]], is_deterministic, bits) for number in wanted)
    for summing in (PEAKS, INTEGERS) if is_deterministic else (FLOATS,):
        launches.variant(summing=summing.value).add(_captured, (call.stats, problem.group, sums), call.score_mod)
    grads = {}
    for number, each in zip(wanted, sums, strict=True):
        if is_deterministic:
            total = launches.planner.compute_new((each.size.value,), torch.float32, _from_integers, *each[:2], bits)
        else:
            total = each.totals if each.copies == 1 else each.totals.apply(torch.sum, 0)
        grads[places[number]] = total.view(terms[places[number]].shape)
    return grads


def _empty_sums(tensor: Buffer, is_deterministic: bool, bits: int) -> Sums:
    shape = max(min(_MOST_COPIED // tensor.numel(), _MOST_COPIES), 1), tensor.numel()
    totals = tensor.new_full(shape, 0, torch.int64 if is_deterministic else torch.float32)
    peaks = tensor.new_full(shape, 0, torch.int32) if is_deterministic else totals
    return Sums(totals, peaks, Bits(shape[1]), shape[0], bits)


def _from_integers(totals: torch.Tensor, peaks: torch.Tensor, bits: int) -> torch.Tensor:
    exponents = peaks >> 23
    values = totals * torch.exp2((exponents - 126 - bits).double())
    return values.masked_fill_(exponents == 255, torch.nan).sum(0).float()


def _sum_rows_to(sums: torch.Tensor, shape: tuple[int, ...]) -> torch.Tensor:
    return sums.sum(-1).sum_to_size(shape)


def _along_rows(call: Backward, which: Pass, slopes: int = -1) -> Buffer:
    """Sum along each row, to `[batch, heads, rows]`, which is no larger than the statistics."""
    problem, launches = call.problem, call.prepare(which)
    tokens = launches.tiling.geometry.row_shape
    sums = call.stats.data.new_empty((problem.batch, problem.heads, *tokens))
    arguments = call.stats, problem.group, per_row(sums.permute(0, 2, 3, 4, 1), tokens)
    kernel = _slopes if which == "slopes" else _row_sums
    launches.variant(bias=slopes).add(kernel, arguments, call.score_mod)
    return sums.flatten(2)


def _of_blocks(call: Backward, blocks: Buffer, number: int) -> Buffer:
    problem, launches = call.problem, call.prepare("query sums")
    batch, heads = problem.scoring.terms[problem.scoring.places[roles.BLOCK_SLOTS]].shape[:2]
    copies = blocks.new_full((problem.batch // batch, problem.heads // heads, blocks.numel(), 1), 0)
    arguments = call.stats, problem.group, Bias(copies, pair_strides(copies), 0)
    launches.variant(bias=number).add(_block_gradients, arguments, call.score_mod)
    return (copies if copies.numel() == blocks.numel() else copies.apply(torch.sum, (0, 1))).view(blocks.shape)


def _jobs(tiling: Tiling, within: tuple[Neighbors, ...] | None, most_visits: int) -> list[np.ndarray]:
    """Return jobs and visits, for each part. A job's visits have their columns equally far from their rows.

    Under a rule they cover its envelope, which lies `within` these spans.
    """
    tables = []
    plans = [(plan.tiles, plan.runs) for plan in make_plans(tiling)] if within is None else [envelope(tiling, within)]
    for tiles, runs in plans:
        tile, place = ragged(tiles[:, Tile.RUNS])
        run = tiles[tile, Tile.FIRST_RUN] + place
        apart = runs[run, Run.ORIGIN : Run.ORIGIN + RANK] - tiles[tile, Tile.ORIGIN : Tile.ORIGIN + RANK]
        order = starts = np.arange(len(run))
        if most_visits > 1:
            order = np.lexsort(apart.T)
            changes = np.flatnonzero(np.diff(apart[order], axis=0).any(1))
            starts = (ragged(np.diff([0, *changes + 1, len(run)]))[1] % most_visits == 0).nonzero()[0]
        jobs = np.column_stack([starts, np.diff(starts, append=len(run)), apart[order[starts]]])
        # In the order of their first visits, so that jobs which run together read the same tokens.
        tables += [jobs[order[starts].argsort()], np.column_stack([tile, run])[order]]
    return tables


def _job_tables(problem: Problem, launches: Launches, most_visits: int) -> list[Buffer]:
    within = None if problem.rule is None else problem.rule.neighbors
    return launches.planner.read(make_tables(_jobs, launches.tiling, within, most_visits))


def _of_tensor(call: Backward, bias: Buffer, number: int) -> Buffer:
    """Return a tensor bias's gradient, written once and in the bias's dtype."""
    problem, launches = call.problem, call.prepare("tensor")
    overlaps = problem.geometry.wraps  # A tile's boxes from both ends of an axis may share keys.
    is_covered = problem.pairs == problem.queries * problem.keys and not (problem.rule and problem.rule.neighbors)
    grad = bias.new_empty(bias.shape) if is_covered and not overlaps else bias.new_full(bias.shape, 0)
    batch, heads = bias.shape[:2]
    batch_heads, step = (problem.batch // batch) * (problem.heads // heads), heads if batch == 1 else 1
    config, planner = launches.variant(bias=number).config, launches.planner
    tables, sums = _job_tables(problem, launches, 1), (Bias(grad, pair_strides(grad), 0), int(overlaps))
    for schedule, jobs, visits in zip(launches.schedules, tables[::2], tables[1::2], strict=True):
        arguments = call.stats, problem.group, (jobs, visits, len(jobs)), sums
        rest = schedule, launches.gather(batch_heads, step), call.score_mod, scale_of(problem)
        planner.launch(_box_sums, len(jobs) * batch * heads, config, *launches.operands, *arguments, *rest)
    return grad


def _table_job(problem: Problem, config: Config) -> tuple[int, int]:
    """Return the most batch-heads and visits that one job takes."""
    programs = (problem.hardware or INTERPRETER).multiprocessors * _WARPS // config.warps
    pairs = problem.pairs if problem.rule is None else problem.queries * math.prod(problem.neighborhood[0])
    boxes = problem.batch * problem.heads * pairs * 2 // (config.rows * config.columns)
    per_program = 1 << (boxes // programs).bit_length()
    batch_heads = min(per_program, problem.batch)
    return batch_heads, per_program // batch_heads


def _of_table(call: Backward, table: Buffer, query_grad: Buffer | None) -> Buffer:
    problem = call.problem
    launches = call.prepare("table") if query_grad is None else call.prepare("table and queries", query_grad)
    config, planner, heads = launches.config, launches.planner, problem.heads
    batch_heads, most_visits = _table_job(problem, config)
    chunks, gather = math.ceil(problem.batch / batch_heads), launches.gather(batch_heads, heads)
    tables = _job_tables(problem, launches, most_visits)
    grad, shape = table.new_empty(table.shape), table_shape(problem)
    spacing = (1,) * RANK if problem.rule is None else problem.neighborhood[1]
    reducer = _TableConfig(config.rows, config.columns)
    for part, (schedule, jobs, visits) in enumerate(zip(launches.schedules, tables[::2], tables[1::2], strict=True)):
        sums = table.new_empty((chunks * len(jobs) * heads, config.rows, config.columns))
        arguments = call.stats, problem.group, (jobs, visits, len(jobs)), (sums,)
        rest = schedule, gather, call.score_mod, scale_of(problem)
        planner.launch(_box_sums, len(sums), config, *launches.operands, *arguments, *rest)
        counts = len(jobs), chunks, heads, part
        planner.launch(_table, grad.numel(), reducer, sums, grad, jobs, *counts, shape, spacing, gather)
    return grad
