"""What an export refuses, and the parts of `build` that need no compiler."""

import enum
import functools
import importlib.util
import re
import threading
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import pytest
import torch

from foveal import tile
from foveal.tile import Symbol, Tensor
from foveal.tile._aot import building
from foveal.tile._aot.configs import Configs
from tests.support.tile_exports import SELECTED, TUNED, contents, fingerprint, premake

pytestmark = pytest.mark.skipif(importlib.util.find_spec("triton") is None, reason="needs Triton")
Half = functools.partial(Tensor, dtype=tile.float16)
PLAIN = (tile.float16,), {}, {}


def clear(
    out,
    other,
):
    out = other


def make(folder, other=None, block=32, **options):
    options = {"caller": "cuda", "output_dir": folder, "arch": "sm_90"} | options

    def arrangement(out, other):
        return out.tile((block,)), other.tile((1,) * other.ndim) if other.ndim else other

    return tile.make(arrangement, clear, (Half(1), other or Half(0)), **options)


@pytest.mark.parametrize(
    ("changes", "line", "message"),
    [
        ({"other": Tensor(0)}, 2, "other needs a dtype"),
        ({"other": Tensor(1)}, 2, "other needs a dtype"),
        ({"other": Tensor(1, dtype="half")}, 2, "the dtype of other must be one of"),
        ({"other": Tensor(1, dtype=torch.float8_e5m2)}, 2, "the dtype of other must be one of"),
        ({"other": Tensor(0, constexpr=True)}, 2, "other needs a value"),
        ({"other": Half(2, jagged_dim=1)}, 2, "other is jagged"),
        ({"other": Half(1, shape_options={"constexpr": True})}, 2, "size 0 of other is constexpr"),
        ({"block": Symbol("width", meta=True)}, 1, "the meta symbol width has no value"),
        ({"block": Symbol("width", constexpr=True)}, 1, "the constexpr symbol width has no value"),
        ({"num_warps": (4, 8)}, 0, "an export takes one num_warps and one num_stages"),
        ({"num_stages": range(1, 4)}, 0, "an export takes one num_warps and one num_stages"),
    ],
)
def test_what_cannot_be_exported_is_refused_at_its_line(tmp_path, changes, line, message):
    with pytest.raises(ValueError, match=re.escape(f"{__file__}:{clear.__code__.co_firstlineno + line}: {message}")):
        make(tmp_path, **changes)
    assert contents(tmp_path) == {}


@pytest.mark.parametrize(
    ("changes", "error", "message"),
    [
        *(({"kernel_name": name}, ValueError, "identifier") for name in ("../up", "a b", "", "größe")),
        ({"kernel_name": "ninetoothed"}, ValueError, "would hide"),
        ({"output_dir": None}, ValueError, "needs output_dir"),
        ({"output_dir": 3}, TypeError, "must be a path"),
        ({"output_dir": "no such folder"}, FileNotFoundError, "existing directory"),
        ({"output_dir": __file__}, NotADirectoryError, "existing directory"),
        ({"arch": "sm_12"}, ValueError, "must be one of"),
        ({"caller": "torch"}, ValueError, 'needs caller="cuda"'),
    ],
)
def test_bad_options_are_refused(tmp_path, changes, error, message):
    with pytest.raises(error, match=message):
        make(tmp_path, **changes)
    assert contents(tmp_path) == {}


def test_only_make_takes_either_caller(tmp_path):
    with pytest.raises(ValueError, match="export with make"):
        tile.jit(clear, caller="cuda")
    with pytest.raises(ValueError, match='must be "cuda"'):
        tile.aot.aot(clear, "torch", output_dir=tmp_path)
    with pytest.raises(ValueError, match='must be "cuda"'):
        tile.build(premake, SELECTED, caller="torch", output_dir=tmp_path)


@pytest.mark.interpreter
def test_without_a_gpu_or_a_compiler_the_error_says_what_to_do(tmp_path):
    for export in (
        functools.partial(make, tmp_path),
        functools.partial(tile.build, premake, SELECTED, output_dir=tmp_path),
    ):
        with pytest.raises(ValueError, match="name an architecture"):
            export(arch=None)
        with pytest.raises(ValueError, match="TRITON_INTERPRET"):
            export(arch="sm_90")
    assert contents(tmp_path) == {}


@pytest.mark.parametrize("suffix", [".c", ".h", ".so", ".csv", ".fingerprint"])
def test_a_file_of_the_users_is_left_alone(tmp_path, suffix):
    (tmp_path / f"mine{suffix}").write_bytes(b"my work")
    with pytest.raises(FileExistsError, match=f"mine{suffix}"):
        tile.build(premake, TUNED[1:], meta_parameters=["block"], kernel_name="mine", output_dir=tmp_path, arch="sm_90")
    if suffix in (".c", ".h", ".so"):
        with pytest.raises(FileExistsError, match=f"mine{suffix}"):
            make(tmp_path, kernel_name="mine")
    assert contents(tmp_path) == {f"mine{suffix}": b"my work"}


def either(is_short):
    return premake(tile.float16) if is_short else (lambda *tensors: tensors, clear, (Half(1), Half(0)))


