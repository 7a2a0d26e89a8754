"""PyTorch's conventions, for calls that change their scores."""

import contextlib
import io

import pytest
import torch
from torch._dynamo.testing import CompileCounterWithBackend

import foveal
from foveal import Alibi, Causal, Neighborhood, RelativeBias
from foveal._core.patterns import encode
from tests.support.graphs import captured
from tests.support.reference import compare, differentiable, substituted
from tests.support.score_options import EVERYTHING, check, make_options

PATTERN = Neighborhood((3, 4), stride=(1, 2), dilation=(2, 1), causal=(True, False))


@pytest.fixture(autouse=True)
def _fresh_compiler():
    torch.compiler.reset()


def _case(target, tokens=(13, 11), *, batch=3, extras=5):
    inputs = target.inputs(tokens, batch=batch, heads=4, kv_heads=2)
    return inputs, make_options(target, inputs, PATTERN, EVERYTHING, extras=extras)


def _attend(query, key, value, **options):
    return foveal.attention(query, key, value, PATTERN, return_lse=True, **options)


@pytest.mark.parametrize("names", [EVERYTHING, "softcap"])
def test_opcheck(native, names):
    inputs, options = _case(native, (7, 5))
    roles, terms, dropout_p = "", [], 0.0
    if names == EVERYTHING:
        roles, dropout_p = "bias table end_slopes sink extra_key extra_value extra_mask seed", 0.25
        seed = torch.tensor([1, 2], dtype=torch.int32, device=native.device)
        terms = [*list(differentiable(inputs, options).values())[3:], options["extra_mask"], seed]
    call = *encode(PATTERN), None, native.backend, roles

    def leaves(tensors):
        return [tensor.detach().requires_grad_(tensor.is_floating_point()) for tensor in tensors]

    torch.library.opcheck(torch.ops.foveal.scored_attention, (*leaves(inputs), *call, leaves(terms), 2.5, dropout_p))
    outputs = torch.ops.foveal.scored_attention(*inputs, *call, terms, 2.5, dropout_p)
    wanted = [tensor.is_floating_point() and n % 3 != 1 for n, tensor in enumerate((*inputs, *terms))]
    arguments = *inputs, *outputs, *outputs[:2], wanted, *call, terms, 2.5, dropout_p
    torch.library.opcheck(torch.ops.foveal.scored_attention_backward, arguments)


def test_compiles_once_for_dynamic_shapes(native):
    counter = CompileCounterWithBackend("aot_eager")
    call = torch.compile(_attend, fullgraph=True, dynamic=True, backend=counter)
    counts = []
    for tokens, batch, extras in [((13, 11), 3, 6), ((9, 14), 5, 9), ((15, 10), 6, 8)]:
        inputs, options = _case(native, tokens, batch=batch, extras=extras)
        check(native, inputs, PATTERN, call=call, **options)
        counts.append(counter.frame_count)
    assert len(set(counts)) == 1  # The first call may start over, to make constants of its floats.


def test_a_compiled_function_follows_its_numbers(native):
    call = torch.compile(_attend, fullgraph=True, backend="aot_eager")
    inputs = native.inputs((7, 5))
    for softcap, dropout_p in [(2.5, 0.25), (4.0, 0.5), (4.0, 0.0)]:
        compare(inputs, PATTERN, call=call, softcap=softcap, dropout_p=dropout_p, backward=False)


def test_inductor(native):
    """The bias is made inside the graph."""

    @torch.compile(fullgraph=True)
    def call(*inputs, bias):
        return foveal.attention(*inputs, Neighborhood(7), bias=RelativeBias(bias), return_lse=True)

    inputs, table = native.inputs((9, 10)), RelativeBias(native.randn(2, 13, 13))
    check(native, inputs, Neighborhood(7), call=lambda *inputs, bias: call(*inputs, bias=bias.table), bias=table)


def test_dropout_under_inductor(gpu):
    """Inductor draws seeds its own way, so the mask is read off one-hot values."""
    call = torch.compile(foveal.attention, fullgraph=True)
    query, key, _ = gpu.inputs((32,))
    value = torch.eye(32).to(query)[None, :, None].repeat(2, 1, 2, 1).requires_grad_()
    first, second = (call(query, key, value, dropout_p=0.5, backend=gpu.backend) for _ in range(2))
    assert not torch.equal(first == 0, second == 0)
    weights = foveal.attention(query.float(), key.float(), value.float(), backend="eager")
    close = {"atol": 1e-5, "rtol": 4 * torch.finfo(gpu.dtype).eps}
    torch.testing.assert_close(first.float(), 2 * weights * (first != 0), **close)
    (grad,) = torch.autograd.grad(first, value, value.detach())
    torch.testing.assert_close(grad, first.transpose(1, 3), **close)


