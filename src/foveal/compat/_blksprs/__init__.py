"""blksprs 1.4, 2.5 and 2.6, as calls of `foveal.sparse`."""

from __future__ import annotations

from types import ModuleType
from typing import Any

from torch.serialization import add_safe_globals

from . import (
    algebra,
    attention,
    conversion,
    indexing,
    layouts,
    legacy,
    processing,
    rearranging,
    relative,
    rows,
    switches,
)
from .compiling import prepare_compiler
from .either import either
from .tensor import BlksprsTensor
from .validation import validators

Table = dict[str, Any]
_TOOLS = {name: getattr(processing, name) for name in ("do_shape_blocksparse", "undo_shape_blocksparse")}


def _names(module: ModuleType, names: str) -> Table:
    return {name: getattr(module, name) for name in names.split()}


def _gathered(tables: dict[str, Table], package: str) -> Table:
    """The names of the modules directly within a package."""
    own = [table for path, table in tables.items() if path.rpartition(".")[0] == package]
    return {name: value for table in own for name, value in table.items()}


def _first() -> dict[str, Table]:
    tables = {
        "ops.conversion": _names(legacy, "to_sparse to_dense adapt_layout"),
        "ops.distribution": _names(legacy, "gather scatter scatter_reduce"),
        **{f"ops.{name}": _names(legacy, name) for name in ("exp", "matmul", "softmax", "transpose")},
        "layouting.sparsity_layout": _names(legacy, "build_sparsity_layout build_sparsity_layout_adaption"),
        "layouting.distribution_layout": _names(legacy, "build_distribution_layout"),
        "misc.broadcast_ops": _names(legacy, "broadcast_add broadcast_sub"),
        "misc.repeat_interleave": _names(legacy, "repeat_interleave"),
        "misc.row_wise": _names(legacy, "row_wise_sum row_wise_max row_wise_add row_wise_sub"),
        "utils.tools": _TOOLS,
        "utils.validation": validators(allows_small_blocks=True),
    }
    return {
        "": _names(legacy, "to_sparse to_dense matmul softmax transpose gather scatter scatter_reduce exp"),
        "layout": _gathered(tables, "layouting"),
        "misc": _gathered(tables, "misc"),
        "util": {**_TOOLS, "disable_validation": switches.disable_validation_everywhere},
        "ops": _names(legacy, "exp matmul softmax transpose"),
        "layouting": {},
        "utils": {},
        **tables,
    }


def _second(is_newest: bool) -> dict[str, Table]:
    builders = """build_sparsity_layout build_sparsity_layout_full build_sparsity_layout_adaption
        build_sparsity_layout_matmul build_sparsity_layout_matmul_fast build_sparsity_layout_matmul_outer"""
    causal = """build_causal_self_attention_layout build_causal_self_attention_mask
        build_causal_window_self_attention_layout build_causal_window_self_attention_mask"""
    embedded = "flash_attention_relative_embedding flash_attention_relative_embeddings"
    layers = """apply_torch_linear apply_torch_linear_cached apply_torch_normalisation apply_torch_dropout
        apply_function_applicable_row_wise"""
    toggles = _names(switches, "disable_validation enable_validation disable_contiguous enable_contiguous")
    tables = {
        "utils.blksprs_tensor": {"BlksprsTensor": BlksprsTensor},  # First, since saved tensors name this module.
        "ops.conversion": {
            **_names(conversion, "to_sparse to_dense adapt_layout"),
            **_names(conversion, "is_row_striped_layout to_sparse_row_striped to_dense_row_striped"),
            **dict.fromkeys(("to_sparse_shaped", "to_blksprs"), conversion.to_sparse),
            **dict.fromkeys(("to_dense_shaped", "from_blksprs"), conversion.to_dense),
        },
        "ops.distribution": _names(indexing, "gather scatter scatter_reduce"),
        "ops.flash_attention": _names(attention, "flash_attention flash_attention_build_layout_cache")
        | _names(relative, embedded if is_newest else ""),
        "ops.matmul": _names(algebra, "matmul"),
        "ops.partitioning": _names(rearranging, "split merge"),
        "ops.repeat": _names(rearranging, "repeat repeat_interleave"),
        "ops.softmax": _names(algebra, "softmax softmax_fused"),
        "ops.transpose": _names(algebra, "transpose"),
        "ops.misc.broadcast_ops": _names(rows, "broadcast_add broadcast_sub"),
        "ops.misc.row_wise": _names(rows, "row_wise_sum row_wise_max row_wise_add row_wise_sub"),
        "layouting.sparsity_layout": _names(layouts, f"{builders} {causal}" if is_newest else builders),
        "layouting.distribution_layout": _names(indexing, "build_distribution_layout"),
        "utils.processing": _names(processing, layers),
        "utils.tools": _TOOLS,
        "utils.validation": validators(allows_small_blocks=False) | toggles,
    }
    return {
        **tables,
        **{package: _gathered(tables, package) for package in ("ops", "ops.misc", "layouting")},
        "utils": _TOOLS | tables["utils.processing"] | toggles,
        "": {"BlksprsTensor": BlksprsTensor},
    }


def _both() -> dict[str, Table]:
    old, new = _first(), _second(is_newest=True)
    shared = {
        new[path][name]: either(new[path][name], function)
        for path, table in old.items()
        if path.startswith(("ops.", "layouting.")) and path in new
        for name, function in table.items()
    }
    for path, table in new.items():
        new[path] = {name: shared.get(value, value) for name, value in table.items()}
    return {path: old.get(path, {}) | new.get(path, {}) for path in (*new, *old)}


def modules(release: tuple[int, ...] | None) -> dict[str, Table]:
    switches.generation.is_newest = release is None or release >= (2, 6)
    tables = _both() if release is None else _first() if release < (2,) else _second(release >= (2, 6))
    if "misc" in tables:
        for path in "ops.exp", "ops.matmul", "ops.softmax", "ops.transpose", "misc.repeat_interleave":
            name = path.partition(".")[2]
            setattr(tables[path][name], name, tables[path][name])  # It hides its module, as in `ops.exp.exp`.
    prepare_compiler(value for table in tables.values() for value in table.values())
    add_safe_globals([BlksprsTensor])
    return tables
