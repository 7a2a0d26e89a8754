"""What every operation promises, for each entry of `promised_operations` on each backend.

Without `--thorough`, a CPU still checks every promise, on the operations that `each_operation` names.
"""

import contextlib
import functools
import inspect
import itertools
import math
import re
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch import Tensor
from torch.autograd import forward_ad
from torch.fx.experimental import _config as shapes
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.checkpoint import checkpoint

import foveal
from foveal.sparse import BlockSparse, Layout
from tests.support.graphs import captured
from tests.support.promised_operations import (
    GPU_VARIANTS,
    NOT_ON_A_GPU,
    OPERATIONS,
    WITHOUT_AN_ENTRY,
    Draw,
    Part,
    Sizes,
)
from tests.support.score_options import skip_the_interpreter
from tests.support.unfused_reference import hold, results

USUAL = Sizes()
MORE_QUERIES = Sizes(queries=43, keys=21)
thorough = pytest.mark.thorough

EAGER_SAMPLE = (
    *("window", "neighborhood"),  # Geometries
    *("packed", "lengths", "blocks"),  # Patterns that hold tensors
    *("scored", "sdpa bias"),  # Score options
    *("merge", "scores", "apply", "morphological softmax", "attention module"),
    *("sparse by dense", "sparse softmax", "sparse gather"),
)
TRACED_SAMPLE = ("neighborhood", "blocks", "scored", "apply", "sparse by dense")
"""Tracing takes up to a second for each."""
UNFUSED_SAMPLE = ("merge", "sparse by dense")
INTERPRETED_SAMPLE = ("causal", *UNFUSED_SAMPLE)
"""Interpreted attention takes tens of times as long as `eager`, and `causal` is among the quickest."""


def _id(name):
    return name.replace(" ", "_")


def each_operation(*parts, eager=EAGER_SAMPLE, interpreted=INTERPRETED_SAMPLE):
    """Those that lack one of these parts are skipped, for the table's reason.

    The operations named run on a CPU without `--thorough` too, on `eager` and on `portable` in the interpreter.
    """
    assert {*eager, *interpreted} <= {operation.name for operation in OPERATIONS}
    named = {"eager": eager, "portable": interpreted}
    sample = pytest.mark.sample(*(f"{backend}-cpu-float32-{_id(name)}" for backend in named for name in named[backend]))

    def entry(operation):
        marks = [pytest.mark.skip(operation.lacks[part]) for part in parts if part in operation.lacks]
        marks += [thorough] * operation.is_thorough
        return pytest.param(operation, id=_id(operation.name), marks=marks)

    return lambda test: sample(pytest.mark.parametrize("operation", [*map(entry, OPERATIONS)])(test))


def _spare_the_gpu(operation, target, variant=None):
    if target.device == "cuda" and operation.name in NOT_ON_A_GPU:
        pytest.skip("would compile too many kernels")
    if target.device == "cuda" and variant and operation.name not in GPU_VARIANTS[variant]:
        pytest.skip(f"would compile further kernels for {variant}")


@pytest.fixture
def first_choice(native, operation):
    _spare_the_gpu(operation, native)
    return native


@pytest.fixture
def served(target, operation, serve_by):
    """The target, whose backend then serves every call that names none, also of functions that take no `backend`."""
    _spare_the_gpu(operation, target)
    if target.backend == "hopper" and not operation.has_hopper:
        pytest.skip("it has no hopper kernels")
    serve_by(target.backend)
    return target


@pytest.fixture(autouse=True, scope="module")
def _one_thread():
    """On tensors this small, threads only wait for each other."""
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    yield
    torch.set_num_threads(threads)


@contextlib.contextmanager
def _during(what):
    try:
        yield
    except BaseException as error:
        error.add_note(f"With {what}")
        raise


def _is_float(value):
    return isinstance(value, Tensor) and value.is_floating_point()


def _tupled(outputs):
    return outputs if isinstance(outputs, tuple) else (outputs,)


