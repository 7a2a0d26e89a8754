"""The score mod as kernels take it: its compile-time choices, and one argument with its tensors and numbers."""

from __future__ import annotations

import contextlib
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from enum import IntFlag
from typing import Any, ClassVar, NamedTuple

import numpy as np
import torch

from ...._runtime import Buffer, memoize
from ...._runtime.expressions import gcd, where
from ...._runtime.kernel import may_be_misaligned
from ...._runtime.torch_compat import assert_async
from ...patterns.geometry import RANK, Band, Triple
from ...patterns.rules import Rule
from ...patterns.selection import Selection
from ...planning import scoring as roles
from ...planning.problem import PLAIN, Problem
from ...planning.scoring import Scoring, Term
from ...tracing.evaluation import OUT_OF_RANGE
from .. import dropout
from ..contract import Inputs
from ..realigning import original_numbers
from ..selection_input import SelectionInput
from .function_source import Setting, Source, score_source
from .functions import Compiled, FunctionInputs, compiled, function_inputs, has_ptx, types_of
from .operands import PairStrides, broadcast_strides
from .softmax import Scale, scale_argument

_LARGEST = torch.finfo(torch.float32).max
_AS_GIVEN = roles.TENSOR, roles.BLOCKS  # The biases that keep their dtype.
_PAIR_VECTOR = 8
_SHORTEST_TILE = 16


class Kind(IntFlag):
    """Of a bias. A tensor has a flag for each side that it varies along."""

    BY_QUERY = 1
    BY_KEY = 2
    TABLE = 4
    SLOPES = 8
    BLOCKS = 16


@dataclass(frozen=True, kw_only=True)
class ScoreModConfig:
    """What every attention config says of the score mod."""

    has_rule: bool = False
    """Whether the pattern is a rule, whose plan the device makes."""
    banded: bool = False
    """Whether there is no plan, and the kernel follows a band's formula."""
    boxes_on_grid: ClassVar[bool] = False
    """As `Tiling.on_grid`, for a band."""
    capped: bool = False
    biases: tuple[int, ...] = ()
    """A `Kind` each."""
    terms: str | None = None
    """Settles the type of the `ScoreMod`, whether the pass uses all of it or not. None if there is no stage."""
    sink: bool = False
    dropout: bool = False
    extras: bool = False
    """Whether extra tokens follow every tile's columns."""
    extra_rows: bool = False
    """Whether the rows are extra tokens instead."""
    extra_mask: bool = False
    ptx: bool = False
    """Whether kernels may use NVIDIA's assembly."""
    rough: bool = False
    """Whether a tanh as exact as half precision will do."""
    pair_unit: int = 0
    """As the function of that name gives it."""
    least_pair_unit: ClassVar[int]
    """From which a plain load of such a bias beats a scattered one."""
    function: Compiled | None = None
    """The user's `score_mod`, as `score_source` writes it."""
    function_has_slope: bool = False

    @property
    def has_function(self) -> bool:
        return self.function is not None

    @property
    def is_biased(self) -> bool:
        """Whether a bias or the function needs to know each pair's tokens."""
        return bool(self.biases) or self.has_function

    @property
    def may_fail(self) -> bool:
        """Whether forward must look out for a bad index or divisor in the function."""
        return self.function is not None and self.function.may_fail

    @property
    def has_slope(self) -> bool:
        """Whether a logit's derivative by its product differs from pair to pair."""
        return self.capped or self.function_has_slope

    @property
    def varlen(self) -> bool:
        """Whether the band is that of each sequence of `Packed` or `Lengths`."""
        return self.banded and self.has_rule

    @property
    def aligns_slopes(self) -> bool:
        """Whether the kernel finds the key that a query lines up with for Alibi, and reads no `Shifts`."""
        return self.varlen and set(self.biases) == {Kind.SLOPES}


class Shifts(NamedTuple):
    """Under a rule, each query's own."""

    data: Buffer
    strides: PairStrides


class Blocks(NamedTuple):
    """Of a compressed bias."""

    data: Buffer
    length: int
    bits: int
    """The logarithm of their size."""


