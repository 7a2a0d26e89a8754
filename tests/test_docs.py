"""The docs' examples run, and their figures are the recorded ones."""

import functools
import inspect
import os
import pkgutil
import re
import runpy
import subprocess
import sys
from pathlib import Path

import pytest
import torch

import foveal

ROOT = Path(__file__).parent.parent
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


def check_signature(name, parameters):
    namespace = {}
    exec(f"def documented({parameters}): pass", namespace)
    actual = inspect.signature(pkgutil.resolve_name(f"foveal.{name}")).parameters
    for parameter in inspect.signature(namespace["documented"]).parameters.values():
        if parameter.kind != parameter.VAR_KEYWORD:
            assert parameter == actual[parameter.name].replace(annotation=parameter.empty), name


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_examples_run(page, tmp_path, monkeypatch):
    """A block that starts with `foveal.` lists signatures. Any other is a program of its own."""
    if page.name.startswith("tile"):
        pytest.importorskip("triton")
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(torch, "compile", functools.partial(torch.compile, backend="eager"))  # Inductor is slow.
    for number, block in enumerate(re.findall(r"```python\n(.*?)```", page.read_text(encoding="utf-8"), re.DOTALL)):
        if block.startswith("foveal."):
            signatures = re.findall(r"^foveal\.([\w.]+)\((.*?)\)", block, re.DOTALL | re.MULTILINE)
            assert signatures
            for name, parameters in signatures:
                check_signature(name, parameters)
        else:
            assert page.name != "recipes.md" or "assert" in block
            program = tmp_path / f"block_{number}.py"  # The tile language reads a kernel's source from its file.
            program.write_text(block, encoding="utf-8")
            exec(compile(block, program, "exec"), {})


@pytest.mark.thorough
def test_the_examples_of_export_run(tmp_path):
    """They continue each other, and need a process whose Triton compiles."""
    pytest.importorskip("triton")
    blocks = re.findall(r"```py\n(.*?)```", (ROOT / "docs/export.md").read_text(encoding="utf-8"), re.DOTALL)
    (tmp_path / "program.py").write_text("\n".join(blocks), encoding="utf-8")
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path), "TRITON_INTERPRET": "0"}
    subprocess.run([sys.executable, "program.py"], cwd=tmp_path, env=environment, check=True)
    assert {"scale.h", "scale.c"} <= {path.name for path in tmp_path.iterdir()}


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_linked_files_exist(page):
    for link in re.findall(r"\]\(([\w./-]+)(?:#[\w-]+)?\)", page.read_text(encoding="utf-8")):
        assert (page.parent / link).exists(), link


def test_drawn_masks():
    text = (ROOT / "docs/patterns.md").read_text(encoding="utf-8")
    drawings = [block.splitlines() for block in re.findall(r"```text\n(.*?)```", text, re.DOTALL)]
    assert len(drawings) == 2
    for (titles, *lines), form in zip(drawings, ["{}", "Neighborhood({})"], strict=True):
        for start in range(0, len(titles), 18):
            drawn = [[mark == "x" for mark in marks] for line in lines if (marks := line[start : start + 18].split())]
            pattern = eval(form.format(titles[start : start + 18].strip()), dict(vars(foveal)))
            assert pattern.to_dense(len(drawn), 6)[0, 0].tolist() == drawn, pattern


def test_the_performance_page_is_current():
    render = runpy.run_path(str(ROOT / "benchmarks/render.py"))
    assert render["page"]() == render["PAGE"].read_text(encoding="utf-8"), "run benchmarks/render.py"