class Trial:
    """A case as functions of its float tensors, with gradients for its outputs."""

    def __init__(self, operation, target, sizes=USUAL, scale=None):
        self._draw = Draw(target, sizes, scale)
        self.case = operation.make(self._draw)
        self.inputs = dict(self.case.inputs)
        self.names = [name for name, value in self.inputs.items() if _is_float(value)]

    @property
    def floats(self):
        return [self.inputs[name] for name in self.names]

    @functools.cached_property
    def grads(self):
        return [self._draw.normal(*out.shape, dtype=out.dtype) for out in self.plain(*self.floats)]

    def given(self, floats):
        return self.inputs | dict(zip(self.names, floats, strict=True))

    def ours(self, *floats):
        return _tupled(self.case.ours(self.given(floats)))

    def plain(self, *floats):
        return _tupled(self.case.plain(self.given([tensor.contiguous() for tensor in floats])))

    def outputs(self):
        self.case.rewind()
        return self.ours(*self.floats)

    def results(self, function=None):
        self.case.rewind()
        return results(function or self.ours, self.floats, self.grads)

    def hold(self, function=None):
        self.case.rewind()
        return hold(function or self.ours, self.plain, self.floats, self.grads)

    def hold_only(self, *names):
        """With gradients for just these. A zero that is added to the outputs gives each something to differentiate."""

        def partly(function):
            def call(zero, *chosen):
                inputs = self.inputs | dict(zip(names, chosen, strict=True))
                floats = [inputs[name].double() if zero.dtype == torch.float64 else inputs[name] for name in self.names]
                return tuple(out + zero for out in function(*floats))

            return call

        leaves = [self.floats[0].new_zeros(()), *(self.inputs[name] for name in names)]
        self.case.rewind()
        return hold(partly(self.ours), partly(self.plain), leaves, self.grads)

    def change(self, view):
        """Inputs and incoming gradients alike."""
        self.grads = [view(grad) for grad in self.grads]
        self.inputs = {name: view(x) if isinstance(x, Tensor) else x for name, x in self.inputs.items()}


assert_equal = functools.partial(torch.testing.assert_close, rtol=0, atol=0)


# The table


def _public_names():
    def names(owner, prefix):
        found = [name for name in dir(owner) if name[0] != "_" and not inspect.ismodule(getattr(owner, name))]
        return {prefix + name for name in (*found, *getattr(owner, "__all__", ()))}

    owners = {"": foveal, "nn.": foveal.nn, "sparse.": foveal.sparse, "sparse.BlockSparse.": BlockSparse}
    return {name for prefix, owner in owners.items() for name in names(owner, prefix)}


def test_every_public_name_has_an_entry_or_a_reason():
    covered = {name for operation in OPERATIONS for name in operation.covers.split()}
    excused = {name for names in WITHOUT_AN_ENTRY.values() for name in names}
    assert covered ^ excused == _public_names()
    assert not covered & excused
    assert set(itertools.chain(NOT_ON_A_GPU, *GPU_VARIANTS.values())) <= {operation.name for operation in OPERATIONS}


# 1. Accuracy


@each_operation(interpreted=(*INTERPRETED_SAMPLE, "scores", "apply"))
def test_accuracy(operation, served):
    """Boxes are partial on both sides, and two groups of two heads share their keys."""
    trial = Trial(operation, served, Sizes(3, 133, 203, 4, 2) if served.device == "cuda" else Sizes(1, 37, 75, 4, 2))
    assert trial.hold()[0].any()


@thorough
@each_operation(interpreted=UNFUSED_SAMPLE)
def test_another_dtype_between_calls(operation, served):
    _spare_the_gpu(operation, served, "another dtype")
    others = [torch.float16] + [torch.bfloat16] * (served.backend == "eager")
    trial = Trial(operation, served)
    first = trial.outputs()
    for dtype in others:
        with _during(dtype):
            Trial(operation, served._replace(dtype=dtype)).hold()
    assert_equal(trial.outputs(), first)


@pytest.fixture
def matmul():
    before = torch.backends.cuda.matmul.fp32_precision
    yield torch.backends.cuda.matmul
    torch.backends.cuda.matmul.fp32_precision = before