class Bias(NamedTuple):
    data: Buffer
    """For a compressed bias, the table of its blocks' places."""
    strides: PairStrides
    shift: int | Shifts | Blocks
    """Of Alibi's queries, or with `aligns_slopes` whether they line up at the end. Or a compressed bias's blocks."""


class Original(NamedTuple):
    """Where realigned queries or keys lay before."""

    numbers: Buffer
    """`[batch, tokens]`. Within a box they count up from the first, as far as its sequence goes."""
    stride: int
    shape: Triple


@may_be_misaligned
class ScoreMod(NamedTuple):
    """What a call does not use is an empty tuple."""

    biases: tuple[Bias, ...]
    sink: Buffer | tuple[()]
    seed: Buffer | tuple[()]
    extra_mask: Buffer | tuple[()]
    query_steps: Triple
    key_steps: Triple
    """Between the numbers of neighbouring tokens."""
    table_steps: Triple
    table_size: int
    heads: int
    keys: int
    extras: int
    threshold: int
    boost: float
    squeeze: float
    """From a product to the argument of the softcap's tanh."""
    scale: float
    table_dilation: Triple | tuple[()]
    """Under a rule, whose plan has no residue classes."""
    function: FunctionInputs | tuple[()] = ()
    originals: tuple[Original, ...] = ()
    """Of the queries and of the keys, if they were realigned."""


def originals_of(rule: Rule, numbers: Sequence[Buffer]) -> tuple[Original, ...]:
    """Return the kernels' argument for a rule's `original_numbers`."""
    shapes = () if rule.original is None else (rule.original.query_shape, rule.original.key_shape)
    return tuple(Original(each, each.shape[1], shape) for each, shape in zip(numbers, shapes, strict=True))


def _original_rule(problem: Problem) -> Rule | None:
    """Return the rule whose token numbers biases and the function go by, if the problem was realigned from one."""
    return problem.rule.original if problem.rule is not None and problem.scoring.is_positional else None


def _numbered_tokens(problem: Problem) -> tuple[int, int]:
    """Return how many queries and keys biases and the function know of."""
    if (original := _original_rule(problem)) is None:
        return problem.queries, problem.keys
    return math.prod(original.query_shape), math.prod(original.key_shape)


def _original_numbers(selection: Selection, side: int) -> torch.Tensor:
    return original_numbers(selection)[side]


def _kind(term: Term) -> Kind:
    if term.role != roles.TENSOR:
        return {roles.TABLE: Kind.TABLE, roles.BLOCKS: Kind.BLOCKS}.get(term.role, Kind.SLOPES)
    *_, queries, keys = 1, 1, *term.shape
    return Kind(Kind.BY_QUERY * bool(queries != 1) | Kind.BY_KEY * bool(keys != 1))


def _carried(scoring: Scoring) -> list[str]:
    """Return the roles of the `ScoreMod`'s tensors, other than biases."""
    carried = (roles.SINK, roles.SEED, roles.EXTRA_MASK) if scoring.extras else (roles.SINK, roles.SEED)
    return [role for role in carried if role in scoring.places]


def _aligns_slopes(problem: Problem) -> bool:
    """Whether Alibi needs no `Shifts` under a rule. Another bias's gradient may need a pass with a plan, which does."""
    scoring = problem.scoring
    return problem.reach is not None and all(_kind(scoring.terms[at]) == Kind.SLOPES for at in scoring.biases)


def setting_of(problem: Problem) -> Setting:
    """Return what the source of a problem's function depends on. The sizes must be concrete."""
    shapes, ptx = (tuple(problem.scoring.terms[at].shape) for at in problem.scoring.captured), has_ptx(problem.hardware)
    return Setting(
        (problem.batch, problem.heads, *_numbered_tokens(problem)), tuple(shapes), ptx, ptx and problem.is_half
    )


@memoize
def _source(problem: Problem, rows_are_keys: bool) -> Source:
    return score_source(problem.scoring.program, setting_of(problem), not rows_are_keys)


