"""The snippets that need more than `test_docs.py` gives: a shell, a model, a process group or a process of their own.

Each runs as it is written. One that no test here claims fails `test_every_snippet_runs_or_is_excused`.
"""

import dataclasses
import importlib.util
import os
import shlex
import shutil
import sys
import types

import pytest
import torch

import foveal
from foveal import _bench as bench
from foveal._bench import timing
from foveal._bench.rows import ROWS
from foveal._cli import main
from foveal.compat._finder import RELEASES
from tests.contract.test_packaging import borrowing, needs
from tests.integrations.test_diffusers import Case, assert_same
from tests.integrations.test_transformers import registered
from tests.support import distributed_pool
from tests.support.c_program import run
from tests.support.replacing import remove
from tests.support.snippets import CLAIMED, ROOT, SNIPPETS, claim, runs

BENCHMARKS = "benchmarks/README.md"
NOT_RUN = {
    ("README.md", "make test"): "it runs this test",
    ("reliability.md", "make test"): "it runs this test",
    ("reliability.md", "PYTORCH_NO_CUDA_MEMORY_CACHING"): "it only prepares for compute-sanitizer",
    ("reliability.md", "compute-sanitizer"): "it needs a GPU and the CUDA toolkit",
    (BENCHMARKS, "benchmarks/accuracy.py"): "it downloads a model, and needs a GPU and FlashAttention 4",
    (BENCHMARKS, "benchmarks/scaling.py"): "it needs a GPU to itself",
    (BENCHMARKS, "make bench"): "it needs a GPU to itself, and rewrites the recorded figures",
    (BENCHMARKS, "benchmarks/record.py"): "it rewrites the recorded figures; bench/test_turns.py runs it",
    (BENCHMARKS, "benchmarks/sweep.py"): "it needs a GPU to itself; bench/test_scripts.py runs small shapes",
    (BENCHMARKS, "benchmarks/models.py"): "it needs a GPU to itself; bench/test_scripts.py runs small models",
    (BENCHMARKS, "benchmarks/interfaces.py"): "it needs a GPU to itself; bench/test_scripts.py runs small calls",
    (BENCHMARKS, "benchmarks/vision.py"): "it needs a GPU to itself",
    (BENCHMARKS, "benchmarks/wan.py"): "it needs a GPU to itself",
    (BENCHMARKS, "benchmarks/lossy.py"): "it downloads a model, and needs a GPU and FlashAttention 3",
    (BENCHMARKS, "benchmarks/gym.py"): "it needs a GPU to itself, and attention-gym",
    ("distributed.md", "torchrun --standalone"): "it listens beyond loopback; distributed/test_example.py uses files",
}

thorough = pytest.mark.thorough
with_drop_ins = pytest.mark.xdist_group("drop-ins")  # One worker pays for the imports.
pytestmark = pytest.mark.skipif(os.name != "posix", reason="the commands are for a POSIX shell")


def test_every_snippet_runs_or_is_excused():
    for page, mark in NOT_RUN:
        claim(page, mark)
    assert [each for each in SNIPPETS if each.language not in ("python", "text") and each not in CLAIMED] == []


def execute(snippets, **names):
    """The names that the snippets leave, given those that they assume."""
    names["foveal"] = foveal
    for snippet in snippets:
        exec(snippet, names)
    return types.SimpleNamespace(**names)


def write_program(path, line):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(f"#!/bin/sh\n{line}\n", encoding="utf-8")
    path.chmod(0o755)


@pytest.fixture
def shell(tmp_path):
    """Runs commands in a stand-in for a checkout, whose `.venv` is active and leads to this environment."""
    programs = tmp_path / ".venv/bin"
    write_program(programs / "python", f'exec {shlex.quote(sys.executable)} "$@"')
    write_program(programs / "foveal", 'exec python -m foveal "$@"')
    for name in "scripts", "tests":
        (tmp_path / name).symlink_to(ROOT / name)
    inherited = {name: value for name, value in os.environ.items() if not name.startswith(("MAKE", "TRITON_INTERPRET"))}
    environment = inherited | {"PATH": f"{programs}:{os.environ['PATH']}", "PYTHONPATH": os.pathsep.join(sys.path)}
    environment |= {"OMP_NUM_THREADS": "1", "HF_HUB_OFFLINE": "1"}
    return lambda *commands: run("sh", "-ec", "\n".join(commands), cwd=tmp_path, env=environment)


# Installing


