"""From a `LaunchPlan` to the launches of a C function."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from .._errors import UnsupportedError
from .._runtime import Buffer, LaunchPlan, buffers, launch_plan
from .._runtime import expressions as ex
from .._runtime.compiling import finish_compiling
from .._runtime.expressions import Integer
from .._runtime.kernel import blame_triton
from .._runtime.parameters import flatten_arguments, parameter_paths
from .._runtime.tables import Tables
from .architecture import Architecture
from .kernels import embed, without_paths
from .model import Descriptor, Launch


def launches_of(plan: LaunchPlan, inputs: Sequence[Integer], architecture: Architecture) -> tuple[Launch, ...]:
    """Compile a plan that only launches kernels. `inputs` are the addresses of its inputs."""
    from .._runtime.triton_compat import targeting

    finish_compiling()  # Triton has one target for all threads.
    addresses = list(inputs)
    for slot in plan.slots[len(inputs) :]:
        if isinstance(slot, Tables):
            addresses.append(ex.address(ex.Table(slot.words.astype("<i4").tobytes())))
        elif isinstance(slot, launch_plan.Counter):
            addresses.append(ex.counter())
        else:
            raise UnsupportedError("this call needs scratch memory, which an exported launcher does not have")

    def convert(argument: Any) -> Any:
        if isinstance(argument, buffers.Descriptor):
            return Descriptor(convert(argument.base), argument.shape, argument.strides)
        return addresses[argument.slot] + argument.offset if isinstance(argument, Buffer) else argument

    launches = []
    for step in plan.steps:
        if not isinstance(step, launch_plan.Launch):
            raise UnsupportedError("this call needs PyTorch's operations, which an exported launcher does not have")
        try:
            with targeting(architecture.name, architecture.target), without_paths():
                compiled = step.kernel.compile(step.config, step.arguments)
        except Exception as error:  # Triton has no common base class for what can go wrong here.
            raise blame_triton(error, f"compile for {architecture.name}") from error
        arguments = tuple(map(convert, flatten_arguments(parameter_paths(compiled), step.arguments)))
        launches.append(Launch(embed(compiled, architecture), step.programs, arguments))
    return tuple(launches)
