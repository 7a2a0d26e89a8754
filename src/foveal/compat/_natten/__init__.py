"""NATTEN: which names each generation has, and in which of its modules."""

from __future__ import annotations

from typing import Any

from . import dense, flops, fused, hints, internals, merging, nn, spellings, switches, unfused
from .arguments import unambiguous

_Tables = dict[str, dict[str, Any]]
_RANKS = 1, 2, 3


def modules(release: tuple[int, ...] | None) -> _Tables:
    generation = 21 if release is None else release[1]
    switches.reset(kv_parallel=generation == 21)
    if release is None:
        return _joined(_shared_by_older(), _switched(True), newest(is_named=False))
    if generation == 21:
        return newest(is_named=True)
    if generation == 17:
        return _joined(_shared_by_older(), _switched(release >= (0, 17, 4)), _middle())
    return _joined(_shared_by_older(), _oldest())


def _joined(*parts: _Tables) -> _Tables:
    tables: _Tables = {"": {}, "functional": {}}
    for part in parts:
        for path, names in part.items():
            tables[path] = tables.get(path, {}) | names
    return tables


def _shared_by_older() -> _Tables:
    functions = spellings.functions()
    for rank in _RANKS:
        functions |= {f"na{rank}d_qk": unfused.qk_of(rank), f"na{rank}d_av": unfused.av_of(rank)}
    return {
        "functional": functions,
        "flops": {"add_natten_handle": flops.add_natten_handle, "get_flops": flops.get_flops},
    }


def _oldest() -> _Tables:
    classes = {f"natten{rank}d": nn.of_rank(nn.Padding, rank) for rank in _RANKS[:2]}
    return _joined(
        *({"": names} for names in classes.values()), classes, dict.fromkeys(["", "functional"], switches.oldest())
    )


def _switched(returns_lse: bool) -> _Tables:
    """What 0.17 added that 0.21 gives no other meaning."""
    names = switches.oldest() | switches.older() | switches.lasting()
    functions = {}
    for rank in _RANKS:
        functions[f"FusedNeighborhoodAttention{rank}D"] = fused.function_of(rank, returns_lse)
        functions |= unfused.functions_of(rank)
    return {
        **internals.tiling(),
        "": names,
        "functional": functions,
        "context": names | {"MemoryUsagePreference": switches.MemoryUsagePreference},
        "experimental": {f"na{rank}d": fused.biased_of(rank) for rank in _RANKS},
        "libnatten": {"compute_delta": merging.compute_delta},
    }


def _middle() -> _Tables:
    parts: list[_Tables] = [
        {"functional": {"merge_attentions": merging.merge_two}},
        internals.utilities(internals.check_unstrided),
    ]
    for rank in _RANKS:
        parts.append(dict.fromkeys(["", f"na{rank}d", f"natten{rank}d"], nn.of_rank(nn.Switchable, rank)))
        parts.append({"functional": {f"na{rank}d": fused.biased_of(rank)}})
    return _joined(*parts)


def newest(is_named: bool) -> _Tables:
    """The names of 0.21. Unless the user has named it, they refuse calls that an older generation reads differently."""
    generic, module = fused.neighborhood_attention_generic, nn.Strided if is_named else nn.Unversioned
    functions = {
        **dict.fromkeys([f"na{rank}d" for rank in _RANKS], generic if is_named else unambiguous(generic, 4)),
        "attention": dense.attention,
        "merge_attentions": merging.merge_attentions,
    }
    classes = {name: each for rank in _RANKS for name, each in nn.of_rank(module, rank).items()}
    context = switches.lasting() | switches.newer()
    own: _Tables = {
        "": {**functions, **classes, **context, **hints.config_getters(), "HAS_LIBNATTEN": True},
        "functional": {**functions, "neighborhood_attention_generic": generic},
        "modules": classes,
        "context": context | {"MemoryUsagePreference": switches.MemoryUsagePreference},
        "types": {"KernelSchedule": hints.KernelSchedule},
        "utils.varlen": {"generate_varlen_parameters": dense.generate_varlen_parameters},
        "_libnatten": {"compute_delta": merging.compute_delta, "HAS_LIBNATTEN": True},
    }
    return _joined(own, internals.utilities(internals.check_strided))
