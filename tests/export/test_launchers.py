"""Launchers in general: their arithmetic, and their use of the driver."""

import contextlib
import ctypes
import dataclasses
import itertools
import math
import operator
import re
import struct
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from types import SimpleNamespace

import pytest

import foveal
from foveal import _export as export
from foveal._export import Ignored, Launch, Launcher, Scalar, ScalarValue, Tensor, Variant
from foveal._export.calling import CTensor
from foveal._runtime import expressions as ex
from foveal._runtime.parameters import POINTER, TensorMap
from foveal._runtime.parameters import Parameter as Slot
from tests.support.c_program import run
from tests.support.fake_launchers import STATEFUL, VECTOR, built, fake, stateful, values, vector
from tests.support.mock_cuda import cuda_include, driver_fixture, launch, needs_cpp, pytestmark  # noqa: F401

LARGEST = 2**63 - 1


@needs_cpp
def test_declarations_agree_with_cuda_h(tmp_path):
    text = (Path(export.__file__).parent / "driver.h").read_text()
    constants = re.findall(r"FOVEAL_(\w+) = \d+", text)
    assert len(constants) > 10
    program = f"""
        #include <cuda.h>
        #include <string.h>
        #include <type_traits>
        {export.SHARED_HEADER}
        #include "arithmetic.h"
        #include "driver.h"
        template <class A, class B> constexpr bool alike() {{
            using C = std::remove_pointer_t<A>; using D = std::remove_pointer_t<B>;
            if constexpr (std::is_pointer_v<A> != std::is_pointer_v<B>) return false;
            else if constexpr (!std::is_pointer_v<A>) return sizeof(A) == sizeof(B);
            else if constexpr (std::is_void_v<C>) return std::is_void_v<D> || std::is_class_v<D>;
            else return alike<std::remove_cv_t<C>, std::remove_cv_t<D>>();
        }}
        template <class... A, class... B> constexpr bool same(int (*)(A...), CUresult (*)(B...)) {{
            return (alike<A, B>() && ...);
        }}
        #define TEXT(name) #name
        #define CHECK(name, parameters) static_assert(same((int(*) parameters)nullptr, decltype(&name)(nullptr))); \\
            static_assert(sizeof #name == sizeof TEXT(name), "cuda.h has a newer version of " #name);
        FOVEAL_DRIVER_FUNCTIONS(CHECK)
    """
    for name in constants:
        program += f"static_assert(+FOVEAL_{name} == +{'CUDA' if name.startswith('ERROR') else 'CU'}_{name});\n"
    (tmp_path / "check.cpp").write_text(program)
    run(
        "c++",
        "-std=c++17",
        "-fsyntax-only",
        "-I",
        cuda_include(),
        "-I",
        Path(export.__file__).parent,
        tmp_path / "check.cpp",
    )