@thorough
@needs("hatchling")
@runs("README.md", "pip install")
def test_installing(snippets, tmp_path):
    packages = borrowing(tmp_path)
    write_program(tmp_path / "bin/pip", f'exec {shlex.quote(str(tmp_path / "bin/python"))} -m pip "$@"')
    environment = {"PATH": f"{tmp_path / 'bin'}:{os.defpath}", "PIP_CONFIG_FILE": os.devnull}
    environment |= dict.fromkeys(("PIP_NO_INDEX", "PIP_NO_DEPS", "PIP_IGNORE_INSTALLED", "PIP_NO_CACHE_DIR"), "1")
    environment["PIP_NO_BUILD_ISOLATION"] = "0"  # pip reads this one backwards.
    run("sh", "-ec", "\n".join(snippets), cwd=ROOT, env=environment)
    assert (packages / "foveal/__init__.py").is_file()


@thorough
@needs("matplotlib")
@pytest.mark.skipif(shutil.which("make") is None, reason="needs make")
@runs("README.md", "make demo")
def test_make_demo(snippets, shell, tmp_path):
    for name in "Makefile", "pyproject.toml":
        (tmp_path / name).symlink_to(ROOT / name)
    (tmp_path / ".venv/.installed").touch()
    assert "dB denoised" in shell(*snippets)
    assert (tmp_path / "foveal-demo.png").is_file()


@thorough
@needs("matplotlib")
@runs("installing.md", "foveal info", "foveal demo")
def test_the_first_commands(snippets, shell, tmp_path):
    assert "eager     works" in shell(*snippets)
    assert (tmp_path / "foveal-demo.png").is_file()


@thorough
@needs("kernels")
@runs("installing.md", "hub_kernel.py", "get_local_kernel")
def test_the_hugging_face_kernel(snippets, shell, tmp_path):
    command, program = snippets
    (tmp_path / "program.py").write_text(f"{program}print(foveal.__file__, list(out.shape))", encoding="utf-8")
    origin, _, shape = shell(command, "python program.py").splitlines()[-1].partition("__init__.py ")
    assert "foveal-kernel" in origin
    assert shape == "[2, 14, 14, 4, 32]"


# Other libraries


@thorough
@with_drop_ins
@needs("transformers")
@runs("integrations.md", "AutoModelForCausalLM")
def test_transformers(snippets, tmp_path, monkeypatch):
    """A folder of the model's name takes the hub's place."""
    transformers, tokens = registered(), torch.randint(50, (2, 9))
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    monkeypatch.chdir(tmp_path)
    stock = transformers.GPT2LMHeadModel(transformers.GPT2Config(vocab_size=50, n_embd=16, n_layer=1, n_head=2)).eval()
    stock.save_pretrained("distilbert/distilgpt2")
    model = execute(snippets).model
    assert model.config._attn_implementation == "foveal"
    assert_same(model(tokens).logits, stock(tokens).logits)


def check_layers(case, run_snippets, *patterns):
    with torch.no_grad():
        with case.masked(*patterns):
            want = case.output()
        run_snippets()
        assert_same(case.output(), want)


@thorough
@with_drop_ins
@needs("diffusers")
@runs("diffusers.md", "WanPipeline")
def test_a_pipeline(snippets, monkeypatch):
    from diffusers import FlowMatchEulerDiscreteScheduler, WanPipeline

    case = Case("wan", grid=(16, 16, 24))
    unused = dict.fromkeys(("tokenizer", "text_encoder", "vae"))
    pipe = WanPipeline(transformer=case.model, scheduler=FlowMatchEulerDiscreteScheduler(), **unused)
    monkeypatch.setattr(WanPipeline, "from_pretrained", lambda name: pipe)
    check_layers(case, lambda: execute(snippets), foveal.Neighborhood((12, 16, 24), stride=(4, 8, 8)))


@thorough
@with_drop_ins
@needs("diffusers")
@runs("diffusers.md", "lambda name")
def test_a_dense_first_block(snippets):
    case = Case("flux", grid=(24, 16))
    check_layers(case, lambda: execute(snippets, model=case.model), None, foveal.Neighborhood(16, stride=8))


@thorough
@with_drop_ins
@needs("diffusers")
@runs("diffusers.md", "set_processor")
def test_another_model(snippets):
    case = Case("ltx", grid=(7, 8, 9))
    check_layers(case, lambda: execute(snippets, model=case.model, frames=7, height=8, width=9), foveal.Neighborhood(7))


@thorough
@with_drop_ins
@needs("diffusers")
@runs("diffusers.md", "dense_steps=10")
def test_dense_first_steps(snippets):
    case = Case("wan", grid=(4, 16, 16))
    check_layers(case, lambda: execute(snippets, model=case.model), None)


