"""Working around a fault of ptxas 12.8, which Triton 3.6 and 3.7 ship.

A wgmma's descriptor is a shared-memory address, widened to 64 bits, plus a constant that names the layout. Where
operands of two layouts take turns at one address, as float32 keys and narrower values do, ptxas 12.8 builds the second
layout's descriptors from uniform registers that it never set. It gets them right if their halves are put together.
"""

from __future__ import annotations

import re
from collections import defaultdict
from pathlib import Path
from typing import Any

_FAULTY = re.compile(r"^\.version 8\.[0-7]$", re.MULTILINE)  # Triton writes the newest PTX that its ptxas takes.
_DESCRIPTOR = re.compile(r"(add\.s|or\.b)64\s+(%rd\d+), (%rd\d+), (-?\d{11,});")
_WIDENED = re.compile(r"bfe\.u32\s+(%r\d+), %r\d+, 4, 14;")
_FILE = "repaired.cubin"


def rewritten(ptx: str) -> str:
    """Return the PTX with those descriptors put together from halves whose address has several layouts."""
    if "wgmma" not in ptx or not _FAULTY.search(ptx):
        return ptx
    fields, layouts = set(_WIDENED.findall(ptx)), defaultdict(set)
    addresses = {
        wide: field for wide, field in re.findall(r"cvt\.u64\.u32\s+(%rd\d+), (%r\d+);", ptx) if field in fields
    }
    for _, _, address, constant in _DESCRIPTOR.findall(ptx):
        layouts[address].add(int(constant) >> 32)

    def from_halves(match: re.Match[str]) -> str:
        operation, result, address, constant = match.groups()
        if address not in addresses or len(layouts[address]) == 1:
            return match[0]
        high, low = divmod(int(constant) % 2**64, 2**32)  # The address has 14 bits, and `low` leaves room for them.
        add = f"{operation}32 low, {addresses[address]}, {low:#x};"
        return f"{{ .reg .b32 low; {add} mov.b64 {result}, {{low, {high:#x}}}; }}"

    return _DESCRIPTOR.sub(from_halves, ptx)


def repaired(compiled: Any) -> Any:
    """Assemble a `CompiledKernel` again if the fault may have struck it, before it is loaded. Few kernels need that."""
    from triton import knobs
    from triton.compiler import make_backend
    from triton.runtime.cache import get_cache_manager

    ptx = compiled.asm.get("ptx", "")
    if (safe := rewritten(ptx)) == ptx:
        return compiled
    cache, metadata = get_cache_manager(compiled.hash), compiled.metadata
    if (path := cache.get_file(_FILE)) is None or knobs.compilation.always_compile:
        backend = make_backend(metadata.target)
        path = cache.put(backend.make_cubin(safe, {}, metadata, metadata.target.arch), _FILE)
    compiled.kernel = compiled.asm["cubin"] = Path(path).read_bytes()
    compiled.asm["ptx"] = safe
    return compiled