@pytest.mark.parametrize("setting", ["activation_memory_budget", "aggressive_recomputation", "region"])
def test_a_compiler_that_saves_memory_keeps_the_mask(setting):
    """One-hot values and gradients show the weights of both passes."""
    region = getattr(torch.autograd.graph, "region_activation_memory_budget", None)
    if setting == "region" and region is None:
        pytest.skip("this PyTorch has no budgets for regions")
    query, value = torch.randn(1, 8, 1, 8), torch.eye(8).view(1, 8, 1, 8).requires_grad_()

    def call(value):
        with region(0.5) if setting == "region" else contextlib.nullcontext():
            return foveal.attention(query, query, value, dropout_p=0.5)

    settings = {"activation_memory_budget": 0.5, "aggressive_recomputation": True}
    with torch._functorch.config.patch({name: settings[name] for name in settings.keys() & {setting}}):
        out = torch.compile(call, fullgraph=True, backend="aot_eager")(value)
        (grad,) = torch.autograd.grad(out, value, value.detach())
    torch.testing.assert_close(out, 2 * foveal.attention(query, query, value) * (out != 0))
    torch.testing.assert_close(grad, out.transpose(1, 3))


@pytest.mark.thorough
@torch._functorch.config.patch(activation_memory_budget=0.5)
def test_a_compiler_that_saves_memory_leaves_transforms_their_seed():
    query, value = torch.randn(1, 8, 1, 8), torch.eye(8).view(1, 8, 1, 8)
    call = torch.func.grad_and_value(lambda x: foveal.attention(query, query, x, dropout_p=0.5).sum())
    with pytest.raises(torch._dynamo.exc.Unsupported, match="transform cannot keep dropout's seed"):
        torch.compile(call, fullgraph=True, backend="aot_eager")(value)
    grad, total = torch.compile(call, backend="aot_eager")(value)
    torch.testing.assert_close((grad * value).sum(), total)
    call = torch.vmap(lambda x: foveal.attention(query, query, x, dropout_p=0.5), randomness="same")
    (out,) = torch.compile(call, backend="aot_eager")(value.requires_grad_()[None])
    torch.testing.assert_close(torch.autograd.grad(out, value, value.detach())[0], out.transpose(1, 3))


@pytest.mark.thorough
@torch._functorch.config.patch(activation_memory_budget=0.0)
def test_a_compiler_that_keeps_nothing_is_handed_the_seed():
    query, value = torch.randn(1, 8, 1, 8), torch.eye(8).view(1, 8, 1, 8).requires_grad_()
    with pytest.raises(torch._dynamo.exc.Unsupported, match="use a budget above 0"):
        torch.compile(foveal.attention, fullgraph=True, backend="aot_eager")(query, query, value, dropout_p=0.5)
    out = torch.compile(foveal.attention, backend="aot_eager")(query, query, value, dropout_p=0.5)
    torch.testing.assert_close(torch.autograd.grad(out, value, value.detach())[0], out.transpose(1, 3))


@pytest.mark.parametrize("strict", [False, True])
def test_export_survives_saving(native, strict):
    class Model(torch.nn.Module):
        def forward(self, inputs, bias, tensors):
            return _attend(*inputs, bias=bias, softcap=2.5, dropout_p=0.25, **tensors)

    def arguments(*inputs, bias, softcap, dropout_p, **tensors):
        return inputs, bias, tensors

    inputs, options = _case(native)
    sizes, dynamic = torch.export.ShapesCollection(), torch.export.Dim.DYNAMIC
    for tensor in inputs:
        sizes[tensor] = {0: dynamic, 2: dynamic}
    for name in ("extra_key", "extra_value", "extra_mask"):
        sizes[options[name]] = {0: dynamic, 1: dynamic}
    sizes[options["bias"][0]] = {1: dynamic, 2: dynamic}
    file = io.BytesIO()
    program = torch.export.export(Model(), arguments(*inputs, **options), dynamic_shapes=sizes, strict=strict)
    torch.export.save(program, file)
    file.seek(0)
    loaded = torch.export.load(file).module()
    inputs, options = _case(native, (13, 9), batch=2, extras=7)
    check(native, inputs, PATTERN, call=lambda *args, **kwargs: loaded(*arguments(*args, **kwargs)), **options)


def test_saved_biases_load():
    file, slopes = io.BytesIO(), torch.randn(4)
    torch.save([RelativeBias(slopes[None]), Alibi(slopes, "end")], file)
    file.seek(0)
    table, alibi = torch.load(file, weights_only=True)
    assert (table.table.tolist(), alibi.slopes.tolist(), alibi.align) == ([slopes.tolist()], slopes.tolist(), "end")


def test_meta_tensors(native):
    inputs, options = _case(native._replace(device="meta"))
    leaves = [tensor.requires_grad_() for tensor in differentiable(inputs, options).values()]
    out, _ = _attend(*inputs, **options)
    assert [grad.shape for grad in torch.autograd.grad(out.sum(), leaves)] == [leaf.shape for leaf in leaves]


