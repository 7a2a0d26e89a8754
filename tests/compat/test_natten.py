"""NATTEN's functions and modules as programs call them, against the dense reference."""

import functools
import importlib
import inspect
import io
import itertools

import pytest
import torch
from torch.testing import assert_close

import foveal
from foveal import Causal, Neighborhood, Packed, RelativeBias
from tests.support.reference import compare, dense_attention
from tests.support.replacing import replaced
from tests.support.unfused_reference import plain_apply, plain_scores


def generation(version):
    @pytest.fixture
    def installed():
        with replaced("natten", version) as natten:
            yield natten

    return installed


v14, v17, v21, natten = generation("0.14"), generation("0.17"), generation("0.21"), generation(None)


def ints(*numbers, device="cpu"):
    return torch.tensor(numbers, dtype=torch.int32, device=device)


def heads_first(*tensors):
    return [tensor.movedim(-2, 1) for tensor in tensors]


def module_reference(module, x, pattern):
    query, key, value = module.qkv(x).unflatten(-1, (3, module.num_heads, -1)).unbind(-3)
    bias = None if getattr(module, "rpb", None) is None else RelativeBias(module.rpb)
    return module.proj(dense_attention(query, key, value, pattern, module.scale, bias=bias)[0].flatten(-2))


def assert_same_with_gradients(got, want, leaves):
    grad = torch.randn_like(want)
    assert_close([got, *torch.autograd.grad(got, leaves, grad)], [want, *torch.autograd.grad(want, leaves, grad)])


@pytest.mark.parametrize("version", ["0.14", "0.17", None])
@pytest.mark.parametrize("tokens", [(17,), (10, 11)])
def test_positional_products(native, version, tokens):
    rank, options = len(tokens), {"device": native.device, "dtype": torch.float64, "requires_grad": True}
    packed, rpb = torch.randn(2, *tokens, 3, 2, 8, **options), torch.randn(2, *[9] * rank, **options)
    query, key, value = packed.unbind(-3)
    q, k, v = heads_first(query, key, value)
    with replaced("natten", version) as natten:
        attn = getattr(natten.functional, f"natten{rank}dqkrpb")(q * 0.3, k, rpb, 5, 2)
        out = getattr(natten.functional, f"natten{rank}dav")(attn.softmax(-1), v, 5, 2)
    assert attn.view(-1, 5**rank).shape[0] == out.view(-1, 8).shape[0]
    want = dense_attention(query, key, value, Neighborhood(5, dilation=2), 0.3, bias=RelativeBias(rpb))[0]
    assert_same_with_gradients(out.movedim(1, -2), want, [packed, rpb])


def test_other_spellings_of_the_products(v14):
    (q, k, v), rpb, f = torch.randn(3, 2, 3, 7, 8, 4), torch.randn(3, 5, 5), v14.functional
    attn = f.natten2dqkrpb(q, k, rpb, 3, 2)
    for same in (
        f.NATTEN2DQKRPBFunction.apply(q, k, rpb, 3, 2),
        f.na2d_qk_with_bias(q, k, rpb, 3, 2),
        f.natten2dqkrpb(q, k, rpb, 2),
        f.natten2dqkrpb(q, k, rpb=rpb, dilation=2),
        f.natten2dqkrpb(q, k, rpb, 3, dilation=2),
    ):
        assert torch.equal(same, attn)
    assert torch.equal(f.natten2dqk(q, k, 3, 2), f.natten2dqkrpb(q, k, None, 3, 2))
    assert torch.equal(f.NATTEN2DAVFunction.apply(attn, v, 2), f.natten2dav(attn, v, 3, 2))
    with pytest.raises(TypeError, match=r"missing .* .dilation."):
        f.natten2dav(attn, v, kernel_size=3)
    with pytest.raises(ValueError, match="without kernel_size, rpb"):
        f.natten2dqkrpb(q, k, None, 2)


