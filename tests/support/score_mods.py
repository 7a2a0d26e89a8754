"""Functions for `score_mod`, each with the tensors that it captures."""

import math

import torch
from torch.nn.functional import embedding, gelu

from tests.support.reference import ScoreMod


def _timed(s, b, h, i, j, of_queries, of_keys):
    return s - 0.5 * torch.log1p((of_queries[b, i] - of_keys[b, j]).abs())


def _learned(s, b, h, i, j, table):
    return s + table[h, (i - j).clamp(-20, 20) + 20]


def _bucketed(s, b, h, i, j, table):
    """T5's."""
    distance = (j - i).abs()
    far = 4 + (torch.log(distance.float().clamp(min=1) / 4) / math.log(50 / 4) * 4).long()
    return s + embedding(torch.where(distance < 4, distance, far.clamp(max=7)) + 8 * (j > i), table)[h]


def _graph(s, b, h, i, j, distances, table):
    return s + table[h, distances[b, i, j]]


def _gated(s, b, h, i, j, gates, temperatures, shift):
    return gelu(s * temperatures[h]) * gates[b, j].sigmoid() + shift * (i % 3)


def _twice(s, b, h, i, j, places):
    return s + torch.dot(places[i % 7], places[j % 7])


def score_mod_named(name, target, inputs):
    """Return one of the functions, for the shapes of these inputs. Captured tensors are float32, as parameters are."""
    (batch, *tokens, heads, _), device = inputs[0].shape, target.device
    queries, keys = math.prod(tokens), math.prod(inputs[1].shape[1:-2])

    def randn(*shape):
        return torch.randn(shape, device=device, dtype=torch.promote_types(target.dtype, torch.float32))

    makers = {
        "alibi": lambda: ScoreMod(lambda s, b, h, i, j: s + torch.exp2(-((h + 1) * 8.0 / heads)) * (j - i) / 8),
        "softcap": lambda: ScoreMod(lambda s, b, h, i, j: 2.5 * torch.tanh(s / 2.5)),
        "hiding": lambda: ScoreMod(lambda s, b, h, i, j: torch.where((i - j) // 3 % 4 == h, -torch.inf, s)),
        "timed": lambda: ScoreMod(_timed, (randn(batch, queries), randn(batch, keys))),
        "learned": lambda: ScoreMod(_learned, (randn(heads, 41),)),
        "bucketed": lambda: ScoreMod(_bucketed, (randn(16, heads),)),
        "graph": lambda: ScoreMod(
            _graph, (torch.randint(-3, 6, (batch, queries, keys), device=device), randn(heads, 6))
        ),
        "dense": lambda: ScoreMod(
            lambda s, b, h, i, j, t: s + t[b, 0, i, j], (target.randn(batch, 1, keys, queries).mT,)
        ),
        "gated": lambda: ScoreMod(_gated, (randn(batch, keys), randn(heads), randn())),
        "twice": lambda: ScoreMod(_twice, (randn(7, 4),)),
    }
    return makers[name]()


NAMES = "alibi", "softcap", "hiding", "timed", "learned", "bucketed", "graph", "dense", "gated", "twice"
