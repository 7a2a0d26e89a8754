"""NATTEN's switches, hints and errors."""

import re

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from tests.compat.test_natten import ints, natten, v14, v17, v21  # noqa: F401
from tests.support.replacing import replaced

# ruff: noqa: F811


class Operators(TorchDispatchMode):
    def __enter__(self):
        self.names = set()
        return super().__enter__()

    def __torch_dispatch__(self, function, types, arguments=(), keywords=None):
        if function.namespace == "foveal":
            self.names.add(function._opname)
        return function(*arguments, **(keywords or {}))


def test_the_fused_switch_picks_the_kernels(v17):
    module, x = v17.NeighborhoodAttention1D(8, 2, 3), torch.randn(1, 6, 8)
    for switch, is_fused in ((int, True), (lambda: v17.use_fna(False), False), (v17.force_flex_attention, True)):
        switch()
        with Operators() as seen:
            module(x)
        assert v17.is_fused_na_enabled() is v17.context.is_fna_enabled() is is_fused
        assert seen.names == ({"attention_forward"} if is_fused else {"neighborhood_scores", "neighborhood_apply"})


def test_tf32_is_pytorchs_switch(v17):
    matmul = torch.backends.cuda.matmul
    try:
        assert v17.enable_tf32() is v17.is_tf32_in_gemm_na_enabled() is matmul.allow_tf32 is True
        assert v17.disable_tf32() is matmul.allow_tf32 is False
        torch.set_float32_matmul_precision("high")
        assert v17.is_tf32_in_gemm_na_enabled()
    finally:
        v17.use_tf32_in_gemm_na(False)
    assert torch.get_float32_matmul_precision() == "highest"
    assert matmul.fp32_precision != "tf32"


def test_determinism_is_pytorchs_switch(v21):
    assert v21.is_kv_parallelism_in_fused_na_enabled()
    try:
        v21.use_deterministic_algorithms()
        assert torch.are_deterministic_algorithms_enabled()
        assert not v21.is_kv_parallelism_in_fused_na_enabled()
        with pytest.raises(RuntimeError, match="deterministic"):
            v21.use_kv_parallelism_in_fused_na()
    finally:
        v21.use_deterministic_algorithms(False)
    assert not torch.are_deterministic_algorithms_enabled()
    assert not v21.are_deterministic_algorithms_enabled()


def test_determinism_that_the_program_set_is_left_alone(v21, deterministic):
    v21.use_kv_parallelism_in_fused_na()
    for mode in (True, False):
        v21.use_deterministic_algorithms(mode)
        assert v21.are_deterministic_algorithms_enabled()
        assert not torch.is_deterministic_algorithms_warn_only_enabled()


def test_internals_that_models_import():
    with replaced("natten", "0.17") as old:
        assert old.utils.check_all_args(2, 3, None, [True, False]) == ((3, 3), (1, 1), (True, False))
        assert old.types.Dimension2DTypeOrDed == int | tuple[int, int]
    with replaced("natten", "0.21") as new:
        assert new.utils.checks.check_all_args(1, 4, 2, 1, None) == ((4,), (2,), (1,), (False,))
        assert new.utils.log.get_logger("model").name == "model"
    with replaced("natten", "0.14") as oldest:
        assert oldest.functional.disable_gemm_na() is oldest.is_gemm_na_enabled() is False


def test_probes_say_what_foveal_can_do_here(v17):
    assert v17.has_cuda() == torch.cuda.is_available()
    assert not v17.has_tf32_gemm("cpu")
    assert v17.has_tf32_gemm() <= v17.has_cuda()
    for name, dtype in (("half", torch.half), ("bfloat", torch.bfloat16), ("fp64_gemm", torch.double)):
        assert getattr(v17, f"has_{name}")(device_index=None)
        assert v17.functional.na1d(*torch.randn(3, 1, 4, 1, 8, dtype=dtype), 3).dtype == dtype


