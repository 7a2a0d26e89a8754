"""`foveal info`, and the options of the command itself."""

import os
import platform
import subprocess
import sys
from pathlib import Path

import pytest
import torch

import foveal
from foveal._cli import info, main

ALL_DTYPES = "works for float16, bfloat16, float32, float64"


def run_info(capsys):
    assert main(["info"]) == 0
    return capsys.readouterr().out


def test_without_a_gpu_triton_or_the_extra():
    hide = "import sys; sys.modules.update(dict.fromkeys(['matplotlib', 'PIL', 'rich', 'triton']))"
    start = "import runpy; runpy.run_module('foveal', run_name='__main__')"
    environment = {
        "PYTHONPATH": str(Path(foveal.__file__).parents[1]),
        "CUDA_VISIBLE_DEVICES": "",
        "TRITON_INTERPRET": "0",
    }
    command = [sys.executable, "-c", f"{hide}; {start}", "info"]
    result = subprocess.run(command, env=os.environ | environment, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    lines = result.stdout.splitlines()
    assert lines[:4] == [
        f"foveal   {foveal.__version__}",
        f"Python   {platform.python_version()}",
        f"PyTorch  {torch.__version__}",
        "Triton   not installed",
    ]
    assert lines[4].startswith(("CUDA ", "HIP "))
    assert lines[6].startswith("cpu: ")
    assert lines[7:10] == [
        "  hopper    no: needs a Hopper GPU (sm_90), got cpu",
        "  portable  no: needs an NVIDIA or AMD GPU, got cpu",
        f"  eager     {ALL_DTYPES}",
    ]


def test_failed_trial_is_the_reason(capsys, monkeypatch):
    def attention(query, key, value, backend):
        if query.dtype == torch.float16:
            raise RuntimeError("no C compiler\nand a long trace")
        return value * 2 if query.dtype == torch.float64 else value

    monkeypatch.setattr(info, "attention", attention)
    assert (
        "  portable  works for bfloat16, float32\n"
        "            not for float16: a trial call raised RuntimeError: no C compiler\n"
        "            not for float64: a trial call gave a wrong result\n"
    ) in run_info(capsys)


@pytest.mark.hopper
def test_every_backend_works_on_hopper(capsys):
    gpu = next(block for block in run_info(capsys).split("\n\n") if block.startswith("cuda:0"))
    assert "sm_90" in gpu.splitlines()[0]
    assert "  hopper    works for float16, bfloat16\n" in gpu
    assert "not for float32: needs float16 or bfloat16" in gpu
    assert "  portable  works for float16, bfloat16, float32\n" in gpu
    assert f"  eager     {ALL_DTYPES}" in gpu


@pytest.mark.parametrize(
    ("arguments", "status", "text"),
    [
        (["--version"], 0, f"foveal {foveal.__version__}\n"),
        (["--help"], 0, "{demo,info,bench,export,run}"),
        (["demo", "--help"], 0, "foveal-demo.png"),
        ([], 2, "usage: foveal"),
        (["nonsense"], 2, "invalid choice"),
    ],
)
def test_options(capsys, arguments, status, text):
    with pytest.raises(SystemExit) as stop:
        main(arguments)
    out, err = capsys.readouterr()
    assert stop.value.code == status
    assert text in (err if status else out)
