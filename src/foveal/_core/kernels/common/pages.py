"""A page table as kernels read it, from the user's own tensor. Its dtype and strides are run-time arguments."""

from dataclasses import replace
from typing import NamedTuple

import torch
import triton
import triton.language as tl

from ...._runtime import Buffer
from ...._runtime.kernel import int64_fields, may_be_misaligned
from ...planning.problem import Problem
from ..contract import Inputs


@int64_fields
class TableStrides(NamedTuple):
    """In int32 words."""

    sequence: int
    entry: int


@may_be_misaligned
class Pages(NamedTuple):
    table: Buffer
    """As int32 words. An int64's low word comes first."""
    strides: TableStrides
    words: int
    """Of an entry."""
    entries: int
    """Of each sequence."""
    total: int
    """Of the pages in the pools."""
    size: int
    """Of a page, in tokens."""
    reciprocal: int
    shift: int
    """Multiplying by the first and shifting by the second divides by `size`, in far fewer instructions."""


def pages_of(problem: Problem, inputs: Inputs) -> Pages:
    table = inputs.page_table
    assert table is not None
    words = table.itemsize // 4
    strides = [stride * words for stride in table.strides]
    data = replace(table, dtype=torch.int32).as_strided(table.shape, strides)
    size, shift = problem.page_size, (problem.page_size - 1).bit_length()
    reciprocal = -(-(2 ** (31 + shift)) // size) - 2**32  # From 2**31 to below 2**32, so as an int32 it is negative.
    return Pages(data, TableStrides(*strides), words, table.shape[1], inputs.key.shape[0], size, reciprocal, shift)


def pools_of(inputs: Inputs) -> list[Buffer]:
    """Return the pools of keys and of values. A spare page stands in for none, so that every access stays in bounds."""
    return [pool if pool.shape[0] > 0 else pool.new_empty((1, *pool.shape[1:])) for pool in inputs[1:3]]


@triton.jit
def entry_at(pages: Pages, sequence: tl.tensor, entry: tl.tensor) -> tl.tensor:
    return pages.table + (sequence * pages.strides.sequence + entry * pages.strides.entry)


@triton.jit
def locate_tokens(pages: Pages, sequence: tl.tensor, tokens: tl.tensor) -> tuple:
    """Return the pages of a sequence's tokens, and their places in those, as uint32.

    `tokens` count from the start of the sequence's row of the table. Bad page numbers and lengths fail an assertion;
    the clamps only keep every access in bounds, and cost less than predicates.
    """
    entry = tl.umulhi((tokens << 1).to(tl.uint32), tl.cast(pages.reciprocal, tl.uint32)).to(tl.int32) >> pages.shift
    page = tl.load(entry_at(pages, sequence, tl.minimum(entry, pages.entries - 1).to(tl.uint32).to(tl.int64))).to(
        tl.uint32
    )
    return tl.minimum(page, tl.maximum(pages.total - 1, 0).to(tl.uint32)), (tokens - entry * pages.size).to(tl.uint32)
