"""`foveal.morphological_attention` and its module, against the definition."""

import functools
import math
import pickle

import numpy as np
import pytest
import torch

import foveal
from foveal import Blocks, Causal, Lengths, Mask, Neighborhood, Packed, Predicate, Window
from foveal._morphology import embedding as embedding_module
from foveal._morphology.embedding import project_heads
from foveal.nn import MorphologicalAttention
from tests.support.mask_cases import Data
from tests.support.morphology_reference import AGGREGATES, PROJECTIONS, compare, definition, fused, operands
from tests.support.paths import STORED
from tests.support.stored_files import Program
from tests.support.targets import Target
from tests.support.unfused_reference import hold, results

DOUBLE = Target("eager", "cpu", torch.float64)
every_aggregate = pytest.mark.parametrize("aggregate", AGGREGATES)


@every_aggregate
@pytest.mark.parametrize("projection", PROJECTIONS)
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float32, torch.float64], ids=str)
def test_the_definition(native, dtype, projection, aggregate):
    tensors = operands(native._replace(dtype=dtype), (75,), aggregate=aggregate, dim=32, cube_dim=16)
    compare(tensors, scale=0.7, projection=projection, aggregate=aggregate)


PATTERNS = {
    "causal": ((150,), lambda data: Causal()),
    "window": ((150,), lambda data: Window(3, 9)),
    "image": ((9, 11), lambda data: Neighborhood((3, 5), dilation=(2, 1))),
    "video": ((3, 5, 6), lambda data: Neighborhood((2, 3, 3), causal=(True, False, False))),
    "packed": ((150,), lambda data: data.packed(0, 20, 20, 140) & Causal()),
    "lengths": ((50,), lambda data: Lengths(data.ints(30), data.ints(45))),
    "blocks": ((150,), lambda data: Blocks(data.bools(1, 2, 10, 10, share=0.2), 16)),
    "cubes": ((4, 4, 8), lambda data: Blocks.from_indices(data.top(1, 1, 2, 2, 2), (4, 4, 4))),
    "mask": ((60,), lambda data: Mask(data.bools(60, 60, share=0.02))),
    "predicate": ((60,), lambda data: Predicate(lambda b, h, i, j: (i + j + h) % 3 == 0)),
}


@every_aggregate
@pytest.mark.parametrize("name", PATTERNS)
def test_patterns(native, name, aggregate):
    tokens, make = PATTERNS[name]
    compare(operands(native, tokens, aggregate=aggregate, batch=1), make(Data(native.device)), aggregate=aggregate)


@every_aggregate
def test_a_prepared_pattern(native, aggregate):
    pattern, tensors = Data(native.device).lengths(9, 20) & Causal(), operands(native, (20,), aggregate=aggregate)
    heads = tensors[0].unflatten(-1, (2, -1))
    prepared = foveal.prepare(pattern, heads, heads)
    compare(tensors, pattern, aggregate=aggregate, call=lambda *t, pattern, **o: fused(*t, pattern=prepared, **o))


@every_aggregate
@pytest.mark.parametrize(("dim", "heads", "cube_dim"), [(1, 1, 1), (21, 7, 3), (768, 12, 64), (300, 1, 260), (4, 2, 0)])
def test_any_width(native, dim, heads, cube_dim, aggregate):
    tensors = operands(native, (13,), aggregate=aggregate, dim=dim, cube_dim=cube_dim, taus=(0.7,) * heads)
    compare(tensors, Causal(), scale=1 / max(cube_dim, 1), aggregate=aggregate)


@every_aggregate
@pytest.mark.parametrize(("batch", "tokens"), [(0, (5,)), (2, (0,)), (2, (3, 0))])
def test_nothing_at_all(native, batch, tokens, aggregate, deterministic):
    tensors = operands(native, tokens, aggregate=aggregate, batch=batch)
    out, *grads = results(lambda *t: fused(*t, aggregate=aggregate), tensors, [tensors[0]])
    assert out.shape == tensors[0].shape
    assert not any(grad.any() for grad in grads)


@every_aggregate
def test_views(native, aggregate):
    x, w_phi, gate_q, gate_k, w_v, *tau = operands(native, (7, 6), aggregate=aggregate)
    views = x.transpose(1, 2)[:, 1:], w_phi.T.contiguous().T, gate_q[:1].expand(2, -1), gate_k.T.contiguous().T, w_v.T
    compare([*views, *tau], Neighborhood((3, 3)), aggregate=aggregate)


