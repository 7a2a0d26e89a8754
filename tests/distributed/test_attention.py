"""`foveal.distributed.attention` on 2, 3 and 4 processes gives the results of one."""

import functools
import math

import pytest
import torch
import torch.distributed as dist
from torch.utils import checkpoint

import foveal
from foveal import Alibi, Blocks, Causal, Lengths, Mask, Neighborhood, Packed, Predicate, Prefix, RelativeBias, Window
from foveal._bench.regimes import REGIMES, in_regime
from tests.support.distributed_cases import assert_ring_is_accurate, check, moved, own, randn, spread
from tests.support.distributed_pool import MARKS, run

pytestmark = MARKS

# A pattern, heads and key heads for each exchange on 3 ranks.
EXCHANGES = {"halos": (Neighborhood(5), 4, 2), "heads": (Causal(), 6, 2), "ring": (Causal(), 4, 2)}
SLICES = 9, 2, 7


@pytest.fixture(params=EXCHANGES)
def exchange(request):
    """A pattern, and a function that makes inputs for it."""
    pattern, heads, kv_heads = EXCHANGES[request.param]
    return pattern, functools.partial(randn, (sum(SLICES),), heads=heads, kv_heads=kv_heads)


def thorough(*cases):
    return [pytest.param(*case, marks=pytest.mark.thorough) for case in cases]


def slow(*values):
    """The same for a single parameter."""
    return thorough(*zip(values))


def by_default(name):
    """Leaves the other exchanges to --thorough."""
    return pytest.mark.parametrize("exchange", [name, *slow(*(e for e in EXCHANGES if e != name))], indirect=True)


def doubles(*shape):
    return torch.randn(shape, dtype=torch.float64)


def every_score(inputs):
    """The options that all exchanges take."""
    (batch, *_, heads, _), key, value = inputs[0].shape, *inputs[1:]
    extra_key, extra_value = (torch.randn(batch, 3, *t.shape[-2:]).to(t) for t in (key, value))
    options = {"extra_key": extra_key, "extra_value": extra_value, "extra_mask": torch.rand(batch, 3) < 0.6}
    return options | {"scale": 0.4, "softcap": 3.0, "sink": torch.randn(heads).to(key)}


NEIGHBORHOODS = [
    (Neighborhood(7), (), (12, 12)),
    (Neighborhood(13), (), (3, 1, 2, 11)),
    (Neighborhood(4, stride=3, dilation=2, causal=True), (), (3, 13, 5)),
    (Neighborhood((4, 3), stride=(2, 1), dilation=(3, 2)), (7,), (5, 9)),
    (Neighborhood((5, 2, 3), stride=(1, 2, 1), causal=(False, False, True)), (3, 4), (1, 2, 2, 1)),
    (Neighborhood(9), (), (0, 5, 0, 4)),
]
MORE_NEIGHBORHOODS = [
    (Neighborhood(4), (), (5, 9, 4)),
    (Neighborhood(1, dilation=3), (), (1, 1, 3)),
    (Neighborhood(6, stride=3), (), (4, 7, 8)),
    (Neighborhood(4, stride=4), (), (8, 4, 4, 7)),
    (Neighborhood(3, dilation=4), (), (9, 2, 11)),
    (Neighborhood(5, causal=True), (), (2, 10, 1, 6)),
    (Neighborhood((3, 5)), (6,), (4, 1, 5)),
    (Neighborhood((3, 2, 2), dilation=(2, 1, 2), causal=(True, False, False)), (2, 5), (3, 4, 1)),
]


@pytest.mark.parametrize(
    ("pattern", "rest", "lengths", "biased"),
    [
        *((*case, at % 2 == 1) for at, case in enumerate(NEIGHBORHOODS)),
        *thorough(*((*case, at % 2 == 0) for at, case in enumerate(NEIGHBORHOODS))),
        *thorough(*((*case, biased) for case in MORE_NEIGHBORHOODS for biased in (False, True))),
    ],
    ids=str,
)
def test_neighborhoods(pattern, rest, lengths, biased):
    tokens = sum(lengths), *rest
    inputs, options = randn(tokens, heads=4, kv_heads=2, value_dim=5), {}
    if biased:
        table = doubles(4, *(2 * size - 1 for size, *_ in pattern._per_axis(len(tokens))))
        bias = RelativeBias(table), Alibi(doubles(2, 4).abs()), doubles(4, math.prod(tokens), math.prod(tokens))
        options = every_score(inputs) | {"bias": bias}
    assert check(inputs, pattern, lengths, **options).kinds <= {"points"}


