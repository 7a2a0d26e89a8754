"""Lay foveal out as a Hugging Face kernel: `python scripts/hub_kernel.py FOLDER`.

FOLDER gets the sources as kernel-builder wants them (build.toml, torch-ext/), and, since nothing needs compiling, also
the build variants that the `kernels` library loads (build/). It needs only the standard library.
"""

import argparse
import base64
import hashlib
import json
import os
import sys
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
BACKENDS = ["cpu", "cuda", "metal", "rocm"]
SUFFIXES = ["py", "h", "typed"]
COMMAND_LINE = ("_bench", "_cli", "__main__.py")
"""Left out: a kernel has no commands."""
VERSION = 1
"""Of the kernel's interface. It goes up only when that breaks."""

BUILD_TOML = f"""\
[general]
name = "foveal"
version = {VERSION}
edition = 6
license = "MIT"
backends = {json.dumps(BACKENDS)}

[torch-noarch]
pyext = {json.dumps(SUFFIXES)}
"""


def as_json(value: object) -> bytes:
    return f"{json.dumps(value, indent=2)}\n".encode()


def package() -> dict[str, bytes]:
    source = ROOT / "src" / "foveal"
    paths = sorted(path.relative_to(source) for suffix in SUFFIXES for path in source.rglob(f"*.{suffix}"))
    return {path.as_posix(): (source / path).read_bytes() for path in paths if path.parts[0] not in COMMAND_LINE}


def metadata(backend: str, sources: dict[str, bytes]) -> bytes:
    """The id becomes the module's name and the operators' namespace, so different sources need different ones."""
    digests = {name: base64.b64encode(hashlib.sha256(content).digest()).decode() for name, content in sources.items()}
    return as_json(
        {
            "name": "foveal",
            "id": f"_foveal_{backend}_{hashlib.sha256(as_json(digests)).hexdigest()[:10]}",
            "version": VERSION,
            "license": "MIT",
            "python-depends": [],
            "backend": {"type": backend},
            "digest": {"algorithm": "sha256", "files": digests},
        }
    )


def layout() -> dict[str, bytes]:
    sources = package()
    files = {"build.toml": BUILD_TOML.encode(), "LICENSE": (ROOT / "LICENSE").read_bytes()}
    for folder in "torch-ext/foveal", *(f"build/torch-{backend}" for backend in BACKENDS):
        files |= {f"{folder}/{name}": content for name, content in sources.items()}
    return files | {f"build/torch-{backend}/metadata.json": metadata(backend, sources) for backend in BACKENDS}


def write(folder: Path, files: dict[str, bytes]) -> None:
    """It replaces nothing, and leaves the rest of the folder alone, which may be a clone of the kernel's repository."""
    taken = sorted(top for top in {name.partition("/")[0] for name in files} if os.path.lexists(folder / top))
    if taken:
        raise FileExistsError(f"{folder} already holds {', '.join(taken)}; remove that first, or name another folder")
    for name, content in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(content)


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description="Lay foveal out as a Hugging Face kernel.")
    parser.add_argument("folder", type=Path, help="where to write it; made if need be")
    folder = parser.parse_args(argv).folder
    try:
        write(folder, layout())
    except OSError as error:
        sys.exit(f"hub_kernel: {error}")
    print(f"Wrote {folder}")


if __name__ == "__main__":
    main()
