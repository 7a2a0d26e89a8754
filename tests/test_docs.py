"""The docs' examples run, and their figures are the recorded ones."""

import re
import runpy
from pathlib import Path

import pytest

import foveal

ROOT = Path(__file__).parent.parent


@pytest.mark.parametrize("page", ["README.md", "docs/patterns.md"])
def test_examples_run(page):
    examples = re.findall(r"```python\n(.*?)```", (ROOT / page).read_text(encoding="utf-8"), re.DOTALL)
    assert examples
    for example in examples:
        exec(example, {})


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
