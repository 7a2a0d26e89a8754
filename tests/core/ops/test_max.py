"""`return_max=True`, against the float64 reference."""

import functools
import math

import pytest
import torch

import foveal
from foveal import Causal, Lengths, Mask, Neighborhood, Packed, Window
from foveal._core.patterns import encode
from tests.support.pages import paged
from tests.support.reference import compare, dense_attention, differentiable, substituted
from tests.support.score_options import EVERYTHING, make_options
from tests.support.sequences import make_sequences
from tests.support.targets import Target, on

CPU = Target("eager", "cpu", torch.float32)
EVERY = [
    on("eager", "cpu", "float32"),
    on("eager", "cpu", "bfloat16"),
    on("portable", "cpu", "float16"),
    on("hopper", "cuda", "bfloat16"),
]


def assert_exact(got, inputs, pattern=None, **options):
    """Logits are float32 sums of exact products. A GPU's tanh is as exact as half precision."""
    wide, options = substituted(options, {name: t.double() for name, t in differentiable(inputs, options).items()})
    want = dense_attention(*wide, pattern, only_max=True, **options)
    assert (got.dtype, got.requires_grad, got.is_contiguous()) == (torch.float32, False, True)
    tolerance = 2**-10 if got.is_cuda and options.get("softcap") else 2**-18
    torch.testing.assert_close(got.double(), want, rtol=tolerance, atol=4 * tolerance)


def check(target, inputs, pattern=None, names="", backward=False, **options):
    """The output, the lse and any gradients must stay right too."""
    options, found = make_options(target, inputs, pattern, names) | options, []

    def call(*inputs, **rest):
        rest |= {"scale": options.get("scale"), "backend": target.backend}
        out, lse, largest = foveal.attention(*inputs, pattern, return_lse=True, return_max=True, **rest)
        found.append(largest)
        return out, lse

    compare(inputs, pattern, call=call, backward=backward, through_lse=True, **options)
    assert_exact(found[0], inputs, pattern, **options | {"dropout_p": 0})


@pytest.mark.parametrize("backward", [False, True])
@pytest.mark.parametrize("target", EVERY)
def test_a_maximum_that_creeps_up(target, backward):
    """Lazy rescaling would keep an early maximum, since no later one is much larger."""
    query, key, value = target.inputs((20,), (300,), heads=1, dim=64)
    query[..., 0], key[..., 0] = 8, torch.linspace(0, 4, 300, device=target.device)[:, None]
    check(target, (query, key, value), Causal("end"), backward=backward)


@pytest.mark.parametrize("names", ["softcap", "tensor alibi", "sink dropout", "extras", EVERYTHING])
@pytest.mark.parametrize("target", EVERY[:3])
def test_score_options(target, names):
    """The sink is no key, and so does not count. A padded query does not see the extra tokens."""
    inputs, sequences, _ = make_sequences(target, Lengths, [7, 0, 9], [13, 4, 0], heads=1, dim=16)
    check(target, inputs, sequences & Causal("end"), names, backward=not target.is_interpreted)


@pytest.mark.parametrize("scale", [0.0, -0.3])
@pytest.mark.parametrize("target", EVERY[:3])
def test_any_scale(target, scale):
    check(target, target.inputs((9,), heads=1, dim=16), Window(2, 1), scale=scale)


@pytest.mark.parametrize("target", EVERY)
def test_decoding_and_small_windows(target):
    check(target, target.inputs((2,), (600,), heads=2, kv_heads=1, dim=64), Causal("end"))
    check(target, target.inputs((9, 10), heads=1, dim=64), Neighborhood(3))


def test_rows_that_see_nothing_and_wide_values():
    check(CPU, CPU.inputs((12,), dim=8, value_dim=300), Mask(torch.rand(12, 12) < 0.1), backward=True)
    check(CPU, CPU.inputs((3,), (0,)))
    check(CPU, CPU.inputs((3,), (0,)), names="extras")


@pytest.mark.parametrize("target", EVERY)
def test_pages(target):
    inputs, sequences, _ = make_sequences(target, Packed, [3, 1, 2], [9, 14, 0], dim=64)
    keys, values, table, *_ = paged(*inputs[1:], sequences, 4)
    options = {"page_table": table, "return_max": True, "backend": target.backend}
    _, largest = foveal.attention(inputs[0], keys, values, sequences & Causal("end"), **options)
    assert_exact(largest, inputs, sequences & Causal("end"))


def test_a_nan_shows():
    query, key, value = CPU.inputs((4,), batch=1, heads=1)
    query[0, 1] = math.nan
    largest = foveal.attention(query, key, value, return_max=True)[1]
    assert largest.isnan().flatten().tolist() == [False, True, False, False]


@pytest.mark.parametrize("sink", [None, torch.ones(2)])
def test_compiled_and_mapped(sink):
    inputs = CPU.inputs((9,), dim=8)
    attend = functools.partial(foveal.attention, pattern=Causal(), sink=sink, return_lse=True, return_max=True)
    torch.compiler.reset()
    compiled, found = torch.compile(attend, fullgraph=True, dynamic=True, backend="aot_eager"), []

    def call(*inputs, **_):
        *results, largest = compiled(*inputs)
        found.append(largest)
        return results

    compare(inputs, Causal(), call=call, through_lse=True, sink=sink, wanted=["dq", "dk", "dv"])
    assert_exact(found[0], inputs, Causal())
    assert_exact(torch.func.vmap(attend)(*(tensor[None] for tensor in inputs))[2][0], inputs, Causal())


def test_opcheck(native):
    leaves = [tensor.requires_grad_() for tensor in native.inputs((40,), dim=64)]
    call = *leaves, [], *encode(Causal()), None, None, "", None, 0.0
    tests = ["test_schema", "test_autograd_registration", "test_faketensor"]
    torch.library.opcheck(torch.ops.foveal.attention_with_max, call, test_utils=tests)


@pytest.mark.parametrize("function", [foveal.attention, foveal.explain])
def test_it_must_be_a_bool(function):
    with pytest.raises(TypeError, match="return_max must be a bool, got 0"):
        function(*CPU.inputs((2,)), return_max=0)
