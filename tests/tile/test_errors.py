"""Programs and calls that are refused, and how the refusal points at the user's code."""

import importlib.util
import inspect
import re
import time
from pathlib import Path

import pytest
import torch

from foveal import tile
from foveal.tile import Symbol, Tensor
from foveal.tile import language as ntl
from tests.support import tile_helpers
from tests.support.tile_cases import (
    assert_equal,
    blockwise,
    in_blocks,
    interpreted,
    numbers,
    poisoned,
    result,
    rows_of_blocks,
)

WEIGHTS, WIDTH = torch.ones(4), Symbol("width", constexpr=True)
PROGRAMS = {}


def place(function):
    """A pattern for the file and number of the line in `function` that is marked as refused."""
    lines, first = inspect.getsourcelines(function)
    (number,) = (first + at for at, line in enumerate(lines) if "# Refused." in line)
    return rf"{re.escape(Path(inspect.getfile(function)).name)}\D{{1,10}}{number}\b"


def refused(words="", culprit=None):
    """Registers an application of a row of blocks, a scalar and a block."""

    def register(application):
        PROGRAMS[application.__name__] = application, words, culprit or application
        return application

    return register


@refused("missing")
def an_unknown_name(x, scalar, out):
    out = x[0] + missing  # Refused. # noqa: F821


@refused("WEIGHTS")
def a_global_tensor(x, scalar, out):
    out = x[0] * WEIGHTS  # Refused.


@refused("no_such_function", tile_helpers.misspelt)
def a_mistake_in_another_module(x, scalar, out):
    out = tile_helpers.misspelt(x[0])


@refused("x")
def loading_a_middle_level(x, scalar, out):
    out = x + 1  # Refused.


@refused("x")
def storing_a_middle_level(x, scalar, out):
    x = out  # Refused.


@refused("ind")
def too_many_indices(x, scalar, out):
    out = x[0, 0, 0]  # Refused.


@refused()
def a_slice_of_a_middle_level(x, scalar, out):
    out = x[0:1]  # Refused.


@refused("ind")
def too_few_source_indices(x, scalar, out):
    out = x.source[0]  # Refused.


@refused("offsets|dim")
def offsets_of_no_dimension(x, scalar, out):
    out = out.offsets(1)  # Refused.


@refused("offsets|dim")
def offsets_of_a_run_time_dimension(x, scalar, out):
    out = out.offsets(scalar)  # Refused.


@refused()
def a_size_of_no_dimension(x, scalar, out):
    out = x.shape[1]  # Refused.


@refused()
def an_import(x, scalar, out):
    import math  # Refused.

    out = math.pi


def early(value, limit):
    if limit > 0:
        return value  # Refused.
    return -value


@refused("return", early)
def an_early_return_in_a_callee(x, scalar, out):
    out = early(x[0], scalar)


def assign(target, value):
    target = value


@refused("value")
def a_missing_argument(x, scalar, out):
    assign(out)  # Refused.


@refused("amount")
def an_unknown_keyword(x, scalar, out):
    assign(out, value=1, amount=2)  # Refused.


def fetched(pointer):
    value = ntl.load(pointer)
    return value > 0


@refused("`if`")
def a_raw_load_that_might_not_be_wanted(x, scalar, out):
    out = scalar > 0 and fetched(x.source.data_ptr())  # Refused.


@refused("scalar")
def storing_into_a_scalar(x, scalar, out):
    scalar = out  # Refused.


def forever(value):
    return forever(value) + forever(value)  # Refused.


@refused("recurs|itself", forever)
def recursion(x, scalar, out):
    out = forever(x[0])


def ping(value):
    return pong(value)


def pong(value):
    return ping(value)  # Refused.


@refused("recurs|itself", pong)
def mutual_recursion(x, scalar, out):
    out = ping(x[0])


@refused()
def shapes_that_triton_rejects(x, scalar, out):
    block = x[0]
    block += ntl.arange(0, 8)  # Refused.
    out = block


@refused()
def a_store_of_another_shape(x, scalar, out):
    block = ntl.arange(0, 8)
    out = block  # Refused.


