"""Oversized input is refused at once, before memory is filled for it."""

import json
import re
import subprocess
import sys

import pytest

REFUSED = {
    "explain(*[meta(1, 2**24, 1, 64)] * 3, Causal())": r"explain takes at most 2\*\*20 boxes",
    "explain(*[meta(1, 2**25, 1, 64)] * 3, Window(1, 1))": r"explain takes at most 2\*\*24 queries",
    "explain(*[meta(1, 2**20, 2, 1, 64)] * 3, Neighborhood((2**19, 1)))": r"at most 2\*\*26 entries",
    "explain(*[zeros(1, 2**20, 1, 4)] * 3, UNION)": r"explain's .* fewer than 2\*\*36 pairs",
    "explain(*[zeros(2**16, 4, 1, 4)] * 3, Lengths(torch.ones(2**16).int()) | Causal())": r"explain's 65,536 by 4",
    "explain(*[zeros(1, 2**20, 1, 4)] * 3, Lengths(torch.tensor([2**20])))": r"explain's sequences .* 2\*\*36 pairs",
    "CAUSAL.to_dense(10**6)": r"a dense mask .* fewer than 2\*\*36 pairs",
    "CAUSAL.to_dense(10**5)": "a dense mask .* must fit in memory",
    "BY_PLANE.to_dense(4, batch=2**40)": "a dense mask",
    "Neighborhood(3).to_dense((300, 300))": "a dense mask .* must fit in memory",
    "Causal('end').to_dense(2**30, 1)": "the plan .* must fit in memory",
    "Causal().to_dense(2**40)": "query_shape must have at most 2,146,435,072 tokens",
    "attention(*[meta(1, 2**31, 1, 4)] * 3)": "query must have at most 2,146,435,072 tokens",
    "attention(*[zeros(1, 4, 1, 4)] * 2, zeros(1, 4, 1, 2**36))": r"value must have a head dim of at most 2\*\*20",
    "attention(*[zeros(1, 2**12, 1, 4)] * 2, zeros(1, 2**12, 1, 2**20))": "the output .* must fit in memory",
    "attention(zeros(1, 4, 1, 4), *[zeros(1, 2**30, 1, 4)] * 2)": "1,073,741,824 tokens must fit in memory",
    "attention(*[zeros(1, 2**23 + 2**20, 1, 1)] * 3, Causal())": r"at most 2\*\*23 boxes",
    "attention(*[zeros(1, 2**12, 2**11, 1, 1)] * 3, Neighborhood(2**11))": r"at most 2\*\*26 entries",
    "attention(*[zeros(1, 2**23, 1, 1)] * 3, UNION)": r"fewer than 2\*\*46 pairs on a CPU",
    "attention(*[zeros(1, 10**6, 1, 1)] * 3, CAUSAL)": r"a Predicate .* fewer than 2\*\*36 pairs",
    "attention(*[zeros(1, 2**17, 1, 1)] * 3, Blocks.from_indices(torch.arange(2**17)[:, None], 1))": "the table",
    "prepare(BY_PLANE, *[zeros(2**10, 4, 2**10, 1)] * 2)": "a Predicate .* must fit in memory",
    "prepare(Lengths(torch.tensor([1]).expand(2**30)), *[zeros(2**30, 4, 1, 4)] * 2)": "must fit in memory",
    "neighborhood_scores(*[zeros(1, 2**20, 1, 4)] * 2, Neighborhood(2**19))": "the scores .* must fit in memory",
    "neighborhood_apply(zeros(1, 2**20, 1, 2**19), zeros(1, 2**20, 1, 4), Neighborhood(2**19))": "weights .* must fit",
    "neighborhood_apply(zeros(1, 8, 1, 3), zeros(1, 8, 1, 2**36), Neighborhood(3))": "the output .* must fit",
    "attention(*[zeros(1, 2**12, 1, 2**20)] * 2, zeros(1, 2**12, 1, 4), Causal())": "a head of key .* must fit",
    "attention(zeros(1, 1, 1, 4), zeros(1, 2**12, 1, 4), zeros(1, 2**12, 1, 2**20))": "a head of key .* must fit",
    "attention(*[zeros(1, 4, 1, 4)] * 3, **extras(2**30))": "a head of extra_key .* must fit in memory",
    "attention(*[zeros(1, 4, 1, 4)] * 3, **extras(2**33))": "extra_key must have at most 2,146,435,072 tokens",
    "Packed(torch.tensor(0).expand(2**33))": "query_offsets must have at most 2,146,435,072 elements",
    "attention(*[zeros(1, 4, 1, 4)] * 3, Packed(torch.tensor(0).expand(2**30)))": "query_offsets must fit in memory",
    "plot(UNION, 2**24)": "at most 2,097,152 tokens",
}
PROGRAM = """
import json, resource, sys, time, torch
from foveal import *

def zeros(*shape):
    return torch.zeros(()).expand(shape)

def meta(*shape):
    return torch.empty(shape, device="meta")

def extras(count):
    return dict.fromkeys(("extra_key", "extra_value"), zeros(1, count, 1, 4))

def peak():
    return int(open("/proc/self/status").read().split("VmHWM:")[1].split()[0]) << 10

UNION = Causal() | Prefix(4)
CAUSAL, BY_PLANE = Predicate(lambda b, h, i, j: j <= i), Predicate(lambda b, h, i, j: j <= i + b + h)
torch.set_num_threads(1)
mapped = int(open("/proc/self/statm").read().split()[0]) * resource.getpagesize()
resource.setrlimit(resource.RLIMIT_AS, (mapped + (2 << 30),) * 2)
results = {}
for call in sys.argv[1:]:
    start, before, outcome = time.process_time(), peak(), "served"
    try:
        eval(call)
    except Exception as error:
        outcome = f"{type(error).__name__}: {error}"
    results[call] = outcome, time.process_time() - start, peak() - before
print(json.dumps(results))
"""

pytestmark = [pytest.mark.skipif(sys.platform != "linux", reason="reads /proc"), pytest.mark.xdist_group("limits")]


@pytest.fixture(scope="module")
def results():
    """From a process that may allocate 2 GB."""
    done = subprocess.run([sys.executable, "-c", PROGRAM, *REFUSED], capture_output=True, text=True, timeout=120)
    assert done.returncode == 0, done.stderr
    return json.loads(done.stdout)


@pytest.mark.parametrize("call", REFUSED)
def test_refused(call, results):
    outcome, seconds, nbytes = results[call]
    assert re.match(f"ValueError: .*{REFUSED[call]}", outcome), outcome
    assert seconds < 1
    assert nbytes < 100 << 20