def test_the_first_axis_has_its_own_window_in_3d(v14):
    (query, key, value), pattern = torch.randn(3, 1, 5, 6, 7, 2, 4), Neighborhood((5, 3, 3), dilation=(1, 2, 2))
    q, k, v = heads_first(query, key, value)
    attn = v14.functional.natten3dqk(q, k, 5, 3, 1, 2)
    assert_close(attn.movedim(1, -2), plain_scores(query, key, pattern))
    out = v14.functional.natten3dav(attn, v, 5, 3, 1, 2)
    assert_close(out.movedim(1, -2), plain_apply(attn.movedim(1, -2), value, pattern))


def test_a_module_that_relies_on_its_default_bias(native, v14):
    module = v14.NeighborhoodAttention2D(dim=16, num_heads=2, kernel_size=7, dilation=None).to(native.device).double()
    assert module.rpb.shape == (2, 13, 13)
    assert 0.015 < module.rpb.std() < 0.025
    assert (module.kernel_size, module.dilation, module.window_size, module.head_dim) == (7, 1, 7, 8)
    x = torch.randn(2, 9, 8, 16).to(module.rpb).requires_grad_()
    assert_same_with_gradients(module(x), module_reference(module, x, Neighborhood(7)), [x, *module.parameters()])
    assert v14.natten2d.NeighborhoodAttention2D is v14.NeighborhoodAttention2D


@pytest.mark.parametrize("version", ["0.17", None])
def test_probing_and_then_a_fused_call(native, version):
    inputs = native.inputs((9, 12))
    with replaced("natten", version) as natten:
        assert natten.has_fused_na()
        na2d = natten.functional.na2d
    lse = dense_attention(*(tensor.float() for tensor in inputs), Neighborhood(7), 1.0)[1].contiguous()
    got = {"out": na2d(*inputs, 7, scale=1.0), "lse": lse}
    compare(inputs, Neighborhood(7), scale=1.0, backward=False, got=got)


def test_a_named_backend_with_wider_values(native, natten):
    call = functools.partial(natten.na2d, kernel_size=(3, 5), backend="cutlass-fna", return_lse=True)
    compare(native.inputs((6, 9), dim=16, value_dim=272), Neighborhood((3, 5)), call=call)


def test_the_generic_function_by_keywords(native, v21):
    def call(query, key, value):
        out, lse = v21.functional.neighborhood_attention_generic(
            query=query.movedim(-2, 1).contiguous().movedim(1, -2),
            key=key,
            value=value,
            kernel_size=(2, 4, 3),
            stride=(1, 2, 1),
            dilation=1,
            is_causal=(True, False, False),
            attention_kwargs={"backend": "hopper-fmha", "q_tile_size": 128},
            backend="hopper-fna",
            q_tile_shape=(4, 4, 8),
            kv_tile_shape=(2, 8, 8),
            backward_kv_splits=(1, 1, 2),
            kernel_schedule=v21.types.KernelSchedule.WarpSpecializedPingpong,
            return_lse=True,
        )
        return out.view(len(out), -1, 64).view_as(out), lse

    compare(native.inputs((3, 6, 5)), Neighborhood((2, 4, 3), stride=(1, 2, 1), causal=(True, False, False)), call=call)


@pytest.mark.parametrize("fix", [True, False])
def test_variable_lengths_merged(native, v21, fix):
    """Each sequence attends causally to itself, and wholly to its own context."""
    leaves = [torch.randn(1, n, 2, 8, device=native.device, dtype=torch.float64) for n in (14, 14, 14, 6, 6)]
    q, k, v, context_k, context_v = (leaf.requires_grad_() for leaf in leaves)
    own, context = ints(5, 0, 7, device=q.device), ints(2, 1, 3, device=q.device)
    first = v21.attention(q, k, v, is_causal=True, seqlens_Q=own, seqlens_KV=own, return_lse=True)
    parameters = v21.utils.varlen.generate_varlen_parameters(q, context_k, context_v, own, context)
    assert_close(parameters, (ints(0, 5, 5, 12), ints(0, 2, 3, 6), 7, 3), check_device=False)
    second = v21.attention(q, context_k, context_v, False, None, None, None, *parameters, return_lse=True)
    assert all(not result[:, 12:].any() for result in (*first, *second))
    out, lse = v21.merge_attentions([first[0], second[0]], [first[1], second[1]], use_autograd_fix=fix)
    parts = [
        dense_attention(q[:, a], k[:, a], v[:, a], Causal(), extra_key=context_k[:, b], extra_value=context_v[:, b])
        for a, b in ((slice(0, 5), slice(0, 2)), (slice(5, 12), slice(3, 6)))
    ]
    assert_close(lse[:, :12], torch.cat([part[1] for part in parts], 1))
    assert_same_with_gradients(out, torch.cat([*(part[0] for part in parts), q[:, 12:] * 0], 1), leaves)


