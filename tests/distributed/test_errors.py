"""When ranks disagree, or one has bad input, all raise before a token is sent, and the group stays usable."""

import importlib
import re
import sys

import pytest
import torch
import torch.distributed as dist
from torch.autograd import forward_ad

import foveal
from foveal import Alibi, Blocks, Causal, Lengths, Mask, Neighborhood, Packed, Predicate, RelativeBias, UnsupportedError
from foveal.distributed import _spelling
from foveal.distributed._spelling import checksum
from foveal.distributed._wire import Wire
from tests.support.distributed_cases import batches, recorded
from tests.support.distributed_pool import MARKS, run

pytestmark = MARKS


def tokens(*shape, **options):
    """Three ranks have 12 tokens together."""
    return torch.ones(shape or (1, 4, 2, 8), **options)


def all_three(*shape, **options):
    return dict.fromkeys(("query", "key", "value"), tokens(*shape, **options))


def with_a_hole(*shape):
    visible = torch.ones(shape, dtype=torch.bool)
    visible.view(-1)[-3] = False
    return visible


def earlier(b, h, i, j):
    return j <= i


def later(b, h, i, j):
    return j >= i


def broken(b, h, i, j):
    return {}["missing"]


class Marked(torch.Tensor):
    pass


def attempt(group, odd_rank, shared, odd):
    """The error, and the kinds of message that were sent before it."""
    arguments = all_three() | shared | (odd if dist.get_rank(group) == odd_rank else {})
    with (
        recorded(group) as events,
        torch.set_grad_enabled(arguments.pop("grad", True)),
        torch.autocast("cpu", enabled=arguments.pop("autocast", False)),
        pytest.raises(Exception, match=r".") as caught,
    ):
        foveal.distributed.attention(group=group, **arguments)
    assert torch.allclose(foveal.distributed.attention(**all_three(), group=group), tokens())
    return caught.type, str(caught.value), {batch.kind for batch in batches(events)}


def assert_all_raise(kind, text, shared, odd, odd_rank):
    errors = run(3, attempt, odd_rank, shared, odd)
    for got, message, sent in errors:
        assert (got, sent) == (kind, {"gather"})
        assert re.search(text, message), message
    return [message for _, message, _ in errors]


EXTRAS = {"extra_key": tokens(), "extra_value": tokens()}
DISAGREEMENTS = {
    "batch": ("query's shape", {}, all_three(2, 4, 2, 8)),
    "heads": (r"query's shape, got \(1, any, [24], 8\)", {}, {"query": tokens(1, 4, 4, 8)}),
    "axes": ("query's shape", {}, all_three(1, 4, 1, 2, 8)),
    "second axis": ("query's shape", all_three(1, 4, 3, 2, 8), all_three(1, 4, 2, 2, 8)),
    "value dim": ("value's shape", {}, {"value": tokens(1, 4, 2, 5)}),
    "dtype": ("the dtype", {}, all_three(dtype=torch.float64)),
    "autocast": ("the dtype", {}, {"autocast": True}),
    "requires grad": ("which inputs require grad", {}, {"key": tokens(requires_grad=True)}),
    "grad mode": ("which inputs require grad", all_three(requires_grad=True), {"grad": False}),
    "pattern": ("the pattern, got.*Causal", {}, {"pattern": Causal()}),
    "kernel size": ("the pattern", {"pattern": Neighborhood(3)}, {"pattern": Neighborhood(5)}),
    "mask": ("the pattern", {"pattern": Mask(tokens(12, 12) > 0)}, {"pattern": Mask(with_a_hole(12, 12))}),
    "block": ("the pattern", {"pattern": Blocks(with_a_hole(3, 3), 4)}, {"pattern": Blocks(with_a_hole(3, 3), 5)}),
    "lengths": ("the pattern", *({"pattern": Causal() & Lengths(torch.tensor([n]))} for n in (7, 8))),
    "prepared": ("the pattern", *({"pattern": foveal.prepare(Causal(), *[tokens(1, n, 2, 8)] * 2)} for n in (12, 4))),
    "predicate": ("the pairs that a Predicate", {"pattern": Predicate(earlier)}, {"pattern": Predicate(later)}),
    "scale": ("scale", {}, {"scale": 2}),
    "softcap": ("softcap", {"softcap": 1}, {"softcap": 2}),
    "dropout": ("dropout_p", {}, {"dropout_p": 0.1}),
    "lse": ("return_lse", {}, {"return_lse": True}),
    "backend": ("backend", {}, {"backend": "eager"}),
    "bias": ("bias", {"bias": tokens(12, 12)}, {"bias": with_a_hole(12, 12).float()}),
    "align": ("bias", {"bias": Alibi(tokens(2))}, {"bias": Alibi(tokens(2), "end")}),
    "table": ("bias", {"bias": RelativeBias(tokens(2, 5))}, {"bias": RelativeBias(-tokens(2, 5))}),
    "sink's grad": ("sink.*requires grad", {"sink": tokens(2)}, {"sink": tokens(2, requires_grad=True)}),
    "extra tokens": ("extra_value", EXTRAS, {"extra_value": tokens() * 2}),
    "extra mask": ("extra_", EXTRAS, {"extra_mask": with_a_hole(1, 4)}),
}


