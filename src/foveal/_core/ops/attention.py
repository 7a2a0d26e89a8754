"""`foveal.attention`: it validates a call and finds its `Problem`. `attention_autograd` runs it."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from types import NoneType
from typing import Any, Literal, TypedDict, Unpack, overload

import torch
from torch import Tensor

from ..._runtime.cache import PlanCache
from ..._runtime.torch_compat import is_any_autocast_enabled
from .. import onnx
from ..kernels.contract import Inputs
from ..kernels.support import widest_value
from ..patterns import Bias, Pattern, RelativeBias
from ..patterns.checks import can_read
from ..patterns.joins import sequences_in
from ..patterns.on_grid import grid_in
from ..patterns.prepared import Prepared
from ..patterns.recomputing import as_in_forward
from ..planning import scoring as roles
from ..planning.problem import Problem
from . import predicates  # noqa: F401  Importing it lets patterns evaluate them.
from .adaptive import with_blocks_chosen
from .attention_autograd import attend, attend_plain, describe_plain
from .autograd import are_plain_tensors, is_intercepted
from .checks import (
    EVERYTHING,
    FLOAT8,
    autocast,
    call_of,
    check_flag,
    check_operands,
    check_options,
    check_precision,
    check_tensor,
    check_together,
    checked_pattern,
    checked_scale,
    refuse_8bit_gradients,
)
from .functions import check_score_mod, with_score_mod
from .on_grid import Part, attend_on_grid, list_biases
from .pages import check_paged, without_pages
from .prepare import select
from .seed import draw_seed
from .terms import Scored, bias_terms, checked_dropout, checked_softcap

_USUAL_SCALES, _USUAL_BACKENDS, _USUAL_NUMBERS = (NoneType, float), (NoneType, str), (int, float)
_validated: PlanCache[Problem] = PlanCache(most_entries=1024)
"""By a call's signature, its problem before score options."""
_validated_scores: PlanCache[Problem] = PlanCache(most_entries=1024)


class _Options(TypedDict, total=False):
    scale: float | None
    bias: Bias | tuple[Bias, ...] | None
    softcap: float | None
    sink: Tensor | None
    extra_key: Tensor | None
    extra_value: Tensor | None
    extra_mask: Tensor | None
    dropout_p: float
    backend: str | None
    score_mod: Callable[..., Any] | None
    precision: Literal["8bit"] | None


@overload
def attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    pattern: Pattern | None = None,
    *,
    return_lse: Literal[False] = False,
    page_table: Tensor | None = None,
    return_max: Literal[False] = False,
    **options: Unpack[_Options],
) -> Tensor: ...


@overload
def attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    pattern: Pattern | None = None,
    *,
    return_lse: Literal[True],
    page_table: Tensor | None = None,
    return_max: Literal[False] = False,
    **options: Unpack[_Options],
) -> tuple[Tensor, Tensor]: ...


@overload
def attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    pattern: Pattern | None = None,
    *,
    return_lse: bool,
    page_table: Tensor | None = None,
    return_max: Literal[False] = False,
    **options: Unpack[_Options],
) -> Tensor | tuple[Tensor, Tensor]: ...


@overload
def attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    pattern: Pattern | None = None,
    *,
    return_lse: bool = False,
    page_table: Tensor | None = None,
    return_max: bool,
    **options: Unpack[_Options],
) -> Any: ...


def attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    pattern: Pattern | None = None,
    *,
    scale: float | None = None,
    bias: Bias | tuple[Bias, ...] | None = None,
    softcap: float | None = None,
    sink: Tensor | None = None,
    extra_key: Tensor | None = None,
    extra_value: Tensor | None = None,
    extra_mask: Tensor | None = None,
    dropout_p: float = 0,  # Dynamo would trace a float as a symbol, and start again once it is compared.
    return_lse: bool = False,
    backend: str | None = None,
    page_table: Tensor | None = None,
    return_max: bool = False,
    score_mod: Callable[..., Any] | None = None,
    precision: Literal["8bit"] | None = None,
) -> Tensor | tuple[Tensor, ...]:
    """Softmax attention over the pairs that `pattern` keeps.

    A logit is `s = scale * q·k`, then `softcap * tanh(s / softcap)`, then `+ bias`, then `score_mod(s, b, h, i, j)`.

    Args:
        query: `[batch, *tokens, heads, dim]`, with one to three token axes and any strides.
        key: `[batch, *key tokens, kv_heads, dim]`. Query head `h` reads key head `h // (heads // kv_heads)`.
        value: `[batch, *key tokens, kv_heads, value_dim]`. Under a half-precision query, key and value may both be
            `float8_e4m3fn`. They count at face value, and there are no gradients.
        pattern: which keys each query sees. `None` means all of them.
        scale: multiplies `q·k`. Defaults to `dim ** -0.5`.
        bias: a tensor that broadcasts to `[batch, heads, queries, keys]`, a `RelativeBias`, an `Alibi`, or a tuple of
            these, which are added up.
        softcap: bounds the logits before the bias.
        sink: `[heads]` logits that join the softmax and the lse, and have no value.
        extra_key: `[batch, E, kv_heads, dim]`, tokens that every query sees. They get the softcap but no bias.
        extra_value: `[batch, E, kv_heads, value_dim]`.
        extra_mask: `[batch, E]` bools, true for the extra tokens that count.
        dropout_p: the chance that a weight is dropped after the softmax. It follows PyTorch's generator.
        return_lse: also return the natural log of each query's summed `exp(logit)`, which is differentiable.
        backend: `"hopper"`, `"portable"` or `"eager"`. Left out, the fastest that can serve the call is used.
        page_table: `[sequences, most pages]` integers. `key` and `value` are then `[pages, page_size, kv_heads, ·]`,
            and key `j` of sequence `b` is `key[page_table[b, j // page_size], j % page_size]`. `Lengths` or `Packed`
            says how many keys each has, and other entries and pages may hold anything. There are no gradients.
        return_max: also return each query's largest logit over the keys that it sees, without a gradient.
        score_mod: a function of one pair's logit, batch entry, head, query and key, as FlexAttention takes it. It is
            traced into the kernels. The tensors that it captures get gradients. Extra tokens and the sink go without.
        precision: `"8bit"` allows both products in 8 bits, which is faster and errs by a few percent. There are no
            gradients. A call that no 8-bit kernel takes runs in full precision, and `explain` says which.

    Returns:
        The contiguous `[batch, *tokens, heads, value_dim]` output, and with `return_lse` a `[batch, *tokens, heads]`
        tensor in float32 (float64 for float64 input). With `return_max`, a tensor like that comes last. A query that
        sees nothing gives 0 and -inf.

    Raises:
        ValueError, TypeError: an argument is wrong; nothing has been launched.
        UnsupportedError: the named backend cannot serve the call.
        NotImplementedError: a call with `page_table`, `precision` or float8 keys needs gradients.
    """
    if return_max is not False:
        check_flag("return_max", return_max)
    if return_max and sink is not None:  # Kernels count the sink in a row's maximum, so that takes a second call.
        check_flag("return_lse", return_lse)
        shared: Any = {"scale": scale, "bias": bias, "softcap": softcap, "backend": backend, "page_table": page_table}
        shared = {**shared, "extra_key": extra_key, "extra_value": extra_value, "extra_mask": extra_mask}
        shared = {**shared, "score_mod": score_mod, "precision": precision}
        out, lse = attention(query, key, value, pattern, sink=sink, dropout_p=dropout_p, return_lse=True, **shared)
        with torch.no_grad():
            _, largest = attention(query, key, value, pattern, return_max=True, **shared)
        return (out, lse, largest) if return_lse else (out, largest)

    held: list[Tensor] = []
    signature = _signature(query, key, value, pattern, scale, return_lse, backend, page_table, return_max, held)
    problem = _validated.get(signature)
    if signature is None and page_table is None and grid_in(pattern) is not None:
        given: Any = {"scale": scale, "bias": bias, "softcap": softcap, "sink": sink, "dropout_p": dropout_p}
        given |= {"extra_key": extra_key, "extra_value": extra_value, "extra_mask": extra_mask, "backend": backend}
        given |= {"return_lse": return_lse, "return_max": return_max, "score_mod": score_mod, "precision": precision}
        return _attend_on_grid(checked_on_grid(query, key, value, pattern, given))
    if problem is None:
        call = checked_paged_call(query, key, value, pattern, scale, return_lse, backend, page_table)
        if call[3]._has_geometry != (pattern is None or pattern._has_geometry):
            signature = None  # These shapes need a rule, which a later call would not get from its own pattern.
        query, key, value, pattern, scale = call
        # `is_any_autocast_enabled` overlooks some other devices, such as MPS.
        if signature and (query.is_cuda or query.is_cpu) and value.shape[-1] <= widest_value(query.shape[-1]):
            inputs = Inputs(query, key, value, page_table=page_table)
            problem = _validated.put(signature, describe_plain(inputs, pattern, scale, return_max)[0])
    elif pattern is None:
        pattern = EVERYTHING
    keys = key if bias is None else without_pages(key, pattern, page_table)
    scored = gather_scores(query, keys, pattern, bias, softcap, sink, extra_key, extra_value, extra_mask, dropout_p)
    if score_mod is not None:
        scored = with_score_mod(scored, score_mod, (query, key), backend)
    is_8bit = False
    if precision is not None:
        check_precision(precision)
        refuse_8bit_gradients(query, key, value, *(() if scored is None else scored.terms))
        is_8bit = page_table is None and not return_max

    is_usual = problem is not None and (extra_key is None or problem.rule is None)
    if problem is not None and is_usual and (scored is None or are_plain_tensors(scored.terms)):
        terms: Sequence[Tensor] = ()
        if scored is not None:
            problem, scored = _with_scores(problem, query, key, value, page_table, pattern, scale, scored)
            terms = scored.terms
        selection = None if problem.rule is None else select(pattern, held, problem)
        inputs = Inputs(query, key, value, terms, selection, page_table)
        problem = problem.in_8_bits if is_8bit else problem
        results = attend_plain(problem, inputs, pattern, scale, backend, scored, return_lse)
    else:  # Traced calls, patterns without an outline, and values that run in slices.
        if scored is not None:
            unpaged = without_pages(key, pattern, page_table), without_pages(value, pattern, page_table)
            scored.check(query, *unpaged, pattern)
            scored = _seeded(scored, query)
        unpadded = None if extra_key is None else _unpadded(query, unpaged[0], pattern)
        if unpadded is not None:
            query = torch.where(unpadded[..., None], query, 0)
        options = scale, backend, scored, return_lse, page_table, return_max, is_8bit
        results = attend_checked(query, key, value, pattern, *options)
        if unpadded is not None:
            results = _hide_padded(results if return_max else results[: 1 + return_lse], unpadded, sink)
    return results if return_lse else (results[0], results[2]) if return_max else results[0]