@pytest.mark.parametrize(
    ("pattern", "rest", "queries", "keys"),
    [
        (Window(9, 0), (), (2, 3, 0, 14), None),
        (Window(2, 1, "end"), (), (9, 5, 4), (2, 2, 3)),
        *thorough(
            (Window(4, 7), (2, 3), (3, 1, 2), None),
            (Window(3, 2), (), (10, 11), None),
            (Window(0, 0), (), (3, 4), (6, 1)),
            (Window(5, 5) & Causal(), (), (7, 8, 9), None),
            (Window(3, 1, "end"), (), (2, 3, 4), (9, 0, 8)),
            (Window(2, 1, "start"), (), (9, 5, 4), (2, 2, 3)),
        ),
    ],
    ids=str,
)
def test_windows(pattern, rest, queries, keys):
    inputs = randn((sum(queries), *rest), (sum(keys or queries), *rest))
    rows, columns = (math.prod(tensor.shape[1:-2]) for tensor in inputs[:2])
    assert check(inputs, pattern, queries, keys=keys).kinds == {"points"}
    bias = doubles(2, 1, 1, columns), doubles(rows, 1)
    assert check(inputs, pattern, queries, keys=keys, bias=bias, **every_score(inputs)).kinds == {"points"}
    outcome = check(inputs, pattern, queries, keys=keys, bias=Alibi(doubles(2).abs(), "end"))
    assert outcome.kinds == {"points" if rows == columns else "all"}


def test_keys_may_be_sliced_unlike_queries():
    check(randn((12, 4)), Neighborhood(3, dilation=(2, 1)), (1, 9, 2), keys=(8, 0, 4))


@pytest.mark.parametrize(
    ("heads", "kv_heads", "ranks"),
    [(4, 4, 2), (15, 5, 4), (2, 1, 4), *thorough((8, 2, 4), (4, 4, 4), (6, 1, 3), (12, 4, 3), (7, 7, 3), (1, 1, 2))],
)
def test_heads_of_any_number(heads, kv_heads, ranks):
    lengths = (5, 0, 3, 4)[:ranks]
    inputs, tokens = randn((sum(lengths), 2), heads=heads, kv_heads=kv_heads, value_dim=3), 2 * sum(lengths)
    bias = doubles(heads, tokens, tokens), Alibi(doubles(heads).abs())
    pattern = Mask(torch.rand(2, heads, tokens, tokens) < 0.5)
    assert check(inputs, pattern, lengths, bias=bias, **every_score(inputs)).kinds == {"all"}


def striped(b, h, i, j):
    return (i + j + b) % (h + 2) == 0


def patterns_of_12_by_2():
    layout, lengths = torch.rand(5, 6, 6) < 0.5, Lengths(torch.tensor([24, 7]), torch.tensor([20, 5]))
    return {
        "prefix": Causal() | Prefix(5),
        "lengths": Causal("end") & lengths,
        "packed": Packed(torch.tensor([0, 5, 5, 19])) & Window(2, 1),
        "blocks": Blocks(layout, 4) & Causal(),
        "boxes": Blocks(layout[:1], (2, 2)),
        "indices": Blocks.from_indices(torch.randint(-1, 6, (1, 5, 6, 2)), 4),
        "predicate": Predicate(striped) | Window(0, 0),
        "neighborhood": Neighborhood((3, 2)) & lengths,
    }


