"""Running a call on several ranks, recording what they send, and comparing with the whole call."""

import contextlib
import functools
from typing import NamedTuple
from unittest import mock

import torch
import torch.distributed as dist
from torch.utils import _pytree as pytree

import foveal
from foveal._core import passes
from tests.support import distributed_pool
from tests.support.gradient_errors import MOST_ERROR, relative_error
from tests.support.reference import compare, dense_attention, differentiable, substituted


class Batch(NamedTuple):
    """Messages that start together, as (peer, bytes)."""

    kind: str
    sends: list
    receives: list


class _Watched(NamedTuple):
    work: object
    events: list
    place: int

    def wait(self):
        self.events.append(("wait", self.place))
        return self.work.wait()


@contextlib.contextmanager
def recorded(group):
    """A list of each `Batch`, each ("wait", its place in the list) and each ("compute", problem), as they happen."""
    events, peers = [], range(dist.get_world_size(group))

    def batch_isend_irecv(real, operations):
        sides = ([(o.group_peer, o.tensor.nbytes) for o in operations if o.op is op] for op in (dist.isend, dist.irecv))
        events.append(Batch("points", *sides))
        return [_Watched(work, events, len(events) - 1) for work in real(operations)]

    def all_to_all_single(real, arriving, flat, received, sent, *rest, **options):
        events.append(Batch("all", *([(p, counts[p] * flat.itemsize) for p in peers] for counts in (sent, received))))
        return _Watched(real(arriving, flat, received, sent, *rest, **options), events, len(events) - 1)

    def all_gather(real, everyone, own, *rest):
        events.append(Batch("gather", *[[(peer, own.nbytes) for peer in peers]] * 2))
        return real(everyone, own, *rest)

    def compute(real, problem, *arguments):
        events.append(("compute", problem.pairs * problem.heads))
        return real(problem, *arguments)

    spies = [(dist, spy.__name__, spy) for spy in (batch_isend_irecv, all_to_all_single, all_gather)]
    with contextlib.ExitStack() as stack:
        for module, name, spy in [*spies, (passes, "forward", compute), (passes, "backward", compute)]:
            stack.enter_context(mock.patch.object(module, name, functools.partial(spy, getattr(module, name))))
        yield events


def batches(events, *kinds):
    return [event for event in events if isinstance(event, Batch) and (not kinds or event.kind in kinds)]


def assert_cannot_deadlock(logs):
    """Replays the batches as NCCL runs them: one at a time on each rank, with messages matched by order alone."""
    queues = [[(list(batch.sends), list(batch.receives), batch.kind) for batch in batches(log)] for log in logs]
    while any(queues):
        before = repr(queues)
        for rank, queue in enumerate(queues):
            sends, _, kind = queue[0] if queue else ([], [], None)
            for peer, size in list(sends):
                _, receives, their_kind = queues[peer][0] if queues[peer] else ([], [], None)
                if match := next((message for message in receives if message[0] == rank), None):
                    assert (match[1], their_kind) == (size, kind)
                    receives.remove(match)
                    sends.remove((peer, size))
        queues = [queue[1:] if queue and not any(queue[0][:2]) else queue for queue in queues]
        assert repr(queues) != before, f"stuck at {queues}"


def own(tensor, lengths, group):
    return tensor.split(list(lengths), 1)[dist.get_rank(group)]


def _on_rank(group, tensors, pattern, options, grads, slices, wanted, wrap):
    lengths = {"dq": slices[0], "dk": slices[1], "dv": slices[1]}
    tensors = {name: own(t, lengths[name], group) if name in lengths else t for name, t in tensors.items()}
    leaves = {name: tensor.detach().requires_grad_(name in wanted) for name, tensor in tensors.items()}
    inputs, options = substituted(options, leaves)
    call = functools.partial(foveal.distributed.attention, pattern=pattern, group=group, **options)
    with recorded(group) as events:
        outputs = call(*inputs) if wrap is None else wrap(call, *inputs)
        outputs, middle = outputs if options["return_lse"] else (outputs,), len(events)
        results = {name: output.detach() for name, output in zip(("out", "lse"), outputs, strict=False)}
        if wanted:
            incoming = [own(grad, slices[0], group).to(o.dtype) for grad, o in zip(grads, outputs, strict=True)]
            results |= zip(wanted, torch.autograd.grad(outputs, [leaves[n] for n in wanted], incoming), strict=True)
    assert all(result.is_contiguous() for result in results.values())
    return results, events, middle