def _compiled_function(problem: Problem, rows_are_keys: bool) -> Compiled:
    return compiled(problem.decide(lambda each: _source(each, rows_are_keys)))


@contextlib.contextmanager
def checking_function(problem: Problem, inputs: Inputs) -> Iterator[Inputs]:
    """Give forward's inputs, and afterwards assert that no visible pair had a bad index or divisor.

    An assertion inside an attention kernel would be a function call, around which ptxas serialises every wgmma.
    """
    if problem.scoring.function is None or not _compiled_function(problem, False).may_fail:
        yield inputs
        return
    is_valid = inputs.query.new_full((1,), 1, torch.int32)
    yield inputs._replace(terms=(*inputs.terms, is_valid))
    is_valid.planner.compute(assert_async, is_valid, f"score_mod {OUT_OF_RANGE}")


def score_mod_fields(problem: Problem, *, rows_are_keys: bool = False) -> dict[str, Any]:
    """Return the fields of `ScoreModConfig`."""
    scoring, extra_rows, ptx = problem.scoring, problem.geometry.is_split, has_ptx(problem.hardware)
    if scoring is PLAIN:
        return {"ptx": ptx, "has_rule": problem.rule is not None}
    biases = [] if extra_rows else [scoring.terms[place] for place in scoring.biases]
    extras = scoring.extras > 0 and not rows_are_keys
    types = [*(str(term.dtype) for term in biases if term.role in _AS_GIVEN), *_carried(scoring)]
    if problem.rule is not None and Kind.SLOPES in map(_kind, biases) and not _aligns_slopes(problem):
        types.append("shifts")
    if _original_rule(problem) is not None:
        types.append("originals")
    if scoring.function is not None:
        types.append(types_of(scoring.program, [scoring.terms[place] for place in scoring.captured]))
    has_function = scoring.function is not None and not extra_rows
    return {
        "function": _compiled_function(problem, rows_are_keys) if has_function else None,
        "function_has_slope": has_function and scoring.has_slope,
        "capped": scoring.softcap is not None,
        "biases": tuple(int(_kind(term)) for term in biases),
        "terms": " ".join(types),
        "sink": roles.SINK in scoring.places,
        "dropout": scoring.dropout > 0,
        "extras": extras,
        "extra_rows": extra_rows,
        "extra_mask": roles.EXTRA_MASK in scoring.places and (extras or extra_rows),
        "ptx": ptx,
        "has_rule": problem.rule is not None,
        "rough": ptx and problem.dtype != torch.float32,
    }


def scale_of(problem: Problem) -> Scale:
    return scale_argument(problem.logit_scale, problem.folds_scale)


def steps_of(shape: Triple) -> Triple:
    """Return row-major strides, with 0 on an axis of length 1."""
    return tuple(where(shape[a] > 1, math.prod(shape[a + 1 :]), 0) for a in range(RANK))


def table_shape(problem: Problem) -> Triple:
    has_table = any(term.role == roles.TABLE for term in problem.scoring.terms)
    return tuple(2 * size - 1 for size in problem.neighborhood[0]) if has_table else (1,) * RANK


def _numbers(problem: Problem) -> tuple[Any, ...]:
    scoring, geometry, table = problem.scoring, problem.geometry, table_shape(problem)
    return (
        steps_of(geometry.row_shape),
        steps_of(geometry.column_shape),
        steps_of(table),
        math.prod(table),
        problem.heads,
        problem.keys,
        scoring.extras,
        dropout.threshold(scoring.dropout),
        dropout.boost(scoring.dropout),
        min(max(problem.scale / (scoring.softcap or 1), -_LARGEST), _LARGEST),
        problem.scale,
        () if problem.rule is None else problem.neighborhood[1],
    )


def pair_strides(tensor: Buffer) -> PairStrides:
    """Return the strides of a tensor whose first axes are batch and head."""
    return PairStrides(*[*broadcast_strides(tensor.shape, tensor.strides), 0, 0][:4])


def starts_on_vectors(band: Band) -> bool:
    """Whether the first key of each of a band's boxes lies a multiple of 16 bytes into a row of half precision."""
    return bool(band.first + band.rows <= 0 or band.first % _PAIR_VECTOR == 0)