@thorough
@each_operation(interpreted=UNFUSED_SAMPLE)
def test_float32_follows_the_tf32_switch(operation, served, deterministic, matmul):
    """Under the switch, rounding is that of TF32's ten bits. It must not touch a CPU, nor outlast its being set."""
    _spare_the_gpu(operation, served, "TF32")
    if served.backend == "hopper":
        pytest.skip("it takes no float32")
    trial = Trial(operation, served._replace(dtype=torch.float32))
    matmul.fp32_precision = "ieee"
    exact = trial.hold()
    matmul.fp32_precision = "tf32"
    for result, want in zip(trial.results(), exact, strict=True):
        rounding = 0 if served.backend == "eager" else 16 * 2**-10
        torch.testing.assert_close(result, want, rtol=0, atol=rounding * want.nan_to_num(0, 0, 0).abs().max().item())
    matmul.fp32_precision = "ieee"
    assert_equal(trial.results(), exact)


@thorough
@each_operation()
def test_autocast(operation, served, deterministic):
    dtype = torch.float16 if served.is_interpreted else torch.bfloat16
    trial = Trial(operation, served._replace(dtype=dtype))
    want = trial.results()
    trial.inputs |= {name: trial.inputs[name].float() for name in operation.autocasts.split()}
    with torch.autocast(served.device, dtype):
        got = trial.results()
    assert [each.dtype for each in got] == [each.dtype for each in (*trial.grads, *trial.floats)]
    assert_equal([each.to(like.dtype) for each, like in zip(got, want, strict=True)], want)


# 2. Nothing visible


@each_operation(Part.BLIND_ROWS)
def test_what_sees_nothing_gives_nothing_and_passes_no_gradient(operation, served, deterministic):
    trial = Trial(operation, served, MORE_QUERIES)
    trial.hold()
    nudged = [x.double() + torch.rand_like(x, dtype=torch.float64) / 64 for x in trial.floats]  # No sum is 0 by chance.
    wanted = trial.plain(*nudged)
    blind = [(want == 0) | want.isneginf() for want in wanted]
    assert blind[0].any()
    trial.grads = [grad * where for grad, where in zip(trial.grads, blind, strict=True)]
    got = trial.results()
    for out, want, where in zip(got, wanted, blind, strict=False):
        assert torch.equal(out[where].double(), want[where])
    assert not any(grad.any() for grad in got[len(wanted) :])


@each_operation(Part.UNUSED_MEMORY, interpreted=(*INTERPRETED_SAMPLE, "scored"))
def test_unused_memory_may_hold_anything(operation, served, deterministic):
    trial = Trial(operation, served)
    want = trial.results()
    assert any(where.any() for where in trial.case.unused.values())
    for name, where in trial.case.unused.items():
        tensor = trial.inputs[name]
        trial.inputs[name] = tensor.masked_fill(where[(..., *[None] * (tensor.ndim - where.ndim))], math.nan)
    assert_equal(trial.results(), want)


# 3. Extreme values


@thorough
@each_operation(Part.LOGITS)
def test_uniformly_large_logits(operation, served):
    """The padding of a partial box, whose logit is 0, must not count."""
    for level in 1e4, -1e4:
        trial = Trial(operation, served)
        trial.inputs = operation.lifted(trial.inputs, level)
        with _during(level):
            trial.hold()


@thorough
@each_operation(Part.LOGITS)
def test_outputs_for_huge_logits(operation, served):
    for level in 1e30, -1e30:
        trial = Trial(operation, served)
        trial.inputs = operation.lifted(trial.inputs, level)
        with _during(level):
            trial.hold_only()


@thorough
@each_operation(Part.BIASES, interpreted=["scored"])
def test_the_lowest_biases(operation, served):
    for lowest in torch.finfo(served.dtype).min, -math.inf:
        trial = Trial(operation, served)
        bias = trial.inputs["bias" if "bias" in trial.inputs else "attn_mask"]
        bias[..., 5, :] = bias[..., 6, :-9] = bias[..., 3] = lowest
        with _during(lowest):
            trial.hold()


@thorough
@each_operation(Part.SCALES)
def test_zero_and_negative_scales(operation, served):
    _spare_the_gpu(operation, served, "scales")
    for scale in 0.0, -0.25:
        with _during(scale):
            Trial(operation, served, scale=scale).hold()


