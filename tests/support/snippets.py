"""The snippets of the README and the docs, and which test runs each."""

import re
from typing import NamedTuple

import pytest

from tests.support.paths import ROOT

PAGES = {name: ROOT / name for name in ("README.md", "CHANGELOG.md", "benchmarks/README.md")}
PAGES |= {path.name: path for path in sorted((ROOT / "docs").glob("*.md"))}


class Snippet(NamedTuple):
    """A fenced block, or one command of a shell's block without its comment."""

    page: str
    language: str
    code: str


def read(page):
    return PAGES[page].read_text(encoding="utf-8")


def _snippets_of(page):
    for language, block in re.findall(r"^ *```(.*)\n((?s:.*?))^ *```", read(page), re.MULTILINE):
        for code in block.splitlines() if language == "sh" else [block]:
            yield Snippet(page, language, re.sub(r" +#.*", "", code) if language == "sh" else code)


SNIPPETS = [snippet for page in PAGES for snippet in _snippets_of(page)]
CLAIMED = set()


def blocks(page, language):
    return [each.code for each in SNIPPETS if (each.page, each.language) == (page, language)]


def claim(page, *marks):
    """The snippets of a page that hold any of these marks, in order, but for those that run unaided."""
    candidates = [each for each in SNIPPETS if each.page == page and each.language not in ("python", "text")]
    found = [each for each in candidates if any(mark in each.code for mark in marks)]
    assert all(any(mark in each.code for each in found) for mark in marks), f"{page} lacks one of {marks}"
    CLAIMED.update(found)
    return [each.code for each in found]


def runs(page, *marks):
    """Gives a test those snippets as `snippets`."""
    return pytest.mark.parametrize("snippets", [claim(page, *marks)], ids=[page])
