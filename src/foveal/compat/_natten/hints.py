"""NATTEN's tuning arguments. They are validated and have no effect: foveal's planner makes these choices."""

from __future__ import annotations

import enum
from collections.abc import Callable, Mapping
from typing import Any

from torch import Tensor

from .arguments import ArgumentError

_FAMILIES = "cutlass", "hopper", "blackwell", "flex"
_SCHEDULES = "non", "coop", "pp"
_FLAGS = "backward_use_pt_reduction", "run_persistent_kernel", "torch_compile"
_SIZES = "q_tile_size", "kv_tile_size", "backward_q_tile_size", "backward_kv_tile_size", "backward_kv_splits"
_SHAPES = "q_tile_shape", "kv_tile_shape", "backward_q_tile_shape", "backward_kv_tile_shape", "backward_kv_splits"
_USUAL_FLAGS, _UNSET = (False, True, False), (None,) * 5
_BACKENDS = {kind: tuple(f"{family}-{kind}" for family in _FAMILIES) for kind in ("fna", "fmha")}


class KernelSchedule(enum.Enum):
    NonPersistent = 0
    WarpSpecializedCooperative = 1
    WarpSpecializedPingpong = 2


def check_neighborhood(rank: int, backend: Any, shapes: tuple[Any, ...], flags: tuple[Any, ...], schedule: Any) -> None:
    if backend is not None or schedule is not None or flags != _USUAL_FLAGS:
        _check_common("fna", backend, flags, schedule)
    if shapes == _UNSET:
        return
    for name, shape in zip(_SHAPES, shapes, strict=True):
        if shape is not None and not _is_shape(shape, rank):
            raise ArgumentError(f"{name} must be None or a positive integer for each of {rank} axes, got {shape!r}")


def check_dense(backend: Any, sizes: tuple[Any, ...], flags: tuple[Any, ...], schedule: Any) -> None:
    if backend is not None or schedule is not None or flags != _USUAL_FLAGS:
        _check_common("fmha", backend, flags, schedule)
    if sizes == _UNSET:
        return
    for name, size in zip(_SIZES, sizes, strict=True):
        if size is not None and not _are_counts(size):
            raise ArgumentError(f"{name} must be None or a positive integer, got {size!r}")


def check_tiling_config(na_dim: int, tiling_config: Any) -> Any:
    """Returns 0.17's tile shapes of queries and keys."""
    if not _are_shapes(tiling_config, 2, na_dim):
        raise ArgumentError(f"a tiling config must be two shapes of {na_dim} positive integers, got {tiling_config!r}")
    return tiling_config


def check_backward_tiling_config(na_dim: int, tiling_config: Any) -> Any:
    """Returns 0.17's tile shapes of queries and keys, splits of the keys, and flag for PyTorch's reduction."""
    is_four = isinstance(tiling_config, (tuple, list)) and len(tiling_config) == 4
    if not (is_four and _are_shapes(tiling_config[:3], 3, na_dim) and isinstance(tiling_config[3], bool)):
        raise ArgumentError(
            f"a backward tiling config must be three shapes of {na_dim} positive integers and a bool, "
            f"got {tiling_config!r}"
        )
    return tiling_config


def check_attention_kwargs(options: Any) -> None:
    check_mapping("attention_kwargs", options)
    known = "backend", *_SIZES, *_FLAGS, "kernel_schedule"
    for name in options:
        if name not in known:
            raise ArgumentError(f"attention_kwargs may hold {', '.join(known)}, got {name!r}")
    sizes = tuple([options.get(name) for name in _SIZES])
    flags = tuple([options.get(name, False) for name in _FLAGS])
    check_dense(options.get("backend"), sizes, flags, options.get("kernel_schedule"))


def check_mapping(name: str, options: Any) -> None:
    if not isinstance(options, (dict, Mapping)):
        raise ArgumentError(f"{name} must be None or a dict, got {options!r}")


def checked_flag(name: str, flag: Any) -> bool:
    if flag is True or flag is False:
        return flag
    if not isinstance(flag, int) or flag not in (0, 1):
        raise ArgumentError(f"{name} must be a bool, got {flag!r}")
    return bool(flag)


def _check_common(kind: str, backend: Any, flags: tuple[Any, ...], schedule: Any) -> None:
    if backend is not None and backend not in _BACKENDS[kind]:
        raise NotImplementedError(f"backend must be None or one of {_BACKENDS[kind]}, got {backend!r}")
    if schedule is not None and not isinstance(schedule, KernelSchedule) and schedule not in _SCHEDULES:
        raise ArgumentError(f"kernel_schedule must be None, a KernelSchedule or one of {_SCHEDULES}, got {schedule!r}")
    for name, flag in zip(_FLAGS, flags, strict=True):
        checked_flag(name, flag)


def _are_counts(*numbers: Any) -> bool:
    return all([isinstance(n, int) and not isinstance(n, bool) and n > 0 for n in numbers])  # noqa: C419


def _is_shape(shape: Any, rank: int) -> bool:
    return isinstance(shape, (tuple, list)) and len(shape) == rank and _are_counts(*shape)


def _are_shapes(shapes: Any, count: int, rank: int) -> bool:
    is_listed = isinstance(shapes, (tuple, list)) and len(shapes) == count
    return is_listed and all([_is_shape(shape, rank) for shape in shapes])  # noqa: C419


def config_getters() -> dict[str, Any]:
    """Each lists one choice, which leaves the tiles open. That of a Hopper forward pass also holds a schedule."""
    getters = {}
    for kind in _BACKENDS:
        getters[f"get_configs_for_flex_{kind}"] = _listing((None, None))
        for family in ("cutlass", "cutlass_hopper", "cutlass_blackwell"):
            forward = ((None, None), None) if family == "cutlass_hopper" else (None, None)
            getters[f"get_configs_for_{family}_{kind}"] = _listing(forward)
            getters[f"get_bwd_configs_for_{family}_{kind}"] = _listing((None, None))
    return getters


def _listing(choice: tuple[Any, ...]) -> Callable[..., list[Any]]:
    def get_configs(query: Tensor, key: Tensor, value: Tensor) -> list[Any]:
        """The tile choices to try. There is one, since foveal picks its own tiles."""
        for name, tensor in (("query", query), ("key", key), ("value", value)):
            if not isinstance(tensor, Tensor):
                raise ArgumentError(f"{name} must be a tensor, got {type(tensor).__name__}")
        return [choice]

    return get_configs