def test_causality_starts_at_the_top_left(native, v21):
    call = functools.partial(v21.attention, is_causal=True, scale=0, return_lse=True)
    compare(native.inputs((5,), (9,), kv_heads=1), Causal("start"), call=call)
    queries, keys = ints(2, 3, device=native.device), ints(5, 1, device=native.device)
    pattern = Packed(ints(0, 2, 5), ints(0, 5, 6)) & Causal("start")
    compare(
        native.inputs((5,), (6,), batch=1), pattern, call=functools.partial(call, seqlens_Q=queries, seqlens_KV=keys)
    )


def test_parameters_without_lengths_mean_whole_sequences(v21):
    inputs = torch.randn(3, 2, 5, 2, 4)
    parameters = v21.utils.varlen.generate_varlen_parameters(*inputs)
    assert parameters == (None, None, 0, 0)
    assert torch.equal(v21.attention(*inputs, False, None, None, None, *parameters), v21.attention(*inputs))


def test_merging_keeps_the_first_dtype(v21):
    outs, lses = [torch.randn(1, 3, 2, 4).half(), torch.randn(1, 3, 2, 4)], list(torch.randn(2, 1, 3, 2))
    want = (torch.stack(lses).softmax(0)[..., None] * torch.stack(outs)).sum(0)
    assert_close(v21.merge_attentions(outs, lses)[0], want.half())
    with torch.autocast("cpu"):
        assert_close(v21.merge_attentions([outs[0].float(), outs[1]], lses)[0], want)
    wide = torch.randn(1, 3, 2, 4, dtype=torch.float64)
    assert_close(v21.merge_attentions([wide, outs[1]], [lses[0]] * 2)[0], (wide + outs[1]) / 2, rtol=0, atol=1e-14)


def test_the_inner_merge_and_delta(v17):
    (q, k, v), extra = torch.randn(3, 2, 4, 5, 2, 8), torch.randn(2, 2, 3, 2, 8)
    (near, near_lse), (far, far_lse) = dense_attention(q, k, v, Neighborhood(3)), dense_attention(q, *extra)
    merged = v17.functional.merge_attentions(near, far.flatten(1, 2), near_lse, far_lse.flatten(1, 2).mT)
    assert_close(merged, v17.functional.na2d(q, k, v, 3, additional_keys=extra[0], additional_values=extra[1]))
    assert_close(v17.functional.na2d(q, k, v, 3, additional_keys=extra[0]), near)
    delta = torch.empty(q.shape[:-1])
    assert v17.libnatten.compute_delta(q.half(), k.half(), delta) is None
    assert_close(delta, torch.einsum("...d,...d", q.half().float(), k.half().float()))


@pytest.mark.parametrize(("version", "meaning"), [("0.17", "dilation"), ("0.21", "stride")])
def test_the_fifth_argument_follows_the_generation(version, meaning):
    inputs, x, pattern = torch.randn(3, 1, 8, 8, 1, 4), torch.randn(1, 8, 8, 4), Neighborhood(3, **{meaning: 2})
    with replaced("natten", version) as natten:
        assert_close(natten.functional.na2d(*inputs, 3, 2), dense_attention(*inputs, pattern)[0])
        assert inspect.ismodule(natten.na2d) == (version == "0.17")
        module = natten.NeighborhoodAttention2D(4, 1, 3, 2)
        assert_close(module(x), module_reference(module, x, pattern))


