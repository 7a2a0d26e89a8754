"""The exports that tests share. Run with a folder, it makes them there, for sm_90 and without a GPU."""

import dataclasses
import functools
import importlib
import os
import sys
import tempfile
from pathlib import Path
from typing import NamedTuple

import torch

import foveal
from foveal import _cli as cli
from foveal import _export as export
from foveal._core.kernels.contract import Inputs, Outputs
from foveal._core.kernels.selection_input import SelectionInput
from foveal._core.ops.checks import checked_pattern
from foveal._core.ops.operators import describe_call
from foveal._core.planning.problem import Hardware
from foveal._runtime import Layout, Planner
from foveal._runtime import expressions as ex
from foveal._runtime.tables import Tables
from tests.support.c_program import run

SM_90 = export.architecture_of("sm_90")


class Case(NamedTuple):
    kernel: str
    text: str
    tokens: tuple[int, ...]
    heads: int
    kv_heads: int
    dim: int
    value_dim: int
    dtype: str = "bfloat16"
    scale: float | None = None

    @property
    def pattern(self):
        return eval(self.text, dict(vars(foveal)))

    @property
    def flags(self):
        values = self._asdict() | {"kernel": None, "text": None, "pattern": self.text}
        values["tokens"] = "x".join(map(str, self.tokens))
        return [f"--{name.replace('_', '-')}={value}" for name, value in values.items() if value is not None]

    def inputs(self, batch, layout="contiguous", make=torch.randn):
        new = functools.partial(make, dtype=getattr(torch, self.dtype))
        sizes = (self.heads, self.dim), (self.kv_heads, self.dim), (self.kv_heads, self.value_dim)
        if layout == "packed":
            widths = [heads * dim for heads, dim in sizes]
            parts = new(batch, *self.tokens, sum(widths)).split(widths, -1)
            return [part.unflatten(-1, size) for part, size in zip(parts, sizes, strict=True)]
        if layout == "heads first":
            return [new(batch, heads, *self.tokens, dim).movedim(1, -2) for heads, dim in sizes]
        if layout == "shared":
            return [new(1, *self.tokens, *size).expand(batch, *self.tokens, *size) for size in sizes]
        last = self.tokens[-1]
        return [new(batch, *self.tokens[:-1], last + 3 * (layout == "cropped"), *s)[..., :last, :, :] for s in sizes]

    def outputs(self, query):
        rows = query.shape[:-1]
        return query.new_empty(*rows, self.value_dim), query.new_empty(rows, dtype=torch.float32)


CASES = {
    "causal": Case("hopper", "Causal()", (1000,), 4, 2, 128, 128),
    "dilated": Case("hopper", "Neighborhood((25, 23), dilation=2)", (53, 48), 2, 2, 64, 32, "float16", 0.2),
    "small": Case("portable small-window", "Neighborhood((7, 7))", (28, 30), 4, 4, 32, 32),
    "joined": Case("portable", "Window(40, 0) | Prefix(150)", (15, 20), 2, 1, 20, 12, "float16"),
}
ON_GPU = {
    "image": Case("hopper", "Neighborhood((33, 33), stride=(1, 4), causal=(True, False))", (48, 64), 2, 2, 128, 128),
    "narrow": Case("hopper", "Causal()", (700,), 3, 3, 64, 64),
    "prefix": Case("hopper", "Causal() | Prefix(300)", (1000,), 2, 2, 128, 128),
    "spaced": Case("portable small-window", "Neighborhood((7, 7), dilation=2)", (29, 30), 2, 2, 32, 32),
    "single": Case("portable", "None", (10, 20), 2, 2, 64, 64, "float32"),
}
"""More than the tests without a GPU have time to compile."""


