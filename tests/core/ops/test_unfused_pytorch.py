"""The unfused halves under PyTorch's transforms, none of which depends on the backend."""

import io

import pytest
import torch
from torch.autograd import forward_ad
from torch.func import grad, jacfwd, jacrev, jvp, vmap

from foveal import Alibi, Neighborhood, RelativeBias, neighborhood_apply, neighborhood_scores
from foveal._core.ops import unfused_operators as operators
from foveal._core.patterns import encode
from tests.support.unfused_reference import plain_apply, plain_scores, results

PATTERN = Neighborhood((2, 2), stride=(2, 1), dilation=(1, 2), causal=(True, False))


def _inputs(batch=1, tokens=(3, 4), dim=2):
    """Query, key, value and table."""
    shapes = (batch, *tokens, 2, dim), (batch, *tokens, 1, dim), (batch, *tokens, 1, dim), (2, 3, 3)
    return tuple(torch.randn(shape, dtype=torch.float64) for shape in shapes)


def _attend(query, key, value, table, scores=neighborhood_scores, apply=neighborhood_apply):
    return apply(scores(query, key, PATTERN, bias=RelativeBias(table)).softmax(-1), value, PATTERN)


def _plain(*inputs):
    return _attend(*inputs, scores=plain_scores, apply=plain_apply)


def test_gradcheck():
    inputs = [tensor.requires_grad_() for tensor in _inputs()]
    options = {"fast_mode": True, "check_batched_grad": True}
    assert torch.autograd.gradcheck(_attend, inputs, check_forward_ad=True, check_batched_forward_grad=True, **options)
    assert torch.autograd.gradgradcheck(_attend, inputs, check_fwd_over_rev=True, **options)


@pytest.mark.parametrize("place", range(4))
def test_one_input_at_a_time(place):
    inputs = _inputs()

    def derivatives(function):
        def call(tensor):
            return function(*inputs[:place], tensor, *inputs[place + 1 :])

        leaf = inputs[place].clone().requires_grad_()
        (first,) = torch.autograd.grad(call(leaf).square().sum(), leaf, create_graph=True)
        with forward_ad.dual_level():
            tangent = forward_ad.unpack_dual(call(forward_ad.make_dual(inputs[place], inputs[place].cos()))).tangent
        return first, torch.autograd.grad(first.square().sum(), leaf), tangent

    torch.testing.assert_close(derivatives(_attend), derivatives(_plain))


def test_masked_scores_have_no_tangent():
    query, key, _, table = _inputs()
    scores, tangent = jvp(
        lambda q, k, t: neighborhood_scores(q, k, PATTERN, bias=RelativeBias(t)),
        (query, key, table),
        (query, key, table),
    )
    assert scores.isinf().any()
    assert torch.equal(tangent == 0, scores.isinf())


@pytest.mark.parametrize("outer", [jacfwd, jacrev])
@pytest.mark.parametrize("inner", [jacfwd, jacrev])
def test_second_derivatives_by_torch_func(outer, inner):
    inputs, directions = _inputs(), _inputs()

    def hessian(function):
        def loss(steps):
            return function(*(x + step * d for x, step, d in zip(inputs, steps, directions, strict=True))).sin().sum()

        return outer(inner(loss))(torch.zeros(4, dtype=torch.float64))

    torch.testing.assert_close(hessian(_attend), hessian(_plain))


@pytest.mark.parametrize("dims", [(0, 0, 0, None), (None, 2, None, None), (None, None, None, 1), (1, 0, 5, 0)], ids=str)
def test_gradients_under_vmap(dims):
    sets = zip(*(_inputs(batch=2) for _ in range(3)), strict=True)
    inputs = [each[0] if dim is None else torch.stack(each, dim) for each, dim in zip(sets, dims, strict=True)]

    def mapped(function):
        return vmap(grad(lambda *tensors: function(*tensors).sin().sum(), (0, 1, 2, 3)), dims)(*inputs)

    torch.testing.assert_close(mapped(_attend), mapped(_plain))


