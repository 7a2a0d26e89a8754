"""Measuring one row."""

from __future__ import annotations

import contextlib
import functools
import math
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from .._core.kernels.contract import Inputs
from .._core.ops import unfused_passes
from .._core.ops.explain import explain
from .._core.ops.operators import describe_call
from .._core.passes import FORWARD
from .._core.patterns import Everything, Neighborhood
from .._errors import UnsupportedError
from .._runtime.torch_compat import compiler_config
from .contenders import (
    CONTIGUOUS,
    MAKERS,
    Attend,
    arranged,
    compiling,
    has_backward,
    like_output,
    names_for,
    pytorch_call,
    restored,
)
from .first_call import FirstCalls
from .operands import options, random_grad, random_inputs
from .operations import Operation
from .reference import error_on_a_slice, require_accuracy
from .results import entry
from .row import Row
from .timing import Run, race

_PRODUCTS = {"forward": (1, 1), "backward": (3, 2)}  # As wide as the keys, and as the values.
_UNFUSED_PRODUCTS = {"forward": (1, 0), "backward": (2, 0)}
_GRAPHED_CALLS = 16  # A graph of one short call would time the launch of the graph.


def _run(row: Row, which: str, name: str, attend: Attend, inputs: list[Tensor], grad: Tensor) -> Run:
    if row.clock == "host":
        if name == "pytorch":  # Its time must not include changing the layout.
            attend, (*inputs, grad) = pytorch_call(row), [tensor.transpose(1, 2) for tensor in (*inputs, grad)]
        if which == "forward":
            return functools.partial(attend, *inputs)
        inputs = [tensor.detach().requires_grad_() for tensor in inputs]
        return lambda: torch.autograd.grad(attend(*inputs), inputs, grad)  # The forward pass counts too.
    leaves = [tensor.detach().requires_grad_("backward" in row.passes) for tensor in arranged(row, name, inputs)]
    if which == "forward":
        run = functools.partial(attend, *leaves)
        return _graphed(row, name, run) if row.is_graphed else run
    out = attend(*leaves)
    return functools.partial(torch.autograd.grad, out, leaves, like_output(row, name, grad), retain_graph=True)


def _graphed(row: Row, name: str, run: Callable[[], Tensor]) -> Run:
    """Capture several calls in a CUDA graph, and check that a replay gives what a call does."""
    want, graph = run().double(), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        for _ in range(_GRAPHED_CALLS):
            out = run()
    graph.replay()
    require_accuracy(row, name, ((out - want).norm() / want.norm()).item())
    return functools.partial(lambda _: graph.replay(), run)  # `run` holds the tensors that the graph reads.


@contextlib.contextmanager
def _mode_of(row: Row) -> Iterator[None]:
    before = torch.are_deterministic_algorithms_enabled()
    torch.use_deterministic_algorithms(before or row.is_deterministic)
    try:
        yield
    finally:
        torch.use_deterministic_algorithms(before)