@pytest.mark.parametrize(
    ("function", "configs", "metas", "error", "message"),
    [
        (None, [PLAIN], None, TypeError, "premake must be a function"),
        (premake, [], None, ValueError, "at least one"),
        (premake, [PLAIN, PLAIN[:2]], None, TypeError, r"configs\[1\] must be \(args, kwargs"),
        (premake, [((), {}, {})], None, TypeError, "does not suit premake.*dtype"),
        (premake, [(*PLAIN[:2], {"caller": "torch"})], None, ValueError, "a compilation key must be among"),
        (premake, [(*PLAIN[:2], {"num_warps": (4, 8)})], None, TypeError, "num_warps: .*give meta_parameters"),
        (premake, [((tile.float16, 0.5), {}, {})], None, TypeError, "is_negated: a selector must be"),
        (premake, [((tile.int8,), {}, {}), ((None,), {}, {})], None, ValueError, "cannot tell the configs"),
        (premake, [PLAIN], "block", TypeError, "a sequence of names"),
        (premake, [PLAIN], ["width"], ValueError, "among premake's .dtype, is_negated, block., got 'width'"),
        (lambda dtype: None, [PLAIN], None, TypeError, "premake must return"),
        (either, [((True,), {}, {}), ((False,), {}, {})], None, ValueError, "as many parameters"),
    ],
)
def test_bad_configs_are_refused(tmp_path, function, configs, metas, error, message):
    with pytest.raises(error, match=message):
        tile.build(function, configs, meta_parameters=metas, output_dir=tmp_path, arch="sm_90")
    assert contents(tmp_path) == {}


def test_selectors_follow_the_signature_and_then_the_compilation_keys():
    mode = enum.Enum("Mode", {"FAST": 7}).FAST

    def function(bound, dtype, flag=True, *, mode=None, nothing=None, **more):
        return premake(dtype)

    given = [((torch.bfloat16,), {"extra": -3}, {"num_stages": 2}), ((tile.int16, False), {}, {"num_warps": 4})]
    configs = Configs(functools.partial(function, "positionally", mode=mode), given * 2, None)
    assert configs.selectors == ("dtype", "flag", "mode", "nothing", "extra", "num_stages", "num_warps")
    name, choices = configs.choices(None)
    assert name == "doubled"
    assert {key: len(each) for key, each in choices.items()} == {(9, 1, 7, 0, -3, 2, 0): 1, (1, 0, 7, 0, 0, 0, 4): 1}


def test_the_fingerprint_changes_with_all_that_matters():
    import triton

    def baked(size):
        return lambda: (lambda out, other: (out[:8].tile((8,)), other), clear, (Half(shape=(size,)), Half(0)))

    def hiding(*arguments):
        return fingerprint(functools.partial(premake, *arguments), [((), {}, {})])

    first = fingerprint(premake, SELECTED)
    assert fingerprint(premake, SELECTED) == first
    found = [first, fingerprint(premake, SELECTED[:1]), fingerprint(premake, SELECTED, "sm_80")]
    found += [fingerprint(premake, SELECTED, name="other"), *(fingerprint(baked(n), [((), {}, {})]) for n in (8, 9))]
    found += [hiding("fp16", False, 64), hiding("bf16", False, 64), hiding("fp16", True, 64), hiding("fp16", False, 32)]
    other_code = mock.patch("foveal.tile._aot.fingerprint._own_code", return_value="0")
    for change in mock.patch.object(triton, "__version__", "0"), other_code:
        with change:
            found.append(fingerprint(premake, SELECTED))
    assert len(set(found)) == len(found)


def test_a_lazy_build_happens_once_at_the_first_call_that_succeeds(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    calls, barrier = [], threading.Barrier(4)
    with mock.patch.object(building, "_built", side_effect=[OSError("full"), calls.append]) as built:
        function = tile.build(premake, iter(SELECTED), output_dir=".", lazy=True)
        assert not built.called
        with pytest.raises(OSError, match="full"):
            function(0)
        with ThreadPoolExecutor(4) as pool:
            list(pool.map(lambda _: function(barrier.wait(60)), range(4)))
    assert (sorted(calls), built.call_count) == ([0, 1, 2, 3], 2)
    assert built.call_args.args[2] == tmp_path.resolve()


@pytest.mark.interpreter
def test_trials_rank_last_what_cannot_run_and_leave_the_generator_alone():
    from foveal.tile._aot import tuning

    def ranked(function, configs):
        (choices,) = Configs(function, configs, ["block"]).choices(None)[1].values()
        return [choice.settings[0] for choice in tuning.timed(choices, torch.device("cpu"))]

    state = torch.get_rng_state()
    assert ranked(premake, [((tile.float16,), {"block": n}, {}) for n in (2**21, 16, 256)]) == ["256", "16", "2097152"]
    assert torch.equal(torch.get_rng_state(), state)

    def pooling(block):
        return lambda out, x: (out.tile((block,)), x[::2].tile((block,))), clear, (Half(1), Half(1))

    with pytest.warns(UserWarning, match="nothing can be timed.*grids disagree"):
        assert ranked(pooling, [((n,), {}, {}) for n in (16, 64)]) == ["16", "64"]
