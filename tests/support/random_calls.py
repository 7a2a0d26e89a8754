"""Calls with a random pattern, sizes, strides and scale, each from a seed."""

import contextlib
import dataclasses
import functools
import math
from random import Random
from typing import NamedTuple

import torch

import foveal
from tests.support.derivatives import compare_derivative, forward_mode, reverse_twice
from tests.support.mask_cases import Grower, Sizes, random_window
from tests.support.pages import paged
from tests.support.reference import compare
from tests.support.score_mods import NAMES, score_mod_named
from tests.support.score_options import make_options

_MOST_SMALL = 1 << 20  # The largest request that the pool of small blocks serves.


class Kind(NamedTuple):
    """What settles most of a call's kernels, so that many calls can share them."""

    backend: str
    dtype: str
    rank: int
    dim: int
    value_dim: int
    options: str = ""
    """Those of `make_options`, a `score_mod` such as `mod-timed`, and `grids`, `paged`, `jvp` or `twice`."""

    def __str__(self):
        return "-".join(map(str, [*self[:5], *self.options.split()]))


def _tokens(random, rank, longest):
    near_a_box = [n + step for n in (16, 64, 128, 256) for step in (-1, 0, 1) if rank == 1 and n < longest]
    side = round(longest ** (1 / rank))
    return tuple(random.choice([*near_a_box, *(random.randint(1, side) for _ in range(24))]) for _ in range(rank))


def _pattern(random, sizes, device):
    grower = Grower(random, sizes, device)
    if random.random() < 0.4:
        return grower.union(1) if random.random() < 0.25 else grower.intersection(1)
    if not sizes.is_cross and random.random() < (0.3 if len(sizes.queries) == 1 else 0.9):
        return grower.neighborhood()
    return random.choice([lambda: None, grower.causal, grower.causal, grower.window, grower.window, grower.prefix])()


