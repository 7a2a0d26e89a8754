"""Every kernel compiles for its targets, within their shared memory. No GPU is needed.

Both the installed Triton and the one in the folder that `FOVEAL_TEST_TRITON` names are used; `make test` sets that to
the oldest supported release.
"""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

pytest.importorskip("triton")

from offline import SHARED_MEMORY

OPTIONS = "bias padding table alibi softcap sink dropout extras"
HOPPER = ["bfloat16 64 negative", "bfloat16 128 map", "float16 128 deterministic bias", "bfloat16 256"]
HOPPER += ["bfloat16 64 long forward", "float16 64 short forward"]
HALOS = ["bfloat16 32 small", "float16 64 dilated table many", "float16 24 64 small negative"]
PORTABLE = ["float16 128 bias", "bfloat16 256", "float32 250 misaligned"]
NARROW = ["bfloat16 64 map", "float32 128 tf32", "bfloat16 32 dilated table", "float16 32 small halves"]
SPARSE = ["product bfloat16 64", "product float32 128 odd", "pairs float16 256 forward", "reversed float16 16 forward"]
SPARSE += ["softmax float32 64", "columns float32 16", "sums float16 32", "moves float32 16", "indexing bfloat16 64"]
RULES = ["float16 64 mask", "bfloat16 256 cache decode alibi forward"]
DILATION = ["bfloat16 32 dilated dilation", "float16 256 cache dilation", "bfloat16 256 dilation"]
# Most boxes are the same on every target, so those with the least shared memory stand for all.
JOBS = {  # A backend, a target, the calls of every run, and those that only a thorough one adds.
    "oldest": [
        ("hopper", "sm_90", HALOS[:1], HALOS[1:]),
        ("hopper", "sm_90", HOPPER[1:2], [HOPPER[0], *HOPPER[2:]]),
        ("hopper", "sm_90", [], ["float16 32 softcap sink dropout extras"]),
        (
            "hopper",
            "sm_90",
            [],
            ["bfloat16 128 cache decode forward", "bfloat16 128 cubes", "bfloat16 256 cubes forward"],
        ),
        ("portable", "sm_80", [], PORTABLE[:2]),
        ("portable", "sm_89", PORTABLE[:1], PORTABLE[1:] + NARROW),
        (
            "portable",
            "sm_90",
            [],
            [DILATION[0], "bfloat16 32 small " + OPTIONS, "bfloat16 128 bias", "bfloat16 32 small"],
        ),
        ("portable", "gfx942", [], PORTABLE + NARROW + RULES + DILATION),
    ],
    "installed": [
        ("hopper", "sm_90", [], HALOS),
        (
            "hopper",
            "sm_90",
            HOPPER[1:2],
            [*HOPPER[2:], "float16 64 cubes compressed", "float16 32 alibi softcap extras"],
        ),
        ("portable", "sm_100", [], PORTABLE[:2]),
        ("portable", "sm_120", [], PORTABLE + NARROW + RULES + DILATION),
        ("portable", "gfx942", PORTABLE[:1], [PORTABLE[1], DILATION[1], "bfloat16 32 small table softcap dropout"]),
    ],
}
CASES = [
    pytest.param(triton, backend, target, calls, id=f"{triton}-{backend}-{target}{suffix}", marks=marks)
    for triton, jobs in JOBS.items()
    for backend, target, usual, others in jobs
    for calls, suffix, marks in ((usual, "", ()), (others, "-others", pytest.mark.thorough))
    if calls
]


def _reports(triton, script, *arguments):
    paths = list(sys.path)
    if triton == "oldest":
        if not os.environ.get("FOVEAL_TEST_TRITON"):
            pytest.skip("FOVEAL_TEST_TRITON is not set")
        assert (Path(os.environ["FOVEAL_TEST_TRITON"]) / "triton").is_dir()
        paths.insert(0, os.environ["FOVEAL_TEST_TRITON"])
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(paths), "TRITON_INTERPRET": "0"}
    command = [sys.executable, Path(__file__).with_name(script), *arguments]
    result = subprocess.run(command, env=environment, capture_output=True, text=True, check=False)
    assert result.returncode == 0, result.stderr[-4000:]
    return [json.loads(line) for line in result.stdout.splitlines() if line.startswith("{")]


