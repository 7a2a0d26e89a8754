"""`compat.install` and `foveal run`, and ninetoothed, which is `foveal.tile` under another name."""

import importlib
import importlib.metadata
import importlib.util
import json
import os
import signal
import subprocess
import sys
import types
from pathlib import Path

import pytest
import torch

import foveal
from foveal import compat
from foveal._cli import main
from foveal.compat import _finder
from tests.support.replacing import remove, replaced


@pytest.mark.parametrize(
    ("name", "version", "reported", "submodule"),
    [
        ("natten", None, "0.21.7", "utils.varlen"),
        ("natten", "0.14", "0.14.6", "natten2d"),
        ("natten", "0.17.1", "0.17.1", "na3d"),
        ("blksprs", "1.4", "1.4.2", "ops.matmul"),
        ("blksprs", "2", "2.6.0", "ops.matmul"),
        ("ninetoothed", None, "0.25.0", "language"),
        ("morphottention", None, "0.2.1", "autograd"),
    ],
)
def test_it_looks_installed(name, version, reported, submodule):
    with replaced(name, version) as package:
        assert package.__version__ == importlib.metadata.version(name) == reported
        assert importlib.util.find_spec(name).name == name
        assert importlib.util.find_spec(f"{name}.{submodule}") is not None
        assert importlib.util.find_spec(f"{name}.absent") is None
        assert importlib.import_module(f"{name}.{submodule}") is sys.modules[f"{name}.{submodule}"]
        assert all(hasattr(package, each) for each in package.__all__)


def test_it_hides_a_real_package_that_is_not_imported(tmp_path, monkeypatch):
    (tmp_path / "natten-9.0.dist-info").mkdir()
    (tmp_path / "natten-9.0.dist-info/METADATA").write_text("Metadata-Version: 2.1\nName: natten\nVersion: 9.0\n")
    (tmp_path / "natten.py").write_text("raise ImportError('the real one')")
    monkeypatch.syspath_prepend(tmp_path)
    with replaced("natten") as natten:
        assert natten.__version__ == importlib.metadata.version("NATTEN") == "0.21.7"


def test_it_refuses_once_the_real_one_is_imported(monkeypatch):
    real = types.ModuleType("natten")
    real.__file__ = "/somewhere/natten/__init__.py"
    monkeypatch.setitem(sys.modules, "natten", real)
    with pytest.raises(RuntimeError, match="already imported from /somewhere"):
        compat.install("natten")
    assert sys.modules["natten"] is real


def test_a_process_has_one_generation():
    with replaced("natten", "0.17") as natten:
        natten.use_fused_na(False)
        compat.install("natten")
        compat.install("natten", "0.17.3")
        with pytest.raises(RuntimeError, match=r"already stands in for natten 0\.17\.5"):
            compat.install("natten", "0.21")
        assert not importlib.import_module("natten").is_fused_na_enabled()


@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        (["xformers"], ValueError, "but not 'xformers'"),
        ([None], TypeError, "name must be a string"),
        (["natten", 0.17], TypeError, "version must be None or a string"),
        (["natten", "0.1"], ValueError, "generation 0.14, 0.17, 0.21"),
        (["blksprs", "latest"], ValueError, "got 'latest'"),
    ],
)
def test_bad_requests(arguments, error, message):
    with pytest.raises(error, match=message):
        compat.install(*arguments)


_NINETOOTHED = """
import ninetoothed
import ninetoothed.language as ntl
from ninetoothed import Symbol, Tensor
from ninetoothed.language import libdevice

BLOCK = Symbol("BLOCK", constexpr=True)


@ninetoothed.jit
def kernel(x: Tensor(1).tile((BLOCK,)), out: Tensor(1).tile((BLOCK,))):
    out = ntl.where(x > 0, libdevice.pow(x, 2.0), ntl.exp(x))
"""


def test_a_ninetoothed_kernel(device, tmp_path, monkeypatch):
    (tmp_path / "their_kernels.py").write_text(_NINETOOTHED)
    monkeypatch.syspath_prepend(tmp_path)
    x, out = torch.randn(2, 100, device=device)
    with replaced("ninetoothed") as ninetoothed:
        importlib.import_module("their_kernels").kernel(x, out, BLOCK=32)
        assert importlib.import_module("ninetoothed.make").make is ninetoothed.make is foveal.tile.make
    torch.testing.assert_close(out, torch.where(x > 0, x * x, x.exp()))


