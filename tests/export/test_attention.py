"""Exported attention asks of the driver what a normal call would."""

import ctypes
import functools
import math
import shutil
import struct
import sys
import tempfile
from pathlib import Path

import numpy as np
import pytest
import torch

import foveal
from foveal import _export as export
from foveal._core.patterns import Call
from foveal._core.planning.plan import Run, Tile, Tiling
from foveal._export.calling import CTensor
from tests.support.c_program import STRICT, run
from tests.support.export_cases import CASES, exported, normal_plan
from tests.support.mock_cuda import build, driver_fixture, launch, needs_cpp, pytestmark  # noqa: F401
from tests.support.reference import compare, dense_mask
from tests.support.snippets import blocks

pytest.importorskip("triton")

from foveal._cli.export.host_plan import listed_tables
from foveal._core.kernels.selection_input import SelectionInput
from foveal._runtime.tables import Tables
from tests.support.parameters import check_launches


@functools.cache
def launcher(name):
    return build(exported(), name)


def operands(name, batch=2, layout="contiguous"):
    inputs = CASES[name].inputs(batch, layout, torch.empty)
    return [*inputs, *CASES[name].outputs(inputs[0])]


def number(parameter):
    return int.from_bytes(parameter, "little")


@pytest.mark.parametrize("name", CASES)
@pytest.mark.parametrize(
    ("batch", "layout", "device"),
    [(1, "contiguous", 0), (2, "packed", 0), (3, "heads first", 1), (37, "shared", 1), (300, "packed", 0)],
)
def test_parameters_are_those_of_a_normal_call(driver, name, batch, layout, device):
    driver.new_context(device)
    check_parameters(driver, name, operands(name, batch, layout), (132, 20)[device])


@pytest.mark.parametrize("name", ["causal", "dilated", "small"])
def test_a_crop_is_read_in_place(driver, name):
    check_parameters(driver, name, operands(name, 2, "cropped"), 132)


def check_parameters(driver, name, tensors, multiprocessors):
    assert launch(launcher(name), *tensors) == 0
    plan = normal_plan(CASES[name], tensors[:3], tensors[3:], multiprocessors)
    assert len(plan.steps) == (2 if name == "dilated" else 1)
    check_launches(driver.take(), plan, dict(enumerate(tensor.data_ptr() for tensor in tensors)))


@pytest.mark.parametrize("name", CASES)
def test_the_kernel_is_that_of_a_normal_call(driver, name):
    assert f"by the {CASES[name].kernel} kernel" in (exported() / f"{name}.h").read_text()
    assert launch(launcher(name), *operands(name)) == 0
    event, cubin = driver.take("launch")[0], (exported() / f"{name}.cubin").read_bytes()
    assert ctypes.string_at(event["image"], len(cubin)) == cubin
    assert event["threads"] == {"causal": 384, "dilated": 384, "small": 32, "joined": 128}[name]
    for folder in (Path(foveal.__file__).parent, sys.prefix, tempfile.gettempdir() + "/"):
        assert str(folder).encode() not in cubin + (exported() / f"{name}.c").read_bytes()


@pytest.mark.parametrize("name", CASES)
def test_without_lse_the_kernel_writes_a_spare_one(driver, name):
    tensors, tokens = operands(name), CASES[name].tokens
    assert launch(launcher(name), *tensors) == launch(launcher(name), *tensors[:4], None) == 0
    events = driver.take("launch", "allocate")
    first, *_, last = (event["parameters"] for event in events if event["call"] == "launch")
    place = first.index(struct.pack("Q", tensors[4].data_ptr()))
    spare, batch, *steps, head, _ = map(number, last[place : place + 7])
    assert [event["size"] for event in events if event.get("address") == spare] == [4 * math.prod(tokens)]
    shape = (1, 1, *tokens)[-3:] if name != "joined" else (1, 1, math.prod(tokens))
    assert (batch, head, np.dot(steps, np.subtract(shape, 1))) == (0, 0, math.prod(tokens) - 1)


def altered(tensor, axis=0, size=None, stride=None, address=None):
    shape, strides = list(tensor.shape), list(tensor.stride())
    shape[axis], strides[axis] = shape[axis] if size is None else size, strides[axis] if stride is None else stride
    return CTensor.of(tensor.data_ptr() if address is None else address, shape, strides)


@pytest.mark.parametrize("name", CASES)
def test_bad_tensors_start_nothing(driver, name):
    good = operands(name)
    for place, tensor in enumerate(good):
        bad = [altered(tensor, axis, size=size + 1) for axis, size in enumerate(tensor.shape)]
        bad += [altered(tensor, stride=-tensor.stride(0)), altered(tensor, stride=2**62), CTensor(tensor.data_ptr())]
        bad.append(altered(tensor, address=tensor.data_ptr() + 1))
        if place < 4:
            bad.append(altered(tensor, address=0))
        if place >= 3:
            bad += [altered(tensor, axis, stride=2 * stride) for axis, stride in enumerate(tensor.stride())]
        if place < 4 and name != "joined":
            bad += [altered(tensor, address=tensor.data_ptr() + 8), altered(tensor, -1, stride=2)]
            bad.append(altered(tensor, 1, stride=tensor.stride(1) + 4))
        for each in bad:
            assert launch(launcher(name), *good[:place], each, *good[place + 1 :]) == 1
    most = (2**31 - 2**26) // good[4][0].numel()
    for batch in (most + 1, 2**40, 2**63, 2**64 - 1):
        assert launch(launcher(name), *(altered(tensor, size=batch) for tensor in good)) == 1
    assert driver.take("launch") == []
    assert launch(launcher(name), *(altered(tensor, size=most) for tensor in good)) == 0


