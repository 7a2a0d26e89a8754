"""Indices out of range and oversized input to `foveal.sparse`."""

import subprocess
import sys
import time

import pytest
import torch

from foveal import sparse
from foveal.sparse import BlockSparse, Layout

INDEXING = {
    "gather": lambda x, dim, index, far: far.gather(dim, index).values,
    "scatter_sum": lambda x, dim, index, far: x.scatter_sum(dim, index, far.layout).values,
    "scatter": lambda x, dim, index, far: x.scatter(dim, index, far.layout).values,
    "reached_layout": lambda x, dim, index, far: sparse.reached_layout(index, dim, far.shape).mask,
}


@pytest.mark.parametrize("kind", ["all", "none"])
@pytest.mark.parametrize("dim", [0, 1, 2])
def test_an_index_out_of_range_raises_on_a_cpu(make, dim, kind):
    if make.device != "cpu":
        pytest.skip("a failed assertion ends the process")
    torch.use_deterministic_algorithms(False)
    x, far = make.sparse(1, 1, 1, kind="all"), make.sparse(2, 2, 3, kind=kind)
    index = x.map(lambda values: torch.zeros_like(values, dtype=torch.int64))
    for call in INDEXING.values():
        index.values[0, 3, 5] = far.shape[dim] - 1
        call(x, dim, index, far)
        for bad in -1, far.shape[dim], 2**32:
            index.values[0, 3, 5] = bad
            with pytest.raises(IndexError, match=f"holds {bad}, .* size of {far.shape[dim]}"):
                call(x, dim, index, far)


@pytest.mark.parametrize("name", INDEXING)
def test_compiled_code_checks_indices(name):
    torch.compiler.reset()
    x = BlockSparse(torch.ones(1, 16, 16, requires_grad=True), torch.ones(1, 1))
    compiled, index = torch.compile(INDEXING[name], fullgraph=True, backend="aot_eager"), x.to(torch.int32)
    assert torch.equal(compiled(x, -1, index, x), INDEXING[name](x, -1, index, x))
    with pytest.raises(IndexError, match="holds 16"):
        compiled(x, -1, index * 16, x)


_ON_A_GPU = """
import sys, torch
from foveal.sparse import BlockSparse

name, dtype, how = sys.argv[1:]
x = BlockSparse(torch.ones(1, 16, 16, device="cuda", dtype=getattr(torch, dtype)), torch.ones(1, 1, device="cuda"))
index = x.to(torch.int64)
call = lambda: x.gather(-1, index).values if name == "gather" else x.scatter_sum(-1, index, x.layout).values
call = torch.compile(call, fullgraph=True) if how == "compiled" else call
call()
torch.cuda.set_sync_debug_mode("error")
outs = [call() for _ in range(40)]
torch.cuda.set_sync_debug_mode("default")
print(outs[-1].sum().item(), flush=True)
index.values[0, 3, 5] = 16
call()
torch.cuda.synchronize()
"""


@pytest.mark.gpu
@pytest.mark.parametrize(
    "case", ["gather float32 eager", "scatter float32 eager", "gather float64 eager", "scatter bfloat16 compiled"]
)
def test_an_index_out_of_range_fails_an_assertion_on_a_gpu(case):
    done = subprocess.run([sys.executable, "-c", _ON_A_GPU, *case.split()], capture_output=True, text=True, timeout=300)
    assert done.stdout.startswith("256.0"), done.stderr
    assert "device-side assert" in done.stderr


def ones(*shape):
    """A tensor without memory."""
    return torch.ones((), dtype=torch.bool).expand(shape)


ONE, SIDE = BlockSparse(torch.ones(1, 16, 16), ones(1, 1)), 46_000
DENSE = torch.ones(16, 16)
OVERSIZED = {
    "product": lambda: Layout(ones(2**16, 1)) @ ones(1, 2**16),
    "product rule": lambda: sparse.product_layout(ones(2**16, 1), ones(1, 2**16), "either"),
    "union": lambda: Layout(ones(2**16, 1, 1, 1)) | ones(2**16, 1, 1),
    "long side": lambda: BlockSparse(ONE.values, ones(1, 2**28)),
    "long target": lambda: ONE.scatter_sum(-1, ONE.to(torch.int64), ones(1, 2**28)),
    "from_dense": lambda: BlockSparse.from_dense(DENSE, ones(SIDE, SIDE), 16),
    "joined": lambda: ONE.layout & ones(SIDE, SIDE),
    "at": lambda: sparse.matmul(DENSE, DENSE, at=ones(SIDE, SIDE)),
    "repeat at": lambda: ONE.repeat(1, 1, at=ones(SIDE, SIDE)),
    "broadcast": lambda: sparse.broadcast_add(DENSE[0], DENSE[0], ones(SIDE, SIDE)),
    "attention": lambda: sparse.attention(DENSE, DENSE, DENSE, ones(SIDE, SIDE)),
}


@pytest.mark.parametrize("name", OVERSIZED)
def test_oversized_input_is_refused_before_any_table_is_made(name, monkeypatch):
    build = Layout._build

    def build_small(self, mask, count):
        assert mask.numel() <= 2**16
        build(self, mask, count)

    monkeypatch.setattr(Layout, "_build", build_small)
    start = time.process_time()
    with pytest.raises(ValueError, match=r"at most|must have|does not cut"):
        OVERSIZED[name]()
    assert time.process_time() - start < 1


_WITH_LITTLE_MEMORY = """
import resource, pytest, torch
from foveal import sparse

ones, side = lambda *shape: torch.ones((), dtype=torch.bool).expand(shape), 20_000
x = sparse.BlockSparse(torch.ones(1, 16, 16), ones(1, 1))
peak = lambda: resource.getrusage(resource.RUSAGE_SELF).ru_maxrss >> 10
mapped, before = int(open("/proc/self/statm").read().split()[0]) * resource.getpagesize(), peak()
resource.setrlimit(resource.RLIMIT_AS, (mapped + 2**31,) * 2)
for call in (
    lambda: sparse.Layout(ones(side, side)),
    lambda: sparse.full_layout((16 * side, 16 * side), 16),
    lambda: sparse.causal_layout([16 * side], 16),
    lambda: sparse.layout_of(ones(16 * side, 16 * side), 16),
    lambda: sparse.reached_layout(x.to(torch.int64), -1, (16 * side, 16 * side)),
    lambda: sparse.Layout(ones(side, 1)) @ ones(1, side),
    lambda: x.repeat(4000, 4000),
    lambda: sparse.BlockSparse.from_dense(ones(2**24, 16, 16), x.layout, 16),
):
    with pytest.raises(ValueError, match="cannot be allocated"):
        call()
assert peak() - before < 100
"""


@pytest.mark.thorough
@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_what_memory_cannot_hold_is_refused_without_filling_it():
    done = subprocess.run([sys.executable, "-c", _WITH_LITTLE_MEMORY], capture_output=True, text=True, timeout=300)
    assert done.returncode == 0, done.stderr
