"""Random calls on a pretended GPU, to compare each plan from a template with one that is made from the start.

Run it as a module, without Triton's interpreter. It prints how many plans of each case came from a template.
"""

import json
import random
import sys
from collections import Counter
from unittest import mock

import torch

import foveal
from foveal import Alibi, Causal, Lengths, Packed, Window
from foveal._core.planning.problem import Hardware
from foveal._runtime import Kernel, Layout, binding, calls, launchers
from foveal._runtime.families import Family

HALF = torch.bfloat16


def empty(*shape, dtype=HALF):
    return torch.empty(shape, dtype=dtype)


def cuts(queries, keys):
    return [torch.linspace(0, tokens, 2 + keys % 7).int() for tokens in (queries, keys)]


CASES = {
    "dense": {},
    "causal": {"pattern": Causal("end"), "dim": 128},
    "window": {"pattern": Window(100, 7, "start")},
    "wide window": {"pattern": Window(700, 0, "end"), "dim": 256},
    "grouped": {"pattern": Causal("end"), "heads": 8, "kv_heads": 1, "dim": 128},
    "decoding": {"pattern": Causal("end"), "heads": 8, "kv_heads": 2, "queries": [1]},
    "speculative decoding": {"pattern": Causal("end"), "heads": 8, "kv_heads": 2, "queries": [2, 3, 5]},
    "image": {"is_image": True},
    "heads first": {"pattern": Causal("start"), "heads_first": True},
    "float32": {"pattern": Causal("start"), "dtype": torch.float32, "dim": 24},
    "deterministic": {"pattern": Causal("start"), "is_deterministic": True},
    "bias": {"options": lambda b, q, k: {"bias": empty(b, 1, q, k)}},
    "key bias": {"options": lambda b, q, k: {"bias": empty(b, 1, 1, k)}},
    "alibi": {"options": lambda b, q, k: {"bias": Alibi(empty(4), "end"), "sink": empty(4), "softcap": 30.0}},
    "packed": {"pattern": lambda b, q, k: Packed(*cuts(q, k)) & Causal("end"), "batch": 1, "kv_heads": 2},
    "lengths": {"pattern": lambda b, q, k: Lengths(torch.full((b,), k)) & Window(50, 3, "end"), "dim": 128},
    "cache": {"pattern": lambda b, q, k: Lengths(torch.full((b,), k).int()), "queries": [1, 2, 40]},
    "paged": {"pattern": lambda b, q, k: Lengths(torch.full((b,), k)) & Causal("end"), "page_size": 16},
    "packed pages": {"pattern": lambda b, q, k: Packed(*cuts(q, k)), "batch": 1, "page_size": 16},
    "dropout": {"options": lambda b, q, k: {"dropout_p": 0.1, "return_lse": True}},
    "extra tokens": {"options": lambda b, q, k: {"extra_key": empty(b, 3, 4, 64), "extra_value": empty(b, 3, 4, 64)}},
}


def call(draw, pattern=None, heads=4, kv_heads=4, dim=64, dtype=HALF, queries=None, options=None, **flags):
    def length():
        return draw.choice([1, 64 * draw.randint(1, 30), *[draw.randint(2, 2000)] * 8])

    def tensor(tokens, count):
        if flags.get("heads_first"):
            return empty(batch, count, tokens, dim, dtype=dtype).transpose(1, 2).requires_grad_()
        return empty(batch, *[2] * flags.get("is_image", 0), tokens, count, dim, dtype=dtype).requires_grad_()

    batch, keys = flags.get("batch") or draw.randint(1, 3), length()
    queries = draw.choice(queries or [keys, length()])
    inputs = tensor(queries, heads), tensor(keys, kv_heads), tensor(keys, kv_heads)
    torch.use_deterministic_algorithms(flags.get("is_deterministic", False))
    pattern = pattern(batch, queries, keys) if callable(pattern) else pattern
    if size := flags.get("page_size"):
        sequences = len(pattern.query_offsets) - 1 if isinstance(pattern, Packed) else batch
        table = torch.zeros(sequences, keys // size + 1, dtype=torch.int32)
        pool = empty(draw.randint(2, 99), size, kv_heads, dim)
        foveal.attention(inputs[0].detach(), pool, pool, pattern, page_table=table)
        return
    results = foveal.attention(*inputs, pattern, **options(batch, queries, keys) if options else {})
    out = results[0] if isinstance(results, tuple) else results
    torch.autograd.grad(out, inputs, torch.empty_like(out))


def main(architecture, calls_per_case):
    counts, find, lowered = Counter(), Family.find, calls._lowered

    def compared(call, tensors, conditions):
        found = []
        with mock.patch.object(Family, "find", lambda *given: found.append(find(*given)) or found[0]):
            plan = lowered(call, tensors, conditions)
        counts[name, bool(found and found[0])] += 1
        if found and found[0]:
            wanted = binding.lower(call.plan(plan.device, list(map(Layout.of, tensors)), *conditions), plan.device)
            assert plan[:4] == wanted[:4], name
            assert repr(plan.results) == repr(wanted.results), name
        return plan

    with (
        mock.patch.object(Hardware, "of", return_value=Hardware(architecture, 100, 227 << 10)),
        mock.patch.object(Kernel, "load", lambda kernel, device, config, arguments: kernel),
        mock.patch.object(binding, "compile_together"),
        mock.patch.object(binding, "is_packable", return_value=True),
        mock.patch.object(binding, "launch_of", launchers.TritonLaunch),
        mock.patch.object(launchers.TritonLaunch, "_start"),
        mock.patch.object(calls, "_lowered", compared),
    ):
        for name, case in CASES.items():
            draw = random.Random(name)
            for _ in range(calls_per_case):
                call(draw, **case)
    print(json.dumps({name: [counts[name, True], counts[name, False]] for name in CASES}))


if __name__ == "__main__":
    main(sys.argv[1], int(sys.argv[2]))
