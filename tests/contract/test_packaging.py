"""The wheel, a git URL and the Hugging Face kernel, each used from outside the checkout. Nothing is downloaded."""

import contextlib
import email
import importlib.util
import json
import os
import re
import runpy
import shutil
import site
import subprocess
import sys
import tarfile
import venv
import zipfile
from pathlib import Path

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

import foveal
from tests.support.paths import ROOT

PACKAGE = ROOT / "src" / "foveal"
HUB_KERNEL = runpy.run_path(str(ROOT / "scripts" / "hub_kernel.py"))

pytestmark = [
    pytest.mark.xdist_group("packaging"),  # One worker builds the wheel.
    pytest.mark.skipif(os.name != "posix", reason="knows where POSIX environments keep their programs"),
]


def needs(module):
    return pytest.mark.skipif(importlib.util.find_spec(module) is None, reason=f"needs {module}")


def run(*command, cwd, **variables):
    """Its output. It inherits neither the path to the checkout nor the repository that a git hook would name."""
    inherited = {name: value for name, value in os.environ.items() if not name.startswith(("PYTHONPATH", "GIT_"))}
    variables = inherited | {"OMP_NUM_THREADS": "1"} | variables  # Other workers have the other cores.
    result = subprocess.run(command, cwd=cwd, env=variables, capture_output=True, text=True, check=False)
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout


def files_in(folder):
    paths = [path.relative_to(folder) for path in folder.rglob("*") if path.is_file()]
    return {path.as_posix() for path in paths if not any(part.startswith((".", "__pycache__")) for part in path.parts)}


def borrowing(folder):
    """The packages' folder of a new environment, which borrows this one's dependencies but not its `.pth` files."""
    venv.create(folder, symlinks=True)
    (packages,) = folder.glob("lib/*/site-packages")
    borrowed = [*site.getsitepackages(), site.getusersitepackages()]
    (packages / "borrowed.pth").write_text("\n".join(borrowed), encoding="utf-8")
    return packages


def installed(requirement, folder):
    """The `foveal` command of such an environment."""
    packages = borrowing(folder)
    offline = "--no-index", "--no-deps", "--no-build-isolation", "--no-cache-dir", "--no-compile"
    run(folder / "bin" / "python", "-m", "pip", "install", "--ignore-installed", *offline, requirement, cwd=folder)
    assert files_in(PACKAGE) <= files_in(packages / "foveal")
    python, where = folder / "bin" / "python", "import importlib.util as u; print(u.find_spec('foveal').origin)"
    assert Path(run(python, "-c", where, cwd=folder).strip()).samefile(packages / "foveal" / "__init__.py")
    return folder / "bin" / "foveal"


def check_demo(output, folder):
    noisy, denoised = re.search(r"(\S+) dB noisy, (\S+) dB", output).groups()
    assert float(denoised) > float(noisy) + 5
    assert (folder / "foveal-demo.png").read_bytes().startswith(b"\x89PNG")


@pytest.fixture(scope="module")
def sources(tmp_path_factory):
    """The unpacked source archive. A wheel that is built from it shows that it is complete."""
    backend, folder = pytest.importorskip("hatchling.build"), tmp_path_factory.mktemp("sources")
    with contextlib.chdir(ROOT):
        backend.build_sdist(str(folder))
    with tarfile.open(folder / f"foveal-{foveal.__version__}.tar.gz") as archive:
        archive.extraction_filter = getattr(tarfile, "data_filter", None)  # Python 3.11.4 brought it.
        archive.extractall(folder)
    return folder / f"foveal-{foveal.__version__}"


@pytest.fixture(scope="module")
def wheel(sources, tmp_path_factory):
    from hatchling.build import build_wheel

    folder = tmp_path_factory.mktemp("wheel")
    with contextlib.chdir(sources):
        build_wheel(str(folder))
    return folder / f"foveal-{foveal.__version__}-py3-none-any.whl"


@pytest.fixture(scope="module")
def command(wheel, tmp_path_factory):
    return installed(wheel, tmp_path_factory.mktemp("environment"))


def test_the_wheel_holds_the_package_and_nothing_else(wheel):
    info = f"foveal-{foveal.__version__}.dist-info"
    with zipfile.ZipFile(wheel) as archive:
        names, metadata = set(archive.namelist()), email.message_from_bytes(archive.read(f"{info}/METADATA"))
    assert {name.partition("/")[0] for name in names} == {"foveal", info}
    assert f"{info}/licenses/LICENSE" in names

    packed = {name.removeprefix("foveal/") for name in names if name.startswith("foveal/")}
    timed = {f"_bench/tile_examples/{name}.py" for name in ("add", "attention", "matmul")}
    assert packed == files_in(PACKAGE) | timed
    assert {"py.typed", "compat/_site/sitecustomize.py", "_export/driver.h"} <= packed

    requirements = metadata.get_all("Requires-Dist")
    assert {each.partition(">=")[0] for each in requirements if "extra ==" not in each} == {"numpy", "torch"}
    assert not any(each.startswith("foveal") for each in requirements), "pip might look that name up in an index"


def test_the_wheel_runs_the_demo(command, tmp_path):
    """On a small picture, as the demo's photograph takes seconds."""
    pytest.importorskip("PIL.Image").radial_gradient("L").resize((48, 48)).save(tmp_path / "small.png")
    check_demo(run(command, "demo", "small.png", cwd=tmp_path), tmp_path)


SCRIPT = """
import sys

import ninetoothed

import foveal

assert ninetoothed.make is foveal.tile.make
assert not {"diffusers", "transformers"} & set(sys.modules)
print(foveal.__file__)
"""


