"""Exports at work: in a C program, and through the Python callable."""

import functools
import math
import struct
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch

import foveal
from foveal import _export as export
from tests.support.c_program import Program
from tests.support.export_cases import CASES, ON_GPU, addmm_launcher, exported
from tests.support.mock_cuda import driver_fixture, pytestmark  # noqa: F401
from tests.support.reference import compare

ALL = CASES | ON_GPU
LAYOUTS = [(1, "contiguous"), (3, "packed"), (2, "heads first")]


@functools.cache
def program():
    counts = {name: 5 for name in ALL if (exported() / f"{name}.c").exists()}
    return Program(exported(), counts | {"addmm": 6})


def attend_in_c(name, batch, layout, with_lse=True, **environment):
    inputs = ALL[name].inputs(batch, layout)
    out, lse = (tensor.fill_(math.nan) for tensor in ALL[name].outputs(inputs[0]))
    assert program()(name, *inputs, out, lse if with_lse else None, **environment) == 0
    return inputs, {"out": out, "lse": lse}


def addmm_operands(is_aligned):
    m, n, k = (64, 96, 128) if is_aligned else (37, 50, 71)
    bias, a, b = torch.randn(m, n).half(), torch.randn(m, k).half(), torch.randn(k, n).half()
    return bias, a, b if is_aligned else b.T.contiguous().T, torch.full((m, n), math.nan).half()


def addmm_in_c(is_aligned, **environment):
    bias, a, b, out = addmm_operands(is_aligned)
    assert program()("addmm", bias, a, b, struct.pack("e", -1.5), struct.pack("d", 0.25), out, **environment) == 0
    return bias, a, b, out


def check_addmm(bias, a, b, out):
    wanted = torch.addmm(bias.double(), a.double(), b.double(), beta=-1.5, alpha=0.25)
    torch.testing.assert_close(out.double(), wanted, rtol=2e-3, atol=2e-3)


def check_attention(name, inputs, results):
    results = {each: tensor.cuda() for each, tensor in results.items()}
    compare([tensor.cuda() for tensor in inputs], ALL[name].pattern, scale=ALL[name].scale, backward=False, got=results)


@pytest.mark.parametrize("name", CASES)
def test_a_c_program_launches_attention(driver, name):
    for batch, layout in LAYOUTS:
        _, results = attend_in_c(name, batch, layout, with_lse=batch > 1, **driver.environment)
        assert len(driver.take("launch")) == (4 if name == "dilated" else 2)
        assert results["out"].isnan().all()  # The mock runs nothing.


@pytest.mark.parametrize("is_aligned", [True, False])
def test_a_c_program_launches_addmm(driver, is_aligned):
    addmm_in_c(is_aligned, **driver.environment)
    parameters = driver.take("launch")[0]["parameters"]
    assert parameters[3:5] == [struct.pack("f", -1.5), struct.pack("f", 0.25)]
    numbers = [64, 96, 128, 96, 128, 96, 96] if is_aligned else [37, 50, 71, 50, 1, 71, 1, 1, 71, 50, 1]
    assert parameters[6:] == [struct.pack("i" if is_aligned else "q", n) for n in numbers] + [bytes(8)] * 2


@pytest.mark.hopper
@pytest.mark.parametrize("name", ALL)
def test_attention_in_c_matches_pytorch(name):
    assert f"by the {ALL[name].kernel} kernel" in (exported() / f"{name}.h").read_text()
    check_attention(name, *attend_in_c(name, 3, "packed"))


@pytest.mark.hopper
@pytest.mark.parametrize("is_aligned", [True, False])
def test_addmm_in_c_matches_pytorch(is_aligned):
    check_addmm(*addmm_in_c(is_aligned))


def loaded(name):
    """A library of its own, which has loaded nothing yet."""
    with tempfile.TemporaryDirectory() as folder:
        library = export.build_library(name, (exported() / f"{name}.c").read_text())
        Path(folder, f"{name}.so").write_bytes(library)
        return export.load(folder, name)


