"""The docs' `python` blocks run, and their figures are the recorded ones. `test_snippets.py` has the others."""

import functools
import inspect
import pkgutil
import re
import runpy

import pytest
import torch

import foveal
from foveal._bench import results
from tests.support.snippets import PAGES, ROOT, blocks, read


def check_signature(name, parameters):
    namespace = {}
    exec(f"def documented({parameters}): pass", namespace)
    actual = inspect.signature(pkgutil.resolve_name(f"foveal.{name}")).parameters
    wanted = [each.replace(annotation=each.empty) for each in actual.values()]
    documented = list(inspect.signature(namespace["documented"]).parameters.values())
    if documented and documented[-1].kind == inspect.Parameter.VAR_KEYWORD:  # It stands for all that follow.
        documented, wanted = documented[:-1], wanted[: len(documented) - 1]
    assert documented == wanted, name


@pytest.mark.parametrize("page", PAGES)
def test_examples_run(page, tmp_path, monkeypatch):
    """A block that starts with `foveal.` lists signatures. Any other is a program of its own."""
    if page.startswith("tile"):
        pytest.importorskip("triton")
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(torch, "compile", functools.partial(torch.compile, backend="eager"))  # Inductor is slow.
    for number, block in enumerate(blocks(page, "python")):
        if block.startswith("foveal."):
            signatures = re.findall(r"^foveal\.([\w.]+)\((.*?)\)", block, re.DOTALL | re.MULTILINE)
            assert signatures
            for name, parameters in signatures:
                check_signature(name, parameters)
        else:
            assert page != "recipes.md" or "assert" in block
            program = tmp_path / f"block_{number}.py"  # The tile language reads a kernel's source from its file.
            program.write_text(block, encoding="utf-8")
            exec(compile(block, program, "exec"), {})


@pytest.mark.parametrize("page", PAGES)
def test_linked_files_and_headings_exist(page):
    for link, anchor in re.findall(r"\]\(([\w./-]*)(?:#([\w-]+))?\)", read(page)):
        linked = PAGES[page].parent / link if link else PAGES[page]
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


@pytest.mark.parametrize("module", ["foveal", "foveal.nn", "foveal.sparse", "foveal.distributed", "foveal.tile"])
def test_public_names_are_in_the_manual(module):
    pages = "".join(read(page) for page, path in PAGES.items() if path.parent.name == "docs")
    words = set(re.findall(r"\w+", " ".join(re.findall(r"`+([^`]+)`+", pages))))
    names = pkgutil.resolve_name(module).__all__
    assert [name for name in names if name not in words and not re.fullmatch(r"(u?int|b?float)\d+", name)] == []


@pytest.fixture
def render():
    """The names of benchmarks/render.py, which its functions see changes to."""
    return runpy.run_path(str(ROOT / "benchmarks/render.py"))["pages"].__globals__


def test_the_figures_are_current(render):
    for path, text in render["pages"]().items():
        assert "render.py writes" in text
        assert text == path.read_text(encoding="utf-8"), "run benchmarks/render.py"


def test_the_headline_shows_the_newest_record_and_its_peers(render, tmp_path):
    def record(name, device, date, **passes):
        timed = {which: results.entry(ms, 1e9, "flex", "ratio", None) for which, ms in passes.items()}
        results.save(tmp_path, name, timed | {"setting": {"device": device, "date": date}})

    render["RESULTS"] = tmp_path
    record("dense", "H200", "2027-01-01", forward={"foveal": 1, "flex": 3}, backward={"foveal": 2, "flex": 4})
    assert "| foveal, ms | FlexAttention |\n" in render["headline"]()
    assert "| 1.00 / 2.00 | 3.00 / 2.00 |\n" in render["headline"]()
    assert "These runs did not include FlashAttention 3, FlashAttention 4, NATTEN," in render["headline"]()

    forward, backward = {"foveal": 2, "flash3": 1, "flash4": 3}, {"foveal": 4, "flash4": 5}
    record("dense", "H100", "2027-01-02", forward=forward, backward=backward)
    record("decode", "H200", "2027-01-01", forward={"foveal": 1, "flash3": 2})
    assert "| foveal, ms | FlashAttention 3 | FlashAttention 4 |\n" in render["headline"]()
    assert "(H100) | 2.00 / 4.00 | **0.50** / - | 1.50 / 1.25 |\n" in render["headline"]()
    assert "| Decoding (H200) | 1.00 | 2.00 |  |\n" in render["headline"]()
    assert "| Dense and causal | 0.50 | 1.25 | FlashAttention 3, FlashAttention 4 |" in render["summary"]()
