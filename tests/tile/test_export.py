"""Exported tile kernels: against the mock driver, and on a GPU."""

import copy
import csv
import functools
import math
import multiprocessing
import os
import struct
import tempfile
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from torch.fx.experimental.proxy_tensor import make_fx

from foveal import _export as export
from foveal import tile
from foveal._export.calling import CTensor
from foveal.tile._aot import library
from foveal.tile._aot.configs import Configs
from tests.export.test_calling import as_if_on_a_gpu  # noqa: F401
from tests.support import mock_cuda, tile_exports
from tests.support.c_program import STRICT, Program, run
from tests.support.mock_cuda import driver_fixture, launch, needs_cpp, pytestmark  # noqa: F401
from tests.support.tile_exports import contents, exported
from tests.support.tile_processes import in_processes

NAMES = "addmm", "scalars", "attention", "twice"
BETA, ALPHA = (CTensor.holding(struct.pack("d", each)) for each in (-1.5, 0.25))
SCALARS = 0.333, -1e20, -128, 65535, -(2**40), True, 0.1
FLOAT16, FLOAT32 = 8, 10


def on_hopper(test):
    return pytest.mark.gpu(pytest.mark.hopper(test))


@functools.cache
def mocked(name):
    return mock_cuda.build(exported(), name)


@functools.cache
def program():
    folder = tempfile.TemporaryDirectory()
    for suffix in ".c", ".h":
        Path(folder.name, f"addmm{suffix}").write_bytes((exported() / f"addmm{suffix}").read_bytes())
    return Program(folder.name, {"addmm": 6}), folder


@pytest.fixture(scope="module")
def scenes(tmp_path_factory):
    root = tmp_path_factory.mktemp("scenes")
    return root, *in_processes(tile_exports.export_variously, root)


def at(address, *shape, strides=None):
    return CTensor.of(address, shape, strides or [math.prod(shape[dim + 1 :]) for dim in range(len(shape))])


def addmm(m=128, n=192, k=64, beta=BETA, **others):
    tensors = {"x": at(4096, m, n), "a": at(8192, m, k), "b": at(12288, k, n), "out": at(16384, m, n)} | others
    return launch(mocked("addmm"), tensors["x"], tensors["a"], tensors["b"], beta, ALPHA, tensors["out"])


def integers(parameters):
    return [int.from_bytes(each, "little", signed=True) for each in parameters]


def test_a_launcher_is_copied_as_a_function_is(tmp_path):
    lazy = tile.build(lambda: None, [((), {}, {})], output_dir=tmp_path, lazy=True)
    assert copy.deepcopy([mocked("addmm"), lazy]) == [mocked("addmm"), lazy]


@needs_cpp
def test_sources_compile_as_c_and_as_cpp_with_the_shared_header(tmp_path):
    lines = ['#include "ninetoothed.h"', *(f'#include "{name}.c"' for name in NAMES)]
    (tmp_path / "all.c").write_text("\n".join([*lines, ""]))
    flags = *STRICT, "-fsyntax-only", "-I", exported(), "-I", tile.generation.CACHE_DIR, "all.c"
    run("cc", "-std=c99", *flags, cwd=tmp_path)
    run("c++", "-x", "c++", "-std=c++11", *flags, cwd=tmp_path)
    assert (tile.generation.CACHE_DIR / "ninetoothed.h").read_text() == export.SHARED_HEADER


def test_the_files_name_no_path_of_this_machine():
    files = contents(exported())
    wanted = {f"{name}{suffix}" for name in NAMES for suffix in (".c", ".h", ".so")} | {"twice.fingerprint"}
    assert {name for name in files if not name.startswith(".")} == wanted
    paths = (
        exported(),
        os.environ["FOVEAL_CACHE_DIR"],
        Path(tile.__file__).parent,
        tile_exports.EXAMPLES,
        torch.__path__[0],
    )
    for path in map(Path, paths):
        assert not [name for name, data in files.items() if bytes(path.parent / path.name[:2]) in data]


