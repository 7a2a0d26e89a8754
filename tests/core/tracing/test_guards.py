"""A trace is reused only while running the function again would give the same."""

import functools  # noqa: F401  The cases use it.
import math
import types
import weakref

import pytest
import torch
from torch.nn.attention.flex_attention import and_masks  # noqa: F401

from foveal._core.tracing import Signature, guards, parse, trace
from foveal._core.tracing.evaluation import Evaluation

CPU, SIGNATURE = torch.device("cpu"), Signature("fn", None)
J = torch.arange(6)

# Each has a limit of 2, and then of 4 once the last statement has run. `see(x)` is a mask of the keys below x.
REUSED = {
    "a global": "n = 2; fn = lambda b, h, i, j: j < n; n = 4",
    "a cell": "fn = see(2); fn.__closure__[0].cell_contents = 4",
    "a new closure": "fn = see(2); fn = see(4)",
    "a default": "fn = lambda b, h, i, j, n=2: j < n; fn.__defaults__ = (4,)",
    "a keyword's default": "fn = lambda b, h, i, j, *, n=2: j < n; fn.__kwdefaults__['n'] = 4",
    "the code": "fn = lambda b, h, i, j: j < 2; fn.__code__ = (lambda b, h, i, j: j < 4).__code__",
    "a callee": "g = see(2); fn = and_masks(g); g.__closure__[0].cell_contents = 4",
    "an inner function": "n = 2; fn = lambda b, h, i, j: j < sum(n for _ in range(1)); n = 4",
    "a builtin": "fn = lambda b, h, i, j: j < min(2, 4); min = max",
    "a list": "n = [2]; fn = lambda b, h, i, j: j < n[0]; n[0] = 4",
    "a dict": "n = {'a': (2,)}; fn = lambda b, h, i, j: j < n['a'][0]; n['a'] = (4,)",
    "a partial": "fn = functools.partial(lambda b, h, i, j, n: j < n, n=2); fn.keywords['n'] = 4",
    "an attribute": "o = Box(a=Box(n=2)); fn = lambda b, h, i, j: j < o.a.n; o.a.n = 4",
    "a class's attribute": "o = kind(n=2)(); fn = lambda b, h, i, j: j < o.n; type(o).n = 4",
    "a module's name": "o = types.ModuleType('o'); o.n = 2.5; fn = lambda b, h, i, j: j < math.floor(o.n); o.n = 4",
    "a buffer": "o = Module(); o.register_buffer('n', t(2)); fn = lambda b, h, i, j: j < o.n; o.n = t(4)",
    "a tensor in place": "n = t(2); fn = see(n); n += 2",
    "a tensor's data": "n = t(2); fn = see(n); n.data = t(4)",
    "a tensor's dtype": "n = t(2); fn = see(n); n.data = t(3.5)",
    "a tensor's shape": "n = t([0, 0]); fn = lambda b, h, i, j: j < n.shape[0]; n.resize_(4)",
    "one tensor, then two": "m = n = t(2); fn = lambda b, h, i, j: (j < m) | (j < n); n = t(4)",
    "an int, then a bool": "n = 1; fn = lambda b, h, i, j: j < 2 + 2 * (n is True); n = True",
    "the sign of zero": "n = 0.0; fn = lambda b, h, i, j: j < 3 - int(math.copysign(1, n)); n = -0.0",
}
RUN_AGAIN = {
    "an item": "n = t(2); fn = lambda b, h, i, j: j < n.item(); n.numpy().fill(4)",
    "an int": "n = t(2); fn = lambda b, h, i, j: j < int(n); n += 2",
    "a branch": "n = t(0); fn = lambda b, h, i, j: j < (4 if n else 2); n += 1",
    "an index": "n = t(0); fn = lambda b, h, i, j: j < (2, 4)[n]; n += 1",
    "a computed tensor": "n = t(1); fn = lambda b, h, i, j: j < 2 * n; n += 1",
    "a stride": "n = torch.ones(2, 2); fn = lambda b, h, i, j: j < n.stride(0); n.data = torch.ones(2, 4)[:, :2]",
    "a tensor's attribute": "n = t(0); n.n = 2; fn = lambda b, h, i, j: j < n.n; n.n = 4",
    "a replaced method": "n = t(0); n.dim = lambda: 2; fn = lambda b, h, i, j: j < n.dim(); n.dim = lambda: 4",
    "a function's attribute": "g = see(0); g.size = 2; fn = lambda b, h, i, j: j < [g][0].size; g.size = 4",
    "either of two objects": "o, p = Box(size=2), Box(size=0); fn = lambda b, h, i, j: j < (o or p).size; o.size = 4",
    "a property": "n = 2; o = kind(n=property(lambda _: n))(); fn = lambda b, h, i, j: j < o.n; n = 4",
    "a method": "o = kind(f=lambda o, b, h, i, j: j < o.n)(); o.n = 2; fn = o.f; o.n = 4",
    "getattr": "o = Box(n=2); fn = lambda b, h, i, j: j < getattr(o, 'n'); o.n = 4",
    "a switch": "fn = lambda b, h, i, j: j < 4 - 2 * torch.is_grad_enabled(); torch.set_grad_enabled(False)",
    "a long list": "n = [2] * 99; fn = lambda b, h, i, j: j < n[-1]; n[-1] = 4",
}