# 4. Any view


def _within(tensor, shape, index):
    """Around it lies NaN, or for integers and bools 1."""
    return tensor.new_full(shape, math.nan if tensor.is_floating_point() else 1)[index].copy_(tensor)


def _reordered(tensor, order):
    return tensor.permute(order).contiguous().permute([order.index(axis) for axis in range(tensor.ndim)])


def _expanded(tensor, axis):
    return tensor.narrow(axis, 0, 1).expand(tensor.shape) if tensor.is_floating_point() else tensor


def _sliced(tensor):
    shape = [size + 1 for size in tensor.shape[:-1]]
    return _within(tensor, [*shape, tensor.shape[-1] + 8], (*[slice(1, None)] * len(shape), slice(8, None)))


VECTOR_VIEWS = {
    "sliced": _sliced,
    "transposed": lambda x: _reordered(x, [*reversed(range(x.ndim - 1)), x.ndim - 1]),
    "expanded": lambda x: _expanded(x, 0),
}
"""These keep the last axis in whole, aligned vectors."""
SCATTERED_VIEWS = {
    "misaligned": lambda x: _within(x.flatten(), [x.numel() + 1], slice(1, None)).view(x.shape),
    "every other": lambda x: _within(x, [2 * size for size in x.shape], (slice(1, None, 2),) * x.ndim),
    "reversed axes": lambda x: _reordered(x, [*reversed(range(x.ndim))]),
}


def _hold_views(operation, target, views):
    Trial(operation, target).results()  # Whatever is cached has seen another layout.
    for name, view in views.items():
        trial = Trial(operation, target)
        trial.change(view)
        with _during(name):
            trial.hold()


@thorough
@each_operation()
def test_views_of_whole_vectors(operation, served):
    _hold_views(operation, served, VECTOR_VIEWS)


@thorough
@each_operation()
def test_scattered_views_and_the_gradient_of_a_sum(operation, served):
    if served.backend != "hopper":  # It copies them, and then takes its usual kernels.
        _spare_the_gpu(operation, served, "scattered views")
    _hold_views(operation, served, SCATTERED_VIEWS)
    trial = Trial(operation, served)
    trial.grads = [grad.new_ones(()).expand(grad.shape) for grad in trial.grads]
    trial.hold()


@thorough
@each_operation(interpreted=UNFUSED_SAMPLE)
def test_expanded_channels_give_what_their_copy_does(operation, served):
    """Their accuracy is the next test's matter."""
    if served.backend != "hopper":
        _spare_the_gpu(operation, served, "scattered views")
    if served.dtype == torch.bfloat16 and operation.name == "attention module":
        pytest.skip("PyTorch's Linear rounds a view's product before it adds the bias, and a copy's after")
    trial = Trial(operation, served)
    trial.change(lambda x: _expanded(x, -1))
    got = trial.results()
    trial.change(Tensor.contiguous)
    for result, want in zip(got, trial.results(), strict=True):
        rounding = 2 * torch.finfo(want.dtype).eps + 64 * torch.finfo(torch.float32).eps
        largest = want.nan_to_num(0, 0, 0).abs().max().item()
        torch.testing.assert_close(result, want, rtol=0, atol=rounding * max(largest, 1))


@thorough
@each_operation(interpreted=UNFUSED_SAMPLE)
def test_accuracy_where_all_channels_are_equal(operation, served):
    if served.backend != "hopper":
        _spare_the_gpu(operation, served, "scattered views")
    _hold_views(operation, served, {"expanded channels": lambda x: _expanded(x, -1)})


# 5. Any size


@each_operation(interpreted=(*INTERPRETED_SAMPLE, "neighborhood", "lengths", "blocks"))
def test_empty_axes(operation, served, deterministic):
    for part, sizes in [
        (Part.NO_BATCH, Sizes(batch=0)),
        (Part.NO_TOKENS, Sizes(queries=0)),
        (Part.NO_TOKENS, Sizes(keys=0)),
        (Part.NO_HEADS, Sizes(heads=0, kv_heads=0)),
    ]:
        if part not in operation.lacks:
            with _during(sizes):
                Trial(operation, served, sizes).hold()