def cases(table, *by_default):
    return [name if name in by_default else pytest.param(name, marks=pytest.mark.thorough) for name in table]


@pytest.mark.parametrize(
    "name", cases(DISAGREEMENTS, "batch", "heads", "dtype", "grad mode", "kernel size", "mask", "predicate", "table")
)
def test_ranks_that_disagree(name):
    subject, shared, odd = DISAGREEMENTS[name]
    messages = assert_all_raise(ValueError, f"all ranks must agree on {subject}", shared, odd, len(name) % 3)
    assert len(set(messages)) == 1


BAD_ON_ONE = {
    "no tensor": (TypeError, "query must be a tensor, got NoneType", {}, {"query": None}),
    "integers": (TypeError, "key must be float16", {}, {"key": tokens(dtype=torch.int32)}),
    "too few axes": (ValueError, "1 to 3 token axes", {}, all_three(8)),
    "fewer values": (ValueError, "value must have key's", {}, {"value": tokens(1, 3, 2, 8)}),
    "meta": (TypeError, "query must be a plain tensor.*meta", {}, all_three(device="meta")),
    "subclass": (TypeError, "key must be a plain tensor.*Marked", {}, {"key": tokens().as_subclass(Marked)}),
    "no pattern": (TypeError, "pattern must be None or", {}, {"pattern": "causal"}),
    "unknown option": (TypeError, "no option 'is_causal'", {}, {"is_causal": True}),
    "largest logit": (TypeError, "no option 'return_max'", {}, {"return_max": True}),
    "dropout": (ValueError, "dropout_p must be from 0 to 1", {}, {"dropout_p": 2}),
    "sink": (TypeError, "sink must be float16", {"sink": tokens(2)}, {"sink": tokens(2, dtype=torch.int64)}),
    "backend": (UnsupportedError, "needs a Hopper GPU", {}, {"backend": "hopper"}),
}


@pytest.mark.parametrize("name", cases(BAD_ON_ONE, "no tensor", "fewer values", "unknown option", "sink", "backend"))
def test_bad_input_on_one_rank(name):
    odd_rank = len(name) % 3
    messages = assert_all_raise(*BAD_ON_ONE[name], odd_rank)
    for rank, message in enumerate(messages):
        assert message == (f"on rank {odd_rank} of the group: " if rank != odd_rank else "") + messages[odd_rank]


def test_a_predicate_that_fails_on_one_rank():
    errors = run(3, attempt, 1, {"pattern": Predicate(earlier)}, {"pattern": Predicate(broken)})
    relayed = RuntimeError, "on rank 1 of the group: KeyError: 'missing'", {"gather"}
    assert errors == [relayed, (KeyError, "'missing'", {"gather"}), relayed]


@pytest.mark.parametrize(
    ("kind", "text", "shared"),
    [
        (ValueError, r"must fit the token axis, got 13 \* 1 on axis 0 of \(12,\)", {"pattern": Neighborhood(13)}),
        (ValueError, "align must be given", {"pattern": Causal(), "query": tokens(1, 3, 2, 8)}),
        (ValueError, r"here \(1, 2, 12, 12\), got shape \(4, 12\)", {"bias": tokens(4, 12)}),
        (ValueError, "must not exceed the 12 tokens", {"pattern": Packed(torch.tensor([0, 13]))}),
        (ValueError, "extra_key needs extra_value", {"extra_key": tokens()}),
        (TypeError, "bias must be a tensor, a RelativeBias", {"bias": 1.0}),
        (TypeError, "query must be a tensor", {"query": None}),
    ],
)
def test_bad_input_on_all_ranks(kind, text, shared):
    """With two heads, one of the three ranks would compute nothing."""
    assert_all_raise(kind, text, shared, {}, 0)


def with_different_spellings(group):
    rank = dist.get_rank(group)
    visible, seen = with_a_hole(12).expand(12, 12), with_a_hole(1, 4)
    extras = dict.fromkeys(("extra_key", "extra_value"), tokens().masked_fill(~seen[..., None, None], rank))
    options = {"scale": 2, "dropout_p": 0, "bias": None} if rank else {"scale": 2.0, "dropout_p": 0.0}
    pattern = Mask(visible.contiguous() if rank else visible)
    return foveal.distributed.attention(*[tokens()] * 3, pattern, group=group, extra_mask=seen, **extras, **options)