@pytest.mark.parametrize(("m", "n", "k"), [(128, 192, 64), (65, 8, 40)])
def test_aligned_matrices_go_through_descriptors(driver, m, n, k):
    assert addmm(m, n, k) == 0
    *maps, started = driver.take("encode", "launch")
    assert [(each["address"], each["shape"], each["strides"], each["box"]) for each in maps] == [
        (4096, [n, m], [2 * n], [64, 64]),
        (8192, [k, m], [2 * k], [32, 64]),
        (12288, [n, k], [2 * n], [64, 32]),
        (16384, [n, m], [2 * n], [64, 64]),
    ]
    assert (started["programs"], started["threads"]) == (math.ceil(m / 64) * math.ceil(n / 64), 128)
    assert started["parameters"][3:5] == [struct.pack("f", -1.5), struct.pack("f", 0.25)]


@pytest.mark.parametrize(("name", "shape"), [("a", (128, 64)), ("b", (64, 192))])
def test_so_does_a_transposed_operand(driver, name, shape):
    assert addmm(**{name: at(1 << 20, *shape, strides=(1, shape[0]))}) == 0
    (described,) = (each for each in driver.take("encode") if each["address"] == 1 << 20)
    assert (described["shape"], described["strides"]) == (list(shape), [2 * shape[0]])


@pytest.mark.parametrize(
    ("changes", "width", "strides"),
    [
        pytest.param({"x": at(4096, 128, 192, strides=(0, 1))}, 4, 4, id="broadcast"),
        pytest.param({"a": at(1 << 20, 128, 64, strides=(-64, 1))}, 4, 4, id="reversed"),
        pytest.param({"a": at(8194, 128, 64)}, 4, 8, id="misaligned"),
        pytest.param({"b": at(12288, 64, 192, strides=(193, 1))}, 4, 8, id="odd stride"),
        pytest.param({"out": at(16384, 128, 192, strides=(1, 128))}, 4, 8, id="transposed output"),
        pytest.param({"k": 0}, 4, 4, id="nothing to sum"),
        pytest.param({"n": 190, "k": 33}, 4, 8, id="ragged"),
        pytest.param({"a": at(8192, 128, 64, strides=(2**25, 1))}, 8, 8, id="huge"),
        pytest.param({"a": at(1 << 40, 128, 64, strides=(-(2**25), 1))}, 8, 8, id="huge and reversed"),
    ],
)
def test_other_layouts_get_the_leanest_variant_that_is_right(driver, changes, width, strides):
    """Of the eight strides, a variant for vectors compiles the last four in."""
    assert addmm(a=at(8194, 128, 64)) == 0
    general = len(driver.take("launch")[0]["parameters"])
    assert addmm(**changes) == 0
    (started,) = driver.take("encode", "launch")
    numbers = started["parameters"][6:-2]
    assert (started["programs"], len(started["parameters"])) == (6, general - 8 + strides)
    assert set(map(len, numbers)) == {width}
    for tensor in (each for each in changes.values() if isinstance(each, CTensor)):
        assert tensor.data in integers(started["parameters"][:6])
        assert tensor.strides[0] in integers(numbers)


@pytest.mark.parametrize(
    ("changes", "result"),
    [
        pytest.param({"m": 0, "a": at(0, 0, 64), "out": at(0, 0, 192)}, 0, id="empty"),
        pytest.param({"x": at(4096, 64, 192)}, 1, id="grids that disagree"),
        pytest.param({"a": at(0, 128, 64)}, 1, id="null data"),
        pytest.param({"a": CTensor(8192)}, 1, id="null shape"),
        pytest.param({"a": at(8193, 128, 64)}, 1, id="within an element"),
        pytest.param({"beta": None}, 1, id="null scalar"),
        pytest.param({"m": 2**22, "n": 2**21}, 1, id="too many programs"),
        pytest.param({"a": at(8192, 128, 64, strides=(2**62, 1))}, 1, id="overflow"),
    ],
)
def test_nothing_is_launched(driver, changes, result):
    assert addmm(**changes) == result
    assert driver.take() == []


