"""The wheel, a git URL and the Hugging Face kernel, each used from outside the checkout. Nothing is downloaded."""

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

import foveal

ROOT = Path(__file__).parent.parent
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


def installed(requirement, folder):
    """The `foveal` command of a new environment, which borrows this one's dependencies but not its `.pth` files."""
    venv.create(folder, symlinks=True)
    (packages,) = folder.glob("lib/*/site-packages")
    borrowed = [*site.getsitepackages(), site.getusersitepackages()]
    (packages / "borrowed.pth").write_text("\n".join(borrowed), encoding="utf-8")
    offline = "--no-index", "--no-deps", "--no-build-isolation", "--no-cache-dir", "--no-compile"
    run(folder / "bin" / "python", "-m", "pip", "install", "--ignore-installed", *offline, requirement, cwd=folder)
    assert files_in(PACKAGE) <= files_in(packages / "foveal")
    return folder / "bin" / "foveal"


def check_demo(command, folder, *arguments):
    noisy, denoised = re.search(r"(\S+) dB noisy, (\S+) dB", run(command, "demo", *arguments, cwd=folder)).groups()
    assert float(denoised) > float(noisy) + 5
    assert (folder / "foveal-demo.png").read_bytes().startswith(b"\x89PNG")


@pytest.fixture(scope="module")
def sources(tmp_path_factory):
    """The unpacked source archive. A wheel that is built from it shows that it is complete."""
    pytest.importorskip("hatchling")
    folder = tmp_path_factory.mktemp("sources")
    run(sys.executable, "-m", "hatchling", "build", "--target", "sdist", "--directory", folder, cwd=ROOT)
    with tarfile.open(folder / f"foveal-{foveal.__version__}.tar.gz") as archive:
        archive.extraction_filter = getattr(tarfile, "data_filter", None)  # Python 3.11.4 brought it.
        archive.extractall(folder)
    return folder / f"foveal-{foveal.__version__}"


@pytest.fixture(scope="module")
def wheel(sources, tmp_path_factory):
    folder = tmp_path_factory.mktemp("wheel")
    run(sys.executable, "-m", "hatchling", "build", "--target", "wheel", "--directory", folder, cwd=sources)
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
    timed = {f"cli/bench/tile_examples/{name}.py" for name in ("add", "attention", "matmul")}
    assert packed == files_in(PACKAGE) | timed
    assert {"py.typed", "compat/_site/sitecustomize.py", "export/driver.h"} <= packed

    requirements = metadata.get_all("Requires-Dist")
    assert {each.partition(">=")[0] for each in requirements if "extra ==" not in each} == {"numpy", "torch"}
    assert not any(each.startswith("foveal") for each in requirements), "pip might look that name up in an index"


def test_the_demo_runs_from_the_wheel(command, tmp_path):
    """On a corner of its photograph, since the whole takes seconds."""
    from PIL import Image

    from foveal.cli.images import sample

    with Image.open(sample()) as photograph:
        photograph.crop((0, 0, 64, 64)).save(tmp_path / "corner.png")
    check_demo(command, tmp_path, "corner.png")


REPLACED = """
import sys

import ninetoothed
import torch
from ninetoothed import Tensor


@ninetoothed.jit
def double(x: Tensor(1).tile((4,)), out: Tensor(1).tile((4,))):
    out = x + x


x = torch.arange(6.0, device="cuda" if torch.cuda.is_available() else "cpu")
out = torch.empty_like(x)
double(x, out)
print(out.tolist())
print(sys.modules["foveal"].__file__)
"""


@needs("triton")
def test_a_package_is_replaced_from_the_wheel(command, tmp_path):
    (tmp_path / "script.py").write_text(REPLACED, encoding="utf-8")
    result, origin = run(command, "run", "--replace", "ninetoothed", "script.py", cwd=tmp_path).splitlines()
    assert result == "[0.0, 2.0, 4.0, 6.0, 8.0, 10.0]"
    assert Path(origin).is_relative_to(command.parent.parent)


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
        check_demo(from_git, tmp_path)


LOADING = """
import importlib.util
import sys
from pathlib import Path

import kernels
import torch

device = "cuda" if torch.cuda.is_available() else "cpu"


def check(package, attend):
    operands = [torch.randn(1, 5, 6, 2, 16, device=device, requires_grad=True) for _ in range(3)]
    pattern = package.Neighborhood(3)
    got = attend(*operands, pattern)
    query, key, value = (each.double().flatten(1, 2).transpose(1, 2) for each in operands)
    scores = (query @ key.mT / 4).masked_fill(~pattern.to_dense((5, 6), device=device), -torch.inf)
    want = (scores.softmax(-1) @ value).transpose(1, 2).reshape(got.shape).float()
    results = [(out, *torch.autograd.grad(out.square().sum(), operands)) for out in (got, want)]
    torch.testing.assert_close(*results, atol=1e-4, rtol=1e-4)


def check_operators(package):
    # Under a dispatch mode, calls go through the operators.
    class Recorder(torch.utils._python_dispatch.TorchDispatchMode):
        def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
            seen.add(operator.name())
            return operator(*args, **(kwargs or {}))

    seen = set()
    with Recorder():
        check(package, package.attention)
    own = {f"{package.__name__}::attention", f"{package.__name__}::attention_backward"}
    assert {name for name in seen if "foveal" in name} == own, seen


kernel = kernels.get_local_kernel(Path("kernel"))
assert Path(kernel.__file__).resolve().is_relative_to(Path("kernel/build").resolve())
check(kernel, kernel.attention)
if importlib.util.find_spec("triton"):
    check(kernel, lambda *arguments: kernel.attention(*arguments, backend="portable"))
assert "foveal" not in sys.modules

sys.path.insert(0, sys.argv[1])
import foveal

assert not {"diffusers", "transformers"} & set(sys.modules)
assert kernel.__version__ == foveal.__version__ and kernel.__all__ == foveal.__all__
check_operators(foveal)
check_operators(kernel)
try:
    kernel.attention(*torch.randn(3, 1, 4, 1, 8), foveal.Causal())
except TypeError as error:
    print(error)
"""


@pytest.fixture(scope="module")
def kernel(tmp_path_factory):
    folder = tmp_path_factory.mktemp("hub") / "kernel"
    run(sys.executable, "-I", "-S", ROOT / "scripts" / "hub_kernel.py", folder.name, cwd=folder.parent)
    return folder


@needs("kernels")
def test_the_kernel_loads_alone_and_beside_foveal(kernel):
    offline = {"HF_HUB_OFFLINE": "1", "HF_HOME": str(kernel.parent / "home")}
    refusal = run(sys.executable, "-c", LOADING, PACKAGE.parent, cwd=kernel.parent, **offline)
    assert "another copy of foveal" in refusal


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
    wanted = {name for name in files_in(PACKAGE) if not name.startswith(("cli/", "__main__"))}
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