class Outcome(NamedTuple):
    results: dict
    """Of the whole call, by the names of `differentiable`."""
    by_rank: list
    logs: list
    middles: list
    """Where backward starts in each log."""

    @property
    def kinds(self):
        """Of the transfers of tokens."""
        return {batch.kind for log in self.logs for batch in batches(log, "points", "all")}

    def sent(self, rank, *kinds, backward=False):
        """Bytes, by the peer that they go to."""
        log, middle, total = self.logs[rank], self.middles[rank], [0] * len(self.logs)
        for batch in batches(log[middle:] if backward else log[:middle], *(kinds or ("points", "all"))):
            for peer, size in batch.sends:
                total[peer] += size * (peer != rank)
        return total


def spread(inputs, pattern, lengths, *, keys=None, grads=None, wanted=None, wrap=None, run=None, **options):
    """Runs forward and backward with these `lengths` of slices, or for the keys those of `keys`."""
    tensors, options = differentiable(inputs, options), {"return_lse": False} | options
    wanted = list(tensors if wanted is None else wanted)
    shapes = (*inputs[0].shape[:-1], inputs[2].shape[-1]), inputs[0].shape[:-1]
    grads = (grads or [torch.randn(shape).to(inputs[0]) for shape in shapes])[: 1 + options["return_lse"]]
    arguments = tensors, pattern, options, grads, (lengths, keys or lengths), wanted, wrap
    by_rank, logs, middles = zip(*(run or distributed_pool.run)(len(lengths), _on_rank, *arguments), strict=True)
    assert_cannot_deadlock(logs)
    results = {}
    for name in by_rank[0]:
        parts = [each[name] for each in by_rank]
        results[name] = torch.cat(parts, 1) if name in ("out", "lse", "dq", "dk", "dv") else torch.stack(parts).sum(0)
    return Outcome(results, by_rank, logs, middles)


def check(inputs, pattern, lengths, *, keys=None, wanted=None, wrap=None, backend=None, run=None, **options):
    """Holds the ranks' results, through the lse too, to the accuracy that a single process promises."""
    query, _, value = inputs
    grad = torch.randn(*query.shape[:-1], value.shape[-1]).to(query)
    with torch.random.fork_rng([]):  # `compare` draws it again.
        grads = [grad, torch.randn(query.shape[:-1]).to(query.device)]
    how = {"keys": keys, "grads": grads, "wanted": wanted, "wrap": wrap, "backend": backend, "run": run}
    outcome = spread(inputs, pattern, lengths, return_lse=True, **how, **options)
    compare(inputs, pattern, grad=grad, through_lse=True, wanted=wanted, got=outcome.results, **options)
    return outcome


def assert_ring_is_accurate(inputs, pattern, lengths, wanted=("dq", "dk", "dv"), **how):
    grad, leaves = torch.randn_like(inputs[0]), [tensor.double().requires_grad_() for tensor in inputs]
    outcome = spread(inputs, pattern, lengths, grads=[grad], **how)
    assert outcome.kinds == {"points"}
    exact = torch.autograd.grad(dense_attention(*leaves, pattern)[0], leaves, grad.double())
    errors = {
        name: relative_error(outcome.results[name], want) for name, want in zip(("dq", "dk", "dv"), exact, strict=True)
    }
    print(errors)
    assert all(errors[name] <= MOST_ERROR[grad.dtype] for name in wanted), errors
    assert all(result.isfinite().all() for result in outcome.results.values())


def randn(queries, keys=None, *, batch=2, heads=2, kv_heads=None, dim=8, value_dim=None, dtype=torch.float64):
    keys = batch, *(queries if keys is None else keys), heads if kv_heads is None else kv_heads
    shapes = (batch, *queries, heads, dim), (*keys, dim), (*keys, dim if value_dim is None else value_dim)
    return [torch.randn(shape).to(dtype) for shape in shapes]


def moved(tree, device):
    return pytree.tree_map_only(torch.Tensor, lambda tensor: tensor.to(device), tree)