def test_another_architecture_is_an_error(driver):
    driver.new_context(3)
    assert addmm() == 209


def test_scalars_are_read_as_declared_and_baked_sizes_are_checked(driver):
    given = [struct.pack(*each) for each in zip("eHbHq?d", (0.5, 0xC0A0, -3, 65535, 2**40, True, 0.1), strict=True)]
    arguments = [*map(CTensor.holding, given), at(4096, 6)]
    assert launch(mocked("scalars"), *arguments, at(8192, 7)) == 1
    assert launch(mocked("scalars"), *arguments, at(8192, 6)) == 0
    (started,) = driver.take("launch")
    passed = [struct.pack(*each) for each in zip("ffiiq?d", (0.5, -5, -3, 65535, 2**40, True, 0.1), strict=True)]
    assert (started["parameters"][:7], started["programs"], started["threads"]) == (passed, 6, 32)


def test_a_constexpr_tensor_keeps_its_slot_and_a_pinned_size_is_checked(driver):
    heads = at(4096, 2, 3, 100, 32)
    assert launch(mocked("attention"), heads, heads, heads, ALPHA, None, heads) == 0
    assert launch(mocked("attention"), heads, at(4096, 2, 3, 100, 64), heads, ALPHA, None, heads) == 1
    assert [each.get("programs") for each in driver.take("encode", "launch")] == [None] * 4 + [12]


def test_whole_tiles_get_a_variant_of_their_own_and_32_bits_end_in_time(driver):
    sizes = 512, 2**20, 520, 521, 2**31 - 8, 2**31 + 256
    for size in sizes:
        assert launch(mocked("twice"), at(4096, size), None, at(8192, size), FLOAT16, 0, 256, 4) == 0
    started = driver.take("launch")
    assert [each["programs"] for each in started] == [math.ceil(size / 256) for size in sizes]
    images = [each["image"] for each in started]
    assert [images.index(each) for each in images] == [0, 0, 2, 3, 4, 4]
    assert integers(started[0]["parameters"][:2]) == [4096, 8192]
    assert struct.pack("q", 2**31 - 8) in started[4]["parameters"]


@pytest.mark.usefixtures("as_if_on_a_gpu")
def test_python_calls_change_versions_and_stay_in_a_trace(driver, monkeypatch):
    _, choices = Configs(functools.partial(tile_exports.premake, block=256), tile_exports.SELECTED, None).choices(None)
    designs = {selection: [each.design for each in group] for selection, group in choices.items()}
    mocked("twice")
    monkeypatch.setattr(export, "load", lambda folder, name: mocked(name))
    twice, x, out = library.loaded(exported(), "twice", designs), torch.zeros(512), torch.zeros(512)
    traced = make_fx(lambda x, out: twice(x, None, out, torch.float32, True, 256, None), tracing_mode="fake")(x, out)
    assert not driver.take("launch")
    for call in lambda x, out: twice(x, None, out, torch.float32, True, 256, None), traced:
        before = out._version
        call(x, out)
        (started,) = driver.take("launch")
        assert integers(started["parameters"][:2]) == [x.data_ptr(), out.data_ptr()]
        assert (x._version, out._version) == (0, before + 1)


def test_selectors_choose_a_config(driver):
    function, tensors = mocked("twice"), (at(4096, 512), None, at(8192, 512))
    assert function.signature.selectors == ("dtype", "is_negated", "block", "num_warps")
    selections = (FLOAT16, 0, 256, 4), (FLOAT32, 1, 256, 0), (FLOAT32, 0, 256, 0), (FLOAT16, 0, 128, 4)
    assert [launch(function, *tensors, *each) for each in selections] == [0, 0, 1, 1]
    assert [each["threads"] for each in driver.take("launch")] == [128, 256]


