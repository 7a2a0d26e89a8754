"""A pattern's tensor that is edited in place: a checkpoint refuses it before backward, and follows it between steps."""

import contextlib
import functools
import gc
import itertools
import weakref
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch.utils.checkpoint import CheckpointPolicy, checkpoint, create_selective_checkpoint_contexts

import foveal
from foveal import Blocks, Causal, Lengths, Mask, Packed, Predicate, Prefix
from foveal._core.patterns import recomputing
from tests.support.stored_files import Program

N = 12
KINDS = {
    "Packed": (lambda t: Packed(t) & Causal(), [0, 4, N], [0, 8, N]),
    "Lengths": (Lengths, [10], [3]),
    "a view": (lambda t: Lengths(t[1:]) | Prefix(1), [0, 10], [0, 3]),
    "Blocks": (lambda t: Blocks(t, 6), [True, False], [True, True]),
    "indices": (lambda t: Blocks.from_indices(t, 6), [0], [1]),
    "Mask": (Mask, [True, False] * 6, [False, True] * 6),
    "Predicate": (lambda t: Predicate(lambda b, h, i, j: j <= i + t[b]), [0], [3]),
}
_SAVING = functools.partial(create_selective_checkpoint_contexts, lambda *_, **__: CheckpointPolicy.PREFER_SAVE)
REENTRANT, PLAIN = (functools.partial(checkpoint, use_reentrant=mode) for mode in (True, False))
WAYS = {
    "reentrant": REENTRANT,
    "non-reentrant": PLAIN,
    "nested": lambda f, x: REENTRANT(lambda x: REENTRANT(f, x), x),
    "mixed": lambda f, x: PLAIN(lambda x: REENTRANT(f, x), x),
}


class Run:
    """A loss whose pattern is built anew, in each pass, from one tensor."""

    def __init__(self, kind, device="cpu", *, frozen=False, prepared=False, inference=False):
        self.build, *values = KINDS[kind]
        self.values, self.frozen, self.prepared = torch.tensor(values, device=device), frozen, prepared
        self.mode = torch.inference_mode if inference else contextlib.nullcontext
        with self.mode():
            self.tensor = self.values[0].clone()
        self.x = torch.randn(1, N, 2, 16, device=device, requires_grad=True)

    def loss(self, x):
        inputs, pattern = x.detach() if self.frozen else x, self.build(self.tensor)
        pattern = foveal.prepare(pattern, x, x) if self.prepared else pattern
        return (foveal.attention(inputs, inputs, inputs, pattern) * x).sum()

    def edit(self, step):
        with self.mode():
            self.tensor.copy_(self.values[step % 2])

    def gradient(self, loss):
        self.x.grad = None
        loss.backward()
        return self.x.grad

    def refuses(self, way):
        """An edit before backward, whatever else is called with the new values meanwhile."""
        for between in lambda: None, torch.no_grad()(lambda: self.loss(self.x)), lambda: way(self.loss, self.x):
            self.edit(0)
            stale = way(self.loss, self.x)
            self.edit(1)
            if (later := between()) is not None and later.requires_grad:
                self.gradient(later)
            with pytest.raises(RuntimeError, match="modified by an inplace operation"):
                stale.backward()

    def follows(self, way):
        """Edits between steps, each of two forward passes and perhaps an evaluation."""
        for step in range(4):
            self.edit(step)
            if step == 2:
                torch.no_grad()(self.loss)(self.x)
            got = [self.gradient(loss) for loss in [way(self.loss, self.x) for _ in range(2)]]
            torch.testing.assert_close(got, [self.gradient(self.loss(self.x))] * 2)


@pytest.mark.parametrize("way", WAYS)
@pytest.mark.parametrize("kind", KINDS)
def test_each_kind(native, kind, way):
    run = Run(kind, native.device)
    run.refuses(WAYS[way])
    run.follows(WAYS[way])


@pytest.mark.parametrize("way", [REENTRANT, PLAIN], ids=["reentrant", "non-reentrant"])
@pytest.mark.parametrize("option", ["frozen", "prepared", "inference"])
def test_where_attention_does_not_save_the_tensor(option, way):
    run = Run("Packed", **{option: True})
    run.refuses(way)
    run.follows(way)


@pytest.mark.parametrize("inner", [lambda f, x: f(x), REENTRANT, PLAIN], ids=["alone", "reentrant", "non-reentrant"])
def test_backward_on_another_thread(inner):
    """As on a GPU. Each thread numbers the nodes that it makes from 0."""
    run = Run("Packed")
    gradient = run.gradient
    with ThreadPoolExecutor(1) as worker:
        run.gradient = lambda loss: worker.submit(gradient, loss).result()
        run.refuses(REENTRANT)
    with ThreadPoolExecutor(1) as worker:
        run.follows(lambda f, x: REENTRANT(functools.partial(inner, f), x))


