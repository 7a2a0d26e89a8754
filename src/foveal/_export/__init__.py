"""Kernels as self-contained C. Private.

A `Launcher` says which kernels one C function starts, and with what. `export` writes it as `N.c`, `N.h` and `N.so`, and
`load` calls the last from Python. Nothing here knows where the kernels came from.
"""

from .architecture import Architecture, architecture_of
from .calling import Exported, LaunchError, encode_selector, load
from .files import check_writable, is_intact, write_files
from .header import FORMAT, SHARED_HEADER, header_of
from .kernels import check_compiler, compile_kernel, embed, without_paths
from .library import build_library, export
from .model import Descriptor, Ignored, Kernel, Launch, Launcher, Scalar, ScalarValue, Tensor, Variant, check_name
from .plans import launches_of
from .source import source_of

__all__ = [
    "FORMAT",
    "SHARED_HEADER",
    "Architecture",
    "Descriptor",
    "Exported",
    "Ignored",
    "Kernel",
    "Launch",
    "LaunchError",
    "Launcher",
    "Scalar",
    "ScalarValue",
    "Tensor",
    "Variant",
    "architecture_of",
    "build_library",
    "check_compiler",
    "check_name",
    "check_writable",
    "compile_kernel",
    "embed",
    "encode_selector",
    "export",
    "header_of",
    "is_intact",
    "launches_of",
    "load",
    "source_of",
    "without_paths",
    "write_files",
]