def on_gpu(name, batch, layout="contiguous"):
    """Inputs, outputs that hold NaN, and a normal call's results."""
    case = ALL[name]
    inputs = case.inputs(batch, layout, functools.partial(torch.randn, device="cuda"))
    outputs = [tensor.fill_(math.nan) for tensor in case.outputs(inputs[0])]
    return inputs, outputs, foveal.attention(*inputs, case.pattern, scale=case.scale, return_lse=True)


def check_close(results, wanted):
    """A rule's boxes may come in another order than the device lists them in."""
    for result, each in zip(results, wanted, strict=True):
        torch.testing.assert_close(result, each, rtol=2e-2, atol=1e-2)


@pytest.mark.hopper
@pytest.mark.parametrize("name", CASES)
def test_the_callable_takes_views_any_batch_and_no_lse(name):
    function = loaded(name)
    for batch, layout in [*LAYOUTS, (70, "shared"), *[(2, "cropped")] * (name != "joined")]:
        inputs, outputs, wanted = on_gpu(name, batch, layout)
        function(*inputs, *outputs)
        check_close(outputs, wanted)
        function(*inputs, outputs[0].fill_(math.nan), None)
        check_close(outputs, wanted)
    with pytest.raises(export.LaunchError, match="returned 1"):
        function(*inputs, outputs[0][:1], None)


@pytest.mark.hopper
def test_threads_and_streams():
    function, calls = loaded("causal"), [on_gpu("causal", 2 + n) for n in range(6)]
    streams = [None, None, *(torch.cuda.Stream() for _ in calls[2:])]
    torch.cuda.synchronize()

    def work(call, stream):
        with torch.cuda.stream(stream):
            for _ in range(20):
                function(*call[0], *call[1])

    with ThreadPoolExecutor(len(calls)) as pool:
        list(pool.map(work, calls, streams))
    torch.cuda.synchronize()
    for _, outputs, wanted in calls:
        check_close(outputs, wanted)


@pytest.mark.hopper
@pytest.mark.parametrize("name", ["causal", "small"])
def test_graphs_captured_at_first_use_replay_side_by_side(name):
    function, calls = loaded(name), [on_gpu(name, 8), on_gpu(name, 9)]
    graphs, streams = [torch.cuda.CUDAGraph() for _ in calls], [torch.cuda.Stream() for _ in calls]
    for graph, (inputs, outputs, _) in zip(graphs, calls, strict=True):
        with torch.cuda.graph(graph):
            function(*inputs, *outputs)
    for _ in range(3):
        for _, outputs, _ in calls:
            outputs[0].fill_(math.nan)
        torch.cuda.synchronize()
        for graph, stream in zip(graphs, streams, strict=True):
            with torch.cuda.stream(stream):
                graph.replay()
        torch.cuda.synchronize()
        for _, outputs, wanted in calls:
            check_close(outputs, wanted)


@pytest.mark.gpu
@pytest.mark.skipif(bool(torch.version.hip), reason="needs an NVIDIA GPU")
def test_exports_run_on_the_current_gpu_and_fail_cleanly_on_another(tmp_path):
    architecture = export.architecture_of()
    bias, a, b, out = (tensor.cuda() for tensor in addmm_operands(False))
    export.export(addmm_launcher(architecture), tmp_path, library=True)
    export.load(tmp_path, "addmm")(bias, a, b, -1.5, torch.tensor(0.25), out)
    check_addmm(bias, a, b, out)
    other = export.architecture_of("sm_90" if architecture.capability < 90 else "sm_80")
    export.export(addmm_launcher(other), tmp_path, library=True)
    with pytest.raises(export.LaunchError, match="another GPU architecture"):
        export.load(tmp_path, "addmm")(bias, a, b, -1.5, 0.25, out)