@thorough
@each_operation()
def test_one_token_and_one_more_than_a_box(operation, served, deterministic):
    _spare_the_gpu(operation, served, "one token")
    more = 65 if served.is_interpreted else 129
    for queries, keys in (1, more), (more, 1):
        with _during(f"{queries} queries"):
            Trial(operation, served, Sizes(1, queries, keys)).hold()


@thorough
@pytest.mark.xdist_group("large")
@each_operation(Part.LARGE_BATCH, eager=["neighborhood", "sdpa bias", "sparse by dense"], interpreted=())
def test_a_batch_past_65535(operation, served, deterministic):
    """Copies of a small batch, of which the last is judged."""
    skip_the_interpreter(served)
    trial, copies = Trial(operation, served, Sizes(2, 3, 5) if served.device == "cpu" else USUAL), 32_769
    if served.backend == "eager" and not operation.has_every_derivative and len(trial.names) < len(trial.inputs):
        pytest.skip("`eager` attends under a pattern that holds tensors one batch entry at a time, for minutes")

    def repeated(name, value):
        if isinstance(value, Layout):
            return Layout(repeated(name, value.mask))
        if not isinstance(value, Tensor) or name in operation.shared.split():
            return value
        return torch.cat([value.detach().repeat(copies - 1, *[1] * (value.ndim - 1)), value])

    def last(*floats):
        outputs = _tupled(trial.case.ours({name: repeated(name, x) for name, x in trial.given(floats).items()}))
        assert not any(out.isnan().any() for out in outputs)
        return tuple(out.unflatten(0, (copies, -1))[-1] for out in outputs)

    trial.hold(last)


