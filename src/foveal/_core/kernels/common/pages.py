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


@triton.jit
def entry_at(pages: Pages, sequence: tl.tensor, entry: tl.tensor) -> tl.tensor:
    return pages.table + (sequence * pages.strides.sequence + entry * pages.strides.entry)


@triton.jit
def locate_tokens(pages: Pages, sequence: tl.tensor, tokens: tl.tensor, is_wanted: tl.tensor) -> tuple:
    """Return the pages of a sequence's tokens, their places in those, and whether they may be read.

    `tokens` count from the start of the sequence's row of the table. Bad page numbers and lengths have failed an
    assertion; the last result only keeps every access in bounds.
    """
    entry = tl.umulhi((tokens << 1).to(tl.uint32), tl.cast(pages.reciprocal, tl.uint32)).to(tl.int32) >> pages.shift
    page = tl.load(entry_at(pages, sequence, entry), is_wanted & (entry < pages.entries), -1)
    return page, tokens - entry * pages.size, page.to(tl.uint32) < tl.cast(pages.total, tl.uint32)
