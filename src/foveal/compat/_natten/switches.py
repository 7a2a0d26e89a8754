"""NATTEN's process-wide switches and probes.

TF32 and determinism are PyTorch's switches, which foveal follows. `fused` decides how modules run. The rest is
remembered for its getters, and has no effect.
"""

from __future__ import annotations

import enum
from collections.abc import Callable
from typing import Any

import torch

from .arguments import ArgumentError
from .hints import checked_flag


class MemoryUsagePreference(enum.Enum):
    Default = 0
    Strict = 1
    Unrestricted = 2


state: dict[str, Any] = {}


def reset(*, kv_parallel: bool) -> None:
    state.update(fused=True, kv_parallel=kv_parallel, memory=MemoryUsagePreference.Default, tiled=True, gemm=True)
    state.update(forward_pass=False, backward_pass=False, thorough_mode_forward=False, thorough_mode_backward=False)
    state.update(flex_compile=False, flex_backprop=False, deterministic=False, owns_determinism=False)


def use_deterministic_algorithms(mode: bool = True) -> None:
    """Turns PyTorch's switch on, so that operations without a repeatable form warn. It turns off only what it set."""
    is_on = torch.are_deterministic_algorithms_enabled()
    if checked_flag("mode", mode) and not is_on:
        torch.use_deterministic_algorithms(True, warn_only=True)
    elif not mode and state["owns_determinism"] and torch.is_deterministic_algorithms_warn_only_enabled():
        torch.use_deterministic_algorithms(False)
    state.update(deterministic=bool(mode), owns_determinism=bool(mode) and (state["owns_determinism"] or not is_on))


def use_kv_parallelism_in_fused_na(mode: bool = True) -> None:
    if checked_flag("mode", mode) and state["deterministic"]:
        raise RuntimeError("KV parallelism cannot be enabled after natten.use_deterministic_algorithms()")
    state["kv_parallel"] = bool(mode)


def set_memory_usage_preference(pref: str = "default") -> None:
    known = [each.name.lower() for each in MemoryUsagePreference]
    if pref not in known:
        raise ArgumentError(f"pref must be one of {known}, got {pref!r}")
    state["memory"] = MemoryUsagePreference[pref.title()]


def use_fused_na(
    mode: bool = True, kv_parallel: bool = True, use_flex_attention: bool = False, force_flex_attention: bool = False
) -> None:
    """Whether modules of generation 0.17 run fused, as they do at first."""
    checked_flag("use_flex_attention", use_flex_attention)
    checked_flag("force_flex_attention", force_flex_attention)
    is_fused, is_parallel = checked_flag("mode", mode), checked_flag("kv_parallel", kv_parallel)
    state.update(fused=is_fused, kv_parallel=is_fused and is_parallel)


def use_flex_attention(mode: bool = True) -> None:
    state["fused"] |= checked_flag("mode", mode)


def use_autotuner(
    forward_pass: bool | None = None,
    backward_pass: bool | None = None,
    thorough_mode_forward: bool | None = None,
    thorough_mode_backward: bool | None = None,
    warmup_steps_forward: int | None = None,
    warmup_steps_backward: int | None = None,
    steps_forward: int | None = None,
    steps_backward: int | None = None,
) -> None:
    given = {name: value for name, value in locals().items() if value is not None}
    for name, count in given.items():
        if name not in state and (type(count) is not int or count < 0):
            raise ArgumentError(f"{name} must be None or a number of steps, got {count!r}")
    state.update({name: checked_flag(name, flag) for name, flag in given.items() if name in state})


def allow_flex_compile(mode: bool = True, backprop: bool = False) -> None:
    is_allowed, for_backprop = checked_flag("mode", mode), checked_flag("backprop", backprop)
    state.update(flex_compile=is_allowed, flex_backprop=is_allowed and for_backprop)


def allow_flex_compile_backprop(mode: bool = True) -> None:
    state["flex_backprop"] = checked_flag("mode", mode)
    state["flex_compile"] |= bool(mode)


def has_tf32_gemm(device_index: Any = None) -> bool:
    is_nvidia = torch.cuda.is_available() and not torch.version.hip
    if not is_nvidia or (isinstance(device_index, (str, torch.device)) and torch.device(device_index).type != "cuda"):
        return False
    return torch.cuda.get_device_capability(device_index) >= (8, 0)