def normal_plan(case, inputs, outputs, multiprocessors=132):
    """The plan of a normal call on an H200, but that a rule's tables are made on the host."""
    from foveal._cli.export.host_plan import listed_tables

    problem, posed = describe_call(Inputs(*inputs), checked_pattern(case.pattern), case.scale)
    problem = dataclasses.replace(problem, hardware=Hardware("sm_90", multiprocessors, SM_90.shared_memory))
    planner, selection = Planner(torch.device("cpu"), is_exported=True), posed.selection
    buffers = [planner.input(Layout.of(tensor)) for tensor in (*inputs, *outputs)]
    listed = selection and SelectionInput(
        selection.rule, buffers[0], (), lambda *a: Tables(listed_tables(selection, *a))
    )
    kernels = importlib.import_module(f"foveal._core.kernels.{case.kernel.split()[0]}.forward")
    kernels.forward(problem, Inputs(*buffers[:3], (), listed), Outputs(*buffers[3:]))
    return planner.finish(None)


def addmm_launcher(architecture):
    """`out = beta * bias + alpha * a @ b`, with a variant for aligned rows and one for anything."""
    from tests.support.addmm_kernel import BLOCK, addmm

    tensors = {"bias": 0, "a": 1, "b": 2, "out": 5}
    arguments = {name: ex.pointer(place) for name, place in tensors.items()}
    arguments |= {"beta": export.ScalarValue(3), "alpha": export.ScalarValue(4)}
    arguments |= {"m": ex.size(1, 0), "n": ex.size(2, 1), "k": ex.size(1, 1)}
    rows, columns = ({f"{n}_{axis}": ex.stride(place, axis) for n, place in tensors.items()} for axis in (0, 1))
    arguments |= rows | columns
    programs = ex.ceil_div(arguments["m"], BLOCK) * ex.ceil_div(arguments["n"], BLOCK)
    kinds = *[export.Tensor("fp16", 2)] * 3, export.Scalar("fp16"), export.Scalar("fp32"), export.Tensor("fp16", 2)
    checks = (ex.equal(ex.size(1, 1), ex.size(2, 0)),)

    def variant(index, constants, multiples, conditions):
        types = dict.fromkeys(arguments, index) | dict.fromkeys(tensors, "*fp16") | {"alpha": "fp32", "beta": "fp32"}
        kernel = export.compile_kernel(addmm, architecture, types, {"BLOCK": BLOCK, **constants}, multiples)
        passed = tuple(arguments[name] for name in addmm.arg_names if name in arguments and name not in constants)
        return export.Variant(kinds, (export.Launch(kernel, programs, passed),), tuple(conditions), checks)

    aligned = [*tensors, *rows]
    conditions = [ex.is_multiple(arguments[name], 16) for name in aligned] + [ex.equal(s, 1) for s in columns.values()]
    conditions += [ex.size(place, 0) * ex.stride(place, 0) < 2**30 for place in tensors.values()]
    variants = variant("i32", dict.fromkeys(columns, 1), aligned, conditions), variant("i64", {}, (), ())
    return export.Launcher("addmm", ("bias", "a", "b", "beta", "alpha", "out"), variants)


@functools.cache
def _made():
    folder = tempfile.TemporaryDirectory()
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path), "TRITON_INTERPRET": "0"}
    run(
        sys.executable,
        "-m",
        __spec__.name,
        folder.name,
        *CASES,
        *ON_GPU if torch.cuda.is_available() else (),
        env=environment,
    )
    return folder


def exported():
    """The folder that has them all."""
    return Path(_made().name)


def main(folder, *names):
    """Beside each attention export goes the device code of a normal call, as `N.cubin`."""
    from foveal._runtime.triton_compat import targeting

    export.export(addmm_launcher(SM_90), folder)
    for name in names:
        case = (CASES | ON_GPU)[name]
        assert cli.main(["export", name, "--arch=sm_90", f"--output-dir={folder}", *case.flags]) == 0
        inputs = case.inputs(2)
        kernel, _, config, arguments = normal_plan(case, inputs, case.outputs(inputs[0])).steps[0]
        with targeting(SM_90.name, SM_90.target), export.without_paths():
            Path(folder, f"{name}.cubin").write_bytes(kernel.compile(config, arguments).asm["cubin"])


if __name__ == "__main__":
    main(*sys.argv[1:])