def _attend_on_grid(call: Part) -> Any:
    results = attend_on_grid(attention, call)
    if (unpadded := _unpadded(call.query, call.key, call.pattern)) is not None:
        results = _hide_padded(results, unpadded, call.options["sink"])
    return results[0] if len(results) == 1 else tuple(results)


def _hide_padded(results: Sequence[Tensor], unpadded: Tensor, sink: Tensor | None) -> Any:
    """Give padded queries the output, and any lse or largest logit, of those that see no key."""
    out, *per_row = results
    hidden = [torch.where(unpadded, each, -torch.inf if sink is None else sink.to(each.dtype)) for each in per_row]
    return torch.where(unpadded[..., None], out, 0), *hidden


def _signature(
    query: Any,
    key: Any,
    value: Any,
    pattern: Any,
    scale: Any,
    return_lse: Any,
    backend: Any,
    page_table: Any,
    return_max: bool,
    held: list[Tensor],
) -> Any:
    """Return all that a call's checks and problem depend on, short of its scores. Add the pattern's tensors to `held`.

    It is None for calls that need more than checks: under a tracer, where autocast casts, or with a pattern that has no
    outline.
    """
    if is_intercepted():
        return None
    if type(pattern) is Prepared:
        outline = pattern._kept_outline
    else:
        outline = () if pattern is None else pattern._outline(held) if isinstance(pattern, Pattern) else None
    if outline is None or not are_plain_tensors((query, key, value, page_table, *held)):
        return None
    if type(return_lse) is not bool or type(scale) not in _USUAL_SCALES or type(backend) not in _USUAL_BACKENDS:
        return None
    try:
        kinds = query.dtype, key.dtype, value.dtype, query.device, key.device, value.device
        if is_any_autocast_enabled() and {*kinds[:3]} - {FLOAT8} != {torch.get_autocast_dtype(query.device.type)}:
            return None
        table = None if page_table is None else (page_table.shape, page_table.dtype, page_table.device)
        return query.shape, key.shape, value.shape, kinds, outline, scale, backend, table, return_max
    except (AttributeError, RuntimeError):  # None, or a nested tensor. The checks say so.
        return None