@pytest.mark.parametrize(
    "name", ["packed", "predicate", *slow("indices", "neighborhood", "prefix", "lengths", "blocks", "boxes")]
)
def test_any_pattern(name):
    pattern, inputs = patterns_of_12_by_2()[name], randn((12, 2), batch=1 if name == "packed" else 2, heads=5)
    options = every_score(inputs) | ({"bias": RelativeBias(doubles(5, 5, 3))} if name == "neighborhood" else {})
    first = check(inputs, pattern, (3, 7, 2), **options)
    assert first.kinds == {"all"}
    prepared = spread(inputs, foveal.prepare(pattern, *inputs[:2]), (3, 7, 2), **options)
    torch.testing.assert_close(prepared.results["out"], first.results["out"])


def test_padding_may_hold_nan():
    inputs, pattern = randn((10,)), Lengths(torch.tensor([10, 4]), torch.tensor([7, 3]))
    for tensor in inputs:
        tensor[1, 4:] = math.nan
    check(inputs, pattern, (6, 4), **every_score(inputs))


def test_padding_on_the_left_may_hold_nan():
    inputs, starts = randn((10,)), torch.tensor([0, 7])
    for tensor in inputs:
        tensor[1, :7] = math.nan
    check(inputs, Lengths(10 - starts, key_starts=starts, query_starts=starts), (6, 4), **every_score(inputs))


@pytest.mark.parametrize(
    ("pattern", "queries", "keys"),
    [
        (None, (6, 5), None),
        (Causal(), (5, 3, 0, 6), None),
        (Causal("end"), (5, 5, 2), (1, 2, 3)),
        *thorough(
            (None, (3, 0, 0, 0), (1, 2, 3, 4)),
            (Window(1, None), (4, 3, 4, 2), None),
            (None, (4, 0, 7, 2), None),
            (None, (3, 2, 4), (0, 5, 1)),
            (None, (2, 3), (0, 0)),
            (Causal(), (0, 4, 5), (5, 1, 3)),
            (Causal("end"), (1, 2, 0, 1), (4, 4, 4, 4)),
            (Causal("start"), (1, 2, 1), (4, 4, 4)),
            (Window(None, 2), (4, 3, 4), None),
        ),
    ],
    ids=str,
)
def test_the_ring(pattern, queries, keys):
    inputs = randn((sum(queries), 2), (sum(keys or queries), 2), heads=5, kv_heads=1, value_dim=3)
    assert check(inputs, pattern, queries, keys=keys).kinds <= {"points"}
    check(inputs, pattern, queries, keys=keys, **every_score(inputs))


def test_keys_may_have_another_rank():
    for heads in 2, 3:
        check(randn((5, 2, 2), (7,), heads=heads), None, (2, 3), keys=(4, 3))


@pytest.mark.parametrize("pattern", [None, *slow(Window(3, 3))], ids=str)
def test_a_huge_bias_keeps_its_softmax(pattern):
    bias = torch.zeros(12, 12)
    bias[3], bias[5], bias[:, 7] = torch.finfo(torch.float32).min, -math.inf, -math.inf
    check(randn((12,), dtype=torch.float32), pattern, (3, 5, 4), bias=bias)


@pytest.mark.parametrize("dtype", [torch.bfloat16, *slow(torch.float32, torch.float16)], ids=str)
@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_dtypes_and_devices(exchange, dtype, device):
    pattern, make = exchange
    inputs = make(dtype=dtype, dim=16)
    check(moved(inputs, device), pattern, SLICES)
    check(moved(inputs, device), pattern, SLICES, **moved(every_score(inputs), device))


@pytest.mark.parametrize("scale", [500.0, *slow(0.0, -0.5)])
@by_default("ring")
def test_extreme_scales(exchange, scale):
    pattern, make = exchange
    check(make(), pattern, SLICES, scale=scale)


def test_the_rings_weights_add_up_to_one_under_large_logits():
    """A float32 lse of 8192 cannot hold the second key's share, which lies in another block."""
    query, key, value = randn((2,), batch=1, heads=1, dim=1, dtype=torch.float32)
    key = torch.tensor([8192.0, 8184.0]).view_as(key)
    check([torch.ones_like(query), key, value], None, (1, 1))