@thorough
@pytest.mark.xdist_group("large")
@each_operation(interpreted=())
def test_offsets_past_2_to_the_31(operation, served):
    """Each tensor's outermost axis is spread over one vast buffer, which a CPU maps only where it is touched."""
    if served.is_interpreted:
        pytest.skip("the interpreter narrows strides that compiled kernels take in 64 bits")
    trial, page = Trial(operation, served, Sizes(batch=3)), 2**20
    memory = torch.empty(2**31 + 256 * page, device=served.device, dtype=served.dtype)
    starts = itertools.count(0, page // 32)

    def spread(tensor):
        if tensor.dtype != memory.dtype or tensor.ndim < 3:
            return tensor
        strides, axis = [*tensor.contiguous().stride()], int(len(tensor) == 1)
        strides[axis] = -(-(2**31) // page // (tensor.shape[axis] - 1)) * page
        return memory.as_strided(tensor.shape, strides, next(starts)).copy_(tensor)

    trial.change(spread)
    trial.hold()


# 6. Bad input


class Operators(TorchDispatchMode):
    """Collects the arguments of each of foveal's operators that is called."""

    def __init__(self):
        super().__init__()
        self.seen = {}

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        if function.namespace == "foveal":
            self.seen.setdefault(function, args)
        return function(*args, **(kwargs or {}))


_TIED = ("key", "x", "right", "outs[1]", "w_v")
"""Arguments that must have the dtype of another."""
_SIZE_RULES = {
    "query": r"must have (query's head dim|the same last size)",
    "outs[0]": r"must have outs\[0\]'s shape",
    "weights": r"a slot per key of the window",
    "x": r"heads that divide x's dim|must be \[batch, \*tokens, \d+\]|must be divisible by block_size",
    "values": r"must be \[blocks, block_size, block_size\]",
    "left": r"columns must be right's rows",
    "rows": r"into square blocks whose size is a power of 2",
}
"""The rule that an operation's first tensor breaks when its last axis is one short."""
_ENTRY_RULES = {
    "key_offsets": ("key_offsets", r"must not decrease"),
    "key_lengths": ("key_lengths", r"must be from 0 to the \d+ tokens"),
    "indices": ("indices", r"must number one of the \d+ key blocks"),
    "values index": ("index", r"out of range for a size of \d+"),
}
"""For each input with `bad_values`, the argument that holds it and the rule that they break."""


def _has_word(text, word):
    return re.search(rf"(?<![\w-]){re.escape(str(word))}(?!\w)", text) is not None


def _assert_names(error, argument, values, rule):
    """The message has the argument and one of the values as whole words. A value within the rule does not count."""
    message = str(error)
    assert _has_word(message, argument), message
    assert re.search(rule, message), message
    assert any(_has_word(re.sub(rule, "", message), value) for value in values), message


def _spoilt(inputs, operation):
    """Each argument's name, a wrong value for it, how an error should show that, and the rule that it breaks."""
    names = [name for name, x in inputs.items() if isinstance(x, Tensor) and name not in operation.unchecked.split()]
    shortened = inputs[names[0]][..., :-1]
    yield names[0], shortened, shortened.shape[-1], _SIZE_RULES[names[0]]
    for name in names:
        yield name, "text", "got str", r"must be (a \w+ or )?a tensor"
        if name in _TIED and len(inputs) > 2:
            yield name, inputs[name].double(), torch.float64, r"must have ((the )?\S+'s|the same) dtype"
        if sum(isinstance(x, Tensor | Layout) for x in inputs.values()) > 1:
            yield name, inputs[name].to("meta"), "meta", r"must (be on (the )?\S+'s?|have the same) device"


@each_operation()
def test_bad_input_is_refused_by_name(operation, first_choice):
    trial = Trial(operation, first_choice)
    for name, wrong, value, rule in _spoilt(trial.inputs, operation):
        with _during(f"{name} as {value}"):
            with pytest.raises((ValueError, TypeError)) as caught:
                trial.case.ours(trial.inputs | {name: wrong})
            _assert_names(caught.value, name.split()[0], [value], rule)


@thorough
@each_operation(Part.BAD_VALUES, interpreted=["packed", "lengths", "listed blocks", "sparse gather"])
def test_bad_values_in_tensors(operation, served, deterministic):
    trial = Trial(operation, served)
    [(name, bad)] = trial.case.bad_values.items()
    if served.device == "cuda":
        pytest.skip("a failed assertion ends the use of the device, so tests in fresh processes cover it")
    with pytest.raises((ValueError, IndexError)) as caught:
        trial.case.ours(trial.inputs | {name: bad})
    argument, rule = _ENTRY_RULES[name]
    _assert_names(caught.value, argument, bad[~torch.isin(bad, trial.inputs[name])].unique().tolist(), rule)


# 7. PyTorch's conventions


@thorough
@each_operation()
def test_any_subset_of_gradients(operation, served, deterministic):
    trial = Trial(operation, served)
    counts = (0, 1, 2) if len(trial.names) == 3 and not served.is_interpreted else (0, 1)
    for names in itertools.chain(*(itertools.combinations(trial.names, count) for count in counts)):
        with _during(names):
            trial.hold_only(*names)


@thorough
@each_operation()
def test_deterministic_mode_repeats_bitwise_and_under_checkpointing(operation, served, deterministic):
    """Many boxes add to each gradient."""
    trial = Trial(operation, served, Sizes(3, 389, 523, 4, 2) if served.device == "cuda" else USUAL)
    before = [tensor.clone() for tensor in (*trial.floats, *trial.grads)]
    first = trial.results()
    for _ in range(4 if served.device == "cuda" else 1):
        assert_equal(trial.results(functools.partial(checkpoint, trial.ours, use_reentrant=False)), first)
    assert_equal([*trial.floats, *trial.grads], before)


def _by_jvp(function, floats, grads):
    return torch.func.jvp(function, tuple(floats), tuple(x.nan_to_num(0, 0, 0).cos() for x in floats))[1]


def _by_dual_tensors(function, floats, grads):
    with forward_ad.dual_level():
        outputs = function(*(forward_ad.make_dual(x, x.nan_to_num(0, 0, 0).cos()) for x in floats))
        return [forward_ad.unpack_dual(out).tangent for out in outputs]


def _twice_backward(function, floats, grads):
    leaves = [tensor.detach().requires_grad_() for tensor in (*floats, *grads)]
    first = torch.autograd.grad(
        function(*leaves[: len(floats)]), leaves[: len(floats)], leaves[len(floats) :], True, True
    )
    return torch.autograd.grad(sum(grad.sin().sum() for grad in first), leaves, materialize_grads=True)


@thorough
@each_operation(Part.TRANSFORMS, interpreted=UNFUSED_SAMPLE)
def test_derivatives_are_right_or_raise(operation, served):
    if served.device == "cuda" and operation.has_every_derivative:
        pytest.skip("is judged in float32, which would compile further kernels")
    trial = Trial(operation, served)
    for derivative in _by_jvp, _by_dual_tensors, _twice_backward:
        with _during(derivative.__name__):
            if not operation.has_every_derivative:
                with pytest.raises(NotImplementedError, match="derivative"):
                    derivative(trial.ours, trial.floats, trial.grads)
                continue
            trial.case.rewind()
            got = derivative(trial.ours, trial.floats, trial.grads)
            want = derivative(trial.plain, *([x.double() for x in each] for each in (trial.floats, trial.grads)))
            torch.testing.assert_close(got, want, check_dtype=False, rtol=1e-4, atol=1e-4)


@thorough
@each_operation(Part.TRANSFORMS)
def test_vmap(operation, first_choice):
    trial = Trial(operation, first_choice)

    def second_of_two(*floats):
        outputs = torch.func.vmap(trial.ours, randomness="same")(*(torch.stack([x.detach() / 2, x]) for x in floats))
        return tuple(out[1].contiguous() for out in outputs)

    trial.hold(second_of_two)


@thorough
@each_operation(Part.TRACING, eager=TRACED_SAMPLE)
def test_compile(operation, first_choice):
    """A layout's tables become dynamic once they have changed, so it is the third sizes that must find a graph."""
    torch.compiler.reset()
    sizes = Sizes(3, 35, 51, 4, 2), Sizes(6, 77, 107, 4, 2), Sizes(5, 91, 131, 4, 2)
    trials = [Trial(operation, first_choice, each) for each in sizes]
    compiled = torch.compile(trials[0].case.ours, fullgraph=True, dynamic=True, backend="aot_eager")
    for trial in trials:
        is_settled = trial is trials[-1] and Part.ONE_GRAPH not in operation.lacks
        with (
            torch.compiler.set_stance("fail_on_recompile" if is_settled else "default"),
            shapes.patch(use_duck_shape=False),
        ):
            trial.hold(lambda *floats, trial=trial: compiled(trial.given(floats)))


@thorough
@each_operation(Part.TRACING)
def test_export(operation, first_choice):
    trial = Trial(operation, first_choice)

    class Module(torch.nn.Module):
        def forward(self, *floats):
            return trial.ours(*floats)

    trial.hold(torch.export.export(Module(), tuple(tensor / 2 for tensor in trial.floats)).module())


@thorough
@each_operation(Part.OPERATORS, eager=TRACED_SAMPLE)
def test_opcheck(operation, first_choice, deterministic):
    trial = Trial(operation, first_choice)
    with Operators() as operators:
        trial.ours(*trial.floats)
    assert operators.seen
    for operator, arguments in operators.seen.items():
        leaves = torch.utils._pytree.tree_map_only(_is_float, lambda x: x.detach().requires_grad_(), arguments)
        torch.library.opcheck(operator, leaves)


@thorough
@each_operation(Part.THREADS)
def test_threads(operation, first_choice, deterministic):
    trials = [Trial(operation, first_choice, sizes) for sizes in (USUAL, MORE_QUERIES) * 2]
    with ThreadPoolExecutor(len(trials)) as pool:
        got = list(pool.map(Trial.results, trials))
    assert_equal(got, [trial.results() for trial in trials])


@thorough
@pytest.mark.gpu
@each_operation(Part.TRACING, eager=(), interpreted=())
def test_a_cuda_graph_follows_its_inputs(operation, served, deterministic):
    """Capture runs on a stream of its own, and fails at a launch on another or at any wait for the device."""
    if served.device != "cuda":
        pytest.skip("needs tensors on a GPU")
    trial = Trial(operation, served)
    graph, got = captured(lambda: results(trial.ours, trial.floats, trial.grads))
    for tensor in (*trial.floats, *trial.grads):
        tensor.mul_(0.5)
    trial.case.rewind()
    graph.replay()
    assert_equal(got, trial.results())