@pytest.fixture
def runs(monkeypatch):
    """The functions that have been run on symbols."""
    seen, run = [], guards.run
    monkeypatch.setattr(guards, "run", lambda *given: seen.append(given[0]) or run(*given))
    return seen


def _limit(fn):
    text, tensors = trace(fn, SIGNATURE, CPU)
    program = parse(text)
    return Evaluation(program, (None, J, J, J, J), tensors)[program.result].sum()


def _see(limit):
    return lambda b, h, i, j: j < limit


@pytest.mark.parametrize("name", REUSED | RUN_AGAIN)
def test_a_change_is_seen(name, runs):
    scope = {"see": _see, "t": torch.tensor, "Box": types.SimpleNamespace, "Module": torch.nn.Module, **globals()}
    scope["kind"] = lambda **members: type("Kind", (), members)
    start, _, change = (REUSED | RUN_AGAIN)[name].rpartition("; ")
    exec(start, scope)
    with torch.enable_grad():
        assert _limit(scope["fn"]) == _limit(scope["fn"]) == 2
        runs.clear()
        assert _limit(scope["fn"]) == 2
        assert len(runs) == (name in RUN_AGAIN)
        exec(change, scope)
        assert _limit(scope["fn"]) == 4


def test_side_effects_happen_in_every_call():
    def counting(calls):
        def in_list(b, h, i, j):
            alias = calls
            alias += [0]
            return j < 2

        return in_list

    def in_cell(b, h, i, j):
        nonlocal count
        count += 1
        return j < count

    def in_tensor(b, h, i, j):
        steps.add_(1)
        return j < steps

    for calls in [], [], []:
        _limit(counting(calls))
        assert calls == [0]
    count, steps = 0, torch.tensor(0)
    assert [(_limit(in_cell), _limit(in_tensor)) for _ in range(4)] == [(1, 1), (2, 2), (3, 3), (4, 4)]


def test_a_tensor_is_told_from_an_object_that_holds_one():
    def fn(b, h, i, j):
        return owner.T[h * 0, j]

    visible = torch.ones(6, 6, dtype=torch.bool).tril()
    owner = types.SimpleNamespace(T=visible)
    assert _limit(fn) == _limit(fn) == 1
    owner = visible
    assert _limit(fn) == 6


def test_new_closures_share_a_trace_that_keeps_no_tensor(runs):
    def attend():
        table = torch.randn(6)
        assert trace(lambda b, h, i, j: torch.abs(table[j]) > math.pi, SIGNATURE, CPU)[1][0] is table
        return weakref.ref(table)

    references = attend(), attend(), attend()
    assert len(runs) == 2
    runs.clear()
    assert [each() for each in references] == [None] * 3
