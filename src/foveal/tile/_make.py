"""`make`, `jit` and `build`."""

from __future__ import annotations

import os
import sys
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

from . import _front as front
from ._aot import library
from ._aot.configs import Configs
from ._aot.design import designs_of
from ._runtime.candidates import candidates

Choices = int | Iterable[int] | None


def make(
    arrangement: Callable[..., Any],
    application: Callable[..., Any],
    tensors: Iterable[Any],
    caller: str = "torch",
    kernel_name: str | None = None,
    output_dir: str | os.PathLike[str] | None = None,
    num_warps: Choices = None,
    num_stages: Choices = None,
    max_num_configs: int | None = None,
    *,
    arch: str | None = None,
) -> Callable[..., None]:
    """A kernel that runs `application` once for each element of the outermost level of `arrangement(*tensors)`.

    Args:
        caller: `"torch"` for a kernel that takes PyTorch tensors, on a GPU or in Triton's interpreter on a CPU.
            `"cuda"` exports it as `N.c`, `N.h` and `N.so`, and returns a function that calls the last.
        kernel_name: `N`, the application's name by default.
        output_dir: an existing directory, for an export.
        num_warps, num_stages: one value, or several to tune. The defaults are 8, and as many stages as fit.
        max_num_configs: tune only so many candidates, evenly spaced.
        arch: the GPU to export for, such as `"sm_90"`. The default is the current one.

    Raises:
        ValueError: the program is wrong. The message has its file and line.
        FileExistsError: an export would replace a file that it did not write.
    """
    if caller not in ("torch", "cuda"):
        raise ValueError(f'caller must be "torch" or "cuda", got {caller!r}')
    if caller == "torch" and arch is not None:
        raise ValueError(f'arch is for exports, so it needs caller="cuda", got arch={arch!r} without it')
    bound = front.bound(application)
    name = front.name_of(bound, kernel_name)
    program = front.program_of(name, bound, front.arrange(arrangement, tensors), arrangement)
    if caller == "cuda":
        (design,) = designs_of(program, num_warps, num_stages, max_num_configs)
        return library.make(design, name, library.folder_of(output_dir), arch)

    from ._runtime.kernel import Kernel

    return Kernel(name, application, program, candidates(program, num_warps, num_stages, max_num_configs))


def jit(
    func: Callable[..., Any] | None = None,
    *,
    caller: str = "torch",
    kernel_name: str | None = None,
    num_warps: Choices = None,
    num_stages: Choices = None,
    max_num_configs: int | None = None,
) -> Any:
    """A decorator like `make`, for an application whose parameters are annotated with arranged tensors."""
    if caller != "torch":
        raise ValueError(f'jit\'s caller must be "torch", got {caller!r}: export with make, which takes an output_dir')
    names = dict(sys._getframe(1).f_locals)

    def decorate(application: Callable[..., Any]) -> Callable[..., None]:
        arranged = front.annotated(front.bound(application), names)
        return make(
            lambda: arranged, application, (), caller, kernel_name, None, num_warps, num_stages, max_num_configs
        )

    return decorate if func is None else decorate(func)


def build(
    premake: Callable[..., Any],
    configs: Iterable[tuple[Sequence[Any], Mapping[str, Any], Mapping[str, Any]]],
    *,
    meta_parameters: Iterable[str] | None = None,
    caller: str | None = None,
    kernel_name: str | None = None,
    output_dir: str | os.PathLike[str] | None = None,
    lazy: bool = False,
    arch: str | None = None,
) -> Callable[..., None]:
    """Export several kernels behind one `launch_N`. Files that are up to date are used as they are.

    The launcher and the returned function take the application's arguments, and then select a config: by a value for
    each parameter of `premake`, and then for each compilation key.

    Args:
        premake: returns `(arrangement, application, tensors)`.
        configs: each is `(args, kwargs, compilation_configs)`. The first two go to `premake`, and the last to `make`.
        meta_parameters: parameters of `premake` that are tuned now, together with the compilation keys. None of these
            is then a selector.
        caller: only `"cuda"`, the default.
        kernel_name, output_dir, arch: as for `make`.
        lazy: build at the first call.
    """
    if caller not in (None, "cuda"):
        raise ValueError(f'build\'s caller must be "cuda", got {caller!r}')
    checked, folder = Configs(premake, configs, meta_parameters), library.folder_of(output_dir)

    from ._aot import building

    return building.build(checked, kernel_name, folder, arch, lazy)
