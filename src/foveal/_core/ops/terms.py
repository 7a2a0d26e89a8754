"""Validating the options that change scores. Their tensors become *terms*, each with a role. Sizes may be symbolic."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..patterns import Alibi, Pattern, RelativeBias
from ..patterns.checks import check_broadcast, check_device, check_lengths
from ..patterns.joins import sequences_in
from ..patterns.limits import check_tokens
from ..planning import scoring as roles
from ..planning.scoring import Scoring, Term
from ..tracing import Function, parse
from .checks import check_gathered, check_tensor, checked_number, is_causal_bias
from .relative_bias import check_table, widened

_NAMES = {roles.TABLE: "RelativeBias's table", roles.SLOPES: "Alibi's slopes", roles.END_SLOPES: "Alibi's slopes"}
_OF_INTEGERS = roles.SEED, roles.BLOCK_SLOTS
_SOFTCAPS = 1e-18, 1e18  # Kernels divide by it and multiply with it in float32.


class Scored(NamedTuple):
    """The options of a call that change its scores."""

    roles: str
    """One for each term, with spaces between."""
    terms: Sequence[Tensor]
    softcap: float | None
    dropout_p: float

    @property
    def changes_nothing(self) -> bool:
        return not self.roles and not self.terms and self.softcap is None and self.dropout_p == 0

    def with_term(self, role: str, term: Tensor) -> Scored:
        return Scored(f"{self.roles} {role}".strip(), [*self.terms, term], self.softcap, self.dropout_p)

    def check(self, query: Tensor, key: Tensor, value: Tensor, pattern: Pattern) -> None:
        check_terms(list(zip(self.roles.split(), self.terms, strict=True)), query, key, value, pattern)

    def describe(self) -> Scoring:
        """Return the part of a `Problem` that describes these options, without their data."""
        names = self.roles.split()
        terms = (Term(_plain_role(role), t.shape, t.dtype) for role, t in zip(names, self.terms, strict=True))
        return Scoring(self.softcap, self.dropout_p, tuple(terms), _function_in(names))


def _plain_role(role: str) -> str:
    return roles.CAPTURED if role.startswith(roles.FUNCTION) else role


def _function_in(names: Sequence[str]) -> Function | None:
    return next((parse(role.removeprefix(roles.FUNCTION)) for role in names if role.startswith(roles.FUNCTION)), None)


def bias_terms(bias: Any, query: Tensor, key: Tensor, pattern: Pattern | None = None) -> list[tuple[str, Tensor]]:
    """Split the `bias` argument into its tensors, each with its role."""
    terms = []
    for part in () if bias is None else bias if isinstance(bias, (tuple, list)) else (bias,):
        if isinstance(part, Tensor):
            if is_causal_bias(part):
                raise TypeError("bias is a CausalBias, whose elements mean nothing; pass Causal as the pattern instead")
            terms.append((roles.TENSOR, part))
        elif isinstance(part, RelativeBias):
            terms.append((roles.TABLE, part.table if pattern is None else widened(part.table, query, key, pattern)))
        elif isinstance(part, Alibi):
            check_lengths(part.align, tuple(query.shape[1:-2]), tuple(key.shape[1:-2]))
            if pattern is not None and (sequences := sequences_in(pattern)) is not None:
                sequences._check_align(part.align)
                sequences._check_numbered("Alibi")
            terms.append((roles.END_SLOPES if part.align == "end" else roles.SLOPES, part.slopes))
        else:
            raise TypeError(
                f"bias must be a tensor, a RelativeBias, an Alibi or a tuple of these, got {type(part).__name__}"
            )
    return terms


def checked_softcap(softcap: Any) -> float | None:
    if softcap is None:
        return None
    number = checked_number("softcap", softcap, " or None")
    if not _SOFTCAPS[0] <= number <= _SOFTCAPS[1]:
        raise ValueError(f"softcap must be positive, from {_SOFTCAPS[0]} to {_SOFTCAPS[1]}, or None, got {softcap}")
    return number


def checked_dropout(dropout_p: Any, name: str = "dropout_p") -> float:
    number = checked_number(name, dropout_p)
    if not 0 <= number <= 1:
        raise ValueError(f"{name} must be from 0 to 1, got {dropout_p}")
    return number


def check_terms(terms: Sequence[tuple[str, Any]], query: Tensor, key: Tensor, value: Tensor, pattern: Pattern) -> None:
    """Validate each term for its role. Query, key, value and pattern must have been validated already."""
    singles, blocks = {}, []
    captured: list[Tensor] = []
    for role, term in terms:
        if role == roles.CAPTURED if captured else role.startswith(roles.FUNCTION):
            _check_captured(term, query)
            captured.append(term)
            continue
        if role not in roles.BIASES and (role not in roles.SINGLES or role in singles):
            raise ValueError(f"a term's role {role!r} is unknown or repeated; it may come from a newer foveal")
        name = _NAMES.get(role, role)
        only = torch.bool if role == roles.EXTRA_MASK else torch.int32 if role in _OF_INTEGERS else None
        check_tensor(name, term, only)
        check_device(name, term, query.device)
        if role == roles.BLOCKS:
            blocks.append(term)
        elif role in roles.BIASES:
            _check_bias(role, tuple(term.shape), query, key, pattern)
        else:
            singles[role] = term
    if roles.SINK in singles:
        _expect("sink", singles[roles.SINK], "[heads]", (query.shape[-2],))
    if roles.SEED in singles:
        _expect("seed", singles[roles.SEED], "two words", (2,))
    if blocks or roles.BLOCK_SLOTS in singles:
        _check_blocks(blocks, singles.get(roles.BLOCK_SLOTS), query, key)
    _check_extras(singles, query.dtype, key, value)
    if captured and not torch.compiler.is_dynamo_compiling():
        _function_in([role for role, _ in terms]).check_tensors(captured)  # type: ignore[union-attr]


def _check_captured(tensor: Tensor, query: Tensor) -> None:
    check_tensor("a tensor that score_mod captures", tensor, tensor.dtype)
    check_device("a tensor that score_mod captures", tensor, query.device)


def _expect(name: str, tensor: Tensor, meaning: str, shape: tuple[int, ...]) -> None:
    if tensor.ndim != len(shape) or tuple(tensor.shape) != shape:
        raise ValueError(f"{name} must be {meaning}, here {shape}, got shape {tuple(tensor.shape)}")


def _check_bias(role: str, shape: tuple[int, ...], query: Tensor, key: Tensor, pattern: Pattern) -> None:
    batch, heads, tokens = query.shape[0], query.shape[-2], tuple(query.shape[1:-2])
    if role == roles.TENSOR:
        full = batch, heads, math.prod(tokens), math.prod(key.shape[1:-2])
        check_broadcast("bias", shape, "[batch, heads, queries, keys]", full)
    elif role == roles.TABLE:
        check_table(shape, query, key, pattern)
    elif not (1 <= len(shape) <= 2 and shape[-1] == heads and (len(shape) == 1 or shape[0] == batch or shape[0] == 1)):
        raise ValueError(
            f"bias: Alibi's slopes must be [heads] or [batch, heads], here {(heads,)} or {(batch, heads)}, "
            f"got shape {shape}"
        )


def _check_blocks(blocks: Sequence[Tensor], slots: Tensor | None, query: Tensor, key: Tensor) -> None:
    """Validate a block-sparse bias: its blocks, and the table of where they lie."""
    if len(blocks) != 1 or slots is None or blocks[0].ndim != 3 or slots.ndim != 4:
        raise ValueError("a compressed bias is one tensor of blocks and one table of their places")
    (count, height, size), pairs = blocks[0].shape, (math.prod(query.shape[1:-2]), math.prod(key.shape[1:-2]))
    check_broadcast("bias", tuple(slots.shape[:2]), "[batch, heads]", (query.shape[0], query.shape[-2]))
    if count == 0 or height != size or size & (size - 1) or (slots.shape[2] * size, slots.shape[3] * size) != pairs:
        raise ValueError(f"bias: {tuple(slots.shape)} blocks of {(height, size)} do not cover {pairs} pairs")


def _check_extras(singles: dict[str, Tensor], dtype: torch.dtype, key: Tensor, value: Tensor) -> None:
    given = [role for role in (roles.EXTRA_KEY, roles.EXTRA_VALUE, roles.EXTRA_MASK) if role in singles]
    if not given:
        return
    first = singles[given[0]]
    count = first.shape[1] if first.ndim == (2 if given[0] == roles.EXTRA_MASK else 4) else None
    for role, like, last in ((roles.EXTRA_KEY, key, "dim"), (roles.EXTRA_VALUE, value, "value_dim")):
        meaning = f"[batch, extra tokens, kv_heads, {last}]"
        if role not in singles or count is None:
            shape = f"({like.shape[0]}, {'E' if count is None else count}, {like.shape[-2]}, {like.shape[-1]})"
            if role in singles:
                raise ValueError(f"{role} must be {meaning}, here {shape}, got shape {tuple(singles[role].shape)}")
            raise ValueError(f"{given[0]} needs {role} as well, which must be {meaning}, here {shape}")
        if singles[role].dtype != dtype:
            raise TypeError(f"{role} must have query's dtype {dtype}, got {singles[role].dtype}")
        _expect(role, singles[role], meaning, (like.shape[0], count, like.shape[-2], like.shape[-1]))
        check_tokens(role, (count,))
    check_gathered("extra_key and extra_value", singles[roles.EXTRA_KEY].shape[1], key, value)
    if roles.EXTRA_MASK in singles and count is not None:
        _expect(roles.EXTRA_MASK, singles[roles.EXTRA_MASK], "[batch, extra tokens]", (key.shape[0], count))