@pytest.mark.parametrize("aggregate", AGGREGATES[1:])
@pytest.mark.parametrize("tau", [1e-3, 0.05, 1.0, 10.0])
def test_temperatures_with_spread_values(native, tau, aggregate):
    tensors = operands(native._replace(dtype=torch.float32), (9, 9), taus=(tau, tau))
    tensors[0], tensors[4] = torch.rand_like(tensors[0]) * 20 - 10, torch.eye(12, device=native.device)
    compare(tensors, Neighborhood((5, 5)), aggregate=aggregate)


def test_tau_may_be_a_number_or_shared():
    *tensors, tau = operands(DOUBLE, (9,), taus=(0.3, 0.3))
    want = compare([*tensors, tau], aggregate="erosion")[0]
    assert torch.equal(fused(*tensors, tau=0.3, aggregate="erosion"), want)
    for shared in (tau[0], tau[:1]):
        assert torch.equal(compare([*tensors, shared], aggregate="erosion")[0], want)


@every_aggregate
@pytest.mark.parametrize("pattern", [lambda ints: Packed(ints(0, 4, 9)), lambda ints: Lengths(ints(9), ints(7))])
def test_padding_reaches_no_gradient(native, pattern, aggregate):
    tensors, pattern = operands(native, (12,), aggregate=aggregate, batch=1), pattern(Data(native.device).ints)
    grads = [torch.randn_like(tensors[0])]
    wanted = results(lambda *t: fused(*t, pattern=pattern, aggregate=aggregate), tensors, grads)
    tensors[0][:, 9:] = torch.nan
    got = results(lambda *t: fused(*t, pattern=pattern, aggregate=aggregate), tensors, grads)
    torch.testing.assert_close(got, wanted)
    assert not got[0][:, 9:].any()


@every_aggregate
@pytest.mark.parametrize("projection", PROJECTIONS)
def test_gradcheck(projection, aggregate):
    tensors = operands(DOUBLE, (5,), aggregate=aggregate, batch=1, dim=4, cube_dim=2)
    options = {"pattern": Window(2, 0) & Mask(torch.arange(5)[:, None] != 3), "projection": projection}
    leaves = [tensor.requires_grad_() for tensor in tensors]
    assert torch.autograd.gradcheck(lambda *t: fused(*t, aggregate=aggregate, **options), leaves)


@pytest.mark.parametrize("aggregate", AGGREGATES[1:])
@pytest.mark.parametrize("shape", [(13, 17), (5, 6, 7)], ids=["image", "volume"])
def test_the_cold_limit_is_grey_morphology(dilating, shape, aggregate):
    ndimage, size, tau = pytest.importorskip("scipy.ndimage"), 3, 1e-3
    image = (torch.rand(shape) * 20 - 10).to(dilating.dtype)
    one = torch.ones(1, 1, device=dilating.device, dtype=dilating.dtype)
    x, pattern = image.to(one)[None, ..., None], Neighborhood(size)
    out = foveal.morphological_attention(x, one, 0 * one, one, one, pattern, aggregate=aggregate, tau=tau)
    want = getattr(ndimage, f"grey_{aggregate}")(image.float().numpy(), size=size)
    # At an edge a neighborhood keeps its size, and so is that of the nearest token further in.
    want = np.pad(want[(slice(1, -1),) * len(shape)], 1, "edge")
    slack = tau * math.log(size ** len(shape)) + 10 * torch.finfo(dilating.dtype).eps
    assert np.abs(out[0, ..., 0].float().cpu().numpy() - want).max() <= slack


def test_morphottentions_result_and_state_dict(native):
    stored = dict(np.load(STORED / "morphottention/one_head.npz"))
    scale, x, want = (torch.from_numpy(stored.pop(name)).to(native.device) for name in ("scale", "x", "out"))
    module = MorphologicalAttention(64, 1, 64, scale=scale.item(), device=native.device)
    module.load_state_dict({name: torch.from_numpy(array) for name, array in stored.items()})
    assert (module(x.float()) - want).norm() <= 6e-4 * want.float().norm()
    assert (module.half()(x) - want).float().norm() <= 2 * 6e-4 * want.float().norm()


def _scores_and_values(*tensors, projection="sigmoid"):
    """What is made of `project_heads`, whose own results have no gradients apart."""
    query, key, value, baseline = project_heads(*tensors, projection)
    products = torch.einsum("bihc,bjhc->bihj", query.to(baseline), key.to(baseline))
    return (products - baseline).contiguous(), value


