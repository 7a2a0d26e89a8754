"""The operators' formulas for `torch.utils.flop_counter`.

As in PyTorch's own, only matrix products count, a multiply-add is two operations, and attention's backward is five
products: the scores again and the four gradients. With tangents forward has six, and a Hessian-vector product has ten.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Sequence
from types import ModuleType
from typing import Any

import torch
from torch import Tensor

from ._core.ops import derivative_operators, operators, unfused_operators
from ._core.ops.imports import once_imported
from ._core.ops.pages import without_pages
from ._core.patterns import decode
from ._core.patterns.counting import most_pairs
from ._core.planning.scoring import EXTRA_KEY
from ._morphology import dilation
from ._runtime import torch_compat
from .sparse import _operators as sparse_operators
from .sparse._index import Matrix


def _count_pairs(
    rows: Tensor, keys: Sequence[int], kind: str, numbers: Sequence[int], tensors: Sequence[Tensor] = ()
) -> int:
    """Count the pairs of all batch entries and heads. `rows` is `[batch, *query tokens, heads, any]`."""
    queries = rows.shape[1:-2]
    # A compiler asks too. Its symbols count as their examples, which must not become guards.
    known = [
        tuple(n.node.hint if isinstance(n, torch.SymInt) else n for n in each) for each in (numbers, queries, keys)
    ]
    if any(None in each for each in known):
        return math.prod(rows.shape[:-1]) * math.prod(keys)
    return rows.shape[0] * rows.shape[-2] * most_pairs(decode(kind, known[0], tensors), known[1], known[2])


def _count_attention(by_dim: int, by_value_dim: int, call: dict[str, Any]) -> int:
    """Count attention or dilation, given its number of products over the head dim and over the value dim."""
    query, value = call["query"], call["value"]
    pairs = _count_pairs(query, value.shape[1:-2], call["kind"], call["numbers"], call["tensors"])
    terms = dict(zip(call.get("roles", "").split(), call.get("terms", ()), strict=True))
    if EXTRA_KEY in terms:
        pairs += math.prod(query.shape[:-1]) * terms[EXTRA_KEY].shape[1]
    return 2 * pairs * (by_dim * query.shape[-1] + by_value_dim * value.shape[-1])


def _count_paged(call: dict[str, Any]) -> int:
    pattern = decode(call["kind"], call["numbers"], call["tensors"])
    return _FORWARD(call | {"value": without_pages(call["value"], pattern, call["page_table"])})


def _count_unfused(rows: str, vectors: str, call: dict[str, Any]) -> int:
    """Count one unfused product, given the names of an argument with a row per query and of one with the head dim."""
    return 2 * _count_pairs(call[rows], call[rows].shape[1:-2], call["kind"], call["numbers"]) * call[vectors].shape[-1]


def _count_sparse_product(call: dict[str, Any]) -> int:
    """Count the products that meet a block of the sparsest matrix, which is exact if the other two are dense."""
    left, right = Matrix.of(call["left"], call["left_index"]), Matrix.of(call["right"], call["right_index"])
    (left_batch, rows, inner), (right_batch, _, columns) = left.shape, right.shape
    counts = []
    for index, batch, across in (
        (call["left_index"], left_batch, columns),
        (call["right_index"], right_batch, rows),
        (call["index"], call["batch"], inner),
    ):
        if index:
            repeats = functools.reduce(torch.sym_max, (left_batch, right_batch, call["batch"]))
            counts.append(index[2].shape[0] * (repeats // torch.sym_max(batch, 1)) * across)
    return 2 * call["block"] ** 2 * functools.reduce(torch.sym_min, counts)


_FORWARD, _BACKWARD = functools.partial(_count_attention, 1, 1), functools.partial(_count_attention, 3, 2)
_FORMULAS: dict[Any, Callable[[dict[str, Any]], int]] = {
    operators.attention_forward: _FORWARD,
    operators.attention_with_max: _FORWARD,
    operators.attention_8bit: _FORWARD,
    operators.paged_attention: _count_paged,
    operators.attention_gradients: _BACKWARD,
    derivative_operators.attention_with_tangents: functools.partial(_count_attention, 3, 3),
    derivative_operators.attention_hessian: functools.partial(_count_attention, 7, 3),
    dilation.dilation: _FORWARD,
    dilation.dilation_backward: _BACKWARD,
    unfused_operators.neighborhood_scores: functools.partial(_count_unfused, "query", "query"),
    unfused_operators.neighborhood_apply: functools.partial(_count_unfused, "weights", "value"),
    unfused_operators.neighborhood_spread: functools.partial(_count_unfused, "weights", "query"),
    sparse_operators.OPERATORS[sparse_operators.sparse_product]: _count_sparse_product,
}


def _call_with_names(operator: Any, formula: Callable[[dict[str, Any]], int], *arguments: Any, **_results: Any) -> int:
    names = [each.name for each in torch_compat.schema_arguments(operator)]
    return formula(dict(zip(names, arguments, strict=False)))


def _register(flop_counter: ModuleType) -> None:
    for operator, formula in _FORMULAS.items():
        register = flop_counter.register_flop_formula(operator.overloadpacket, get_raw=True)
        register(functools.partial(_call_with_names, operator, formula))


# That module imports Triton, which takes time and settles whether kernels are interpreted.
once_imported("torch.utils.flop_counter", _register)