def _keys_unit(problem: Problem) -> int:
    geometry = problem.geometry
    if not geometry.is_sequence or geometry.dilation != (1,) * RANK or _original_rule(problem) is not None:
        return 0
    if problem.reach is not None and (problem.sequences.start_anywhere or problem.reach.left is not None):
        return 1
    if problem.reach is not None:
        return 1 if problem.keys % _PAIR_VECTOR else _PAIR_VECTOR
    if (band := problem.band) is not None:
        return _PAIR_VECTOR if starts_on_vectors(band) and problem.keys % _PAIR_VECTOR == 0 else 1
    starts = geometry.parts[0].axes[-1].bounds(np.arange(0, problem.queries, _SHORTEST_TILE))[0]
    return 1 if problem.keys % _PAIR_VECTOR or (starts % _PAIR_VECTOR).any() else _PAIR_VECTOR


def pair_unit(problem: Problem, terms: Sequence[Buffer]) -> int:
    """Return the alignment of the biases that have a number for every pair.

    It is 0 unless the keys of a tiled box lie side by side in all of them. Otherwise it is 8 if every row of every box
    starts on a multiple of 16 bytes, and 1 if not.
    """
    scoring = problem.scoring
    tensors = [terms[place] for place in scoring.biases if scoring.terms[place].role == roles.TENSOR]
    if not tensors:
        return 0
    full = [(tensor.is_aligned, pair_strides(tensor)) for tensor in tensors if 1 not in tensor.shape[2:]]
    if not full or any(strides.key != 1 for _, strides in full):
        return 0
    aligned = all(starts and gcd(*strides[:3]) % _PAIR_VECTOR == 0 for starts, strides in full)
    return _keys_unit(problem) if aligned else min(_keys_unit(problem), 1)


def score_mod_for(problem: Problem, terms: Sequence[Buffer], selection: SelectionInput | None) -> ScoreMod | tuple[()]:
    scoring = problem.scoring
    if scoring is PLAIN:
        return ()
    aligns_slopes, biases = _aligns_slopes(problem), []
    originals: tuple[Original, ...] = ()
    if selection is not None and (original := _original_rule(problem)) is not None:
        handle, shapes = selection.handle, ((problem.batch, problem.queries), (problem.batch, problem.keys))
        numbers = [handle.planner.compute_new(shapes[n], torch.int32, _original_numbers, handle, n) for n in range(2)]
        originals, selection = originals_of(selection.rule, numbers), replace(selection, rule=original)
    for place in scoring.biases:
        role, data = scoring.terms[place].role, terms[place]
        if role == roles.BLOCKS:
            slots, blocks = (
                terms[scoring.places[roles.BLOCK_SLOTS]],
                Blocks(data, len(data), data.shape[-1].bit_length() - 1),
            )
            biases.append(Bias(slots, pair_strides(slots), blocks))
            continue
        strides = PairStrides(0, data.numel() // len(data), 0, 0) if role == roles.TABLE else pair_strides(data)
        shift: int | Shifts = problem.keys - problem.queries if role == roles.END_SLOPES else 0
        if aligns_slopes:
            shift = int(role == roles.END_SLOPES)
        elif selection is not None and role in (roles.SLOPES, roles.END_SLOPES):
            shifts = selection.shifts(_numbered_tokens(problem)[0], role == roles.END_SLOPES)
            shift = Shifts(shifts, pair_strides(shifts[:, None]))
        biases.append(Bias(data, strides, shift))
    places, captured = scoring.places, [terms[place] for place in scoring.captured]
    function = function_inputs(scoring.program, captured, *terms[len(scoring.terms) :]) if captured else ()
    return ScoreMod(
        tuple(biases),
        terms[places[roles.SINK]] if roles.SINK in places else (),
        terms[places[roles.SEED]] if roles.SEED in places else (),
        terms[places[roles.EXTRA_MASK]].view(torch.uint8) if roles.EXTRA_MASK in places and scoring.extras else (),
        *_numbers(problem),
    )._replace(function=function, originals=originals)