@pytest.mark.parametrize("projection", PROJECTIONS)
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float32], ids=str)
def test_the_embedding_kernels(device, monkeypatch, dtype, projection, deterministic, serve_by):
    def plain(x, w_phi, gate_q, gate_k, w_v):
        gate = gate_q * gate_k
        centred = 2 * PROJECTIONS[projection]((x @ w_phi).unflatten(-1, gate.shape)) - 1
        products = torch.einsum("bihc,bjhc->bihj", (centred * gate.to(centred)).to(gate), centred.to(gate))
        return products - gate.sum(-1, keepdim=True), (x @ w_v).unflatten(-1, (3, 2))

    serve_by("portable", embedding_module.KERNELS)
    monkeypatch.setattr("foveal._morphology.embedding._embed", None)
    monkeypatch.setattr("foveal._morphology.embedding._embed_backward", None)
    x, w_phi, w_v = (torch.randint(-2, 3, shape).to(device, dtype) / 2 for shape in ((2, 71, 6), (6, 69), (6, 6)))
    far = 2 if projection == "identity" else 64  # It would not saturate, and two channels would hold all its error.
    w_phi[:, :4] = torch.eye(6)[:, :1] * torch.tensor([1, -1, far, -far])  # Every projection is exact in bfloat16.
    gates, grads = (
        torch.randn(2, 3, 23, device=device),
        [torch.randn(2, 71, 3, size, device=device) for size in (71, 2)],
    )
    grads[0] /= 64  # Or the plain gradient of the identity's gates would overflow float16.
    gates[0, :, 5:8] = torch.tensor([0, 1e-7, 0.01])
    hold(functools.partial(_scores_and_values, projection=projection), plain, [x, w_phi, *gates, w_v], grads)


def _around(target, mean, spread, aggregate, cube_dim=16):
    """Operands whose projections have this mean and deviation."""
    x, w_phi, *others = operands(target, (48,), aggregate=aggregate, dim=16, cube_dim=cube_dim, taus=(1.0, 1.0))
    x[..., 0], w_phi = 1, w_phi * spread
    w_phi[0] = mean
    return [x, w_phi, *others]


def _errors(function, tensors, grad, **options):
    """Of the output and each gradient, relative to its norm."""
    got = results(functools.partial(function, **options), tensors, [grad])
    wanted = results(functools.partial(definition, **options), [tensor.double() for tensor in tensors], [grad])
    return torch.stack([(each - want).norm() / want.norm() for each, want in zip(got, wanted, strict=True)])


def _hold_to_the_definition_near_0(call, tensors, mean, **options):
    """Above 1/2 plain PyTorch loses everything, so the bound is its error on the mirror image, `1 - phi`.

    Errors are pooled over three incoming gradients. `tau` has two numbers, which either side may get right by chance.
    """
    grads = [torch.randn_like(tensors[0]) for _ in range(3)]
    mirrored = [tensors[0], tensors[1] * (-1 if mean > 0 else 1), *tensors[2:]]
    errors, plain = (
        torch.stack([_errors(*side, grad, **options) for grad in grads]).square().mean(0).sqrt()
        for side in ((call, tensors), (definition, mirrored))
    )
    rounding = torch.finfo(tensors[0].dtype).eps / 4 + 16 * torch.finfo(torch.float32).eps
    assert (errors <= 2 * plain + rounding).all(), (errors, plain)


@every_aggregate
@pytest.mark.parametrize("mean", [-9, -6, 6, 9])
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float32], ids=str)
def test_gradients_where_phi_is_near_0_or_1(native, dtype, mean, aggregate):
    tensors = _around(native._replace(dtype=dtype), mean, 1, aggregate)
    _hold_to_the_definition_near_0(fused, tensors, mean, pattern=Causal(), aggregate=aggregate)


@pytest.mark.parametrize(("aggregate", "mean"), [("softmax", -7), ("softmax", 7), ("dilation", -7), ("erosion", 7)])
def test_the_embedding_kernels_where_phi_is_near_0_or_1(device, aggregate, mean, serve_by):
    serve_by("portable", embedding_module.KERNELS)
    tensors = _around(Target(None, device, torch.float16), mean, 1, aggregate)
    _hold_to_the_definition_near_0(fused, tensors, mean, pattern=None, aggregate=aggregate)


