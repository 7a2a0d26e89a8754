"""`Adaptive`'s choice by its definition: one block of queries at a time, in float64."""

import itertools
import math
from fractions import Fraction

import torch

import foveal
from tests.support.reference import _block_numbers, _sequences


def _blocks_of(tensor, block_shape, parts):
    """For each block of one batch entry: the sequences that it holds, and their tokens' vectors."""
    numbers = torch.tensor(_block_numbers(tensor.shape[:-2], block_shape))
    owners = torch.full_like(numbers, -1)
    for sequence, part in enumerate(parts):
        owners[part] = sequence
    vectors, blocks = tensor.detach().cpu().double().flatten(0, -3), range(int(numbers.max()) + 1 if len(owners) else 0)
    return [(set(owners[own].tolist()), vectors[own]) for own in ((numbers == n) & (owners >= 0) for n in blocks)]


def _count(adaptive, logits, sizes):
    if adaptive.mass is None:
        return math.ceil(Fraction(str(adaptive.keep)) * len(logits))
    weights = (torch.tensor(logits, dtype=torch.float64) + torch.tensor(sizes).log()).softmax(0)
    return len(logits) if adaptive.mass == 1 else 1 + int((weights.cumsum(0) < adaptive.mass).sum())


def chosen_layout(adaptive, query, key, within=None, scale=None):
    """`[batch, heads, query blocks, key blocks]` bools, for finite inputs. `within` is a `Packed` or `Lengths`."""
    scale, group = query.shape[-1] ** -0.5 if scale is None else scale, query.shape[-2] // max(key.shape[-2], 1)
    tokens = [tensor.shape[1:-2] for tensor in (query, key)]
    counts = [len(set(_block_numbers(each, adaptive.block_shape))) for each in tokens]
    layout = torch.zeros(len(query), query.shape[-2], *counts, dtype=torch.bool)
    for entry in range(len(query)):
        parts = _sequences(within, entry, *(each.numel() for each in tokens))
        parts = [(slice(None), slice(None))] if parts is None else parts
        rows = _blocks_of(query[entry], adaptive.block_shape, [part[0] for part in parts])
        columns = _blocks_of(key[entry], adaptive.block_shape, [part[1] for part in parts])
        for head, (row, (own, queries)) in itertools.product(range(query.shape[-2]), enumerate(rows)):
            layout[entry, head, row] = torch.tensor([len(own) > 1 or len(other) > 1 for other, _ in columns])
            products = {
                column: float(queries[:, head].mean(0) @ keys[:, head // group].mean(0))
                for column, (other, keys) in enumerate(columns)
                if len(own) == 1 and other == own
            }
            order = sorted(products, key=lambda column: products[column] * (1 if scale < 0 else -1))
            count = _count(adaptive, [scale * products[at] for at in order], [len(columns[at][1]) for at in order])
            layout[entry, head, row, order[:count]] = True
    return layout.to(query.device)


def as_blocks(adaptive, query, key, within=None, scale=None):
    return foveal.Blocks(chosen_layout(adaptive, query, key, within, scale), adaptive.block_shape)