def test_forward_on_changing_threads():
    run = Run("Lengths")

    def on_a_new_thread(f, x):
        with ThreadPoolExecutor(1) as worker:
            return worker.submit(PLAIN, f, x).result()

    run.follows(on_a_new_thread)


def test_a_selective_checkpoint():
    run, way = Run("Lengths"), functools.partial(PLAIN, context_fn=_SAVING)
    run.refuses(way)
    run.follows(way)


@pytest.mark.parametrize("way", [REENTRANT, PLAIN], ids=["reentrant", "non-reentrant"])
def test_around_compiled_code(way):
    torch.compiler.reset()
    run = Run("Packed")
    run.loss = torch.compile(run.loss, fullgraph=True, backend="aot_eager")
    run.refuses(way)
    run.follows(way)


def test_a_pattern_that_was_prepared_outside_keeps_the_forwards_gradient():
    run = Run("Packed")
    pattern = foveal.prepare(run.build(run.tensor), run.x, run.x)
    run.build = lambda _: pattern
    want, loss = run.gradient(run.loss(run.x)), REENTRANT(run.loss, run.x)
    run.edit(1)
    torch.testing.assert_close(run.gradient(loss), want)


DERIVED = {
    "Lengths": lambda t: Lengths((torch.arange(N, device=t.device) < t[:, None]).sum(1)),
    "Packed": lambda t: Packed(torch.cat([t * 0, t, t * 0 + N]).int()) & Causal(),
    "Mask": lambda t: Mask(~(torch.arange(N, device=t.device) >= t)[None, None, None]),
    "Predicate": lambda t: Predicate(functools.partial(lambda ends, b, h, i, j: j < ends[b], t + 1)),
}


@pytest.mark.parametrize("way", WAYS)
@pytest.mark.parametrize("kind", DERIVED)
def test_a_tensor_that_the_function_computes(kind, way):
    run = Run("Lengths")
    run.build = DERIVED[kind]
    run.refuses(WAYS[way])
    run.follows(WAYS[way])


def _documents(t):
    return (torch.arange(N, device=t.device) >= t).long()


