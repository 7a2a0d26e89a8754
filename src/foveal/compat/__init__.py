"""Stand-ins for flash_attn, natten, blksprs, ninetoothed and morphottention, which translate calls to foveal's."""

from __future__ import annotations

import importlib

from . import _finder

__all__ = ["install"]


def install(name: str, version: str | None = None) -> None:
    """Make `import name` resolve to foveal in this process. Nothing is written to disk.

    Calling it again does no harm, unless it asks for another generation.

    Args:
        name: `"flash_attn"`, `"natten"`, `"blksprs"`, `"ninetoothed"` or `"morphottention"`.
        version: picks a generation, such as `"0.17"`. Left out, it is the newest, with the older names that do not
            conflict, or whichever is installed already. For `"flash_attn"` it is `"2"`, and `"3"` is
            `flash_attn_interface`, which can be installed beside that.

    Raises:
        ValueError, TypeError: there is no such package or generation.
        RuntimeError: the real package has been imported, or another generation is installed.
    """
    _finder.install(__name__, name, version)
    if name == "morphottention":  # Its operators are reached through `torch.ops`, with or without an import.
        importlib.import_module("._morphottention", __name__)