def _operator_calls():
    query, key, _, table = (tensor.float().requires_grad_() for tensor in _inputs())
    weights, pattern = torch.randn(1, 3, 4, 2, 4, requires_grad=True), encode(PATTERN)[:2]
    return {
        "scores": (query, key, table, *pattern, True),
        "apply": (weights, key, *pattern),
        "spread": (weights, query, *pattern, [3, 4, 1]),
        "tally": (weights, *pattern),
    }


@pytest.mark.parametrize("name", ["scores", "apply", "spread", "tally"])
def test_opcheck(name):
    torch.library.opcheck(getattr(operators, f"neighborhood_{name}"), _operator_calls()[name])


def test_operators_validate():
    weights, query, *pattern, _ = _operator_calls()["spread"]
    with pytest.raises(ValueError, match="equally many token axes"):
        operators.neighborhood_spread(weights, query, *pattern, [15, 1])
    with pytest.raises(TypeError, match="value must have the dtype of weights"):
        operators.neighborhood_apply(weights, query.half(), *pattern)
    with pytest.raises(ValueError, match="RelativeBias's table must be"):
        operators.neighborhood_scores(query, query, torch.zeros(2, 3), *pattern, False)


def test_stored_schemas():
    pattern = "str kind, SymInt[] numbers"
    assert [str(getattr(operators, f"neighborhood_{name}")._schema) for name in _operator_calls()] == [
        f"foveal::neighborhood_scores(Tensor query, Tensor key, Tensor? table, {pattern}, bool zero_masked) -> Tensor",
        f"foveal::neighborhood_apply(Tensor weights, Tensor value, {pattern}) -> Tensor",
        f"foveal::neighborhood_spread(Tensor weights, Tensor query, {pattern}, SymInt[] key_shape) -> Tensor",
        f"foveal::neighborhood_tally(Tensor weights, {pattern}) -> Tensor",
    ]


class _Model(torch.nn.Module):
    def forward(self, query, key, value, table):
        bias = RelativeBias(table), Alibi(table[:, 0, 0]), key.flatten(1, -3)[:, None, None, :, 0, 0]
        return neighborhood_apply(neighborhood_scores(query, key, PATTERN, bias=bias).softmax(-1), value, PATTERN)


def test_one_compiled_graph_serves_every_size():
    torch.compiler.reset()
    compiled = torch.compile(_Model(), fullgraph=True, dynamic=True, backend="aot_eager")
    for sizes, stance in ((4, (5, 7), 6), "default"), ((5, (9, 8), 6), "fail_on_recompile"):
        inputs = _inputs(*sizes)
        with torch.compiler.set_stance(stance):
            torch.testing.assert_close(results(compiled, inputs, inputs[:1]), results(_Model(), inputs, inputs[:1]))


def test_forward_mode_in_compiled_code():
    torch.compiler.reset()
    inputs, tangents = _inputs(), _inputs()
    compiled = torch.compile(lambda: jvp(_attend, inputs, tangents), fullgraph=True, backend="aot_eager")
    torch.testing.assert_close(compiled(), jvp(_plain, inputs, tangents))


def test_export():
    free = dict.fromkeys(range(3), torch.export.Dim.DYNAMIC)
    stored = io.BytesIO()
    torch.export.save(
        torch.export.export(_Model(), _inputs(4, (5, 7)), dynamic_shapes=(free, free, free, None)), stored
    )
    stored.seek(0)
    loaded, inputs = torch.export.load(stored).module(), _inputs(3, (6, 9))
    torch.testing.assert_close(results(loaded, inputs, inputs[:1]), results(_Model(), inputs, inputs[:1]))


def test_plain_calls_skip_the_dispatcher():
    inputs = _inputs()
    with torch.autograd.profiler.profile() as profile:
        results(_attend, inputs, inputs[:1])
    assert not [event.name for event in profile.function_events if event.name.startswith("foveal::")]


def test_meta_tensors():
    assert _attend(*(tensor.to("meta") for tensor in _inputs())).shape == (1, 3, 4, 2, 2)