@pytest.mark.parametrize("rank", [1, 2, 3])
def test_without_a_generation_an_ambiguous_position_is_refused(natten, rank):
    inputs, ones = torch.randn(3, 1, *[6] * rank, 1, 4), (1,) * rank
    na, layer = getattr(natten.functional, f"na{rank}d"), getattr(natten, f"NeighborhoodAttention{rank}D")
    for call in functools.partial(na, *inputs, 3), functools.partial(layer, 4, 1, 3):
        for step in 2, [*ones[1:], 2]:
            with pytest.raises(ValueError, match=r"a stride in natten 0\.21 and a dilation before"):
                call(step)
        for rest in (1, False), (1, (True,) * rank), (1, None, True):
            with pytest.raises(ValueError, match=r"name the generation|dilation must"):
                call(*rest)
    for step in 1, None, ones:
        assert_close(na(*inputs, 3, step), dense_attention(*inputs, Neighborhood(3))[0])
        assert layer(4, 1, 3, step, 2).dilation == (2,) * rank
    for name in "stride", "dilation":
        assert_close(na(*inputs, 3, **{name: 2}), dense_attention(*inputs, Neighborhood(3, **{name: 2}))[0])
    only_newer, only_older = natten.functional.neighborhood_attention_generic, vars(natten.experimental)[f"na{rank}d"]
    assert_close(only_newer(*inputs, 3, 2), na(*inputs, 3, stride=2))
    assert_close(only_older(*inputs, 3, 2), na(*inputs, 3, dilation=2))


def test_a_generation_may_be_named_after_an_install_without_one():
    foveal.compat.install("natten")
    with replaced("natten", "0.21") as natten:
        assert natten.NeighborhoodAttention1D(4, 1, 3, 2).stride == (2,)


@pytest.mark.parametrize(("version", "rank"), [("0.17", 1), (None, 2), ("0.17.4", 3), ("0.17.3", 2)])
@pytest.mark.parametrize("scale", [0.3, 0.0])
def test_the_fused_autograd_functions(version, rank, scale):
    leaves = [torch.randn(3, 1, *[6] * rank, 2, 4, requires_grad=True), torch.randn(2, *[5] * rank, requires_grad=True)]
    tiles = ((4,) * rank,) * 2
    given = *leaves[0], leaves[1], 3, 2, False, scale
    with replaced("natten", version) as natten:
        apply = getattr(natten.functional, f"FusedNeighborhoodAttention{rank}D").apply
    got = apply(*given, tiles, (*tiles, (1,) * rank, False))
    want = dense_attention(*leaves[0], Neighborhood(3, dilation=2), scale, bias=RelativeBias(leaves[1]))
    assert_close(got, want[0] if version == "0.17.3" else want)
    assert_same_with_gradients(got if version == "0.17.3" else got[0], want[0], leaves)
    for configs in (tiles[0], (*tiles, tiles[0], False)), (tiles, tiles):
        with pytest.raises(ValueError, match="tiling config must be"):
            apply(*given, *configs)


def test_the_unfused_autograd_functions(v17):
    (q, k, v), extra, rpb, f = torch.randn(3, 1, 2, 7, 4), torch.randn(1, 2, 2, 4), torch.randn(2, 5), v17.functional
    attn = f.NeighborhoodAttention1DQKAutogradFunction.apply(q, k, rpb, extra, 3, 2, False)
    assert torch.equal(attn, f.na1d_qk(q, k, 3, dilation=2, additional_keys=extra, rpb=rpb))
    out = f.NeighborhoodAttention1DAVAutogradFunction.apply(attn, v, extra, 3, 2, True)
    assert torch.equal(out, f.na1d_av(attn, v, 3, dilation=2, additional_values=extra, is_causal=True))