def _with_scores(
    problem: Problem,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    page_table: Tensor | None,
    pattern: Pattern,
    scale: float | None,
    scored: Scored,
) -> tuple[Problem, Scored]:
    """Return the problem with its score options, and those with their seed. Only new ones are validated."""
    try:
        signature: Any = problem, scored.roles, *scored[2:], *[(t.shape, t.dtype, t.device) for t in scored.terms]
    except (AttributeError, RuntimeError):  # As in `_signature`.
        signature = None
    if known := _validated_scores.get(signature):
        return known, _seeded(scored, query)
    scored.check(query, without_pages(key, pattern, page_table), without_pages(value, pattern, page_table), pattern)
    scored, inputs = _seeded(scored, query), Inputs(query, key, value, page_table=page_table)
    problem = describe_plain(inputs, pattern, scale, problem.needs_max, scored.describe())[0]
    return _validated_scores.put(signature, problem), scored


def _seeded(scored: Scored, query: Tensor) -> Scored:
    return scored.with_term(roles.SEED, draw_seed(query.device)) if scored.dropout_p > 0 else scored


def _unpadded(query: Tensor, key: Tensor, pattern: Pattern) -> Tensor | None:
    """Return `[batch, *tokens, 1]` bools that are false for padded queries, or None if there can be none.

    Kernels would show the extra tokens to padded queries too, so `attention` hides them itself.
    """
    sequences = sequences_in(pattern)
    unpadded = None if sequences is None else sequences._unpadded(tuple(query.shape[1:-2]), tuple(key.shape[1:-2]))
    return None if unpadded is None else unpadded.view(*query.shape[:-2], 1)


def attend_checked(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    pattern: Pattern,
    scale: float | None,
    backend: str | None,
    scored: Scored | None,
    is_lse_used: bool = False,
    page_table: Tensor | None = None,
    return_max: bool = False,
    is_8bit: bool = False,
) -> tuple[Tensor, ...]:
    """Return a validated call's results, as `attend` does. Wide values run in slices."""
    if onnx.is_exporting():
        if page_table is not None or return_max:
            raise NotImplementedError("ONNX export takes no page_table or return_max")
        softcap, terms = (
            (None, [])
            if scored is None
            else (scored.softcap, list(zip(scored.roles.split(), scored.terms, strict=True)))
        )
        return onnx.attend((query, key, value), pattern, scale, softcap, terms)
    pattern, widest = with_blocks_chosen(pattern, query, key, scale, page_table), widest_value(query.shape[-1])
    if value.shape[-1] <= widest:
        return attend(query, key, value, pattern, scale, backend, scored, is_lse_used, page_table, return_max, is_8bit)
    results = []
    for index, part in enumerate(value.split(widest, -1)):
        own, is_used = None if scored is None else slice_terms(scored, index, widest), is_lse_used and index == 0
        results.append(attend(query, key, part, pattern, scale, backend, own, is_used, page_table, return_max))
    return torch.cat([each[0] for each in results], -1), *results[0][1:]


def slice_terms(scored: Scored, index: int, widest: int) -> Scored:
    """Return the options for one of the slices in which wide values run, with that slice of `extra_value`."""
    terms = [
        term.split(widest, -1)[index] if role == roles.EXTRA_VALUE else term
        for role, term in zip(scored.roles.split(), scored.terms, strict=True)
    ]
    return Scored(scored.roles, terms, scored.softcap, scored.dropout_p)