@pytest.mark.parametrize("aggregate", AGGREGATES[:2])
@pytest.mark.parametrize(("cube_dim", "scale"), [(250, 1), (64, 4)])
@pytest.mark.parametrize(
    ("backend", "dtype"), [("eager", torch.bfloat16), ("eager", torch.float16), ("portable", torch.float16)], ids=str
)
def test_many_channels_round_together_where_phi_is_near_0(device, backend, dtype, cube_dim, scale, aggregate, serve_by):
    serve_by(backend, embedding_module.KERNELS)
    tensors = _around(Target(None, device, dtype), -7, 1, aggregate, cube_dim)
    _hold_to_the_definition_near_0(fused, tensors, -7, pattern=None, aggregate=aggregate, scale=scale)


@pytest.mark.parametrize("aggregate", AGGREGATES[:2])
@pytest.mark.parametrize("backend", ["aot_eager", pytest.param("inductor", marks=pytest.mark.thorough)])
def test_compiled_gradients_where_phi_is_near_0(native, backend, aggregate):
    torch.compiler.reset()
    tensors = _around(native._replace(dtype=torch.bfloat16), -7, 1, aggregate, cube_dim=64)
    call = torch.compile(fused, fullgraph=True, backend=backend)
    _hold_to_the_definition_near_0(call, tensors, -7, pattern=None, aggregate=aggregate, scale=4)


@pytest.mark.parametrize(("aggregate", "strict"), [("softmax", True), ("dilation", False)])
def test_exported_gradients_where_phi_is_near_0(native, aggregate, strict):
    tensors = _around(native._replace(dtype=torch.bfloat16), -7, 1, aggregate)
    program = Program(functools.partial(fused, aggregate=aggregate))
    module = torch.export.export(program, tuple(tensors), strict=strict).module()
    _hold_to_the_definition_near_0(lambda *t, **_: module(*t), tensors, -7, pattern=None, aggregate=aggregate)
    transformed = torch.func.grad(lambda *t: module(*t).float().sum())(*tensors)
    torch.testing.assert_close(
        transformed, results(module, tensors, [torch.ones_like(tensors[0])])[1], atol=0.05, rtol=0.05
    )


@pytest.mark.parametrize(("aggregate", "mean"), [("softmax", -7), ("dilation", -7), ("erosion", 7)])
def test_transformed_gradients_where_phi_is_near_0_or_1(native, aggregate, mean):
    class Transformed(torch.autograd.Function):
        @staticmethod
        def forward(ctx, *tensors):
            out, ctx.back = torch.func.vjp(functools.partial(fused, **options), *tensors)
            return out.detach()

        @staticmethod
        def backward(ctx, grad):
            return ctx.back(grad)

    tensors, ends = _around(native._replace(dtype=torch.bfloat16), mean, 1, aggregate), Data(native.device).ints(9, 30)
    options = {"pattern": Lengths(ends, ends), "aggregate": aggregate}
    _hold_to_the_definition_near_0(lambda *t, **_: Transformed.apply(*t), tensors, mean, **options)


@every_aggregate
def test_padding_and_small_gates_where_phi_is_near_0(native, aggregate):
    tensors, ints = _around(native._replace(dtype=torch.bfloat16), -7, 1, aggregate), Data(native.device).ints
    tensors[2][:, ::2] *= torch.tensor([0, 1e-20, 0.01, -1] * 2, device=native.device)
    _hold_to_the_definition_near_0(fused, tensors, -7, pattern=Lengths(ints(9, 20), ints(9, 20)), aggregate=aggregate)


@every_aggregate
def test_gradients_where_phi_is_near_one_half(native, aggregate):
    """Here a formula in `phi` would lose what one in `2 * phi - 1` keeps."""
    tensors = _around(native._replace(dtype=torch.bfloat16), 0, 0.02, aggregate)
    errors = _errors(fused, tensors, torch.randn_like(tensors[0]), pattern=None, aggregate=aggregate)
    assert errors[:6].max() <= torch.finfo(torch.bfloat16).eps


