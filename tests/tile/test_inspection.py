"""`foveal.tile`'s simulation, pictures and `AutoTuner`."""

import gc
import json
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import pytest
import torch

from foveal.tile import Symbol, Tensor, _cache, block_size, make
from foveal.tile.auto_tuner import AutoTuner
from foveal.tile.debugging import simulate_arrangement
from foveal.tile.visualization import visualize, visualize_arrangement


def product(a, b, scale, out, m=2, n=3, k=2):
    out = out.tile((m, n))
    a = a.tile((m, k)).tile((1, -1)).expand((-1, out.shape[1]))
    a.dtype = a.dtype.squeeze(0)
    b = b.tile((k, n)).tile((-1, 1)).expand((out.shape[0], -1))
    b.dtype = b.dtype.squeeze(1)
    return a, b, scale, out


def operands():
    return Tensor(shape=(4, 5)), Tensor(shape=(5, 6)), Tensor(0), Tensor(shape=(4, 6))


def test_a_simulated_product():
    (a, b, scale, out), targets = simulate_arrangement(product, iter(operands()), "cpu")
    assert torch.equal(a, torch.arange(20).view(4, 5))
    assert [target.shape for target in targets] == [(4, 3, 2, 2), (4, 3, 2, 3), (), (4, 2, 3)]
    assert {each.dtype for each in (a, scale, *targets)} == {torch.int64}
    assert scale == targets[2] == 0
    assert targets[0][2, 2].tolist() == [[14, -1], [19, -1]]
    got = torch.zeros_like(out).put_(targets[3], (targets[0].clamp(min=0) @ targets[1].clamp(min=0)).sum(1))
    assert torch.equal(got, a @ b)


@pytest.mark.parametrize(
    ("size", "arrangement", "want"),
    [
        (5, lambda x, width: x.tile((width,)), [[0, 1], [2, 3], [4, -1]]),
        (3, lambda x, width: [x], [0, 1, 2]),
        (3, lambda x, width: x.tile((-1,)).squeeze(0), [[0, 1, 2]]),
        (0, lambda x, width: x.tile((width,)), []),
    ],
)
def test_simulation_flattens_the_grid(size, arrangement, want):
    _, (target,) = simulate_arrangement(arrangement, (Tensor(shape=(size,)), 2))
    assert target.tolist() == want
    assert target.is_cuda == torch.cuda.is_available()


def test_simulation_leaves_its_arguments_alone():
    def pinned(x):
        x.shape = (2,)
        return x

    x = Tensor(shape=(4,))
    assert simulate_arrangement(pinned, [x])[1][0].tolist() == [0, 1]
    assert x.shape == (4,)


@pytest.mark.parametrize("inspect", [simulate_arrangement, visualize_arrangement])
@pytest.mark.parametrize(
    ("arrangement", "tensors", "error", "message"),
    [
        (product, (*operands(), block_size()), ValueError, r"BLOCK_SIZE_\d+ is left to autotuning"),
        (product, (*operands(), Symbol("m", constexpr=True)), ValueError, "result 0 .* m is only known at launch"),
        (lambda x: x, [Tensor(1, name="x")], ValueError, r"x_size_0 is read from an argument.*Tensor\(shape="),
        (lambda x: x, [Tensor(shape=(2, None), jagged_dim=1)], ValueError, "a jagged tensor's sequence"),
        (lambda x: (x, 3), [Tensor(shape=(2,))], TypeError, "must return Tensors, but its result 1 is 3"),
        (lambda x: x, [torch.ones(2, 3)], TypeError, r"give Tensor\(shape=\(2, 3\)\) in its place"),
        (lambda x: x, Tensor(shape=(2,)), TypeError, "tensors must be an iterable"),
        (operands(), product, TypeError, "arrangement must be a function"),
    ],
)
def test_arrangements_that_cannot_be_inspected(inspect, arrangement, tensors, error, message):
    with pytest.raises(error, match=message):
        inspect(arrangement, tensors)


@pytest.fixture
def shown(monkeypatch):
    """The figures that pyplot is asked to show."""
    pyplot = pytest.importorskip("matplotlib.pyplot")
    pyplot.switch_backend("agg")
    figures = []
    monkeypatch.setattr(pyplot, "show", lambda: figures.append(pyplot.gcf()))
    yield figures
    pyplot.close("all")