@pytest.mark.parametrize("triton", ["oldest", pytest.param("installed", marks=pytest.mark.thorough)])
def test_tile_kernels_compile_to_vectors_and_descriptors(triton):
    descriptors = {"add": 0, "conv2d": 0, "matmul-odd": 0, "matmul-transposed": 3, "attention": 4, "truths": 0}
    helpers = "merge", "embed", "embed-backward", "powers"
    descriptors |= dict.fromkeys(helpers, 0)
    reports = {each["case"]: each for each in _reports(triton, "tile_offline.py", "sm_90", *descriptors)}
    assert {case: each["descriptors"] for case, each in reports.items()} == descriptors
    assert all(each["bulk"] == bool(each["descriptors"]) for each in reports.values())
    assert all(reports[case]["vectors"] for case in ("add", *helpers))


@pytest.mark.parametrize("architecture", [pytest.param("sm_80", marks=pytest.mark.thorough), "gfx942"])
def test_tile_kernels_compile_for_other_gpus(architecture):
    reports = _reports("installed", "tile_offline.py", architecture, "matmul", "merge", "embed", "powers")
    assert [each["descriptors"] for each in reports] == [0] * 4


@pytest.mark.thorough
@pytest.mark.parametrize(("triton", "architecture"), [("oldest", "sm_89"), ("installed", "gfx942")])
def test_sparse_kernels_compile(triton, architecture):
    kernels = _reports(triton, "sparse_offline.py", architecture, *SPARSE)
    assert {each["call"] for each in kernels} == set(SPARSE)
    assert [each for each in kernels if each["shared"] > SHARED_MEMORY[architecture] << 10] == []
    assert [each for each in kernels if each["packed_shifts"] and triton == "oldest"] == []


@pytest.mark.thorough
@pytest.mark.parametrize("triton", JOBS)
def test_sparse_kernels_move_whole_vectors_on_hopper(triton):
    """Triton silently falls back to single elements, and out of its pipeline, where it cannot prove alignment."""
    calls = "product bfloat16 64 loops", "pairs bfloat16 128 forward loops", "moves bfloat16 64 forward loops"
    for kernel in _reports(triton, "sparse_offline.py", "sm_90", *calls):
        assert not [name for name in kernel["accesses"] if "U16" in name], kernel
        if kernel["kernel"] == "product_kernel":
            assert kernel["loops"][0].keys() >= {"HGMMA", "LDGSTS"}, kernel


@pytest.mark.parametrize(("triton", "backend", "architecture", "calls"), CASES)
def test_kernels_compile(triton, backend, architecture, calls):
    kernels = _reports(triton, "offline.py", backend, architecture, *calls)
    for call in calls:
        wanted = {"halves_kernel"} if "halves" in call else {"forward_kernel", "backward_kernel"}
        if "dilation" in call:
            wanted = {"dilation_kernel", "dilation_query_kernel", "dilation_key_kernel"}
        elif backend == "hopper" and ("small" in call or "dilated" in call):
            wanted = {"halo_kernel"}
        elif "forward" in call:
            wanted = {"shares_kernel", "join_kernel"} if "decode" in call else {"forward_kernel"}
        assert wanted <= {each["kernel"] for each in kernels if each["call"] == call}
    assert [each for each in kernels if each["shared"] > SHARED_MEMORY[architecture] << 10] == []
    assert [each for each in kernels if each["packed_shifts"] and triton == "oldest" and architecture != "gfx942"] == []
    assert [each for each in kernels if set(each.get("barriers_by_vote", [0])) != {0}] == []
    assert [each for each in kernels if each.get("barriers_among_lines")] == []
