"""Names that go into generated code."""

from __future__ import annotations

import itertools
import keyword
import unicodedata
from collections.abc import Iterable


def checked(what: str, name: object) -> str:
    if not isinstance(name, str):
        raise TypeError(f"{what} must be a string, got {type(name).__name__}")
    if not name.isidentifier() or keyword.iskeyword(name):
        raise ValueError(f"{what} must be an identifier, got {name!r}")
    return name


class Names:
    """Hands out ASCII names, each once, as close as may be to those asked for."""

    def __init__(self, taken: Iterable[str] = ()) -> None:
        self.taken = set(taken)

    def new(self, wish: str) -> str:
        wish = "".join(c if c.isascii() else f"u{ord(c):x}" for c in unicodedata.normalize("NFKC", wish))
        choices = itertools.chain([wish], (f"{wish}_{number}" for number in itertools.count(2)))
        name = next(name for name in choices if name not in self.taken)
        self.taken.add(name)
        return name
