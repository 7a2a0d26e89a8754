"""The folder of generated sources, and processes that start without the tests' environment."""

import ast
import os
import stat
from pathlib import Path

import pytest

from foveal.tile import language as ntl
from tests.support.tile_cases import assert_equal, blockwise, interpreted, numbers, result, source
from tests.support.tile_processes import CONTEXT, in_processes

SUMS = [10, 10, 10, 10, 11, 11]


def sums(x, out):
    out = ntl.sum(x + ntl.zeros(x.shape, dtype=ntl.float32))


def run(device="cpu", barrier=None):
    from foveal.tile.generation import CACHE_DIR

    if barrier is not None:
        barrier.wait(120)
    kernel = blockwise(sums)
    assert_equal(result(kernel, numbers(6, device=device)), SUMS)
    assert Path(kernel._source).is_relative_to(CACHE_DIR)
    assert stat.S_IMODE(CACHE_DIR.stat().st_mode) == 0o700
    return CACHE_DIR, Path(kernel._source), source(kernel)


def files(folder):
    return {path for path in folder.rglob("*") if path.is_file()}


@interpreted
def test_the_cache_is_private_and_where_the_environment_says():
    folder, _, text = run()
    assert folder.is_relative_to(os.environ["FOVEAL_CACHE_DIR"])
    assert [node.name for node in ast.parse(text).body if isinstance(node, ast.FunctionDef)] == ["sums"]


@interpreted
@pytest.mark.parametrize("damage", [b"", b"\xff\x00(", b"raise SystemExit('an entry was trusted')\n"])
def test_a_corrupt_entry_is_rebuilt(damage):
    first = _, path, _ = run()
    path.write_bytes(damage)
    assert run() == first


@interpreted
def test_the_folder_may_vanish_while_a_process_runs():
    first = folder, _, _ = run()
    folder.rename(folder.with_name("vanished"))
    assert run() == first


@interpreted
def test_many_processes_start_at_once(tmp_path):
    with CONTEXT.Manager() as manager:
        reports = in_processes(run, "cpu", manager.Barrier(4), count=4, FOVEAL_CACHE_DIR=tmp_path / "new")
    ((folder, path, text),) = set(reports)
    assert files(tmp_path) == {path, folder / "ninetoothed.h"}
    assert path.read_text() == text


@interpreted
def test_the_default_is_in_the_home_and_is_made_private(tmp_path):
    expected = tmp_path / ".cache" / "foveal" / "tile"
    expected.mkdir(parents=True)
    expected.chmod(0o777)
    ((folder, _, _),) = in_processes(run, HOME=tmp_path, FOVEAL_CACHE_DIR=None, XDG_CACHE_HOME=None)
    assert folder == expected


def test_a_home_that_cannot_be_written(device, tmp_path):
    (tmp_path / "file").touch()
    unset = dict.fromkeys(["FOVEAL_CACHE_DIR", "XDG_CACHE_HOME", "TRITON_CACHE_DIR", "TRITON_HOME"])
    ((folder, _, _),) = in_processes(run, device, HOME=tmp_path / "file" / "home", TMPDIR=tmp_path, **unset)
    assert folder.is_relative_to(tmp_path)


def on_the_cpu_and_then_on(device):
    import triton.language as tl

    before = tl.load, tl.sum, getattr(tl.tensor, "__bool__", None)
    run("cpu")
    assert (tl.load, tl.sum, getattr(tl.tensor, "__bool__", None)) == before
    run(device)
    return os.environ.get("TRITON_INTERPRET")


def test_interpreting_leaves_triton_as_it_was(device):
    assert in_processes(on_the_cpu_and_then_on, device) == [None]