def mistyped(value):
    doubled = value * 2
    return ntl.exp(doubled.to(ntl.int32))  # Refused.


@refused("", mistyped)
def types_that_triton_rejects_in_a_callee(x, scalar, out):
    for i in range(x.shape[0]):
        out = mistyped(x[i])


def assert_refused(application, words, culprit, device="cpu"):
    def arrangement(x, scalar, out):
        return rows_of_blocks(x), scalar, out.tile((4,))

    arguments = numbers(2, 8, device=device), 3, poisoned(8, device=device)
    with pytest.raises(ValueError, match=place(culprit)) as caught:
        tile.make(arrangement, application, (Tensor(2), Tensor(0), Tensor(1)))(*arguments)
    assert re.search(words, str(caught.value))


@interpreted
@pytest.mark.parametrize("name", PROGRAMS)
def test_refusals_name_the_users_line(name):
    assert_refused(*PROGRAMS[name])


@pytest.mark.gpu
@pytest.mark.parametrize(
    "name", ["shapes_that_triton_rejects", "a_store_of_another_shape", "types_that_triton_rejects_in_a_callee"]
)
def test_tritons_compiler_errors_name_the_users_line(name):
    assert_refused(*PROGRAMS[name], device="cuda")


EXPLOSIONS = {
    "calls": "f{0}(x) + f{0}(x)",
    "arguments": "f{0}(x + x)",
    "calls as arguments": "f{0}(f{0}(x))",
}


@interpreted
@pytest.mark.timeout(60)
@pytest.mark.parametrize("call", EXPLOSIONS.values(), ids=EXPLOSIONS)
def test_exponential_inlining_is_refused_quickly(call, tmp_path):
    path = tmp_path / "explosion.py"
    functions = [f"def f{depth + 1}(x):\n    return {call.format(depth)}\n" for depth in range(40)]
    path.write_text("def f0(x):\n    return x\n" + "".join(functions) + "def application(x):\n    x = f40(x)\n")
    spec = importlib.util.spec_from_file_location(path.stem, path)
    module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    start = time.process_time()
    with pytest.raises(ValueError, match=r"explosion\.py"):
        blockwise(module.application)(numbers(4))
    assert time.process_time() - start < 3


def copy(x, out):
    out = x


def test_grids_that_disagree(device):
    kernel = blockwise(copy)
    assert_equal(result(kernel, numbers(9, device=device)), numbers(9))
    for size in 8, 13, 0:
        out = poisoned(size, device=device)
        with pytest.raises(ValueError, match=r"test_errors\.py\D{1,10}\d") as caught:
            kernel(numbers(9, device=device), out)
        assert {"x", "out"} <= set(re.findall(r"\w+", str(caught.value)))
        assert_equal(out, poisoned(size))


def without_source():
    scope = {}
    exec("def application(x, out):\n    out = x", scope)
    return scope["application"]


def unannotated(x: Tensor(1).tile((4,)), out):
    out = x


def making(arrangement=in_blocks, application=copy, **options):
    return lambda: tile.make(arrangement, application, (Tensor(1), Tensor(1)), **options)(numbers(4), numbers(4))


MAKING = {
    "too few tensors": ("2", making(lambda x, out: x.tile((4,)))),
    "too many tensors": ("3", making(lambda x, out: in_blocks(x, out, out))),
    "no result": ("arrangement", making(lambda x, out: None)),
    "an inner level": ("level", making(lambda x, out: (x.tile((4,)).dtype, out.tile((4,))))),
    "a block of run-time size": ("constexpr", making(lambda *roots: in_blocks(*roots, width=-1))),
    "a symbol without a value": ("loose", making(lambda *roots: in_blocks(*roots, width=Symbol("loose")))),
    "no source": ("source", making(application=without_source())),
    "no annotation": ("out", lambda: tile.jit(unannotated)),
    "an unknown caller": ("caller", making(caller="fortran")),
    "a path as a name": ("identifier", making(kernel_name="../kernel")),
    "code as a name": ("identifier", making(kernel_name="f():\n    pass\ndef g")),
    "a keyword as a name": ("identifier", making(kernel_name="def")),
    "three warps": ("num_warps", making(num_warps=3)),
    "no choice of warps": ("num_warps", making(num_warps=())),
    "negative stages": ("num_stages", making(num_stages=-1)),
    "no candidates": ("max_num_configs", making(max_num_configs=0)),
}