def test_the_ring_does_not_merge_rounded_outputs():
    """Two keys tie, with values a step apart. Their mean is rounded to the first, whose key would lose its gradient."""
    step = torch.finfo(torch.float16).eps
    query, value = torch.ones(1, 1, 1, 32).half(), torch.ones(1, 2, 1, 32).half()
    value[:, 1] += step
    how = {"keys": (1, 1), "grads": [query], "scale": 1.0}
    outcome = spread([query, torch.zeros_like(value), value], None, (1, 0), **how)
    assert outcome.results["dk"][0, :, 0, 0].tolist() == [-8 * step, 8 * step]
    assert outcome.kinds == {"points"}


@pytest.mark.parametrize("regime", REGIMES)
def test_the_rings_gradients_where_their_terms_cancel(regime):
    inputs = in_regime(regime, *randn((384,), batch=1, heads=1, dim=64, dtype=torch.bfloat16))
    assert_ring_is_accurate(inputs, Causal(), (128, 128, 128))


def test_the_rings_gradients_where_every_block_weighs_alike():
    inputs = in_regime("both means", *randn((768,), batch=1, heads=1, dim=64, dtype=torch.bfloat16))
    assert_ring_is_accurate(inputs, None, (256, 256, 256))


@pytest.mark.parametrize("size", [1e3, 1e9])
def test_the_ring_counts_keys_that_tie_under_huge_logits(size):
    """Each key occurs twice in the first block and once in the second."""
    query, key, value = randn((24,), batch=1, heads=1, dim=16, dtype=torch.bfloat16)
    assert_ring_is_accurate([query * size, key[:, :8].repeat(1, 3, 1, 1) * size, value], None, (16, 8), ["dv"])


@by_default("heads")
def test_wide_values(exchange):
    pattern, make = exchange
    inputs = make(batch=1, value_dim=260)
    check(inputs, pattern, SLICES, **every_score(inputs))


@pytest.mark.thorough
def test_views(exchange):
    pattern, make = exchange
    query, key, value = make()
    query, key = query.transpose(1, 2).contiguous().transpose(1, 2), key[:1].expand_as(key)
    check([query, key, value.repeat_interleave(2, -1)[..., 1::2]], pattern, SLICES)


@pytest.mark.parametrize("empty", [{"batch": 0}, {"heads": 0}, *slow({"dim": 0}, {"value_dim": 0})], ids=str)
@by_default("halos")
def test_empty_axes(exchange, empty):
    pattern, make = exchange
    inputs = [tensor.requires_grad_() for tensor in make(**empty)]
    want = foveal.attention(*inputs, pattern, return_lse=True)
    grads = [torch.randn_like(each) for each in want]
    got = spread([t.detach() for t in inputs], pattern, SLICES, grads=grads, return_lse=True).results
    torch.testing.assert_close(list(got.values()), [*want, *torch.autograd.grad(want, inputs, grads)])


@pytest.mark.parametrize("heads", [2, 3])
def test_no_tokens_at_all(heads):
    assert spread(randn((0,), heads=heads), Causal(), (0, 0)).results["dk"].shape == (2, 0, heads, 8)


@pytest.mark.thorough
def test_a_group_of_one(exchange):
    pattern, make = exchange
    check(make(), pattern, (sum(SLICES),))


@pytest.mark.parametrize(
    "wanted", [("dk",), *slow((), ("dsink",), ("dq",), ("dv",), ("dq", "dv"), ("dextra_key",))], ids=str
)
@by_default("heads")
def test_any_subset_of_gradients(exchange, wanted):
    pattern, make = exchange
    inputs = make()
    check(inputs, pattern, SLICES, wanted=wanted, **every_score(inputs))


def test_a_rank_gets_its_own_queries_part_of_a_tables_gradient():
    """One without queries gets zeros, so that it still takes part in summing them."""
    inputs, table, grad = randn((9,)), doubles(2, 5).requires_grad_(), doubles(2, 9, 2, 8)
    outcome = spread(inputs, Neighborhood(3), (4, 0, 5), grads=[grad], bias=RelativeBias(table))
    out = foveal.attention(*inputs, Neighborhood(3), bias=RelativeBias(table))
    for results, part in zip(outcome.by_rank, (out * grad).split([4, 0, 5], 1), strict=True):
        torch.testing.assert_close(results["dbias"], torch.autograd.grad(part.sum(), table, retain_graph=True)[0])