def _on_every_device() -> Callable[..., bool]:
    return lambda device_index=None: True


def _getter(key: str) -> Callable[[], Any]:
    return lambda: state[key]


def _prefers(preference: MemoryUsagePreference) -> Callable[[], bool]:
    return lambda: state["memory"] is preference


def _toggle(name: str, short: str, write: Callable[[bool], None], read: Callable[[], bool]) -> dict[str, Any]:
    def setter(mode: bool) -> Callable[[], bool]:
        def set_and_read() -> bool:
            write(mode)
            return read()

        return set_and_read

    return {
        f"use_{name}": lambda mode=True: write(checked_flag("mode", mode)),
        f"is_{name}_enabled": read,
        f"enable_{short}": setter(True),
        f"disable_{short}": setter(False),
    }


def _allow_tf32(mode: bool) -> None:
    if mode != _allows_tf32():  # PyTorch's other setters can leave a state in which its getters raise.
        torch.set_float32_matmul_precision("high" if mode else "highest")


def _allows_tf32() -> bool:
    return torch.backends.cuda.matmul.fp32_precision == "tf32"


def lasting() -> dict[str, Any]:
    """Of both 0.17 and 0.21."""
    return {
        "use_deterministic_algorithms": use_deterministic_algorithms,
        "are_deterministic_algorithms_enabled": torch.are_deterministic_algorithms_enabled,
        "use_kv_parallelism_in_fused_na": use_kv_parallelism_in_fused_na,
        "is_kv_parallelism_in_fused_na_enabled": lambda: (
            state["kv_parallel"] and not torch.are_deterministic_algorithms_enabled()
        ),
        "set_memory_usage_preference": set_memory_usage_preference,
        "get_memory_usage_preference": _getter("memory"),
        **{f"is_memory_usage_{each.name.lower()}": _prefers(each) for each in MemoryUsagePreference},
    }


def oldest() -> dict[str, Any]:
    """Of every release up to 0.17."""
    return {
        **_toggle("tiled_na", "tiled_na", lambda mode: state.update(tiled=mode), _getter("tiled")),
        **_toggle("gemm_na", "gemm_na", lambda mode: state.update(gemm=mode), _getter("gemm")),
        **_toggle("tf32_in_gemm_na", "tf32", _allow_tf32, _allows_tf32),
        **{f"has_{feature}": _on_every_device() for feature in ("half", "bfloat", "gemm", "fp32_gemm", "fp64_gemm")},
        "has_cuda": torch.cuda.is_available,
        "has_tf32_gemm": has_tf32_gemm,
    }


def older() -> dict[str, Any]:
    """Of 0.17 alone."""
    names = {
        **dict.fromkeys(["use_fused_na", "use_fna"], use_fused_na),
        **dict.fromkeys(["is_fused_na_enabled", "is_fna_enabled"], _getter("fused")),
        **dict.fromkeys(["use_flex_attention", "force_flex_attention"], use_flex_attention),
        "use_autotuner": use_autotuner,
        "disable_autotuner": lambda: use_autotuner(False, False, False, False),
        "is_autotuner_enabled": lambda: state["forward_pass"] or state["backward_pass"],
        "has_fna": _on_every_device(),
        "has_fused_na": _on_every_device(),
    }
    for way in ("forward", "backward"):
        names[f"is_autotuner_enabled_for_{way}"] = _getter(f"{way}_pass")
        names[f"is_autotuner_thorough_for_{way}"] = _getter(f"thorough_mode_{way}")
    return names


def newer() -> dict[str, Any]:
    """Of 0.21 alone."""
    return {
        "allow_flex_compile": allow_flex_compile,
        "allow_flex_compile_backprop": allow_flex_compile_backprop,
        "disable_flex_compile": lambda: allow_flex_compile(False),
        "disable_flex_compile_backprop": lambda: allow_flex_compile_backprop(False),
        "is_flex_compile_allowed": _getter("flex_compile"),
        "is_flex_compile_backprop_allowed": _getter("flex_backprop"),
    }