def test_strides_padding_and_types_of_numbers_may_differ():
    torch.testing.assert_close(run(3, with_different_spellings), [tokens()] * 3)


def misused(group):
    call = foveal.distributed.attention

    def loss(query):
        return call(query, query, query, group=group).sum()

    with pytest.raises(NotImplementedError, match="transforms"):
        (loss if dist.get_rank(group) else torch.func.grad(loss))(tokens())
    with forward_ad.dual_level(), pytest.raises(NotImplementedError, match="forward-mode"):
        loss(tokens() if dist.get_rank(group) else forward_ad.make_dual(tokens(), tokens()))
    with pytest.raises(TypeError, match="group must be None or a ProcessGroup, got list"):
        call(**all_three(), group=[0, 1])
    with pytest.raises(ValueError, match="is not one of its members"):
        call(**all_three(), group=dist.GroupMember.NON_GROUP_MEMBER)
    visible = with_a_hole(8, 8)
    out = call(**all_three(requires_grad=True), pattern=Mask(visible), group=group)
    visible[0] = False
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        out.sum().backward()


def test_misuse():
    run(2, misused)


def beside_nccl(group):
    """The meta device stands in for a GPU, and only the group's description says that NCCL serves it."""
    gpu, reduced = torch.device("meta"), []
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(dist, "all_reduce", lambda tensor, group: reduced.append(tensor.device))
        patch.setattr(dist, "get_backend_config", lambda _: "cpu:gloo,meta:nccl")
        for _ in range(2):
            wire = Wire(group, gpu)
            assert wire.gather([dist.get_rank(group)], torch.int64) == [[0], [1]]
            wire.open()
        assert reduced == [gpu]
        patch.setattr(dist, "get_backend_config", lambda _: "meta:nccl")
        with pytest.raises(ValueError, match=r"a device that the group serves \(meta\), got cpu"):
            Wire(group, torch.device("cpu")).check()


def test_a_gpus_communicator_is_opened_once_by_all_and_serves_only_gpus():
    run(2, beside_nccl)


def test_without_a_process_group(monkeypatch):
    with pytest.raises(ValueError, match="init_process_group"):
        foveal.distributed.attention(**all_three())
    monkeypatch.setattr(dist, "is_available", lambda: False)
    with pytest.raises(RuntimeError, match="this build of PyTorch lacks"):
        foveal.distributed.attention(**all_three())


def test_only_attention_is_public():
    assert [name for name in vars(foveal.distributed) if not name.startswith("_")] == foveal.distributed.__all__
    assert "distributed" in foveal.__all__


def imported_without_distributed(group):
    """Such a build's `torch.distributed` has `is_available` and little else."""
    bare = type(sys)("torch.distributed")
    bare.is_available = lambda: False
    with pytest.MonkeyPatch.context() as patch:
        for name in [name for name in sys.modules if name.startswith(("foveal.distributed", "torch.distributed"))]:
            patch.delitem(sys.modules, name)
        patch.setitem(sys.modules, "torch.distributed", bare)
        patch.setattr(torch, "distributed", bare)
        patch.setattr(foveal, "distributed", foveal.distributed)
        with pytest.raises(RuntimeError, match="this build of PyTorch lacks"):
            importlib.import_module("foveal.distributed").attention(**all_three())


def test_it_imports_where_pytorch_has_no_distributed():
    run(1, imported_without_distributed)


@pytest.mark.parametrize("dtype", [torch.bool, torch.bfloat16, torch.float32, torch.int64, torch.float64], ids=str)
def test_checksums_follow_contents_alone(dtype, monkeypatch):
    base = (torch.randn(3, 1, 5) * 2).round().to(dtype).expand(3, 4, 5)
    want = checksum(base)
    assert checksum(base.contiguous()) == checksum(base.mT.contiguous().mT) == want
    seen = {want}
    for at in range(base.numel()):
        changed = base.flatten().clone()
        changed[at] = not changed[at] if dtype == torch.bool else -changed[at] or 1
        seen.add(checksum(changed.view(base.shape)))
    assert len(seen) == 1 + base.numel()
    assert checksum(torch.eye(4).to(dtype)) != checksum(torch.eye(4).flip(0).to(dtype))
    assert checksum(torch.tensor(1).to(dtype)) != checksum(torch.tensor(0).to(dtype))
    monkeypatch.setattr(_spelling, "_AT_ONCE", 7)
    assert checksum(base.contiguous()) == want