def kept_by_dropout(group, pattern, heads, lengths):
    """Twice from one seed, and then from the next draw. All ranks seed alike."""
    tokens = sum(lengths)
    zeros, one_hot = torch.zeros(1, tokens, heads, 4), torch.eye(tokens)[None, :, None].expand(1, -1, heads, -1)
    inputs, masks = [own(tensor, lengths, group) for tensor in (zeros, zeros, one_hot)], []
    for seed in 0, 0, None:
        if seed is not None:
            torch.manual_seed(seed)
        masks.append(foveal.distributed.attention(*inputs, pattern, group=group, dropout_p=0.5)[0] != 0)
    return torch.stack(masks)


@pytest.mark.parametrize(
    ("pattern", "heads"), [(Neighborhood(48), 2), *thorough((None, 6), (None, 2))], ids=list(EXCHANGES)
)
def test_dropout_repeats_nowhere(pattern, heads):
    first, again, later = torch.cat(run(3, kept_by_dropout, pattern, heads, (16, 16, 16)), 1)
    assert torch.equal(first, again)
    assert abs(first.float().mean() - 0.5) < 0.03
    blocks = torch.stack([first, later]).view(2, 3, 16, heads, 3, 16).movedim(2, -2).reshape(-1, 256)
    unlike = torch.pdist(blocks.float(), 1) / 256
    assert 0.33 < unlike.min() <= unlike.max() < 0.67


def seeded(call, *inputs):
    torch.manual_seed(1)
    return call(*inputs)


@by_default("ring")
def test_backward_drops_what_forward_did(exchange):
    pattern, make = exchange
    inputs, directions = make(), make()
    options = every_score(inputs) | {"dropout_p": 0.3, "wrap": seeded, "grads": [torch.randn_like(inputs[0])]}
    results = spread(inputs, pattern, SLICES, **options).results
    ahead, behind = (
        spread([t + step * d for t, d in zip(inputs, directions, strict=True)], pattern, SLICES, wanted=(), **options)
        for step in (1e-6, -1e-6)
    )
    slope = ((ahead.results["out"] - behind.results["out"]) * options["grads"][0]).sum() / 2e-6
    want = sum(
        (results[name] * direction).sum() for name, direction in zip(("dq", "dk", "dv"), directions, strict=True)
    )
    torch.testing.assert_close(slope, want, rtol=1e-6, atol=1e-6)


def two_layers(call, query, key, value):
    return call(call(query, key, value).sin(), key, value)


def checkpointed(how, call, *inputs):
    policy = [torch.ops.aten.bmm.default, torch.ops.aten.empty.memory_format, torch.ops.aten.sin.default]
    selective = functools.partial(checkpoint.create_selective_checkpoint_contexts, policy)
    torch.manual_seed(1)
    if how == "not":
        return two_layers(call, *inputs)
    if how == "compiled":
        return torch.compile(two_layers, backend="eager")(call, *inputs)
    options = {"context_fn": selective} if how == "selectively" else {}
    return checkpoint.checkpoint(two_layers, call, *inputs, use_reentrant=False, **options)


@pytest.mark.parametrize("how", ["wholly", *slow("selectively", "compiled")])
@by_default("halos")
def test_checkpointing_and_compiling_change_nothing(exchange, how):
    pattern, make = exchange
    inputs = make()
    options = every_score(inputs) | {"dropout_p": 0.2, "grads": [torch.randn_like(inputs[0])]}
    want, got = (
        spread(inputs, pattern, SLICES, wrap=functools.partial(checkpointed, h), **options) for h in ("not", how)
    )
    torch.testing.assert_close(got.results, want.results, rtol=0, atol=0)