def test_cells_lie_in_their_frames(shown):
    a = product(*operands())[0]
    visualize(a, color="red")
    programs, blocks, cells, crosses = shown[0].axes[0].collections
    texts, want = shown[0].axes[0].texts, a.eval()
    for frames, count in (programs, 4), (blocks, 12), (cells, 48):
        inside = [
            [int(t.get_text()) for t in texts if path.contains_point(t.get_position())] for path in frames.get_paths()
        ]
        assert inside == [row[row >= 0].tolist() for row in want.reshape(count, -1)]
    assert (cells.get_facecolors() == (1, 0, 0, 1)).all(1).tolist() == (want.ravel() >= 0).tolist()
    assert len(crosses.get_segments()) == 2 * (want < 0).sum()
    (x0, y0), (x1, y1), (x2, y2) = (text.get_position() for text in texts[:3])
    assert (x1 - x0, y1 - y0, x2 - x0, y2 - y0) == pytest.approx((1, 0, 0, 1))


@pytest.mark.parametrize(
    ("tensor", "cells", "numbers"),
    [
        (Tensor(0), 1, 1),
        (Tensor(2).tile((2, 3)).dtype, 6, 0),
        (Tensor(shape=(40, 40)).tile((8, 8)), 1600, 0),
        (Tensor(shape=(1000,)), 1000, 0),
    ],
)
def test_pictures_with_few_numbers(tensor, cells, numbers, shown):
    visualize(tensor)
    (axes,) = shown[0].axes
    assert (len(axes.collections[-2].get_paths()), len(axes.texts)) == (cells, numbers)
    assert shown[0].get_size_inches().max() <= 16.01


def test_a_saved_picture_is_not_shown(shown, tmp_path):
    from matplotlib import pyplot

    visualize(Tensor(shape=(5,)).tile((2,)), "#00ff00", tmp_path / "blocks.png")
    assert (pyplot.imread(tmp_path / "blocks.png") == (0, 1, 0, 1)).all(-1).mean() > 0.2
    assert not shown
    assert not pyplot.get_fignums()


@pytest.mark.parametrize(
    ("draw", "error", "message"),
    [
        (lambda: visualize(Tensor(1, name="x")), ValueError, r"shape \(x_size_0,\); `subs`"),
        (lambda: visualize(Tensor(shape=(2, 2, 2))), ValueError, r"at most 2 dimensions, but level 0"),
        (lambda: visualize(Tensor(shape=(10**6, 10**6))), ValueError, "from 1 to 65,536 cells"),
        (lambda: visualize(Tensor(shape=(0,))), ValueError, "make 0"),
        (lambda: visualize(Tensor(shape=(2,)), "blu"), ValueError, "color must be a Matplotlib colour"),
        (lambda: visualize(torch.ones(2)), TypeError, "must be a foveal.tile.Tensor"),
        (lambda: visualize_arrangement(lambda x: x, [Tensor(0)]), ValueError, "nothing to show"),
        (lambda: visualize_arrangement(lambda x: x, [Tensor(shape=(10**12,))]), ValueError, "result 0 has 1,000,"),
    ],
)
def test_what_cannot_be_drawn(draw, error, message, shown):
    from matplotlib import pyplot

    with pytest.raises(error, match=message):
        draw()
    assert not pyplot.get_fignums()


def test_pictures_without_matplotlib(monkeypatch):
    monkeypatch.setitem(sys.modules, "matplotlib", None)
    for draw in lambda: visualize(Tensor(0)), lambda: visualize_arrangement(product, operands()):
        with pytest.raises(ImportError, match=r"needs Matplotlib: pip install 'foveal\[plot\]'"):
            draw()


def test_matplotlib_is_imported_late():
    check = "import sys, foveal.tile.visualization; sys.exit('matplotlib' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", check], cwd=Path(_cache.__file__).parents[2]).returncode == 0


def _click(axes, x, y):
    from matplotlib.backend_bases import MouseEvent

    canvas = axes.figure.canvas
    for name in "button_press_event", "button_release_event":
        canvas.callbacks.process(name, MouseEvent(name, canvas, *axes.transData.transform((x, y)), button=1))