def attend_to_a_video(group, snippets):
    torch.manual_seed(0)
    video, qkv = torch.randn(1, 9, 7, 8, 4), torch.nn.Linear(4, 3 * 2 * 8).requires_grad_(False)
    whole = foveal.attention(*qkv(video).unflatten(-1, (3, 2, 8)).unbind(-3), foveal.Neighborhood((5, 7, 7)))
    return execute(snippets, video=video, qkv=qkv, heads=2).out, whole


@runs("distributed.md", "tensor_split")
@pytest.mark.parametrize("ranks", [pytest.param(4, marks=distributed_pool.MARKS)])
def test_several_ranks(snippets, ranks):
    slices, wholes = zip(*distributed_pool.run(ranks, attend_to_a_video, snippets), strict=True)
    torch.testing.assert_close(torch.cat(slices, 1), wholes[0])


# Migration


INSTALLS = {name: claim("migration.md", f'install("{name}"') for name in RELEASES}


@pytest.mark.parametrize("name", INSTALLS)
def test_replacing_a_package(name):
    try:
        execute(INSTALLS[name])
        assert importlib.import_module(name).__version__
    finally:
        remove(name)


TRAIN = """
import importlib.util, sys
import natten
print(natten.__version__, importlib.util.find_spec("blksprs") is not None, *sys.argv[1:])
"""


@thorough
@runs("migration.md", "foveal run")
def test_running_a_program(snippets, shell, tmp_path):
    """torchrun would listen beyond loopback, so a script starts one worker in its place."""
    write_program(tmp_path / ".venv/bin/torchrun", 'shift 2; python "$@"')
    (tmp_path / "train.py").write_text(TRAIN, encoding="utf-8")
    first, second = shell(*snippets).splitlines()
    assert first.startswith("0.17.")
    assert first.endswith("True --epochs 10")
    assert second.startswith("0.21.")


# Export


@thorough
@needs("onnxruntime")
@needs("onnxscript")
@runs("onnx.md", "torch.onnx.export")
def test_exporting_to_onnx(snippets, tmp_path, monkeypatch):
    import onnxruntime

    monkeypatch.chdir(tmp_path)
    layer, x = execute(snippets, torch=torch).layer, torch.randn(1, 28, 28, 96)
    (out,) = onnxruntime.InferenceSession("layer.onnx").run(None, {"x": x.numpy()})
    torch.testing.assert_close(torch.from_numpy(out), layer(x))


MAIN = "int main(void) { return attend(0, 1, 0, 0, 0, 0) != 1; } /* Null pointers are refused. */\n"
EXPORT = claim("export.md", "foveal export")


@thorough
@needs("triton")
@runs("export.md", "cc main.c", "int attend", "cc -O2")
def test_exporting_attention(snippets, shell, tmp_path):
    link, example, build = snippets
    (tmp_path / "main.c").write_text(example + MAIN, encoding="utf-8")
    shell(*EXPORT, link, "./a.out", build)
    assert (tmp_path / "causal.so").is_file()


@thorough
@needs("triton")
@pytest.mark.skipif(shutil.which("nvcc") is None, reason="needs nvcc")
@runs("export.md", "nvcc")
def test_building_with_nvcc(snippets, shell, tmp_path):
    shell(*EXPORT, *snippets)
    assert (tmp_path / "causal.so").is_file()


@thorough
@needs("triton")
@runs("export.md", "tile.make", "tile.build")
def test_exporting_tile_kernels(snippets, shell, tmp_path):
    """They continue each other, and need a process whose Triton compiles."""
    (tmp_path / "program.py").write_text("\n".join(snippets), encoding="utf-8")
    shell("python program.py")
    assert {"scale.h", "scale.c", "scale.csv"} <= {path.name for path in tmp_path.iterdir()}


# Tools

BENCH = claim("performance.md", "foveal bench") + claim(BENCHMARKS, "foveal bench")


@needs("rich")
def test_the_benchmark(monkeypatch, capsys):
    """With the CPU's row, shrunken, under the names that the commands give."""
    small = dataclasses.replace(ROWS["cpu"], batch=1, tokens=(8, 8))
    named = {word for command in BENCH for word in shlex.split(command)[2:] if not word.startswith("-")}
    assert named <= ROWS.keys()
    monkeypatch.setattr(bench, "ROWS", {name: dataclasses.replace(small, name=name) for name in named})
    monkeypatch.setattr(timing, "_TURN_MS", 1)
    monkeypatch.setattr(timing, "_ROUNDS", 1)
    for command in BENCH:
        assert main(shlex.split(command)[1:]) == 0
        shown = capsys.readouterr().out
        assert all(name in shown for name in named)


@thorough
@needs("triton")
@runs("architecture.md", "offline sm_90", "offline hopper")
def test_reading_a_kernels_loops(snippets, shell):
    for command in snippets:
        assert '"HGMMA"' in shell(command)
