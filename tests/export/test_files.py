"""Export replaces what it wrote, and nothing else."""

import os
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from foveal._export import check_writable, is_intact, write_files

SUFFIXES = ".h", ".c", ".so", ".csv", ".fingerprint"
OLD, NEW = (dict.fromkeys(SUFFIXES, contents) for contents in (b"old", b"new"))


def contents(folder):
    return {path.name: path.read_bytes() if path.is_file() else None for path in folder.iterdir()}


def test_its_own_files_are_replaced_and_stale_ones_removed(tmp_path):
    assert not is_intact(tmp_path, "k", SUFFIXES)
    write_files(tmp_path, "k", OLD)
    assert is_intact(tmp_path, "k", SUFFIXES)
    (tmp_path / "k.csv").write_bytes(b"edited")
    assert not is_intact(tmp_path, "k", SUFFIXES)
    untouched = (tmp_path / "k.h").stat().st_ino
    write_files(tmp_path, "k", {".h": b"old", ".c": b"new"})
    assert contents(tmp_path) | {".k.foveal": 0} == {"k.h": b"old", "k.c": b"new", "k.csv": b"edited", ".k.foveal": 0}
    assert (tmp_path / "k.h").stat().st_ino == untouched


@pytest.mark.parametrize("name", [*(f"k{suffix}" for suffix in SUFFIXES), ".k.foveal"])
@pytest.mark.parametrize("obstacle", ["foreign", "edited", "link", "dangling link", "folder"])
def test_nothing_is_written_if_anything_is_in_the_way(tmp_path, name, obstacle):
    path = tmp_path / name
    if obstacle != "foreign":
        write_files(tmp_path, "k", OLD)
        path.rename(tmp_path / "moved")
    if obstacle == "folder":
        path.mkdir()
    elif "link" in obstacle:
        path.symlink_to("moved" if obstacle == "link" else "nowhere")
    else:
        path.write_bytes(b"" if obstacle == "foreign" else b"mine")
    before = contents(tmp_path)
    with pytest.raises(FileExistsError, match=name):
        check_writable(tmp_path, "k", SUFFIXES)
    with pytest.raises(FileExistsError, match=name):
        write_files(tmp_path, "k", NEW)
    assert contents(tmp_path) == before


@pytest.mark.parametrize("step", range(len(SUFFIXES) + 2))
def test_an_interrupted_export_can_be_repeated(tmp_path, monkeypatch, step):
    write_files(tmp_path, "k", OLD)
    steps, replace = iter(range(step)), Path.replace
    with monkeypatch.context() as patch:
        patch.setattr(Path, "replace", lambda *paths: replace(*paths) if next(steps, -1) >= 0 else os.stat(""))
        with pytest.raises(FileNotFoundError):
            write_files(tmp_path, "k", NEW)
    assert len(contents(tmp_path)) == len(SUFFIXES) + 1
    assert is_intact(tmp_path, "k", SUFFIXES) == (step == 0)
    write_files(tmp_path, "k", dict.fromkeys(SUFFIXES, b"newer"))
    assert is_intact(tmp_path, "k", SUFFIXES)


def test_many_may_export_at_once(tmp_path):
    with ThreadPoolExecutor(8) as pool:
        list(pool.map(lambda n: write_files(tmp_path, "k", dict.fromkeys(SUFFIXES, bytes([n]))), range(16)))
    assert len({(tmp_path / f"k{suffix}").read_bytes() for suffix in SUFFIXES}) == 1
    assert is_intact(tmp_path, "k", SUFFIXES)