_LIGHT = """
import concurrent.futures, importlib.metadata, json, multiprocessing, os, subprocess, sys, time


def report():
    return [importlib.metadata.version(name) for name in ("natten", "blksprs")]


if __name__ == "__main__":
    with multiprocessing.get_context("spawn").Pool(1) as pool:
        worker = pool.apply(report)
    child = subprocess.check_output([sys.executable, "-c", "import script; print(*script.report())"], text=True).split()
    was_light = "torch" not in sys.modules
    names = ["natten.functional", "natten", "natten.utils.log", "natten.na2d"]
    with concurrent.futures.ThreadPoolExecutor(4) as threads:
        imports = [time.sleep(0.05) or threads.submit(importlib.import_module, name) for name in names]
    natten, torch = [each.result() for each in imports][1], sys.modules["torch"]
    shape = natten.functional.na1d(*torch.ones(3, 1, 9, 1, 4), 3, 2, False, torch.ones(1, 5)).shape
    print(json.dumps([sys.argv, report(), worker, child, was_light, os.environ.get("THEIRS"), shape]))
    sys.exit(7)
"""


def test_run_serves_a_script_and_its_workers(tmp_path):
    (tmp_path / "script.py").write_text(_LIGHT)
    (tmp_path / "theirs").mkdir()
    (tmp_path / "theirs/sitecustomize.py").write_text("import os; os.environ['THEIRS'] = 'ran'")
    folders = os.pathsep.join([str(Path(foveal.__file__).parents[1]), str(tmp_path / "theirs")])
    arguments = ["script.py", "--replace", "a b", "-h"]
    result = subprocess.run(
        [sys.executable, "-m", "foveal", "run", "--replace", "natten==0.17", "--replace", "blksprs", *arguments],
        cwd=tmp_path,
        env=os.environ | {"PYTHONPATH": folders},
        capture_output=True,
        text=True,
        timeout=300,
    )
    assert result.returncode == 7, result.stderr
    assert json.loads(result.stdout) == [arguments, *[["0.17.5", "2.6.0"]] * 3, True, "ran", [1, 9, 1, 4]]


@pytest.mark.skipif(os.name != "posix", reason="replaces the process")
@pytest.mark.parametrize("program", [["-m", "pytest"], [sys.executable, "-u"], [__file__]])
def test_run_takes_a_module_or_a_command(monkeypatch, program):
    calls = []
    monkeypatch.setattr(os, "execve", lambda *call: calls.append(call))
    main(["run", "--replace", "ninetoothed", *program, "-q", "--", "-x"])
    [(_, command, environment)] = calls
    between = {"-m": program, sys.executable: ["-u"], __file__: ["--", __file__]}[program[0]]
    assert (command, environment["FOVEAL_REPLACE"]) == ([sys.executable, *between, "-q", "--", "-x"], "ninetoothed")


@pytest.mark.skipif(os.name != "posix", reason="replaces the process")
def test_a_command_does_not_inherit_the_signals_that_python_ignores(monkeypatch):
    numbers, seen = (signal.SIGPIPE, signal.SIGXFSZ), []
    before = list(map(signal.getsignal, numbers))
    monkeypatch.setattr(os, "execve", lambda *_: seen.extend(map(signal.getsignal, numbers)))
    main(["run", "--replace", "ninetoothed", sys.executable])
    assert (seen, list(map(signal.getsignal, numbers))) == ([signal.SIG_DFL] * 2, before)


@pytest.mark.skipif(os.name != "posix", reason="replaces the process")
def test_run_names_a_command_that_cannot_start(tmp_path, capsys):
    command = tmp_path / "train"
    command.write_text(f"#!{tmp_path}/absent\n")
    command.chmod(0o755)
    assert main(["run", "--replace", "ninetoothed", str(command)]) == 1
    assert f"cannot run {command}" in capsys.readouterr().err


def test_a_python_without_foveal_says_why_the_package_is_missing():
    _finder.install("absent.compat", "natten", None)
    try:
        with pytest.raises(ImportError, match=r"cannot import absent; .* FOVEAL_REPLACE"):
            importlib.import_module("natten")
        assert not list(importlib.metadata.distributions(path=["/absent"]))
    finally:
        remove("natten")


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["natten==0.3", __file__], "must be of generation"),
        (["natten>=0.17", __file__], "NAME or NAME==VERSION"),
        (["natten", "--replace", "natten==0.14", __file__], "a process has one natten"),
        (["natten"], "needs a script"),
        (["natten", "absent.py"], "no script or command absent.py"),
        (["natten", "train.sh"], "bash train.sh"),
    ],
)
def test_run_refuses(arguments, message, capsys, monkeypatch):
    monkeypatch.setattr(os, "execve", lambda *_: pytest.fail("it ran"))
    assert main(["run", "--replace", *arguments]) != 0
    assert message in capsys.readouterr().err