def test_a_broken_need_is_excused_only_if_there_is_nothing_to_write(driver, scenes):
    function = mock_cuda.build(scenes[0] / "windows", "windows")
    shapes = [(3, 5), (3, 1)], [(0, 0), (0, 1)], [(3, 1), (3, 1)], [(0, 0), (0, 2)]
    assert [launch(function, at(4096, *x), at(8192, *out)) for x, out in shapes] == [0, 0, 1, 1]
    assert [each["programs"] for each in driver.take("launch")] == [3]


def test_a_kernel_that_needs_32_bits_refuses_larger_tensors(driver, scenes):
    (warning,) = scenes[1]["narrow"]
    assert "does not compile with 64-bit indices" in warning
    function = mock_cuda.build(scenes[0] / "narrow", "last_start")
    assert [launch(function, at(4096, 4, strides=[stride])) for stride in (2**20, 2**30)] == [0, 1]


def test_without_a_c_compiler_the_sources_are_written(scenes):
    root, seen = scenes
    assert "'no-such-compiler' was not found" in seen["no compiler"]
    files = contents(root / "sources")
    assert set(files) == {"fill.c", "fill.h", ".fill.foveal"}
    assert b"sm_80" in files["fill.h"]
    assert files["fill.c"].count(b"static const foveal_kernel ") == 1  # Its 2**31 elements rule out 32 bits.


def test_a_kernel_that_does_not_fit_is_refused(scenes):
    root, seen = scenes
    assert seen["too large"].startswith(f"{tile_exports.EXAMPLES / 'addmm.py'}:")
    assert "does not fit sm_90" in seen["too large"]
    assert contents(root / "large") == {}


def test_winners_are_timed_or_recorded_or_else_the_first_that_fit(scenes):
    root, seen = scenes
    heading = "arch,dtype,is_negated,block,num_warps,num_stages\n"
    for scene, block in {"untimed": 256, "timed": 128, "recorded": 128}.items():
        assert seen[scene][0] == f"{heading}sm_90,8,0,{block},4,None\n"
    assert len({seen[scene][1] for scene in ("untimed", "timed", "recorded")}) == 3
    assert export.load(root / "tuned", "twice").signature.selectors == ("dtype", "is_negated")


def test_the_fingerprint_covers_triton_functions(scenes):
    first, again, other = scenes[1]["helpers"]
    assert first == again != other


def test_of_processes_that_build_at_once_one_compiles(tmp_path):
    with multiprocessing.get_context("fork").Manager() as manager:
        reports = in_processes(tile_exports.build_together, tmp_path, manager.Barrier(2), count=2)
    assert sorted(reports) == [("twice", False), ("twice", True)]
    assert export.is_intact(tmp_path, "twice", [".c", ".h", ".so", ".fingerprint"])


def operands(layout, device="cpu"):
    """There is a layout for each variant."""
    m, n, k = {"ragged": (37, 50, 71), "huge": (2, 72, 40)}.get(layout, (136, 200, 104))
    x, a, b = (torch.randn(shape, device=device).half() for shape in [(m, n), (m, k), (k, n)])
    x = x[0].expand(m, n) if layout == "broadcast" else x
    a, b = (each.T.contiguous().T if layout == f"{name}.T" else each for name, each in (("a", a), ("b", b)))
    if layout == "huge":
        a = a.new_empty_strided(a.shape, (2**31, 1)).copy_(a)
    return x, a, b, x.new_full((m, n), math.nan)


def check_addmm(x, a, b, out):
    wanted = torch.addmm(x.double(), a.double(), b.double(), beta=-1.5, alpha=0.25)
    torch.testing.assert_close(out.double(), wanted, rtol=2e-3, atol=2e-3)


