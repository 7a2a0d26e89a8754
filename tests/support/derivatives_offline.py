"""Compile the tangent and Hessian kernels for a GPU that is not there, and print what `offline` prints of each.

`python -m tests.support.derivatives_offline BACKEND ARCHITECTURE "DTYPE DIM [VALUE_DIM] [FLAG...]"...` takes
`offline`'s patterns, options and `loops`. It compiles the tangent pass, or with `hessian` that one.
"""

import json
import sys

import torch

import foveal
from foveal._core import derivatives
from foveal._core.kernels.contract import GradOutputs, Inputs, NeedsGrad
from foveal._core.ops.operators import describe_call
from foveal._core.patterns import Call
from tests.support.offline import PATTERNS, scores_for, summary
from tests.support.pretend import compiling_for


def compile_call(backend, architecture, case):
    """Every kernel that the pass would launch, with the seconds it took to compile."""
    dtype, *flags = case.split()
    dims = [int(flag) for flag in flags if flag.isdigit()]
    tokens, pattern = next((PATTERNS[flag] for flag in flags if flag in PATTERNS), ((1000,), foveal.Causal()))
    query, value = (torch.zeros(2, *tokens, 2, dim, dtype=getattr(torch, dtype)) for dim in (dims[0], dims[-1]))
    with compiling_for(architecture) as kernels:
        pattern = pattern._evaluated(Call(2, 2, tokens, tokens, query.device))
        scored = scores_for(flags, query, value, pattern)
        scoring, terms = ((), ()) if scored is None else ((scored.describe(),), scored.terms)
        problem, inputs = describe_call(Inputs(query, query, value, terms), pattern, None, *scoring)
        moves = [term.is_floating_point() and at not in problem.scoring.captured for at, term in enumerate(terms)]
        tangents = [query, query, value, *(term if can else None for term, can in zip(terms, moves, strict=True))]
        if "hessian" in flags:
            outputs = derivatives._empty_results(problem, query)[0]
            needs_grad = NeedsGrad(True, True, True, moves)
            derivatives.hessian(problem, backend, inputs, tangents, outputs, GradOutputs(*outputs[:2]), needs_grad)
        else:
            derivatives.tangent(problem, backend, inputs, tangents)
    return kernels.values()


if __name__ == "__main__":
    for case in sys.argv[3:]:
        for compiled, seconds in compile_call(*sys.argv[1:3], case):
            print(json.dumps({"case": case} | summary(compiled, seconds, "loops" in case)), flush=True)