def test_func_grad(native):
    inputs, options = _case(native)

    def loss(tensors):
        torch.manual_seed(1)
        inputs, changed = substituted(options, tensors)
        return _attend(*inputs, **changed)[0].float().square().sum()

    tensors = differentiable(inputs, options)
    leaves = {name: tensor.detach().requires_grad_() for name, tensor in tensors.items()}
    want = torch.autograd.grad(loss(leaves), list(leaves.values()))
    torch.testing.assert_close(tuple(torch.func.grad(loss)(tensors).values()), want)


def test_per_sample_gradients_of_a_shared_table(native):
    x, table = native.inputs((9, 10), batch=3)[0], native.randn(2, 13, 13)

    def loss(table, x):
        x = x[None]
        return foveal.attention(x, x, x, Neighborhood(7), bias=RelativeBias(table)).float().square().sum()

    got = torch.func.vmap(torch.func.grad(loss), (None, 0))(table, x)
    table.requires_grad_()
    torch.testing.assert_close(got, torch.stack([torch.autograd.grad(loss(table, each), table)[0] for each in x]))


@pytest.mark.parametrize("count", [3, 0])
def test_vmap_over_a_term(native, count):
    inputs, sinks = native.inputs((21,)), native.randn(2, count)
    got = torch.func.vmap(lambda sink: foveal.attention(*inputs, sink=sink), 1)(sinks)
    assert got.shape == (count, *inputs[0].shape)
    for out, sink in zip(got, sinks.T, strict=True):
        assert torch.equal(out, foveal.attention(*inputs, sink=sink))


def test_vmap_follows_its_rule_for_randomness(native):
    x = native.inputs((21,))[0].expand(2, -1, -1, -1, -1)

    def call(x):
        return foveal.attention(x, x, x, dropout_p=0.5)

    assert torch.equal(*torch.func.vmap(call, randomness="same")(x))
    assert not torch.equal(*torch.func.vmap(call, randomness="different")(x))
    with pytest.raises(RuntimeError, match="randomness"):
        torch.func.vmap(call)(x)


def test_jacobians_of_a_bias():
    x, bias = torch.randn(1, 4, 1, 3, dtype=torch.float64), torch.randn(4, 4, dtype=torch.float64)

    def call(bias):
        return foveal.attention(x, x, x, Causal(), bias=bias)

    torch.testing.assert_close(torch.func.jacrev(call)(bias), torch.autograd.functional.jacobian(call, bias))


@pytest.mark.parametrize("compiled", [False, True])
def test_autocast_casts_tokens_and_leaves_biases(native, compiled):
    wide = native._replace(dtype=torch.float32)
    inputs = wide.inputs((9, 10))
    options = make_options(wide, inputs, Neighborhood(7), "table sink extras")
    leaves = {name: tensor.requires_grad_() for name, tensor in differentiable(inputs, options).items()}
    call = torch.compile(foveal.attention, fullgraph=True, backend="aot_eager") if compiled else foveal.attention
    with torch.autocast(native.device, torch.bfloat16):
        out = call(*inputs, Neighborhood(7), **options)
    cast = {name: tensor if name in ("dbias", "dsink") else tensor.bfloat16() for name, tensor in leaves.items()}
    inputs, options = substituted(options, cast)
    assert torch.equal(out, foveal.attention(*inputs, Neighborhood(7), **options))
    assert all(grad.dtype == torch.float32 for grad in torch.autograd.grad(out.sum(), list(leaves.values())))


def test_changing_a_term_before_backward_raises(native):
    inputs, sink = native.inputs((9,)), native.randn(2)
    out = foveal.attention(inputs[0].requires_grad_(), *inputs[1:], sink=sink)
    sink.mul_(2)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        out.sum().backward()


def test_another_default_device_and_dtype(native):
    inputs, options = _case(native)
    torch.manual_seed(1)
    want, _ = _attend(*inputs, **options)
    torch.manual_seed(1)
    torch.set_default_dtype(torch.float64)
    try:
        with torch.device("meta"):
            out, _ = _attend(*inputs, **options)
    finally:
        torch.set_default_dtype(torch.float32)
    assert torch.equal(out, want)


def test_a_cuda_graph_reads_terms_and_draws_a_mask_at_every_replay(gpu):
    inputs, options = _case(gpu)
    leaves = {name: tensor.requires_grad_() for name, tensor in differentiable(inputs, options).items()}
    grad = torch.randn_like(inputs[0])

    def step():
        out, lse = _attend(*inputs, backend=gpu.backend, **options)
        return [out.detach(), lse.detach(), *torch.autograd.grad(out, list(leaves.values()), grad)]

    graph, results = captured(step)
    graph.replay()
    first = results[0].clone()
    graph.replay()
    assert not torch.equal(first, results[0])

    for leaf in leaves.values():
        leaf.detach().mul_(0.5)
    options["extra_mask"].logical_not_()
    torch.manual_seed(1)
    graph.replay()
    torch.manual_seed(1)
    torch.testing.assert_close(results, step())