def _press(figure, key):
    from matplotlib.backend_bases import KeyEvent

    figure.canvas.callbacks.process("key_press_event", KeyEvent("key_press_event", figure.canvas, key))


def test_the_viewer_follows_slider_keys_and_clicks(shown):
    visualize_arrangement(product, operands())
    gc.collect()
    (figure,) = shown
    *panels, slider = figure.axes
    targets = [target for target in simulate_arrangement(product, operands(), "cpu")[1] if target.ndim]

    def check(program):
        for axes, target in zip(panels, targets, strict=True):
            assert set(np.flatnonzero(axes.images[0].get_array())) == set(target[program].ravel().tolist()) - {-1}

    check(0)
    assert panels[0].images[0].get_array()[0].tolist() == [1, 1, 2, 2, 1]
    _click(slider, 2.2, 0.5)
    check(2)
    assert panels[0].get_xlabel() == "at (1, 0): 10 valid, 2 invalid"
    for key, program in ("up", 3), ("up", 0), ("down", 3):
        _press(figure, key)
        check(program)
    for program in 0, 1, 0:
        _click(panels[0], 4, 1)
        check(program)


def test_the_viewer_shows_grids_that_disagree(shown):
    visualize_arrangement(
        lambda x, y: (x.tile((-1,)), y.tile((1, -1, -1))), [Tensor(shape=(3,)), Tensor(shape=(2, 2, 3))]
    )
    _press(shown[0], "up")
    short, long, _ = shown[0].axes
    assert short.get_xlabel() == "its grid ends at program 0"
    assert long.images[0].get_array().tolist() == [[0] * 3] * 2 + [[1] * 3] * 2


@pytest.fixture
def cache(tmp_path, monkeypatch):
    monkeypatch.setattr(_cache, "folder", lambda: tmp_path)
    return tmp_path


class Contest:
    """Functions that add 1 in place, and note that they ran."""

    def __init__(self):
        self.calls = []

    def function(self, name, seconds=0.0, error=None):
        def add(x, *others, **options):
            self.calls.append(name)
            x.add_(1)
            time.sleep(seconds)
            if error:
                raise error
            return name

        return add

    def tuner(self, keys=("slow", "fast")):
        return AutoTuner([self.function("slow", 0.01), self.function("fast")], keys)

    def is_tuned_by(self, tuner, /, *args, **kwargs):
        self.calls.clear()
        assert tuner(*args, **kwargs) == "fast"
        return self.calls != ["fast"]


@pytest.fixture
def contest(cache):
    return Contest()


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_the_fastest_runs_once(device, contest):
    x, tuner = torch.zeros(3, device=device), contest.tuner()
    assert contest.is_tuned_by(tuner, x)
    assert x.tolist() == [1, 1, 1]
    assert not contest.is_tuned_by(tuner, x)
    assert not contest.is_tuned_by(contest.tuner(), x)
    assert contest.is_tuned_by(contest.tuner(("slow", "changed")), x)
    assert x.tolist() == [4, 4, 4]


def test_each_signature_is_timed(contest):
    x, tuner = torch.zeros(2, 2), contest.tuner()
    for args in (x,), (x[0],), (x.T,), (x.double(),), (x, 1), (x, True), (x, [2]), (x, float("nan")), (x, object()):
        assert contest.is_tuned_by(tuner, *args), args
    assert contest.is_tuned_by(tuner, x, a=1, self=2)
    assert not contest.is_tuned_by(tuner, x + 1, self=2, a=1)
    assert not contest.is_tuned_by(tuner, x, float("nan"))
    assert not contest.is_tuned_by(tuner, x, object())


def test_awkward_arguments_are_restored(cache):
    def step(weight, spread, *, state):
        for tensor in state["all"]:
            tensor.add_(1)
        return (weight * weight * spread).sum()

    weight, spread = torch.ones(2, requires_grad=True), torch.ones(1).expand(2)
    ragged = torch.nested.nested_tensor([torch.zeros(1, 2), torch.zeros(3, 2)], layout=torch.jagged)
    earlier, count = (weight * weight).sum(), torch.tensor(0)
    (earlier + AutoTuner([step, step], [1, 2])(weight, spread, state={"all": [ragged, count]})).backward()
    assert weight.grad.tolist() == [4, 4]
    assert count == 1
    assert ragged.values().eq(1).all()


