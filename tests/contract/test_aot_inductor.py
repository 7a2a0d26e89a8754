"""AOTInductor packages, which call the operators from C++."""

import shutil

import pytest
import torch
from torch.utils import _pytree as pytree

import foveal
from tests.support import stored_files as cases
from tests.support.replacing import replaced

pytestmark = pytest.mark.skipif(not shutil.which("g++"), reason="needs a C++ compiler")


def empty_lists():
    """Every kind of operator that can be given one."""

    def call(x, tau, *weights):
        heads = x.view(1, 16, 2, 3)
        return (
            foveal.attention(heads, heads, heads),
            foveal.attention(heads, heads, heads, foveal.Causal(), softcap=2),
            foveal.morphological_attention(x, *weights, aggregate="dilation", tau=tau),
            foveal.sparse.matmul(x, x.mT, at=layout) @ x,
        )

    layout = foveal.sparse.full_layout((16, 16), 16)
    return call, [[torch.randn(1, 16, 6), torch.ones(2), torch.randn(6, 8), *torch.rand(2, 2, 4), torch.eye(6)]], None


def fills():
    def call(dense):
        x = foveal.sparse.BlockSparse.from_dense(dense, layout, 16)
        return x.to_dense(-torch.inf), (x > 0).to_dense(True)

    layout = foveal.sparse.Layout(torch.eye(2))
    return call, [[torch.randn(32, 32)]], None


@pytest.mark.parametrize(
    "case", [empty_lists, *(pytest.param(case, marks=pytest.mark.thorough) for case in (*cases.PROGRAMS, fills))]
)
def test_a_package_gives_the_eager_results(native, case, tmp_path):
    # These draw the same seed for dropout, and spare the trial compilations that find the CPU's vector instructions.
    options = {"fallback_random": True, "cpp.vec_isa_ok": False}
    with replaced("morphottention"), torch.device(native.device):
        function, calls, axes = case()
    program = cases.exported(function, calls[0], axes)
    path = torch._inductor.aoti_compile_and_package(program, package_path=f"{tmp_path}/a.pt2", inductor_configs=options)
    package = torch._inductor.aoti_load_package(path)
    for inputs in calls:
        torch.manual_seed(0)
        wanted = pytree.tree_leaves(function(*inputs))
        for skips_autograd in False, True:
            torch.manual_seed(0)
            with torch.inference_mode(skips_autograd):
                torch.testing.assert_close(pytree.tree_leaves(package(*inputs)), wanted)
