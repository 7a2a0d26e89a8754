"""Compile the tile examples and foveal's own tile kernels for a GPU that is not there, as their launches would.

Run `python -m tests.support.tile_offline ARCHITECTURE CASE...` for a line of JSON per case.
"""

import json
import sys
from types import SimpleNamespace

import torch

from foveal._core.kernels.common import merging
from foveal._morphology.heat import Heat
from foveal._morphology.kernels import embedding
from foveal._morphology.kernels.portable.powers import powers_of
from foveal._runtime.triton_compat import targeting
from foveal.tile import Tensor
from foveal.tile._runtime.arguments import checked, ordered
from foveal.tile._runtime.gpu import Gpu
from foveal.tile._runtime.kernel import Kernel
from tests.support import tile_truths
from tests.support.paths import ROOT
from tests.support.pretend import SHARED_MEMORY, target_of
from tests.support.replacing import replaced
from tests.support.tile_cases import blockwise
from tests.tile.test_grids import products
from tests.tile.test_subscripts import MATRICES

sys.path.insert(0, str(ROOT / "examples/tile"))


def half(*shape):
    return torch.empty(shape, dtype=torch.float16)


def example(name):
    return getattr(__import__(name), name)


def matmul_in_float32(switch):
    torch.backends.cuda.matmul.fp32_precision = switch
    example("matmul")(torch.empty(200, 328), torch.empty(328, 136))


def every_subscript(x, k, out):
    for application in MATRICES:
        application(x, k, out)


def grids_that_differ():
    with replaced("ninetoothed") as ninetoothed:
        blockwise(products, *[ninetoothed.Tensor(2)] * 3, width=64)(half(192, 128), half(64, 64), half(128, 128))


CASES = {
    "add": lambda: example("add")(half(1 << 16), half(1 << 16)),
    "softmax": lambda: example("softmax")(half(3, 781)),
    "matmul": lambda: example("matmul")(half(200, 328), half(328, 136)),
    "matmul-transposed": lambda: example("matmul")(half(328, 200).T, half(136, 328).T),
    "matmul-odd": lambda: example("matmul")(half(200, 327), half(327, 135)),
    "matmul-float32": lambda: matmul_in_float32("ieee"),
    "matmul-tf32": lambda: matmul_in_float32("tf32"),
    "subscripts": lambda: blockwise(every_subscript, Tensor(2), Tensor(0), Tensor(2))(half(9, 9), 2, half(9, 9)),
    "grids": grids_that_differ,
    "conv2d": lambda: example("conv2d")(half(2, 8, 20, 20), half(16, 8, 3, 3), 1),
    "attention": lambda: example("attention")(*half(3, 2, 2, 300, 80), is_causal=True),
    "truths": lambda: tile_truths.call(tile_truths.everything, half(4)),
    "embed": lambda: embedding.forward(half(2, 9, 4, 64), torch.empty(4, 64), "sigmoid"),
    "embed-backward": lambda: embedding.backward(
        half(2, 9, 4, 64), torch.empty(4, 64), "hardtanh", *half(2, 2, 9, 4, 64)
    ),
    "powers": lambda: powers_of(half(2, 9, 4, 32), Heat(*torch.ones(2, 4), 1.0), True),
    "merge": lambda: merging.backward(
        [half(2, 9, 2, 64), torch.empty(2, 9, 2)] * 2,
        [half(2, 9, 2, 64).char()] * 2,
        half(2, 9, 2, 64),
        torch.empty(2, 9, 2),
    ),
}


def binaries(architecture, case, every=False):
    """The job and the binary of the candidate that would run untuned, or of them all."""
    major = int(architecture[3:-1]) if architecture.startswith("sm_") else 0
    gpu = SimpleNamespace(name="", major=major, shared_memory_per_block_optin=SHARED_MEMORY[architecture] << 10)
    torch.version.hip = None if major else "7"
    torch.cuda.get_device_properties, found = lambda device: gpu, []

    def compile_only(kernel, *given, **keywords):
        arguments = checked(kernel._program, ordered(kernel._program, "", given, keywords))
        gpu, fits = Gpu(kernel._variants, None), kernel._variants.fits(arguments)
        jobs = [gpu._job(fit, arguments, gpu._describers) for fit in (fits if every else fits[:1])]
        found.extend(zip(jobs, gpu._compiler.compile_all([job[1:3] for job in jobs]), strict=True))

    Kernel.__call__ = compile_only
    with targeting(architecture, target_of(architecture)):
        case()
    return found


if __name__ == "__main__":
    for name in sys.argv[2:]:
        ((job, compiled),) = binaries(sys.argv[1], CASES[name])
        if isinstance(compiled, Exception):
            raise compiled
        code = compiled.asm.get("ptx", "")
        facts = {"descriptors": len(job.templates), "bulk": "cp.async.bulk" in code, "vectors": ".v4.b32" in code}
        facts["precision"] = job.specialization.variant.precision
        print(json.dumps({"case": name, **facts}))
