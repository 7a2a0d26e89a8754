"""Compile the block-sparse kernels for a GPU that is not there, as `offline` does those of attention.

Run `python -m tests.support.sparse_offline ARCHITECTURE "OPERATION DTYPE BLOCK_SIZE [FLAG...]"...` for a line
of JSON per kernel of forward and backward. Flags are `misaligned`, `odd` (a dense length), `tf32`, `forward`
and `loops`.
"""

import json
import re
import sys
from collections import Counter

import torch

from foveal import sparse
from foveal._core import dispatch
from tests.support import offline
from tests.support.pretend import compiling_for

OPERATIONS = {
    "product": lambda x, dense, index: x @ dense,
    "reversed": lambda x, dense, index: dense.mT.contiguous() @ x,
    "pairs": lambda x, dense, index: x @ x,
    "sampled": lambda x, dense, index: sparse.matmul(dense, dense.mT, at=x.layout),
    "softmax": lambda x, dense, index: x.softmax(),
    "sums": lambda x, dense, index: x.sum(-1) + x.amax(-2),
    "moves": lambda x, dense, index: x.mT.reblock(32).repeat(1, 2).to_dense(),
    "transpose": lambda x, dense, index: x.mT.to_dense().mT + x,
    "columns": lambda x, dense, index: x.softmax(-2),
    "indexing": lambda x, dense, index: x.gather(-1, index),
}


def compile_call(architecture, operation, dtype, block, flags):
    torch.backends.cuda.matmul.fp32_precision = "tf32" if "tf32" in flags else "ieee"
    with compiling_for(architecture) as kernels, dispatch.override("portable"):
        _call(operation, dtype, block, flags)
    return kernels.values()


def _call(operation, dtype, block, flags):
    layout, skip = sparse.Layout(torch.ones(24, 24).tril()), int("misaligned" in flags)
    values = torch.zeros(layout.count, block, block + skip, dtype=dtype)[..., skip:].requires_grad_()
    dense = torch.zeros(24 * block, 517 if "odd" in flags else 512, dtype=dtype, requires_grad=True)
    x = sparse.BlockSparse(values, layout)
    out = OPERATIONS[operation](x, dense, x.to(torch.int64))
    if "forward" not in flags:
        out = out.values if isinstance(out, sparse.BlockSparse) else out
        out.backward(torch.empty_like(out))


def accesses(compiled):
    """The instructions that touch global memory, with their widths."""
    found = re.findall(r"\b((?:LDG|STG|LDGSTS|REDG?|ATOMG)(?:\.\w+)*) ", offline.dump(compiled, "-sass"))
    return dict(Counter(found))


def main(architecture, *calls):
    for call in calls:
        operation, dtype, block, *flags = call.split()
        for compiled, seconds in compile_call(architecture, operation, getattr(torch, dtype), int(block), flags):
            facts = offline.summary(compiled, seconds, "loops" in flags)
            more = {"warps": compiled.metadata.num_warps, "accesses": accesses(compiled)} if "loops" in flags else {}
            print(json.dumps({"call": call, **facts, **more}), flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