def addmm_in_c(layout, **environment):
    x, a, b, out = operands(layout)
    assert program()[0]("addmm", x, a, b, struct.pack("d", -1.5), struct.pack("d", 0.25), out, **environment) == 0
    return x, a, b, out


@pytest.mark.parametrize(("layout", "maps"), [("aligned", 4), ("ragged", 0), ("broadcast", 0), ("b.T", 4)])
def test_a_c_program_launches_addmm(driver, layout, maps):
    addmm_in_c(layout, **driver.environment)
    assert [each["call"] for each in driver.take("encode", "launch")] == (["encode"] * maps + ["launch"]) * 2


@on_hopper
@pytest.mark.parametrize("layout", ["aligned", "ragged"])
def test_addmm_in_c_matches_pytorch(layout):
    check_addmm(*addmm_in_c(layout))


@on_hopper
@pytest.mark.parametrize("layout", ["aligned", "broadcast", "a.T", "b.T", "ragged", "huge"])
def test_each_variant_matches_pytorch(layout):
    x, a, b, out = operands(layout, "cuda")
    export.load(exported(), "addmm")(x, a, b, -1.5, torch.tensor(0.25), out)
    check_addmm(x, a, b, out)


@on_hopper
@pytest.mark.parametrize("offset", [0, 1])
def test_causal_attention_matches_pytorch(offset):
    q, k, v, out = torch.randn(4, 2, 3, 150, 40, device="cuda").bfloat16()[..., offset : offset + 32]
    export.load(exported(), "attention")(q, k, v, 0.2, True, out)
    wanted = F.scaled_dot_product_attention(q.double(), k.double(), v.double(), is_causal=True, scale=0.2)
    torch.testing.assert_close(out.double(), wanted, rtol=2e-2, atol=2e-2)


@on_hopper
def test_scalars_arrive():
    out, is_large = torch.zeros(6, dtype=torch.float64, device="cuda"), torch.zeros(6, dtype=torch.bool, device="cuda")
    export.load(exported(), "scalars")(*SCALARS, out, is_large)
    rounded = torch.tensor(SCALARS[0]).half().item(), torch.tensor(SCALARS[1]).bfloat16().item()
    assert out.tolist() == [*rounded, *SCALARS[2:5], 0.1]
    assert is_large.view(torch.uint8).tolist() == [1] * 6


@on_hopper
@pytest.mark.parametrize("size", [1024, 1000, 1001, 0])
def test_a_build_serves_each_config(size):
    function = export.load(exported(), "twice")
    for dtype, factor, selectors in [
        (torch.float16, 2, (tile.float16, False, 256, 4)),
        (torch.float32, -2, (torch.float32, True, 256, None)),
    ]:
        x, room = torch.randn(size, device="cuda").to(dtype), torch.zeros(2048, dtype=dtype, device="cuda")
        function(x, None, room[:size], *selectors)
        assert torch.equal(room, F.pad(x * factor, (0, 2048 - size)))
    with pytest.raises(RuntimeError, match="returned 1"):
        function(x, None, x, torch.float32, False, 256, None)


@pytest.mark.gpu
@pytest.mark.skipif(bool(torch.version.hip), reason="needs an NVIDIA GPU")
@pytest.mark.filterwarnings("error:nothing can be timed")
def test_a_build_is_tuned_for_the_current_gpu_once(tmp_path):
    x = torch.randn(1000, device="cuda").half()
    for build in range(2):
        out, before = torch.zeros_like(x), {path: path.stat().st_ino for path in tmp_path.iterdir()}
        tile_exports.build_tuned(tmp_path, arch=None)(x, None, out, torch.float16, False)
        assert torch.equal(out, x * 2)
        assert (before == {path: path.stat().st_ino for path in tmp_path.iterdir()}) == bool(build)
    (row,) = csv.DictReader((tmp_path / "twice.csv").read_text().splitlines())
    assert row["block"] in ("128", "256")
    assert (tmp_path / "twice.fingerprint").read_text().endswith(" tuned\n")