def differentiated(group, pattern, inputs):
    leaves = [own(tensor, SLICES, group).clone().requires_grad_() for tensor in inputs]
    call = functools.partial(foveal.distributed.attention, pattern=pattern, group=group)
    loss = call(*leaves).square().sum()
    first = torch.autograd.grad(loss, leaves, retain_graph=True)
    # Ranks may ask for different gradients: all send those that the call made possible.
    (one,) = torch.autograd.grad(loss, leaves[dist.get_rank(group)], create_graph=True)
    assert torch.equal(one, first[dist.get_rank(group)])
    with pytest.raises(NotImplementedError, match="no second derivative"):
        torch.autograd.grad(one.sum() + leaves[0].sum(), leaves[0])
    checkpoint.checkpoint(call, *leaves, use_reentrant=True).square().sum().backward()
    with torch.inference_mode():
        assert call(*leaves).square().sum() == loss
    return first, tuple(leaf.grad for leaf in leaves)


@pytest.mark.thorough
def test_backward_again_and_reentrantly(exchange):
    pattern, make = exchange
    for first, reentrant in run(3, differentiated, pattern, make()):
        torch.testing.assert_close(reentrant, first, rtol=0, atol=0)


def under_autocast(call, *inputs):
    with torch.autocast("cpu", torch.bfloat16):
        return call(*inputs)


@by_default("ring")
def test_autocast(exchange):
    pattern, make = exchange
    inputs = make(dtype=torch.bfloat16)
    options = every_score(inputs) | {"grads": [torch.randn_like(inputs[0])]}
    want = spread(inputs, pattern, SLICES, **options).results
    options |= {name: options[name].float() for name in ("extra_key", "extra_value")}
    got = spread([tensor.float() for tensor in inputs], pattern, SLICES, wrap=under_autocast, **options).results
    assert (got["out"].dtype, got["dq"].dtype) == (torch.bfloat16, torch.float32)
    for name in "out", "dq", "dk", "dv":
        assert torch.equal(got[name].bfloat16(), want[name]), name


def deterministically(call, *inputs):
    """New tensors are then full of NaN."""
    torch.use_deterministic_algorithms(True)
    try:
        return call(*inputs)
    finally:
        torch.use_deterministic_algorithms(False)


@by_default("halos")
def test_every_element_is_written(exchange):
    pattern, make = exchange
    check(make(), pattern, SLICES, wrap=deterministically)


def through_the_lse(group, pattern, inputs):
    leaves = [own(tensor, SLICES, group) for tensor in inputs]
    _, lse = foveal.distributed.attention(*leaves, pattern, group=group, return_lse=True)
    return torch.autograd.grad(lse.square().sum(), leaves)


@pytest.mark.thorough
def test_a_loss_on_the_lse_alone(exchange):
    pattern, make = exchange
    inputs = [tensor.requires_grad_() for tensor in make(batch=1)]
    lse = foveal.attention(*inputs, pattern, return_lse=True)[1]
    got = [torch.cat(parts, 1) for parts in zip(*run(3, through_the_lse, pattern, inputs), strict=True)]
    torch.testing.assert_close(got, list(torch.autograd.grad(lse.square().sum(), inputs, materialize_grads=True)))


class _Layer(torch.nn.Linear):
    def forward(self, tokens, call):
        query, key, value = super().forward(tokens).chunk(3, -1)
        return two_layers(call, query, key, value)


def beside_ddp(group, pattern, tokens):
    """DDP averages, so each rank's loss counts three times."""
    torch.manual_seed(0)
    layer = _Layer(8, 24, dtype=torch.float64)
    whole = layer(tokens, functools.partial(foveal.attention, pattern=pattern))
    want = torch.autograd.grad(whole.square().sum(), list(layer.parameters()))
    model = torch.nn.parallel.DistributedDataParallel(layer, process_group=group)
    call = functools.partial(foveal.distributed.attention, pattern=pattern, group=group)
    (3 * model(own(tokens, SLICES, group), call).square().sum()).backward()
    torch.testing.assert_close([parameter.grad for parameter in layer.parameters()], list(want))


@pytest.mark.thorough
def test_under_ddp(exchange):
    pattern, make = exchange
    run(3, beside_ddp, pattern, make()[0])


@pytest.mark.interpreter
@pytest.mark.thorough
def test_the_portable_kernels(exchange):
    pattern, make = exchange
    check(make(batch=1, dtype=torch.float32), pattern, SLICES, backend="portable")