@pytest.mark.thorough
def test_the_wheel_replaces_a_package(command, tmp_path):
    (tmp_path / "script.py").write_text(SCRIPT, encoding="utf-8")
    origin = run(command, "run", "--replace", "ninetoothed", "script.py", cwd=tmp_path)
    assert Path(origin.strip()).is_relative_to(command.parent.parent)


@pytest.mark.skipif(shutil.which("git") is None, reason="needs git")
@pytest.mark.parametrize("runs_demo", [False, pytest.param(True, marks=pytest.mark.thorough)])
def test_a_git_url_installs(sources, command, tmp_path, runs_demo):
    """It installs the same bytes as the wheel, whose demo always runs."""
    repository = shutil.copytree(sources, tmp_path / "repository", ignore=shutil.ignore_patterns("PKG-INFO", "tests"))
    author = "-c", "user.name=Test", "-c", "user.email=test@example.invalid"
    for arguments in ("init",), ("add", "."), (*author, "commit", "--message", "Everything"):
        run("git", *arguments, cwd=repository, GIT_CONFIG_GLOBAL=os.devnull)
    from_git = installed(f"git+{repository.as_uri()}", tmp_path / "environment")
    shutil.rmtree(repository)

    def contents(program):
        (package,) = program.parent.parent.glob("lib/*/site-packages/foveal")
        return {name: (package / name).read_bytes() for name in files_in(package)}

    assert from_git.is_file()
    assert contents(from_git) == contents(command)
    if runs_demo:
        check_demo(run(from_git, "demo", cwd=tmp_path), tmp_path)


@pytest.fixture(scope="module")
def kernel(tmp_path_factory):
    folder = tmp_path_factory.mktemp("hub") / "kernel"
    run(sys.executable, "-I", "-S", ROOT / "scripts" / "hub_kernel.py", folder.name, cwd=folder.parent)
    return folder


@pytest.fixture(scope="module")
def loaded(kernel):
    kernels = pytest.importorskip("kernels")
    with without_foveal() as patch:
        patch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
        return kernels.get_local_kernel(kernel)


@contextlib.contextmanager
def without_foveal():
    with pytest.MonkeyPatch.context() as patch:
        for name in [name for name in sys.modules if name.partition(".")[0] == "foveal"]:
            patch.setitem(sys.modules, name, None)
        yield patch


def check_attention(package, device, backend=None):
    operands = [torch.randn(1, 5, 6, 1, 16, device=device, requires_grad=True) for _ in range(3)]
    got = package.attention(*operands, package.Neighborhood(3), backend=backend)
    query, key, value = (each.double().view(30, 16) for each in operands)
    hidden = ~foveal.Neighborhood(3).to_dense((5, 6), device=device)
    want = ((query @ key.T / 4).masked_fill(hidden, -torch.inf).softmax(-1) @ value).view(got.shape).float()
    torch.testing.assert_close(*[(out, *torch.autograd.grad(out.square().sum(), operands)) for out in (got, want)])


def test_the_kernel_attends_without_foveal(loaded, kernel):
    assert Path(loaded.__file__).is_relative_to(kernel / "build")
    assert (loaded.__version__, loaded.__all__) == (foveal.__version__, foveal.__all__)
    with without_foveal():
        check_attention(loaded, "cpu")


@pytest.mark.thorough
def test_the_kernel_runs_its_triton_kernels(loaded, device):
    with without_foveal():
        check_attention(loaded, device, "portable")


def test_the_kernel_and_foveal_have_their_own_operators(loaded):
    class Recorder(TorchDispatchMode):  # Under a mode, calls go through the operators.
        def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
            names.add(operator.name())
            return operator(*args, **(kwargs or {}))

    assert loaded.__name__ != "foveal"
    for package in foveal, loaded:
        names = set()
        with Recorder():
            check_attention(package, "cpu")
        own = {f"{package.__name__}::attention_forward", f"{package.__name__}::attention_gradients"}
        assert {name for name in names if "foveal" in name} == own
    with pytest.raises(TypeError, match="Causal from another copy of foveal"):
        loaded.attention(*torch.randn(3, 1, 4, 1, 8), foveal.Causal())


@needs("kernels")
def test_the_library_accepts_the_kernels_descriptions(kernel):
    from kernels import Metadata
    from kernels._rust import Build, Digest

    assert Build.open(kernel).general.backends
    variants = {folder: Metadata.read_from_file(folder / "metadata.json") for folder in (kernel / "build").iterdir()}
    assert len({metadata.id for metadata in variants.values()}) == 4
    for folder, metadata in variants.items():
        assert folder.name == f"torch-{metadata.backend.backend_type}"
        metadata.digest.validate(Digest.hash_variant(metadata.digest.algorithm, folder))


def test_the_kernel_holds_all_but_the_commands(kernel):
    wanted = {name for name in files_in(PACKAGE) if not name.startswith(("_cli/", "_bench/", "__main__"))}
    assert files_in(kernel / "torch-ext" / "foveal") == wanted
    assert files_in(kernel / "build" / "torch-cuda") == wanted | {"metadata.json"}


def test_other_sources_get_another_id():
    metadata = HUB_KERNEL["metadata"]
    ids = [json.loads(metadata("cpu", {"__init__.py": content}))["id"] for content in (b"a", b"a", b"b")]
    assert ids[0] == ids[1] != ids[2]


@pytest.mark.parametrize(
    ("name", "message"), [(".", "already holds build.toml"), ("build.toml", "hub_kernel: .*build.toml")]
)
def test_the_script_replaces_nothing(tmp_path, name, message):
    (tmp_path / "build.toml").write_text("mine", encoding="utf-8")
    with pytest.raises(SystemExit, match=message):
        HUB_KERNEL["main"]([str(tmp_path / name)])
    assert [path.read_text(encoding="utf-8") for path in tmp_path.iterdir()] == ["mine"]