OPERATIONS = [
    *(getattr(operator, name) for name in ("add", "sub", "mul", "floordiv", "mod", "lt", "le", "gt", "ge")),
    *(ex.equal, ex.minimum, ex.maximum, ex.gcd, ex.ceil_div),
    lambda a, b: 7 - a,
    lambda a, b: ex.where(b, 5, a * 2),
    lambda a, b: ex.all_of(a, b < 3),
    ex.bitwise_and,
]
PLAIN = [*OPERATIONS[:9], operator.eq, min, max, math.gcd, lambda a, b: -(-a // b), OPERATIONS[14]]
PLAIN += [lambda a, b: 5 if b else a * 2, lambda a, b: bool(a and b < 3), operator.and_]


def test_arithmetic_is_pythons_or_an_error(driver):
    launches = (Launch(fake("i64"), 1, (each(ex.stride(0, 0), ex.stride(0, 1)),)) for each in OPERATIONS)
    variants = tuple(Variant((Tensor("i8", 2),), (each,), selection=(n,)) for n, each in enumerate(launches))
    function = built(Launcher("sums", ("x",), variants, ("operation",)))
    numbers, wanted = [0, 1, -1, 7, -7, 12, 2**32, -(2**31), LARGEST, -LARGEST], []
    for (selector, plain), a, b in itertools.product(enumerate(PLAIN), numbers, numbers):
        result = math.inf
        with contextlib.suppress(ZeroDivisionError):
            result = plain(a, b)
        assert launch(function, CTensor.of(16, [0, 0], [a, b]), selector) == (abs(result) > LARGEST), (selector, a, b)
        wanted += [[result]] * (abs(result) <= LARGEST)
    assert [values(event) for event in driver.take("launch")] == wanted
    assert launch(function, CTensor.of(16, [0, 0], [0, 0]), len(PLAIN)) == 1


def test_the_first_variant_that_holds_serves(driver):
    size, stride = ex.size(0, 0), ex.stride(0, 0)
    narrow = Launch(fake(Slot(POINTER, 16), "i32"), ex.ceil_div(size, 4), (ex.pointer(0), size))
    wide = Launch(fake("i64"), size // 2**10, (size,)), Launch(fake("u8"), 1, (stride,))
    variants = Variant(VECTOR, (narrow,), (size * size < 2**63 - 1,), (stride > 0,)), Variant(VECTOR, wide)
    function = built(Launcher("choice", ("x",), variants))
    assert launch(function, vector(9)) == launch(function, vector(2**40, 255)) == launch(function, vector(0)) == 0
    started = [(event["programs"], values(event)) for event in driver.take("launch")]
    assert started == [(3, [1024, 9]), (2**30, [2**40]), (1, [-1])]
    # A check, a promised alignment, an int32, the grid, and the second launch's argument.
    for bad in (vector(9, 0), vector(9, 1, 1028), vector(2**31), vector(2**41), vector(2**40, 256)):
        assert launch(function, bad) == 1
    assert driver.take("launch") == []


def test_small_descriptors_get_the_drivers_correction(driver):
    described = export.Descriptor(ex.pointer(0), (ex.size(0, 0), 64), (64, 1))
    function = built(
        Launcher("maps", ("x",), (Variant(VECTOR, (Launch(fake(TensorMap(6, 2, 3, (8, 64))), 1, (described,)),)),))
    )
    assert launch(function, vector(1023)) == launch(function, vector(1025)) == 0
    assert [event["parameters"][0][8:16] for event in driver.take("launch")] == [
        struct.pack("q", ~(1 << 21)),
        struct.pack("q", -1),
    ]
    driver.fail("cuTensorMapEncodeTiled", 801)
    assert [launch(function, each) for each in (vector(), vector(0), vector(2**31), vector(8, 1, 1028))] == [
        801,
        1,
        1,
        1,
    ]


def test_each_context_loads_once(driver):
    contexts = driver.new_context(0), driver.new_context(1)
    for context in contexts * 2:
        driver.library.cuCtxSetCurrent(context)
        assert launch(stateful(), vector()) == 0
    driver.library.mock_renew(contexts[1])
    assert launch(stateful(), vector()) == 0
    events = driver.take("load", "launch")
    assert [event.get("programs") for event in events] == [None, 132, None, 20, 132, 20, None, 20]
    tables = [values(event)[0] for event in events if event["call"] == "launch"]
    assert len(set(tables)) == 3
    assert {ctypes.string_at(table, 5) for table in tables} == {b"abc\0\0"}


def test_threads_share_what_is_loaded_and_streams_do_not_share_counters(driver):
    function, streams = stateful(), [driver.new_stream() for _ in range(300)]

    def work(stream):
        return launch(function, vector(), stream=stream), driver.current_context()

    with ThreadPoolExecutor(8) as pool:
        assert set(pool.map(work, streams * 2)) == {(0, None)}
        assert pool.submit(work, None).result() == (201, None)
    events = driver.take("load", "launch")
    counters = {(event["stream"], values(event)[1]) for event in events[1:]}
    assert len(events) == 601
    assert len(counters) == len({counter for _, counter in counters}) == 300
    assert {ctypes.string_at(counter, 4) for _, counter in counters} == {bytes(4)}


def test_first_use_under_capture_and_a_counter_for_each_captured_call(driver):
    stream = driver.new_stream()
    driver.library.mock_capture(stream, 1)
    results = {launch(stateful(), vector(), stream=stream) for _ in range(2100)}  # More than one pool of counters.
    driver.library.mock_capture(stream, 0)
    assert results == {launch(stateful(), vector(), stream=stream)} == {0}
    assert driver.library.mock_capture_mode() == 0
    counters = {values(event)[1] for event in driver.take("launch")}
    assert len(counters) == 2101
    assert {ctypes.string_at(counter, 4) for counter in counters} == {bytes(4)}


FALLIBLE = "cuCtxGetCurrent cuCtxGetId cuCtxGetDevice cuDeviceGetAttribute cuStreamCreate cuMemAlloc_v2"
FALLIBLE += " cuMemcpyHtoDAsync_v2 cuMemsetD8Async cuStreamSynchronize cuStreamIsCapturing cuStreamGetId"
FALLIBLE += " cuModuleLoadData cuModuleGetFunction cuFuncSetAttribute cuLaunchKernel"


@pytest.mark.parametrize("function", FALLIBLE.split())
def test_a_failure_of_the_driver_is_returned_and_leaves_nothing_behind(driver, function):
    driver.fail(function, 209)
    assert launch(stateful(), vector()) == 209
    assert driver.library.mock_capture_mode() == 0
    assert launch(stateful(), vector()) == 0
    count = [event["call"] for event in driver.take()].count
    assert count("create stream") == count("destroy stream")
    assert (count("allocate") - count("free"), count("load") - count("unload"), count("launch")) == (2, 1, 1)


def test_a_gpu_or_driver_that_will_not_do(driver, tmp_path):
    driver.new_context(2)
    assert launch(stateful(), vector()) == 701
    driver.new_context(3)
    variants = (Variant((), (Launch(fake(capability=n), 1, ()),), selection=(n,)) for n in (75, 80, 86, 89, 90))
    function = built(Launcher("each", (), tuple(variants), ("capability",)))
    assert [launch(function, n) for n in (75, 80, 86, 89, 90)] == [209, 0, 0, 209, 209]
    assert launch(built(STATEFUL, driver=tmp_path / "missing.so"), vector()) == 303
    assert launch(built(STATEFUL, driver="libm.so.6"), vector()) == 302


@pytest.mark.parametrize("name", ["", "1a", "a b", "a\n", "é", "../a", "a*/"])
def test_names_must_be_identifiers(name):
    for fields in ({"name": name}, {"parameters": (name,)}):
        with pytest.raises(ValueError, match="identifier"):
            dataclasses.replace(STATEFUL, **fields)


@pytest.mark.parametrize(
    ("variant", "message"),
    [
        (Variant(VECTOR, (), (ex.multiprocessors() > 3,)), "cannot depend on the device"),
        (Variant(VECTOR, (), (ex.size(0, 1),)), "no axis 1"),
        (Variant((Ignored(),), (), (ex.pointer(0),)), "not a tensor"),
        (Variant((Scalar("i64"),), (Launch(fake("i32"), 1, (ScalarValue(0),)),)), "cannot be passed"),
        (Variant(VECTOR, (Launch(fake("i32"), 1, (0.5,)),)), "cannot take a float"),
        (Variant((), ()), "a variant has 0"),
    ],
)
def test_a_launcher_that_makes_no_sense_is_refused(variant, message):
    with pytest.raises((ValueError, TypeError), match=message):
        export.source_of(Launcher("wrong", ("x",), (variant,)))


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"global_scratch_size": 128}, "scratch memory"),
        ({"launch_cooperative_grid": True}, "cooperative"),
        ({"num_ctas": 2}, "clusters"),
        ({"shared": 228 << 10}, "shared memory"),
        ({"target": SimpleNamespace(backend="cuda", arch=80)}, "compiled for 80"),
        ({}, "lays out"),
    ],
)
def test_kernels_that_a_launcher_cannot_start_are_refused(fields, message):
    usual = {"target": SimpleNamespace(backend="cuda", arch=90), "num_ctas": 1, "shared": 0}
    source, ptx = SimpleNamespace(signature={"n": "i32"}, attrs={}), ".entry k(.param .u32 k_0, .param .u64 k_1)"
    compiled = SimpleNamespace(name="k", metadata=SimpleNamespace(**usual | fields), src=source, asm={"ptx": ptx})
    with pytest.raises(foveal.UnsupportedError, match=message):
        export.embed(compiled, export.architecture_of("sm_90"))
