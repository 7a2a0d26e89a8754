"""Autotuning, seen through kernels that report their block size and count their launches."""

import concurrent.futures
import functools

import pytest
import torch

from foveal import tile
from foveal.tile import Symbol, Tensor
from foveal.tile import language as ntl
from tests.support.tile_cases import assert_equal, blockwise, in_blocks, interpreted, numbers, poisoned, result
from tests.support.tile_processes import in_processes


def report_width(x, out):
    out = x.shape[0]


def chosen(width, device, **options):
    (value,) = result(blockwise(report_width, width=width, **options), numbers(5, device=device)).unique().tolist()
    return value


@interpreted
def test_a_meta_symbol_stays_within_its_bounds():
    assert chosen(tile.block_size(), "cpu") in (32, 64, 128, 256, 512, 1024)
    assert chosen(tile.block_size(5, 15), "cpu") == 8
    assert chosen(tile.block_size(16, 16), "cpu") == 16
    assert chosen(Symbol("width", meta=True, lower_bound=5, upper_bound=7, power_of_two=False), "cpu") in (5, 6, 7)


def test_max_num_configs_keeps_the_first_of_one(device):
    assert chosen(tile.block_size(), device, max_num_configs=1) == 32


def test_blocks_that_are_too_large_are_no_candidates(device):
    assert chosen(tile.block_size(2**15, 2**18), device) == 2**15


@interpreted
def test_no_candidate_survives():
    with pytest.raises(ValueError, match=r"upper_bound|too large|elements"):
        chosen(tile.block_size(2**16, 2**18), "cpu")


@interpreted
def test_constexpr_symbols_count_at_their_upper_bounds():
    def kernel(**bounds):
        return blockwise(report_width, width=tile.block_size(32, 64) * Symbol("n", constexpr=True, **bounds))

    assert_equal(result(kernel(upper_bound=1024), numbers(2), n=2), [64, 64])
    with pytest.raises(ValueError, match=r"upper_bound|too large|elements"):
        result(kernel(), numbers(2), n=2)


@interpreted
def test_bounds_without_a_power_of_two():
    with pytest.raises(ValueError, match=r"power of two|bound|between"):
        chosen(tile.block_size(5, 7), "cpu")


def increment(x, total, address):
    """The launches are counted behind an address, where restoring the arguments cannot undo it."""
    ntl.atomic_add(total.source.data_ptr(), ntl.sum(x))
    x += 1
    if ntl.program_id(0) == 0:
        ntl.atomic_add(address.source[0].to(ntl.pointer_type(ntl.int32)), 1)


class Counted:
    def __init__(self, device, **options):
        def arrangement(x, total, address):
            return x.tile((tile.block_size(64, 128),)), total, address

        self.device, self.count = device, torch.zeros(1, dtype=torch.int32, device=device)
        self.address = torch.tensor([self.count.data_ptr()], device=device)
        self.kernel = tile.make(arrangement, increment, [Tensor(1)] * 3, **options)

    def launches(self, size):
        """Checks the call's results, too."""
        around, total = numbers(size, 2, device=self.device), torch.ones(1, device=self.device)
        expected = around.clone()
        self.count.zero_()
        self.kernel(around[:, 1], total, self.address)
        assert_equal(total, expected[:, 1].sum()[None] + 1)
        expected[:, 1] += 1
        assert_equal(around, expected)
        return self.count.item()


@interpreted
def test_nothing_is_tuned_on_the_cpu():
    assert Counted("cpu", num_warps=(2, 4)).launches(300) == 1


@pytest.mark.gpu
def test_trials_leave_no_trace_and_run_once_per_size():
    counted = Counted("cuda")
    assert [counted.launches(size) > 1 for size in (301, 301, 3001, 301, 3001)] == [True, False, True, False, False]


@pytest.mark.gpu
def test_one_candidate_is_not_tuned():
    assert Counted("cuda", max_num_configs=1).launches(303) == 1


def was_tuned():
    return Counted("cuda").launches(305) > 1


@pytest.mark.gpu
def test_results_are_remembered_on_disk_unless_corrupt(tmp_path):
    run = functools.partial(in_processes, was_tuned, FOVEAL_CACHE_DIR=tmp_path)
    assert run() == [True]
    assert run() == [False]
    for path in tmp_path.rglob("*"):
        if path.is_file():
            path.write_text('{"num_warps": -1}')
    assert run() == [True]


@pytest.mark.gpu
def test_arguments_that_share_memory_are_restored():
    def application(x, out):
        out = x * 2 + 1

    x = numbers(1000, device="cuda")
    blockwise(application, width=128, num_warps=iter([1, 2]))(x, x)
    assert_equal(x, numbers(1000) * 2 + 1)


@pytest.mark.gpu
def test_candidates_that_overflow_shared_memory_are_skipped():
    def arrangement(a, b, out):
        a, b = a.tile((64, 64)).tile((1, -1)), b.tile((64, 64)).tile((-1, 1))
        a.dtype, b.dtype = a.dtype.squeeze(0), b.dtype.squeeze(1)
        return a, b, out.tile((64, 64))

    def application(a, b, out):
        total = ntl.zeros(out.shape, dtype=ntl.float32)
        for i in range(a.shape[0]):
            total += ntl.dot(a[i], b[i])
        out = total

    a, b = (torch.randint(-2, 3, shape, device="cuda").half() for shape in ((64, 2048), (2048, 64)))
    out = poisoned(64, 64, device="cuda")
    tile.make(arrangement, application, [Tensor(2)] * 3, num_warps=4, num_stages=(20, 2))(a, b, out)
    assert_equal(out, (a.double() @ b.double()).float())
    with pytest.raises(ValueError, match=r"shared memory|fit"):
        tile.make(arrangement, application, [Tensor(2)] * 3, num_warps=4, num_stages=20)(a, b, out)


@pytest.mark.gpu
def test_a_first_call_inside_a_cuda_graph():
    counted, graph = Counted("cuda", num_warps=2), torch.cuda.CUDAGraph()
    x, total = numbers(307, device="cuda"), torch.zeros(1, device="cuda")
    with torch.cuda.graph(graph):
        counted.kernel(x, total, counted.address)
    graph.replay()
    graph.replay()
    assert_equal(x, numbers(307) + 2)
    assert counted.count.item() == 2
    counted.kernel(x, total, counted.address)
    assert counted.count.item() > 3  # The guess made under capture is not taken for a result.
    assert_equal(x, numbers(307) + 3)


@pytest.mark.gpu
def test_tuning_on_side_streams_in_threads():
    counted = Counted("cuda")

    def work(size):
        with torch.cuda.stream(torch.cuda.Stream()):
            around, total = torch.zeros(size, 2, device="cuda"), torch.zeros(1, device="cuda")
            for _ in range(2):
                torch.cuda._sleep(10**7)  # A launch on any other stream would overtake the next line.
                around.add_(1)
                counted.kernel(around[:, 1], total, counted.address)
            return around.sum(0).tolist(), total.item()

    torch.cuda.synchronize()
    sizes = 601, 601, 1201, 5001  # Far from the other tests' sizes, whose results are on disk.
    with concurrent.futures.ThreadPoolExecutor(4) as pool:
        assert list(pool.map(work, sizes)) == [([2 * size, 4 * size], 4 * size) for size in sizes]


@interpreted
def test_a_meta_symbol_is_not_an_argument():
    width = Symbol("width", meta=True)
    kernel = tile.make(functools.partial(in_blocks, width=width), report_width, (Tensor(1), Tensor(1)))
    with pytest.raises(TypeError, match="width"):
        kernel(numbers(5), numbers(5), width=32)