@pytest.mark.parametrize("trained", range(5), ids=["x", "w_phi", "gate_q", "gate_k", "w_v"])
def test_the_embedding_kernels_save_and_track_only_what_is_needed(device, trained, serve_by):
    def step(serves):
        serve_by("portable" if serves == device else "eager", embedding_module.KERNELS)
        leaves = [tensor.clone().requires_grad_(place == trained) for place, tensor in enumerate(tensors)]
        outputs = _scores_and_values(*leaves)
        if trained not in (1, 4):
            leaves[0].detach().zero_()
        loss = sum(each.sin().sum() for each in outputs)
        return [each.requires_grad for each in outputs], torch.autograd.grad(loss, leaves[trained])

    tensors = [torch.randn(shape, device=device) for shape in ((2, 5, 6), (6, 8), (2, 4), (2, 4), (6, 6))]
    torch.testing.assert_close(step(device), step("meta"), atol=1e-4, rtol=1e-4)


@pytest.mark.filterwarnings("error:There is a performance drop")
@pytest.mark.parametrize("trained", [0, 2], ids=["x", "gate_q"])
def test_the_embedding_kernels_take_batched_gradients(device, trained, serve_by):
    def rows(serves):
        serve_by("portable" if serves == device else "eager", embedding_module.KERNELS)
        scores, values = _scores_and_values(*tensors)
        out = (scores[..., :3] + values).flatten(-2)
        return torch.vmap(lambda grad: torch.autograd.grad(out, tensors[trained], grad, retain_graph=True))(grads)

    tensors = [torch.randn(shape, device=device) for shape in ((2, 5, 6), (6, 6), (2, 3), (2, 3), (6, 6))]
    tensors[trained].requires_grad_()
    grads = torch.randn(3, 2, 5, 6, device=device)
    torch.testing.assert_close(rows(device), rows("meta"), atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("has_kernels", [False, True])
def test_the_embedding_has_second_and_forward_derivatives(device, has_kernels, serve_by):
    def embedded(*tensors):
        query, key, value = project_heads(*tensors, "sigmoid", has_baseline=False)
        weights = (torch.einsum("bihc,bjhc->bhij", query, key) / 2).softmax(-1)
        return torch.einsum("bhij,bjhd->bihd", weights, value).flatten(-2)

    def derivatives(call):
        firsts = torch.autograd.grad(call(*tensors).square().sum(), tensors, create_graph=True)
        seconds = torch.autograd.grad(sum(each.square().sum() for each in firsts), tensors)
        return seconds, torch.func.jvp(call, tensors, tensors)

    tensors = operands(Target(None, device, torch.float32), (5,), aggregate="softmax", dim=6, cube_dim=4)
    tensors[2][:, 0] = 0.01
    tensors = tuple(tensor.requires_grad_() for tensor in tensors)
    serve_by("portable" if has_kernels else "eager", embedding_module.KERNELS)
    want = derivatives(functools.partial(definition, pattern=None, aggregate="softmax"))
    torch.testing.assert_close(derivatives(embedded), want, atol=1e-3, rtol=1e-4)


@every_aggregate
def test_the_module(native, aggregate):
    options = {"scale": 0.5, "projection": "hardtanh", "aggregate": aggregate}
    module = MorphologicalAttention(12, 2, 5, Window(4, 4), tau=0.3, device=native.device, **options)
    shapes = {"W_phi": (12, 10), "gate_q": (2, 5), "gate_k": (2, 5), "W_V": (12, 12)}
    assert {name: tuple(each.shape) for name, each in module.state_dict().items()} == (
        shapes if aggregate == "softmax" else shapes | {"log_tau": (2,)}
    )
    x, parameters = torch.randn(2, 20, 12, device=native.device), list(module.parameters())
    taus = [each.exp() for each in parameters[4:]]
    assert all(torch.allclose(tau, torch.tensor(0.3).to(tau)) for tau in taus)
    got, want = module(x, Causal()), definition(x, *parameters[:4], *taus, pattern=Window(4, 0), **options)
    torch.testing.assert_close(
        *([out, *torch.autograd.grad(out, parameters, x)] for out in (got, want)), atol=1e-4, rtol=1e-4
    )
    assert torch.equal(pickle.loads(pickle.dumps(module))(x, Causal()), got)
    assert b"foveal.nn._" not in pickle.dumps(module)


def test_the_module_starts_as_morphottentions():
    module = MorphologicalAttention(256, 4, 64, aggregate="erosion", tau=2, device="meta").to_empty(device="cpu")
    module.reset_parameters()
    for weight in module.W_phi, module.W_V:
        assert weight.std().item() == pytest.approx(1 / 16, rel=0.02)
    assert (module.gate_q == 1).all()
    assert (module.gate_k == 1).all()
    assert module.log_tau.tolist() == pytest.approx([math.log(2)] * 4)
    assert repr(module) == "MorphologicalAttention(dim=256, num_heads=4, cube_dim=64, aggregate='erosion')"


@pytest.mark.parametrize("tau", [1e-30, 1e30])
def test_the_ends_of_taus_range(tau):
    assert MorphologicalAttention(4, 2, 2, aggregate="dilation", tau=tau)(torch.randn(1, 3, 4)).isfinite().all()


GOOD = {
    "x": torch.zeros(2, 5, 6),
    "w_phi": torch.zeros(6, 8),
    "gate_q": torch.zeros(2, 4),
    "gate_k": torch.zeros(2, 4),
    "w_v": torch.zeros(6, 6),
    "aggregate": "dilation",
}


@pytest.mark.parametrize(
    ("name", "bad", "error", "message"),
    [
        ("x", torch.zeros(5, 6), ValueError, r"x must be \[batch, \*tokens, dim\].*\(5, 6\)"),
        ("x", [1.0], TypeError, "x must be a tensor"),
        ("x", torch.zeros(2, 5, 6).long(), TypeError, "x must be float"),
        ("w_phi", torch.zeros(8, 6), ValueError, r"w_phi must be .*\(6, 8\).*\(8, 6\)"),
        ("w_phi", torch.zeros(6, 8).half(), ValueError, "w_phi must have x's dtype torch.float32, got torch.float16"),
        ("w_v", torch.zeros(6, 8), ValueError, r"w_v must be \[dim, dim\]"),
        ("w_v", torch.zeros(6, 6, device="meta"), ValueError, "w_v must be on x's device cpu, got meta"),
        ("gate_q", torch.zeros(8), ValueError, r"gate_q must be \[heads, cube_dim\]"),
        ("gate_q", torch.zeros(4, 2), ValueError, r"heads that divide x's dim 6, got shape \(4, 2\)"),
        ("gate_q", torch.zeros(0, 2), ValueError, "gate_q must be"),
        ("gate_k", torch.zeros(1, 4), ValueError, r"gate_k must be .*\(2, 4\).*\(1, 4\)"),
        ("gate_k", torch.zeros(2, 4).double(), ValueError, "gate_k must have w_phi's dtype"),
        ("projection", "tanh", ValueError, "projection must be one of .*'tanh'"),
        ("projection", None, ValueError, "projection must be one of"),
        ("aggregate", "max", ValueError, "aggregate must be one of .*'max'"),
        *(("tau", bad, ValueError, "tau must be positive") for bad in (0, -1.0, math.nan, math.inf, 1e-40)),
        *(("tau", torch.tensor(bad), ValueError, "tau must be positive") for bad in (0.0, [1, -1.0], math.nan)),
        ("tau", torch.zeros(1).half(), ValueError, "tau must be positive"),
        ("tau", torch.ones(3), ValueError, r"one for each of 2 heads, got shape \(3,\)"),
        ("tau", torch.ones(2, device="meta"), ValueError, "tau must be on x's device"),
        ("tau", "1", TypeError, "tau must be a number or a tensor"),
        ("scale", math.inf, ValueError, "scale must be finite"),
        ("scale", None, TypeError, "scale must be a number"),
        ("pattern", Neighborhood(7), ValueError, "kernel_size"),
        ("pattern", "causal", TypeError, "pattern must be"),
    ],
)
def test_bad_arguments(monkeypatch, name, bad, error, message):
    monkeypatch.setattr(torch.Tensor, "__matmul__", None)  # Nothing is computed first.
    with pytest.raises(error, match=message):
        foveal.morphological_attention(**GOOD | {name: bad})


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"num_heads": 4}, ValueError, "num_heads must divide dim"),
        ({"cube_dim": 0}, ValueError, "cube_dim"),
        ({"projection": "relu"}, ValueError, "projection must be one of"),
        ({"aggregate": "mean"}, ValueError, "aggregate must be one of"),
        ({"tau": 0}, ValueError, "tau must be positive"),
        ({"tau": torch.ones(2)}, TypeError, "tau must be a number"),
        ({"pattern": 3}, TypeError, "pattern must be"),
        ({"dtype": torch.int32}, TypeError, "dtype must be"),
        ({"dim": 8}, ValueError, r"x must be \[batch, \*tokens, 8\]"),
    ],
)
def test_bad_modules(options, error, message):
    with pytest.raises(error, match=message):
        MorphologicalAttention(**{"dim": 6, "num_heads": 2, "cube_dim": 4} | options)(GOOD["x"])