def checked_call(
    query: Any,
    key: Any,
    value: Any,
    pattern: Any,
    scale: Any,
    return_lse: Any,
    backend: Any,
    takes_float8: bool = False,
) -> tuple[Tensor, Tensor, Tensor, Pattern, float | None]:
    """Validate a call, and cast its tensors as autocast asks."""
    check_operands(query, key, value, takes_float8)
    check_options(return_lse, backend)
    pattern, scale = checked_pattern(pattern), checked_scale(scale)
    query, key, value = autocast(query, key, value)
    check_together(query, key, value, pattern)
    if pattern._is_spatial:
        pattern = pattern._for_shapes(tuple(query.shape[1:-2]), tuple(key.shape[1:-2]))
    if not pattern._has_geometry:
        if onnx.is_exporting():
            onnx.check_pattern(pattern)
        pattern = pattern._evaluated(call_of(query, key))
        pattern = pattern if torch.compiler.is_compiling() else as_in_forward(pattern)
    elif isinstance(pattern, Prepared):
        pattern = pattern.pattern
    return query, key, value, pattern, scale


def checked_paged_call(
    query: Any, key: Any, value: Any, pattern: Any, scale: Any, return_lse: Any, backend: Any, page_table: Any
) -> tuple[Tensor, Tensor, Tensor, Pattern, float | None]:
    """Do as `checked_call` for a call that may have a page table, and float8 keys and values."""
    if page_table is None:
        return checked_call(query, key, value, pattern, scale, return_lse, backend, takes_float8=True)
    pattern = checked_pattern(pattern)
    check_paged(query, key, value, pattern, page_table)
    query, key, value = autocast(query, key, value)
    unpaged = without_pages(key, pattern, page_table), without_pages(value, pattern, page_table)
    *_, pattern, scale = checked_call(query, *unpaged, pattern, scale, return_lse, backend, takes_float8=True)
    return query, key, value, pattern, scale


def checked_on_grid(query: Any, key: Any, value: Any, pattern: Any, options: dict[str, Any]) -> Part:
    """Validate a call that runs in parts, as a whole. The grid's own part checks a `RelativeBias`."""
    rest = options["scale"], options["return_lse"], options["backend"]
    query, key, value, _, _ = checked_paged_call(query, key, value, None, *rest, None)
    check_together(query, key, value, pattern)
    if not torch.compiler.is_compiling() and all(map(can_read, tensors := pattern._tensors())):
        pattern._check_before_reading(tensors, call_of(query, key))
    if options["score_mod"] is not None:
        check_score_mod(options["score_mod"])
    biases = [each for each in list_biases(options) if not isinstance(each, RelativeBias)]
    scores = [options[name] for name in ("softcap", "sink", "extra_key", "extra_value", "extra_mask", "dropout_p")]
    checked_scores(query, key, value, pattern, biases if biases else None, *scores)
    return Part(query, key, value, pattern, options)


def checked_scores(query: Tensor, key: Tensor, value: Tensor, pattern: Pattern, *options: Any) -> Scored | None:
    """Validate the options that change scores, in `attention`'s order. Return None if none is in use."""
    scored = gather_scores(query, key, pattern, *options)
    if scored is not None:
        scored.check(query, key, value, pattern)
    return scored


def gather_scores(
    query: Tensor,
    key: Tensor,
    pattern: Pattern,
    bias: Any,
    softcap: Any,
    sink: Any,
    extra_key: Any,
    extra_value: Any,
    extra_mask: Any,
    dropout_p: Any,
) -> Scored | None:
    """Collect the options that change scores, or return None if none is in use. `Scored.check` validates the terms."""
    has_extras = extra_key is not None or extra_value is not None or extra_mask is not None
    is_undropped = type(dropout_p) in _USUAL_NUMBERS and dropout_p == 0
    if bias is None and softcap is None and sink is None and not has_extras and is_undropped:
        return None
    softcap, dropout_p, terms = (
        checked_softcap(softcap),
        checked_dropout(dropout_p),
        bias_terms(bias, query, key, pattern),
    )
    for role, term in ((roles.EXTRA_KEY, extra_key), (roles.EXTRA_VALUE, extra_value)):
        if term is not None:
            check_tensor(role, term)
            terms.append((role, autocast(term)[0]))
    terms += [(role, term) for role, term in ((roles.EXTRA_MASK, extra_mask), (roles.SINK, sink)) if term is not None]
    if not terms and softcap is None and dropout_p == 0:
        return None
    return Scored(" ".join([role for role, _ in terms]), [term for _, term in terms], softcap, dropout_p)