def _on_grids(random, keys, batch, device, has_table):
    """Any window, perhaps within images of several sizes or among other tokens. Also the queries' and keys' shapes."""
    way = random.choice(["alone", "alone", "extents", "among tokens"])
    pattern, queries = random_window(random, keys, not has_table and way == "alone")
    if has_table and "wrap" in getattr(pattern, "edge", ()):  # A stride might reach around the axis and past the table.
        pattern = dataclasses.replace(pattern, stride=1)
    if way == "among tokens":
        start, after = random.choice([0, 1, 5]), random.choice([0, 3, 70])
        tokens = (start + math.prod(keys) + after,)
        return foveal.OnGrid(pattern, keys, start), tokens, tokens
    if way == "extents":
        sizes = [random.randint(1, -(-length // 2)) for length in keys]
        extents = [[random.randint(*ends) for ends in zip(sizes, keys, strict=True)] for _ in range(batch)]
        pattern = foveal.Neighborhood(sizes, edge=random.choice(["shift", "cut"]))
        return pattern & foveal.Lengths(torch.tensor(extents, device=device)), keys, keys
    return pattern, queries, keys


def _in_a_cache(random, sizes, device):
    grower = Grower(random, sizes._replace(is_cross=True), device)
    return grower.numbering() & random.choice([grower.causal, grower.causal, grower.window])()


def _view(random, tensor):
    """With its axes in any order, among NaN, and perhaps repeating along one."""
    if random.random() < 0.3:
        return tensor
    order, gaps, start = list(range(tensor.ndim - 1)), [random.choice([0, 0, 1, 3]) for _ in tensor.shape], 0
    random.shuffle(order)
    order.append(tensor.ndim - 1)
    if random.random() < 0.15:
        random.shuffle(order)
        start = random.randint(0, 3)
    else:
        gaps[-1] *= 8
    shape = [tensor.shape[axis] + gaps[axis] for axis in order]
    memory = tensor.new_full((start + math.prod(shape),), math.nan)[start:].view(shape)
    view = memory.permute([order.index(axis) for axis in range(tensor.ndim)])[*map(slice, tensor.shape)].copy_(tensor)
    if random.random() < 0.1:
        view = view.narrow(random.choice([0, -2]), 0, 1).expand(tensor.shape)
    return view


def poison_free_memory(*_):
    """Fill every free block of PyTorch's GPU allocator with what is NaN in every float dtype."""
    sizes = []
    for segment in torch.cuda.memory_snapshot():
        for size in (block["size"] for block in segment["blocks"] if block["state"] == "inactive"):
            is_split = segment["segment_type"] == "small" and size > _MOST_SMALL
            sizes += [_MOST_SMALL, size - _MOST_SMALL] if is_split else [size]
    taken = [torch.empty(size, dtype=torch.uint8, device="cuda") for size in sorted(sizes, reverse=True)]
    for memory in taken:
        memory.fill_(0xFF)


def _poisoned(call, *inputs, **options):
    poison_free_memory()
    out, lse = call(*inputs, **options)
    out.register_hook(poison_free_memory)
    return out, lse


@contextlib.contextmanager
def _described(**facts):
    try:
        yield
    except Exception as error:
        error.add_note(", ".join(f"{name} {fact}" for name, fact in facts.items()))
        raise


def check_call(target, kind, seed, longest):
    """Hold a call with about `longest` tokens at most to the reference, with all its gradients."""
    random = Random(f"{kind} {seed}")
    torch.manual_seed(random.randrange(1 << 30))
    queries, is_cross = _tokens(random, kind.rank, longest), random.random() < 0.3
    keys = _tokens(random, kind.rank, longest) if is_cross else queries
    batch, kv_heads, group = (random.choice(counts) for counts in ([1, 1, 2, 3], [1, 2], [1, 1, 2, 3]))
    sizes, words = Sizes(queries, keys, batch, kv_heads * group, is_cross), kind.options.split()
    if "grids" in words:
        pattern, queries, keys = _on_grids(random, keys, batch, target.device, "table" in words)
    else:
        pattern = (_in_a_cache if "paged" in words else _pattern)(random, sizes, target.device)
    check_sizes(target, kind, random, pattern, (batch, *queries, kv_heads * group), (batch, *keys, kv_heads), seed=seed)


def _compare_paged(target, inputs, pattern, page_size, scale, options):
    keys, values, table, *whole = paged(*inputs[1:], pattern, page_size)

    def call(query, *_, **options):
        if target.device == "cuda":
            poison_free_memory()
        options |= {"page_table": table, "scale": scale, "return_lse": True, "backend": target.backend}
        return foveal.attention(query, keys, values, pattern, **options)

    compare((inputs[0], *whole), pattern, scale=scale, call=call, backward=False, **options)


def check_sizes(target, kind, random, pattern, rows, columns, **facts):
    """With random views, options and scale. `rows` and `columns` are the shapes of query and key, but for the dim."""
    shapes = (*rows, kind.dim), (*columns, kind.dim), (*columns, kind.value_dim), (*rows, kind.value_dim)
    *inputs, grad = (_view(random, target.randn(*shape)) for shape in shapes)
    options = make_options(target, inputs, pattern, kind.options, extras=random.randint(1, 9))
    scale, words = random.choice([None, None, None, 0.05, -0.2]), kind.options.split()
    for name in [name for name in NAMES if f"mod-{name}" in words]:
        options["score_mod"] = score_mod_named(name, target, inputs)
    call = functools.partial(foveal.attention, pattern=pattern, scale=scale, return_lse=True, backend=target.backend)
    call = functools.partial(_poisoned, call) if target.device == "cuda" else call
    with _described(**facts, pattern=pattern, shapes=shapes, strides=[t.stride() for t in inputs], scale=scale):
        if "paged" in words:
            _compare_paged(target, inputs, pattern, random.choice([1, 7, 16, 64, 256]), scale, options)
        elif "jvp" in words or "twice" in words:
            derivative = forward_mode if "jvp" in words else reverse_twice
            inputs = [each.contiguous() if 0 in each.stride() else each for each in inputs]  # As dual tensors must be.
            compare_derivative(derivative, inputs, pattern, backend=target.backend, scale=scale, **options)
        else:
            compare(inputs, pattern, scale=scale, grad=grad, through_lse=True, call=call, **options)
