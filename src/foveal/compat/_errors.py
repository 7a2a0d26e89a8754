"""foveal's errors as a replaced package would word them."""

from __future__ import annotations

import re
from collections.abc import Callable, Mapping


class ArgumentError(ValueError, RuntimeError):
    """A bad argument. The replaced packages and their generations disagree on which of the two that is."""


def translator(names: Mapping[str, str], kind: type[Exception] = ArgumentError) -> Callable[[Exception], Exception]:
    """Return a function that rewords one of foveal's errors. `names` maps its arguments' names to the package's."""
    native = re.compile(rf"\b({'|'.join(names)})(?!\w)")
    return lambda error: kind(native.sub(lambda match: names[match[0]], str(error)))