CHOSEN = {
    "Mask": lambda t: Mask(_documents(t)[:, None] == _documents(t)),
    "expanded": lambda t: Mask((_documents(t)[:, None] == _documents(t)).expand(1, 2, N, N)) & Causal(),
    "Blocks": lambda t: Blocks(_documents(t)[::3, None] == _documents(t)[::3], 3) | Prefix(1),
    "top-k": lambda t: Blocks.from_indices(
        (t - torch.arange(N, device=t.device).view(4, 3).T).abs().argsort()[:, :2], 4, key_block_shape=3
    ),
    "one row": lambda t: Blocks.from_indices(t // 3, 3),
    "Predicate": lambda t: Predicate(
        functools.partial(lambda doc, b, h, i, j: doc[0, i, 0] == doc[0, j, 0], _documents(t).view(1, N, 1))
    ),
}


def keeps_the_forwards_gradient(run, way):
    """Two steps' forward passes, with an edit after each, and then their backward passes, the first one twice."""
    wanted, losses = [], []
    for step in range(2):
        run.edit(step)
        wanted.append(run.gradient(run.loss(run.x)))
        losses.append(way(run.loss, run.x))
    assert not torch.allclose(*wanted)
    run.x.grad = None
    losses[0].backward(retain_graph=True)
    got = [run.x.grad, run.gradient(losses[0])]
    run.edit(0)
    torch.testing.assert_close([*got, run.gradient(losses[1])], [wanted[0], *wanted])


@pytest.mark.parametrize("way", WAYS)
@pytest.mark.parametrize("kind", CHOSEN)
@pytest.mark.parametrize("prepared", [False, True])
def test_a_mask_that_the_function_computes(native, kind, way, prepared):
    run = Run("Lengths", native.device, prepared=prepared)
    run.build = CHOSEN[kind]
    keeps_the_forwards_gradient(run, WAYS[way])


def selective(*saved):
    """A checkpoint that keeps the results of foveal's operators as `saved` says in turn, and recomputes the rest."""

    def way(f, x):
        turns = [itertools.cycle(saved), itertools.cycle(saved)]

        def choose(context, operator, *args, **kwargs):
            is_saved = operator.namespace == "foveal" and next(turns[context.is_recompute])
            return CheckpointPolicy.PREFER_SAVE if is_saved else CheckpointPolicy.PREFER_RECOMPUTE

        return PLAIN(f, x, context_fn=functools.partial(create_selective_checkpoint_contexts, choose))

    return way


def compiled(run, backend):
    torch.compiler.reset()
    if backend == "export":
        program = torch.export.export(Program(lambda x, t: _loss(x, run.build(t))), (run.x, run.tensor)).module()
        return lambda x: program(x, run.tensor)
    return run.loss if backend is None else torch.compile(run.loss, fullgraph=True, backend=backend)


def _loss(x, pattern):
    return (foveal.attention(x, x, x, pattern) * x).sum()


@pytest.mark.parametrize("backend", [None, "aot_eager", "export", pytest.param("inductor", marks=pytest.mark.thorough)])
@pytest.mark.parametrize("kind", ["Mask", "top-k"])
def test_a_mask_that_a_selective_checkpoint_computes(native, kind, backend):
    run = Run("Lengths", native.device)
    run.build = CHOSEN[kind]
    want, function = run.gradient(run.loss(run.x)), compiled(run, backend)
    for is_saved in True, False:
        run.edit(0)
        loss = selective(is_saved)(function, run.x)
        run.edit(1)
        torch.testing.assert_close(run.gradient(loss), want)


@pytest.mark.parametrize("is_saved", [True, False])
@pytest.mark.parametrize("kind", ["Packed", "Blocks"])
def test_a_selective_checkpoint_around_compiled_code(kind, is_saved):
    run = Run(kind)
    run.loss = compiled(run, "aot_eager")
    run.refuses(selective(is_saved))
    run.follows(selective(is_saved))


@pytest.mark.parametrize("saved", [(True, False), (False, True), (False, False)])
def test_several_masks_in_compiled_code_that_a_selective_checkpoint_may_skip(saved):
    def loss(x):
        return layer(layer(x, run.tensor), run.tensor - 1).square().sum()

    torch.compiler.reset()
    run = Run("Lengths")
    layer = torch.compile(lambda x, t: foveal.attention(x, x, x, CHOSEN["Mask"](t)).sin(), backend="aot_eager")
    torch.testing.assert_close(run.gradient(selective(*saved)(loss, run.x)), run.gradient(loss(run.x)))
    stale = selective(*saved)(loss, run.x)
    run.edit(1)
    with pytest.raises(RuntimeError, match="modified after the forward pass"):
        stale.backward()


@pytest.mark.parametrize("backend", ["aot_eager", pytest.param("inductor", marks=pytest.mark.thorough)])
@pytest.mark.parametrize("way", [REENTRANT, PLAIN], ids=["reentrant", "non-reentrant"])
@pytest.mark.parametrize("kind", ["Mask", "top-k"])
def test_masks_that_compiled_code_computes(native, kind, way, backend):
    def loss(x):
        hidden = foveal.attention(x, x, x, CHOSEN[kind](run.tensor)).sin()
        return (foveal.attention(hidden, x, x, CHOSEN[kind](N - run.tensor)) * x).sum()

    torch.compiler.reset()
    run = Run("Lengths", native.device)
    run.loss = torch.compile(loss, fullgraph=True, backend=backend)
    with torch._functorch.config.patch(donated_buffer=False):  # Or backward could run only once.
        keeps_the_forwards_gradient(run, way)


@pytest.mark.parametrize("way", WAYS)
def test_each_call_gets_its_own_mask_though_a_cached_one_is_skipped(way):
    run, cache = Run("Lengths"), []

    def loss(x):
        if not cache:
            cache.append(foveal.prepare(CHOSEN["Mask"](torch.tensor(6)), x, x))
        hidden = foveal.attention(x, x, x, cache[0])
        for cut in range(2):
            hidden = foveal.attention(hidden, x, x, foveal.prepare(CHOSEN["Mask"](run.tensor - cut), x, x))
        return hidden.square().sum()

    stale, want = WAYS[way](loss, run.x), run.gradient(loss(run.x))
    run.edit(1)
    torch.testing.assert_close(run.gradient(stale), want)


@pytest.mark.parametrize("way", [REENTRANT, PLAIN], ids=["reentrant", "non-reentrant"])
def test_a_mask_that_is_replaced_before_backward_is_left_as_it_is(way):
    torch.compiler.reset()
    run = Run("Lengths")
    masks = [CHOSEN["Mask"](values) for values in run.values]
    compiled = torch.compile(lambda x, mask: foveal.attention(x, x, x, mask).square(), backend="aot_eager")
    wanted = [run.gradient(compiled(run.x, mask).sum()) for mask in masks]
    loss = way(lambda x: compiled(x, masks[0]).sum(), run.x)
    masks.reverse()
    torch.testing.assert_close([run.gradient(loss), run.gradient(compiled(run.x, masks[0]).sum())], wanted)


def test_a_mask_is_kept_once_as_bits_and_goes_with_its_checkpoints():
    x, mask = torch.randn(1, N, 2, 16, requires_grad=True), torch.rand(N, N) < 0.5
    before = set(map(id, recomputing._logs))
    outs = [PLAIN(lambda x: foveal.attention(x, x, x, Mask(mask.expand(1, 2, N, N))), x) for _ in range(3)]
    logs = [log for each, log in recomputing._logs.items() if id(each) not in before]
    (data,) = {id(calls[0][0].data): calls[0][0].data for log in logs for calls in log.copies.values()}.values()
    assert (len(logs), data.nbytes) == (3, N * N // 8)
    data = weakref.ref(data)
    del outs, logs
    mask = None
    gc.collect()
    assert data() is None


@pytest.mark.gpu
@pytest.mark.parametrize("way", [REENTRANT, PLAIN], ids=["reentrant", "non-reentrant"])
@pytest.mark.parametrize("kind", ["Mask", "top-k"])
def test_keeping_a_mask_does_not_wait_for_the_gpu(kind, way):
    run = Run("Lengths", "cuda")
    run.build = CHOSEN[kind]
    want = run.gradient(way(run.loss, run.x))
    torch.cuda.set_sync_debug_mode("error")
    try:
        got = run.gradient(way(run.loss, run.x))
    finally:
        torch.cuda.set_sync_debug_mode("default")
    torch.testing.assert_close(got, want)


@pytest.mark.parametrize("way", WAYS)
def test_a_tensor_that_the_function_rewrites(native, way):
    run = Run("Lengths", native.device)
    kept = run.tensor.clone()
    run.build = lambda t: Lengths(kept.copy_(t))
    run.refuses(WAYS[way])
    run.follows(WAYS[way])


@pytest.mark.filterwarnings("ignore:None of the inputs have requires_grad")
@pytest.mark.parametrize("outer", WAYS)
@pytest.mark.parametrize("inner", [REENTRANT, PLAIN], ids=["reentrant", "non-reentrant"])
def test_nested_checkpoints_with_lengths_of_their_own(native, outer, inner):
    run = Run("Lengths", native.device)

    def layer(cut, x):
        return foveal.attention(x, x, x, Lengths(run.tensor - cut)).sin()

    def loss(way, x):
        return layer(3, way(functools.partial(layer, 2), way(functools.partial(layer, 1), layer(0, x)))).sum()

    got = run.gradient(WAYS[outer](functools.partial(loss, inner), run.x))
    torch.testing.assert_close(got, run.gradient(loss(lambda f, x: f(x), run.x)))


@pytest.mark.parametrize("way", WAYS)
def test_a_write_that_counts_no_version(way):
    run = Run("Lengths")
    run.edit = lambda step: run.tensor.data.copy_(run.values[step % 2])
    run.refuses(WAYS[way])
    run.follows(WAYS[way])


def test_another_librarys_checkpoint():
    class Recompute(torch.autograd.Function):
        @staticmethod
        def forward(state, f, x):
            state.f, state.x = f, x.detach().requires_grad_()
            return f(x)

        @staticmethod
        def backward(state, grad):
            with torch.enable_grad():
                return None, *torch.autograd.grad(state.f(state.x), state.x, grad)

    run = Run("Packed")
    run.refuses(Recompute.apply)
    run.follows(Recompute.apply)


@pytest.mark.parametrize("kind", KINDS)
def test_backward_gets_the_old_values_under_a_hook_that_keeps_no_version(kind):
    run = Run(kind)
    (want,) = torch.autograd.grad(run.loss(run.x), run.x)
    with torch.autograd.graph.save_on_cpu():
        loss = run.loss(run.x)
    run.edit(1)
    torch.testing.assert_close(torch.autograd.grad(loss, run.x)[0], want)


@pytest.mark.parametrize("way", WAYS)
def test_an_edit_is_refused_under_a_hook_inside_a_checkpoint(way):
    def hooked(x):
        with torch.autograd.graph.save_on_cpu():
            loss = run.loss(x)
        return loss.square()

    run = Run("Lengths")
    loss = WAYS[way](hooked, run.x)
    run.edit(1)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()
