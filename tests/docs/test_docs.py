"""The docs' `python` blocks run, and their figures are the recorded ones. `test_docs_snippets.py` has the others."""

import functools
import inspect
import pkgutil
import re
import runpy

import pytest
import torch

import foveal
from tests.support.snippets import PAGES, ROOT, blocks


def check_signature(name, parameters):
    namespace = {}
    exec(f"def documented({parameters}): pass", namespace)
    actual = inspect.signature(pkgutil.resolve_name(f"foveal.{name}")).parameters
    wanted = [each.replace(annotation=each.empty) for each in actual.values()]
    documented = list(inspect.signature(namespace["documented"]).parameters.values())
    if documented and documented[-1].kind == inspect.Parameter.VAR_KEYWORD:  # It stands for all that follow.
        documented, wanted = documented[:-1], wanted[: len(documented) - 1]
    assert documented == wanted, name


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_examples_run(page, tmp_path, monkeypatch):
    """A block that starts with `foveal.` lists signatures. Any other is a program of its own."""
    if page.name.startswith("tile"):
        pytest.importorskip("triton")
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(torch, "compile", functools.partial(torch.compile, backend="eager"))  # Inductor is slow.
    for number, block in enumerate(blocks(page.name, "python")):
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


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_linked_files_and_headings_exist(page):
    for link, anchor in re.findall(r"\]\(([\w./-]*)(?:#([\w-]+))?\)", page.read_text(encoding="utf-8")):
        linked = page.parent / link if link else page
        assert linked.exists(), link
        if anchor:
            headings = re.findall(r"^#+ (.*)", linked.read_text(encoding="utf-8"), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", each.lower()).replace(" ", "-") for each in headings], link


def test_drawn_masks():
    drawings = [block.splitlines() for block in blocks("patterns.md", "text")]
    assert len(drawings) == 2
    for (titles, *lines), form in zip(drawings, ["{}", "Neighborhood({})"], strict=True):
        for start in range(0, len(titles), 18):
            drawn = [[mark == "x" for mark in marks] for line in lines if (marks := line[start : start + 18].split())]
            pattern = eval(form.format(titles[start : start + 18].strip()), dict(vars(foveal)))
            assert pattern.to_dense(len(drawn), 6)[0, 0].tolist() == drawn, pattern


def test_the_figures_are_current():
    render = runpy.run_path(str(ROOT / "benchmarks/render.py"))
    for path, text in render["pages"]().items():
        assert text == path.read_text(encoding="utf-8"), "run benchmarks/render.py"