@interpreted
@pytest.mark.parametrize(("words", "action"), MAKING.values(), ids=MAKING)
def test_kernels_that_cannot_be_made(words, action):
    with pytest.raises(ValueError, match=words):
        action()


@interpreted
def test_other_must_be_a_number():
    with pytest.raises((TypeError, ValueError), match="other"):
        blockwise(copy, Tensor(1, other="print(1)"), Tensor(1))(numbers(3), numbers(3))


def scale(values, factor, mode, out):
    out = values * factor + mode


CALLS = {
    "a list for a tensor": (TypeError, "values", {"values": [1.0] * 6}),
    "an array for a tensor": (TypeError, "values", {"values": numbers(6).numpy()}),
    "a number for a tensor": (TypeError, "out", {"out": 1.0}),
    "a string for a scalar": (TypeError, "factor", {"factor": "2"}),
    "a vector for a scalar": (TypeError, "factor", {"factor": numbers(6)}),
    "a list for a constexpr": (TypeError, "mode", {"mode": [1]}),
    "a float for a symbol": (TypeError, "width", {"width": 4.0}),
    "a missing symbol": (TypeError, "width", {"width": ...}),
    "a missing tensor": (TypeError, "out", {"out": ...}),
    "an unknown keyword": (TypeError, "height", {"height": 4}),
    "complex numbers": ((TypeError, ValueError), "complex", {"values": numbers(6, dtype=torch.complex64)}),
    "a sparse tensor": ((TypeError, ValueError), "values", {"values": numbers(6).to_sparse()}),
    "another rank": (ValueError, "values", {"values": numbers(6, 1)}),
    "another fixed size": (ValueError, "out", {"out": numbers(7)}),
    "another device": (ValueError, "device|meta", {"values": torch.empty(6, device="meta")}),
    "an integer past 64 bits": (ValueError, "factor", {"factor": 2**70}),
    "a negative symbol": (ValueError, "width", {"width": -4}),
    "an empty tile": (ValueError, "width|tile", {"width": 0}),
}


@interpreted
@pytest.mark.parametrize(("error", "words", "changes"), CALLS.values(), ids=CALLS)
def test_bad_calls_after_a_good_one(error, words, changes):
    kernel = blockwise(scale, Tensor(1), Tensor(0), Tensor(0, constexpr=True), Tensor(shape=(6,)), width=WIDTH)
    good = {"values": numbers(6), "factor": 2, "mode": 1, "out": poisoned(6), "width": 4}
    kernel(**good)
    assert_equal(good["out"], numbers(6) * 2 + 1)
    with pytest.raises(error, match=words):
        kernel(**{name: value for name, value in (good | changes).items() if value is not ...})


@interpreted
def test_a_pinned_size_must_be_the_arguments():
    def arrangement(x, out):
        x.shape = (8,)
        return in_blocks(x, out)

    with pytest.raises(ValueError, match=r"\b8\b"):
        tile.make(arrangement, copy, (Tensor(1), Tensor(1)))(numbers(6), poisoned(8))


@interpreted
def test_sizes_that_share_a_symbol_must_agree():
    size = Symbol("size")
    kernel = blockwise(copy, Tensor(shape=(size,)), Tensor(shape=(size,)))
    assert_equal(result(kernel, numbers(6)), numbers(6))
    with pytest.raises(ValueError, match="out"):
        kernel(numbers(6), poisoned(5))


@pytest.mark.gpu
def test_tensors_on_two_devices():
    with pytest.raises(ValueError, match=r"device|cpu"):
        blockwise(copy)(numbers(9, device="cuda"), poisoned(9))