def test_trials_stay_out_of_an_arguments_history(cache):
    weight, total = torch.ones(2, requires_grad=True), torch.zeros(2)
    AutoTuner([torch.Tensor.add_] * 2, [1, 2])(total, weight)
    total.sum().backward()
    assert total.tolist() == weight.grad.tolist() == [1, 1]


def test_inference_and_sparse_tensors_are_taken(cache):
    with torch.inference_mode():
        x = torch.ones(2)
    assert AutoTuner([torch.mv, torch.mv], [1, 2])(torch.eye(2).to_sparse(), x).tolist() == [1, 1]


@pytest.mark.parametrize(
    "entry", ["", "[1.0,", "{}", "[1.0]", '["a", 2.0]', "[NaN, 2.0]", "[-1.0, 2.0]", "[Infinity, Infinity]"]
)
def test_a_corrupt_entry_is_rebuilt(entry, contest, cache):
    contest.tuner()(torch.zeros(1))
    (path,) = cache.iterdir()
    path.write_text(entry)
    assert contest.is_tuned_by(contest.tuner(), torch.zeros(1))
    slow, fast = json.loads(path.read_text())
    assert slow > 10 > fast


@pytest.mark.parametrize("lack", ["resources", "memory"])
def test_a_function_that_does_not_fit_is_skipped(lack, contest, cache):
    error = torch.OutOfMemoryError("no memory")
    if lack == "resources":
        error = pytest.importorskip("triton").OutOfResources(2, 1, "resources")
    large, x = contest.function("large", error=error), torch.zeros(1)
    assert AutoTuner([large, contest.function("small", 0.002)], ["large", "small"])(x) == "small"
    assert contest.calls.count("large") == 1
    assert len(list(cache.iterdir())) == (lack == "resources")
    with pytest.raises(RuntimeError, match=f"none of the functions fits cpu. 'a': .*{lack}.*; 'b': "):
        AutoTuner([large, large], ["a", "b"])(x)
    assert x == 1


def _double(x):
    x *= 2


def _doubling(width, **options):
    return make(lambda x: x.tile((width,)), _double, [Tensor(1)], **options)


def test_kernels_are_tuned_in_place(device, cache):
    x = torch.ones(64, device=device)
    AutoTuner([_doubling(16), _doubling(64)], [16, 64])(x)
    assert x.eq(2).all()


@pytest.mark.gpu
def test_a_kernel_that_does_not_fit_is_skipped(cache):
    from foveal.tile import language as ntl

    def application(a, b, scale, out):
        total = ntl.zeros(out.shape, dtype=ntl.float32)
        for k in range(a.shape[0]):
            total += ntl.dot(a[k], b[k])
        out = scale * total

    tensors = Tensor(2), Tensor(2), Tensor(0), Tensor(2), 128, 128, 128
    large, small = (make(product, application, tensors, num_stages=stages) for stages in (16, 1))
    a, out = torch.ones(2, 256, 256, device="cuda", dtype=torch.float16)
    with pytest.raises(ValueError, match="shared memory"):
        large(a, a, 1.0, out)
    AutoTuner([large, small], ["large", "small"])(a, a, 1.0, out)
    assert out.eq(256).all()


def test_other_failures_are_raised(contest, cache):
    x = torch.zeros(1)
    with pytest.raises(ZeroDivisionError):
        AutoTuner([contest.function("sound"), contest.function("broken", error=ZeroDivisionError())], [1, 2])(x)
    assert x == 0
    assert not list(cache.iterdir())


def test_one_function_is_not_timed(contest):
    assert not contest.is_tuned_by(AutoTuner([contest.function("fast")], ["only"]), torch.zeros(1))


@pytest.mark.parametrize(
    ("funcs", "keys", "error", "message"),
    [
        ([], [], ValueError, "at least one function"),
        ([abs, abs], [1], ValueError, "2 functions and 1 keys"),
        (abs, [1], TypeError, "funcs must be a sequence"),
        ([abs], "a", TypeError, "keys must be a sequence"),
        (["a"], [abs], TypeError, r"funcs\[0\] must be callable"),
    ],
)
def test_a_wrong_tuner(funcs, keys, error, message):
    with pytest.raises(error, match=message):
        AutoTuner(funcs, keys)