def test_merging_refuses_a_branch_that_may_drop_the_gradient_of_its_lse(v21):
    class Foreign(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            return x * 2, x.sum(-1).mT

    x = torch.randn(1, 3, 2, 4, requires_grad=True)
    (out, lse), (theirs, their_lse) = v21.attention(x, x, x, return_lse=True), Foreign.apply(x)
    branches = [out, theirs], [lse, their_lse.mT.contiguous()]
    with pytest.raises(NotImplementedError, match=r"whether .*Foreign drops"):
        v21.merge_attentions(*branches)
    assert_close(v21.merge_attentions(*branches, use_autograd_fix=False), foveal.merge(*branches))


@pytest.mark.parametrize(
    ("version", "absent"),
    [
        ("0.14", ["na2d", "functional.na2d", "has_fused_na", "NeighborhoodAttention3D", "functional.merge_attentions"]),
        ("0.17", ["attention", "functional.neighborhood_attention_generic", "HAS_LIBNATTEN", "modules"]),
        ("0.21", ["functional.na2d_qk", "functional.natten2dav", "use_fused_na", "has_cuda", "flops"]),
        (None, ["natten2d"]),
    ],
)
def test_programs_can_tell_generations_by_their_names(version, absent):
    with replaced("natten", version):
        for path in absent:
            module, _, name = f"natten.{path}".rpartition(".")
            assert not hasattr(importlib.import_module(module), name), path


@pytest.mark.filterwarnings("ignore:.*nested tensors")
@pytest.mark.parametrize("rpb_is", ["absent", "shared", "nested"])
def test_nested_tensors(v17, rpb_is):
    f, nested = v17.functional, torch.nested.nested_tensor
    parts = [torch.randn(1, 2, 5, 7, 4), torch.randn(3, 2, 6, 3, 4)]
    tables = {"absent": [None] * 2, "shared": [torch.randn(2, 5, 5)] * 2, "nested": list(torch.randn(2, 2, 5, 5))}[
        rpb_is
    ]
    extras = [torch.randn(1, 2, 2, 4), torch.randn(3, 2, 1, 4)] if rpb_is == "shared" else [None] * 2
    x, extra = nested(parts), nested(extras) if rpb_is == "shared" else None
    attn = f.na2d_qk(x, x, 3, additional_keys=extra, rpb=nested(tables) if rpb_is == "nested" else tables[0])
    out = f.na2d_av(attn, x, 3, additional_values=extra)
    for n, part in enumerate(parts):
        want = f.na2d_qk(part, part, 3, additional_keys=extras[n], rpb=tables[n])
        assert_close([attn[n], out[n]], [want, f.na2d_av(want, part, 3, additional_values=extras[n])])
    for key, message in ((parts[0], "key must be nested"), (nested(parts[:1]), "equally many")):
        with pytest.raises(ValueError, match=message):
            f.na2d_qk(x, key, 3)
    with pytest.raises(ValueError, match="key requires"):
        f.na2d_qk(x, nested(parts, requires_grad=True), 3)
    with pytest.raises(NotImplementedError, match="nested"):
        f.na2d(x, x, x, 3)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_half_precision_and_autocast_on_the_cpu(v17, dtype):
    (q, k, v), extra = torch.randn(3, 1, 2, 9, 4), torch.randn(1, 2, 2, 4)

    def unfused(q, k, v, extra):
        attn = v17.functional.na1d_qk(q, k, 3, additional_keys=extra).float().softmax(-1)
        return v17.functional.na1d_av(attn, v, 3, additional_values=extra)

    out = unfused(*(tensor.to(dtype) for tensor in (q, k, v, extra)))
    with torch.autocast("cpu", dtype):
        assert torch.equal(unfused(q.to(dtype), k, v, extra), out)
    assert_close(out, unfused(q, k, v, extra).to(dtype), atol=4 * torch.finfo(dtype).eps, rtol=0)


def test_forward_mode_through_a_module(v17):
    module, (x, tangent) = v17.NeighborhoodAttention1D(8, 2, 3), torch.randn(2, 1, 6, 8)
    want = torch.func.jvp(lambda x: module_reference(module, x, Neighborhood(3)), (x,), (tangent,))
    assert_close(torch.func.jvp(module, (x,), (tangent,)), want)


def test_hooks_on_attn_drop_see_the_weights(v17):
    module, x, seen = v17.NeighborhoodAttention2D(8, 2, 3, rel_pos_bias=True), torch.randn(1, 4, 5, 8), []
    fused = module(x)
    module.attn_drop.register_forward_hook(lambda _module, _inputs, weights: seen.append(weights))
    assert_close(module(x), fused)
    assert_close(seen[0].sum(-1), torch.ones(1, 2, 4, 5))


@pytest.mark.parametrize("fused", [True, False])
def test_attn_drop_acts_in_training_only(v17, fused):
    v17.use_fused_na(fused)
    module, x = v17.NeighborhoodAttention1D(8, 2, 3, attn_drop=1.0), torch.randn(1, 6, 8)
    assert_close(module(x), module.proj.bias.expand_as(x))
    assert_close(module.eval()(x), module_reference(module, x, Neighborhood(3)))


def test_modules_follow_their_attributes(v21):
    module, x = v21.NeighborhoodAttention2D(8, 2, 3, qk_scale=0.7), torch.randn(1, 8, 9, 8)
    module.kernel_size, module.dilation = (4, 2), (2, 3)
    assert_close(module(x), module_reference(module, x, Neighborhood((4, 2), dilation=(2, 3))))
    assert module.scale == 0.7


@pytest.mark.parametrize("version", ["0.14", "0.17", "0.21"])
def test_whole_modules_pickle_under_nattens_names(version):
    file, x = io.BytesIO(), torch.randn(1, 6, 8)
    with replaced("natten", version) as natten:
        module = natten.NeighborhoodAttention1D(8, 2, 3)
        torch.save(module, file)
    assert b"foveal" not in file.getvalue()
    with replaced("natten", version):
        assert torch.equal(torch.load(io.BytesIO(file.getvalue()), weights_only=False)(x), module(x))


def test_compiled_without_a_break():
    x, lengths = torch.randn(1, 6, 5, 8, requires_grad=True), ints(20, 9)
    with replaced("natten", "0.14") as old:
        padded, f = old.NeighborhoodAttention2D(8, 2, 7), old.functional
    with replaced("natten", "0.21") as new:
        strided = new.NeighborhoodAttention2D(8, 2, 4, 2)

    def program(x):
        heads = strided(padded(x)).view(1, 6, 5, 2, 4)
        first, flat = heads.movedim(3, 1), new.na2d(heads, heads, heads, [2, 3], backend="flex-fna").flatten(1, 2)
        out, lse = new.attention(flat, flat, flat, True, None, lengths, lengths, return_lse=True)
        merged = new.merge_attentions([out, flat], [lse, lse * 2])[0]
        return merged.flatten() + f.natten2dav(f.natten2dqk(first, first, 3, 1), first, 1).flatten()

    assert_same_with_gradients(torch.compile(program, fullgraph=True, backend="aot_eager")(x), program(x), [x])


needs_torchscript = pytest.mark.skipif(not hasattr(torch.jit, "trace"), reason="PyTorch 2.16 has no TorchScript")


def test_counting_flops_without_torchscript_says_so(v17, monkeypatch):
    monkeypatch.delattr(torch.jit, "trace", raising=False)
    with pytest.raises(ImportError, match="TorchScript"):
        v17.flops.get_flops(torch.nn.Identity(), torch.ones(1))


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(("fused", "bias"), list(itertools.product([True, False], repeat=2)))
@needs_torchscript
def test_flops(v17, fused, bias):
    pytest.importorskip("fvcore")
    v17.use_fused_na(fused)
    module, tokens = v17.NeighborhoodAttention2D(16, 2, (3, 5), rel_pos_bias=bias), 2 * 6 * 7
    assert v17.flops.get_flops(module, torch.randn(2, 6, 7, 16), True) == tokens * (4 * 16 * 16 + 2 * 15 * 16)


@pytest.mark.filterwarnings("ignore")
@needs_torchscript
def test_flops_with_arguments_that_follow_from_shapes(natten):
    pytest.importorskip("fvcore")

    class Model(torch.nn.Module):
        def forward(self, x):
            extra, first = x[:, :2], x.transpose(1, 2)
            out = natten.na1d(x, x, x, x.shape[1] // 3, 1, 1, False, x.shape[-1] ** -0.5, extra, extra)
            return out, natten.functional.natten1dqkrpb(first, first, x.new_ones(2, 9), 1)

    assert natten.flops.get_flops(Model(), torch.randn(1, 9, 2, 4)) == 9 * 2 * ((3 + 2) * 8 + 5 * 4)


@pytest.mark.filterwarnings("ignore")
@needs_torchscript
def test_flops_of_a_padded_input(v14):
    pytest.importorskip("fvcore")
    flops = v14.flops.get_flops(v14.NeighborhoodAttention1D(8, 2, 5), torch.randn(1, 3, 8), True)
    assert flops == 5 * (3 * 8 * 8 + 2 * 5 * 8) + 3 * 8 * 8