def test_hints_are_remembered(natten):
    assert natten.get_memory_usage_preference() is natten.context.MemoryUsagePreference(0)
    natten.set_memory_usage_preference("strict")
    assert (natten.is_memory_usage_default(), natten.is_memory_usage_strict()) == (False, True)
    natten.use_autotuner(backward_pass=True, thorough_mode_forward=True, steps_forward=3)
    with pytest.raises(ValueError, match="steps_backward"):
        natten.use_autotuner(forward_pass=True, steps_backward=-1)
    assert natten.is_autotuner_enabled()
    assert natten.is_autotuner_thorough_for_forward()
    assert not natten.is_autotuner_enabled_for_forward()
    natten.disable_autotuner()
    assert not natten.is_autotuner_enabled()
    assert (natten.disable_tiled_na(), natten.is_tiled_na_enabled(), natten.is_gemm_na_enabled()) == (
        False,
        False,
        True,
    )
    natten.allow_flex_compile(backprop=True)
    natten.disable_flex_compile_backprop()
    assert (natten.is_flex_compile_allowed(), natten.is_flex_compile_backprop_allowed()) == (True, False)
    natten.disable_flex_compile()
    assert not natten.is_flex_compile_allowed()


def test_listed_configs_can_be_passed_back(v21):
    inputs = torch.randn(3, 1, 6, 2, 4)
    assert sum(bool(re.fullmatch(r"get(_bwd)?_configs_for_\w+", name)) for name in vars(v21)) == 14
    [((q_tile, kv_tile), schedule)] = v21.get_configs_for_cutlass_hopper_fna(*inputs)
    out = v21.na1d(*inputs, 3, q_tile_shape=q_tile, kv_tile_shape=kv_tile, kernel_schedule=schedule)
    assert torch.equal(out, v21.na1d(*inputs, 3))