def _copy(which: str, inputs: list[Tensor], grad: Tensor) -> Run:
    """Reads and writes as many bytes as the pass must: its inputs and the output, or their gradients as well."""
    moved = grad.nbytes + sum(tensor.nbytes for tensor in inputs) * (1 if which == "forward" else 2)
    source = grad.new_empty(moved // (2 * grad.element_size())).normal_()
    return functools.partial(torch.empty_like(source).copy_, source)


def _reason(name: str, failure: Exception) -> str:
    """Why a contender is left out. foveal never is."""
    if name == "foveal":
        raise failure
    return str(failure).strip().partition("\n")[0] or type(failure).__name__


class Trial:
    """The contenders of a row, or of one of its operations, on the same inputs."""

    def __init__(self, row: Row) -> None:
        torch.manual_seed(0)
        self.row, self.inputs, self.grad = row, random_inputs(row), random_grad(row)
        self.contenders: dict[str, Attend] = {}
        self.missing: dict[str, str] = {}

    @compiler_config().patch(donated_buffer=False)  # Or a compiled peer could run its backward only once.
    def enter(self, name: str) -> None:
        """Check a contender, which also compiles it. Any but foveal is left out if it fails, with its reason."""
        row = self.row if has_backward(name) else replace(self.row, target=self.row.target[:1])
        try:
            attend = MAKERS[name](row)
            with compiling(row, name):
                error = error_on_a_slice(
                    row, lambda *leaves: restored(row, name, attend(*arranged(row, name, leaves))), self.inputs
                )
            require_accuracy(row, name, error)
        except Exception as failure:
            self._leave_out(name, failure)
        else:
            self.contenders[name] = attend

    def _leave_out(self, name: str, failure: Exception) -> None:
        if not (name == "portable" and isinstance(failure, UnsupportedError)):  # It need not serve every row.
            self.missing[name] = _reason(name, failure)
        self.contenders.pop(name, None)

    def facts(self) -> dict[str, Any]:
        """How foveal runs the row."""
        row, (query, key, *others) = self.row, self.inputs
        if row.call != "attention":
            assert isinstance(row.pattern, Neighborhood)
            return {"backend": unfused_passes.backend_name(key, key, row.pattern)}
        if row.mask:  # `explain` would go through its boxes one by one.
            problem, _ = describe_call(Inputs(query, key, others[0]), row.mask.pattern(row), None)
            return {"backend": FORWARD.choose(problem, None).backend}
        explanation = explain(query, key, others[0], row.pattern, **options(row, others[1:]))
        return {"backend": explanation.backend, "computed_per_wanted": round(explanation.computed_per_wanted, 3)}

    def _pairs(self) -> float:
        """The visible ones, per batch entry and head."""
        row, queries = self.row, math.prod(self.row.queries)
        if row.mask:
            return row.mask.pairs(row)
        pattern = Everything() if row.pattern is None else row.pattern
        return pattern._geometry(row.queries, row.tokens).pairs() + queries * row.extras

    @compiler_config().patch(donated_buffer=False)
    def runs(self, which: str) -> dict[str, Run]:
        """One pass of each contender, which has been run once."""
        runs: dict[str, Run] = {}
        for name, attend in list(self.contenders.items()):
            if which == "backward" and not has_backward(name):
                continue
            try:
                run = _run(self.row, which, name, attend, self.inputs, self.grad)
                run()
            except Exception as failure:
                self._leave_out(name, failure)
            else:
                runs[name] = run
        if "copy" in self.row.peers:
            runs["copy"] = _copy(which, self.inputs, self.grad)
        return runs

    @compiler_config().patch(donated_buffer=False)
    def times(self, runs: dict[str, Run], turn_ms: float | None = None) -> dict[str, float]:
        """Milliseconds per call."""
        calls = _GRAPHED_CALLS if self.row.is_graphed else 1
        return {name: ms / calls for name, ms in race(runs, self.row.clock, turn_ms).items()}

    def record(self, which: str, ms: dict[str, float]) -> dict[str, Any]:
        """A pass's entry in the results, from its times."""
        row, peer = self.row, self.row.peers[0]
        if row.is_against_fastest:
            peer = min(row.peers, key=lambda each: ms.get(each, math.inf))
        if CONTIGUOUS in ms:
            ms = ms | {"pytorch": min(ms[CONTIGUOUS], ms.get("pytorch", math.inf))}
        by_key, by_value = (_PRODUCTS if row.call == "attention" else _UNFUSED_PRODUCTS)[which]
        flops = 2 * row.batch * row.heads * (by_key * row.dim + by_value * (row.value_dim or row.dim)) * self._pairs()
        shown = {name: ms[name] for name in ("foveal", "portable", *row.peers) if name in ms}
        return entry(shown, flops, peer, row.unit, row.target[row.passes.index(which)])


def _checked_runs(row: Operation, name: str, function: Callable[..., Any], inputs: list[Any]) -> dict[str, Run]:
    """For each pass. Of the gradients, that of the first input is checked."""
    runs: dict[str, Run] = {"forward": functools.partial(function, *inputs)}
    out = function(*inputs)
    if name == "copy":
        return runs
    got, want = row.on_a_slice(out, *inputs)
    pairs = [(got, want)]
    if row.backward_target is not None:
        grad = torch.randn_like(got)
        got, want = (torch.autograd.grad(each, inputs[0], grad.to(each), retain_graph=True)[0] for each in pairs[0])
        pairs.append((got, want))
        runs["backward"] = functools.partial(torch.autograd.grad, out, inputs, torch.randn_like(out), retain_graph=True)
    for got, want in pairs:
        require_accuracy(row, name, ((got - want).norm(dtype=torch.float64) / want.norm(dtype=torch.float64)).item())
    return runs


@compiler_config().patch(donated_buffer=False)
def _measure_operation(row: Operation, report: Callable[[str], None]) -> dict[str, Any]:
    torch.manual_seed(0)
    inputs, targets = row.inputs(), {"forward": row.target}
    if row.backward_target is not None:
        inputs, targets["backward"] = [tensor.requires_grad_() for tensor in inputs], row.backward_target
    runs: dict[str, dict[str, Run]] = {}
    result: dict[str, Any] = {"problem": str(row), "missing": {}}
    for name, function in row.contenders().items():
        report(f"checking {name}")
        try:
            runs[name] = _checked_runs(row, name, function, inputs)
        except Exception as failure:
            result["missing"][name] = _reason(name, failure)
    for which, target in targets.items():
        report(f"timing {which}")
        ms: dict[str, float] = {}
        for name, time in race({name: each[which] for name, each in runs.items()}, row.clock).items():
            ms[name.split()[0]] = min(time, ms.get(name.split()[0], math.inf))
        peer = min(ms.keys() - {"foveal"}, key=ms.__getitem__, default=row.peer)
        result[which] = entry(ms, row.flops, peer, row.unit, target)
    return result


def _measure_attention(row: Row, report: Callable[[str], None]) -> dict[str, Any]:
    result: dict[str, Any] = {"problem": str(row), "missing": {}}
    for part in row.parts:
        trial = Trial(part)
        for name in names_for(part):
            report(f"checking {name}")
            trial.enter(name)
        result |= trial.facts()
        for which in part.passes:
            label, runs = which if part.call == "attention" else f"{part.call} {which}", trial.runs(which)
            report(f"timing {label}")
            result[label] = trial.record(which, trial.times(runs))
        result["missing"] |= trial.missing
    return result


def measure(row: Row | Operation | FirstCalls, report: Callable[[str], None]) -> dict[str, Any]:
    if isinstance(row, Operation):
        return _measure_operation(row, report)
    if isinstance(row, FirstCalls):
        report("timing a new process")
        return row.measure()
    with _mode_of(row):
        return _measure_attention(row, report)