def test_views_that_the_kernel_cannot_address_are_refused(driver):
    assert launch(launcher("joined"), *operands("joined", 2, "cropped")) == 1  # No stride numbers its tokens.
    query, *rest = operands("causal")
    assert launch(launcher("causal"), altered(query, stride=2**39 + 8), *rest) == 1
    assert launch(launcher("causal"), altered(query, 1, stride=2**39), *rest) == 1
    assert driver.take("launch") == []


def test_an_empty_batch_needs_no_context(driver):
    driver.library.cuCtxSetCurrent(None)
    assert launch(launcher("causal"), *operands("causal", 0)) == 0
    assert driver.take() == []


@needs_cpp
def test_sources_compile_as_c_and_cpp_and_link_together(tmp_path):
    names = [*CASES, "addmm"]
    (tmp_path / "ninetoothed.h").write_text(export.SHARED_HEADER)
    (tmp_path / "all.c").write_text("".join(f'#include "{name}.c"\n' for name in names))
    headers = "".join(f'#include "{name}.h"\n' for name in [*names[:2], "ninetoothed", *names])
    call = "NineToothedTensor t = {0, 0, 0}; return launch_causal(0, t, t, t, t, t) != FOVEAL_FORMAT_causal;"
    (tmp_path / "main.c").write_text(f"{headers}int main(void) {{ {call} }}\n")
    flags = *STRICT, "-Wshadow", "-Wconversion", "-I", exported(), "-I", tmp_path
    run("cc", "-std=c11", *flags, "-fsyntax-only", "all.c", cwd=tmp_path)
    run("c++", "-x", "c++", *flags, "-c", "all.c", cwd=tmp_path)
    run("cc", "-std=c99", *flags, "main.c", "all.o", "-ldl", "-lpthread", cwd=tmp_path)
    run(tmp_path / "a.out")
    run("c++", "-x", "c++", "-std=c++11", *flags, "-fsyntax-only", "main.c", cwd=tmp_path)


def test_the_manuals_example_compiles():
    (example,) = blocks("export.md", "c")
    assert "launch_causal" in example
    run("cc", "-x", "c", "-std=c99", *STRICT, "-I", exported(), "-fsyntax-only", "-", input=example)


@pytest.mark.skipif(not shutil.which("nvcc"), reason="needs nvcc")
def test_nvcc_builds_a_library(tmp_path):
    run(
        "nvcc", "-shared", "-Xcompiler", "-fPIC", "--cudart=none", exported() / "causal.c", "-o", tmp_path / "causal.so"
    )
    assert export.load(tmp_path, "causal").signature.parameters == ("query", "key", "value", "out", "lse")


RULES = [
    (foveal.Causal() | foveal.Prefix(70), (200,), (1, 1, 32), (1, 1, 16)),
    (foveal.Prefix(0), (40,), (1, 1, 32), (1, 1, 16)),
    (foveal.Window(9, 3) & foveal.Prefix(60), (150,), (1, 1, 16), (1, 1, 32)),
    (foveal.Neighborhood((3, 5), dilation=(2, 1)) | foveal.Prefix(64), (13, 18), (1, 4, 8), (1, 2, 8)),
    (foveal.Neighborhood((3, 5, 7), stride=(1, 2, 3)) & foveal.Causal(), (5, 6, 9), (2, 2, 4), (2, 4, 4)),
]


@pytest.mark.parametrize(("pattern", "tokens", "row_box", "column_box"), RULES, ids=repr)
def test_a_plan_listed_on_the_host_holds_each_pair_once(pattern, tokens, row_box, column_box):
    selection = pattern._selection(Call(1, 1, tokens, tokens, torch.device("cpu")))
    tiling, shape = Tiling(selection.rule.geometry, row_box, column_box), selection.rule.key_shape
    tiles, runs, masks = listed_tables(selection, tiling, lambda masks: masks.astype(np.int32))
    masks = masks.reshape(-1, *row_box, *column_box)
    counts = np.zeros(np.add(shape * 2, (*row_box, *column_box[:2], 2 * column_box[2])), np.int8)
    for tile in tiles:
        own = runs[tile[Tile.FIRST_RUN] :][: tile[Tile.RUNS]]
        assert own[:, Run.LENGTH].sum() == tile[Tile.BOXES] > 0
        assert not own[tile[Tile.MASKED_RUNS] :, Run.MASK].any()
        for *origin, length, mask in own:
            for box in range(length):
                corner = *tile[:3], *origin[:2], origin[2] + box * column_box[2]
                counts[tuple(slice(a, a + n) for a, n in zip(corner, masks.shape[1:], strict=True))] += masks[mask]
    rows = counts[tuple(map(slice, shape))]
    wanted = dense_mask(pattern, tokens, tokens, 1, 1).numpy().reshape(*shape, *shape)
    assert np.array_equal(rows[(..., *map(slice, shape))], wanted)
    assert rows.sum() == wanted.sum()  # No padding shows.


@pytest.mark.interpreter
@pytest.mark.parametrize(
    ("pattern", "tokens"), [((foveal.Causal() | foveal.Prefix(70)), (130,)), (RULES[3][0], (9, 10))], ids=repr
)
def test_the_kernel_walks_a_plan_listed_on_the_host(pattern, tokens, monkeypatch):
    selection = pattern._selection(Call(1, 1, tokens, tokens, torch.device("cpu")))
    on_host = functools.partial(SelectionInput, on_host=lambda *form: Tables(listed_tables(selection, *form)))
    monkeypatch.setattr("foveal._core.passes.SelectionInput", on_host)
    foveal._runtime.clear()
    compare([torch.randn(1, *tokens, 1, 16) for _ in range(3)], pattern, backend="portable", backward=False)