X, FIRST, FLAT = torch.zeros(1, 6, 7, 2, 4), torch.zeros(1, 2, 6, 7, 4), torch.zeros(1, 6, 2, 4)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"kernel_size": 1}, "at least 2"),
        ({"kernel_size": None}, "kernel_size must be an integer"),
        ({"kernel_size": (3, 3.0)}, "kernel_size must be an integer"),
        ({"kernel_size": (3, 3, 3)}, "each of 2 axes"),
        ({"dilation": 3}, "must fit the token axis"),
        ({"stride": 4}, "stride must not exceed"),
        ({"is_causal": (0, 0)}, "is_causal must be a bool"),
        ({"key": X.double()}, "key must have query's dtype"),
        ({"query": X[0, 0]}, "1 to 3 token axes"),
        ({"query": None}, "query must be a tensor"),
        ({"additional_keys": FLAT}, "additional_keys needs additional_values"),
        ({"q_tile_shape": (8,)}, "q_tile_shape must be"),
        ({"backward_kv_splits": (1, 0)}, "backward_kv_splits must be"),
        ({"kernel_schedule": "fast"}, "kernel_schedule must be"),
        ({"torch_compile": "yes"}, "torch_compile must be a bool"),
        ({"attention_kwargs": {"is_causal": True}}, "attention_kwargs may hold"),
        ({"attention_kwargs": {"kv_tile_size": 0}}, "kv_tile_size must be"),
    ],
)
def test_bad_neighborhoods(v21, options, message):
    good = {"query": X, "key": X, "value": X, "kernel_size": (3, 3), "is_causal": (False, False)}
    v21.na2d(**good)  # An equal window that is remembered must not excuse the wrong types.
    with pytest.raises(ValueError, match=message):
        v21.na2d(**good | options)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"seqlens_Q": ints(6)}, "seqlens_KV is None"),
        ({"seqlens_Q": ints(6).long(), "seqlens_KV": ints(6)}, "seqlens_Q must be int32"),
        ({"seqlens_Q": ints(3, 3), "seqlens_KV": ints(6)}, "equally long"),
        ({"cumulative_seqlen_Q": ints(0, 6), "cumulative_seqlen_KV": ints(0, 6)}, "max_seqlen_Q as a Python int"),
        ({"max_seqlen_Q": 6, "max_seqlen_KV": 6}, "cumulative_seqlen_Q is None"),
        ({"query": FLAT.expand(2, -1, -1, -1), "seqlens_Q": ints(6), "seqlens_KV": ints(6)}, "batch of 1"),
        ({"query": X}, "4 axes"),
        (
            {
                "cumulative_seqlen_Q": ints(0, 6),
                "cumulative_seqlen_KV": ints(0, 3, 6),
                "max_seqlen_Q": 6,
                "max_seqlen_KV": 3,
            },
            "cumulative_seqlen_KV must have the shape of cumulative_seqlen_Q",
        ),
    ],
)
def test_bad_lengths(v21, options, message):
    with pytest.raises(ValueError, match=message):
        v21.attention(**{"query": FLAT, "key": FLAT, "value": FLAT} | options)


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda n: n.na2d(X, X, X, 3, backend="cutlass-fmha"), NotImplementedError, "cutlass-fna"),
        (lambda n: n.attention(FLAT, FLAT, FLAT, backend="flex-fna"), NotImplementedError, "flex-fmha"),
        (lambda n: n.merge_attentions([FLAT], [FLAT[..., 0]]), ValueError, "at least two"),
        (lambda n: n.merge_attentions([FLAT] * 2, [FLAT[..., 0]] * 2), ValueError, "contiguous"),
        (lambda n: n.merge_attentions([FLAT] * 2, [FLAT.sum(-1)] * 3), ValueError, "outputs and lse_tensors"),
        (
            lambda n: n.merge_attentions([FLAT.clone().requires_grad_()] * 2, [FLAT.sum(-1)] * 2),
            NotImplementedError,
            "use_autograd_fix=False",
        ),
        (lambda n: n.NeighborhoodAttention2D(9, 2, 3), ValueError, "num_heads must divide embed_dim"),
        (lambda n: n.NeighborhoodAttention1D(4, 2, 3)(FLAT), ValueError, "x must be"),
        (lambda n: n.NeighborhoodAttention2D(4, 2, 3)(FLAT), ValueError, "must fit"),
        (lambda n: n.NeighborhoodAttention2D(dim=4, num_heads=2, kernel_size=3), TypeError, "natten==0.17"),
        (lambda n: n.na2d(X, X, X, 3, rpb=None), TypeError, "no argument 'rpb'"),
        (lambda n: n.na2d(X, X, X, 3, 2, False), ValueError, "natten==0.17"),
        (lambda n: n.set_memory_usage_preference("most"), ValueError, "pref must be"),
        (lambda n: n.functional.na2d_qk(FIRST, FIRST, 4), RuntimeError, "must be odd"),
        (lambda n: n.functional.na2d_qk(FIRST, FIRST, 7), RuntimeError, "must fit"),
        (lambda n: n.functional.na2d_qk(FIRST, FIRST[:, :1], 3), ValueError, "key must have query's shape"),
        (lambda n: n.functional.na1d_qk(FIRST, FIRST, 3), ValueError, "4 axes"),
        (lambda n: n.functional.na2d_qk(FIRST, FIRST, 3, rpb=torch.zeros(2, 3, 3)), ValueError, r"^rpb must be \["),
        (lambda n: n.functional.na2d_qk(FIRST, FIRST, 3, 1, None, True, X), NotImplementedError, "rpb cannot"),
        (lambda n: n.functional.na2d_qk(FIRST, FIRST, 3, 1, FLAT), ValueError, "additional_keys must have"),
        (lambda n: n.functional.na2d_av(FIRST, FIRST, 3), ValueError, "attn must have"),
        (lambda n: n.experimental.na2d(X, X, X, 4, rpb=torch.zeros(2, 7, 7)), RuntimeError, "must be odd"),
        (lambda n: n.libnatten.compute_delta(X, X, X), ValueError, "delta must be float32 of shape"),
    ],
)
def test_other_errors(natten, call, error, message):
    with pytest.raises(error, match=message):
        call(natten)
