"""Keys and values spread over shuffled pages, with NaN and bad page numbers wherever nothing is in use."""

import itertools
import math

import torch

from foveal import Lengths
from tests.support.reference import joined


def key_runs(pattern, key):
    """For each sequence: its batch entry, its first token there, its first place in its pages, and its length."""
    for part in joined(pattern, "Packed"):
        offsets = (part.query_offsets if part.key_offsets is None else part.key_offsets).tolist()
        return [(0, start, 0, end - start) for start, end in itertools.pairwise(offsets)]
    lengths = [*joined(pattern, "Lengths"), Lengths(torch.full((len(key),), key.shape[1]))][0]
    starts = [0] * len(key) if lengths.key_starts is None else lengths.key_starts.tolist()
    return [(b, start, start, n) for b, (start, n) in enumerate(zip(starts, lengths.key_lengths.tolist(), strict=True))]


def paged(key, value, pattern, page_size, dtype=torch.int32):
    """The two pools, the table, and the key and value in the shapes that those stand for."""
    runs, is_packed = key_runs(pattern, key), bool(joined(pattern, "Packed"))
    entries = max(-(-(max(run[3] for run in runs) + 1 if is_packed else key.shape[1]) // page_size), 1)
    order = torch.randperm(len(runs) * entries + 2)[2:].view(len(runs), entries)
    table = torch.tensor([-1, 2**31 - 1, -(2**31)])[torch.randint(3, order.shape)]
    pools = [each.new_full((order.numel() + 2, page_size, *each.shape[2:]), math.nan) for each in (key, value)]
    for sequence, (entry, token, first, length) in enumerate(runs):
        places = torch.arange(first, first + length)
        table[sequence, places // page_size] = pages = order[sequence, places // page_size]
        for pool, each in zip(pools, (key, value), strict=True):
            pool[pages, places % page_size] = each[entry, token : token + length]
    tokens = entries * page_size * (len(runs) if is_packed else 1)
    whole = [torch.nn.functional.pad(each, (0, 0, 0, 0, 0, tokens - each.shape[1])) for each in (key, value)]
    return *pools, table.to(key.device, dtype), *whole
