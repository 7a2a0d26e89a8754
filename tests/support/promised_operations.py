"""Every public operation, or distinct mode of one, with its inputs and its definition in plain PyTorch.

All have head dim 32 and share options where they can, because each combination is a kernel to compile.
"""

import enum
import functools
import math
from collections.abc import Callable, Mapping
from typing import NamedTuple

import torch
from torch.nn.functional import layer_norm, linear, pad

import foveal
from foveal import (
    Alibi,
    Blocks,
    Causal,
    Lengths,
    Mask,
    Neighborhood,
    Packed,
    Predicate,
    Prefix,
    RelativeBias,
    Window,
    sparse,
)
from foveal.sparse import BlockSparse, Layout
from tests.support.morphology_reference import definition
from tests.support.reference import dense_attention, kept_pairs
from tests.support.sparse_cases import compressed, dense_softmax, densified, elements
from tests.support.unfused_reference import plain_apply, plain_scores

DIM, BLOCK = 32, 16
HUGE = 2**62
_TAUS = 0.75, 0.0625


class Part(enum.Enum):
    """The parts of the promises that some operation lacks."""

    BLIND_ROWS = enum.auto()
    UNUSED_MEMORY = enum.auto()
    LOGITS = enum.auto()
    BIASES = enum.auto()
    SCALES = enum.auto()
    NO_BATCH = enum.auto()
    NO_TOKENS = enum.auto()
    NO_HEADS = enum.auto()
    LARGE_BATCH = enum.auto()
    BAD_VALUES = enum.auto()
    TRACING = enum.auto()
    ONE_GRAPH = enum.auto()
    OPERATORS = enum.auto()
    THREADS = enum.auto()
    TRANSFORMS = enum.auto()


class Sizes(NamedTuple):
    """Self-attention has `queries` tokens. A sparse matrix has the blocks that cover `queries` by `keys`."""

    batch: int = 2
    queries: int = 21
    keys: int = 43
    heads: int = 2
    kv_heads: int = 1


class Draw:
    """Makes an operation's tensors, which are the same on every device."""

    def __init__(self, target, sizes, scale=None):
        self.device, self.dtype, self.scale = target.device, target.dtype, scale
        self.batch, self.queries, self.keys, self.heads, self.kv_heads = sizes
        self.generator = torch.Generator().manual_seed(0)

    def normal(self, *shape, deviation=1.0, mean=0.0, dtype=None):
        return (torch.randn(shape, generator=self.generator) * deviation + mean).to(self.device, dtype or self.dtype)

    def bools(self, *shape):
        return (torch.rand(shape, generator=self.generator) < 0.6).to(self.device)

    def integers(self, high, *shape):
        return torch.randint(max(high, 1), shape, generator=self.generator).to(self.device)

    def listed(self, numbers):
        return torch.tensor(numbers, dtype=torch.int32, device=self.device)

    def lengths(self, tokens):
        """Short, empty and whole sequences in turn."""
        return self.listed([(tokens - tokens // 3, 0, tokens)[entry % 3] for entry in range(self.batch)])

    def operands(self, queries=None, keys=None):
        queries, keys = queries or (self.queries,), keys or (self.keys,)
        key, value = (self.normal(self.batch, *keys, self.kv_heads, DIM) for _ in range(2))
        return {"query": self.normal(self.batch, *queries, self.heads, DIM), "key": key, "value": value}

    def layout(self, rows=None, columns=None, *, heads=()):
        """Of several block rows, the first is empty. The last holds its last block."""
        grid = [blocks_in(tokens) for tokens in (self.queries, self.keys)]
        mask = self.bools(
            self.batch, *heads, grid[0] if rows is None else rows, grid[1] if columns is None else columns
        )
        mask[..., :1, :] = False
        mask[..., -1:, -1:] = True
        return Layout(mask)

    def values(self, layout):
        return self.normal(layout.count, BLOCK, BLOCK)


class Case(NamedTuple):
    inputs: dict
    """By the names that errors use. The tensors among them that hold floats get gradients."""
    ours: Callable
    plain: Callable
    """Each takes such inputs, and returns a tensor or a tuple of them."""
    unused: Mapping = {}
    """Bools, true where an input may hold anything."""
    bad_values: Mapping = {}
    """Integer inputs that break the rules."""
    rewind: Callable = lambda: None
    """Makes the next call draw the random numbers that `plain` assumes."""


class Operation(NamedTuple):
    name: str
    make: Callable
    """From a `Draw` to a `Case`."""
    covers: str
    """Public names."""
    lacks: Mapping
    """Why each of these parts does not apply."""
    lifted: Callable | None = None
    """From inputs and a level to inputs whose logits all lie near it."""
    autocasts: str = ""
    """The inputs that may be float32 under autocast, for the same result."""
    shared: str = ""
    """The inputs without a batch axis."""
    unchecked: str = ""
    """The inputs that are no named arguments of foveal's."""
    has_hopper: bool = True
    has_every_derivative: bool = False
    is_thorough: bool = False
    """Whether all its tests run only with `--thorough`."""


def blocks_in(tokens):
    return -(-tokens // BLOCK)


def _past(lengths, tokens):
    return torch.arange(tokens, device=lengths.device) >= lengths[:, None]


def _lifted_products(inputs, level):
    query, key = inputs["query"].clone(), inputs["key"].clone()
    query[..., 0] = root = 2.0 ** round(math.log2(abs(level)) / 2)
    key[..., 0] = level / root * DIM**0.5
    return inputs | {"query": query, "key": key}


def _lifted(*names):
    return lambda inputs, level: inputs | {name: inputs[name] + level for name in names}


_ALL_SEE = {Part.BLIND_ROWS: "every query sees a key"}
_ALL_USED = {Part.UNUSED_MEMORY: "no input has padding"}
_NO_BIAS = {Part.BIASES: "it has no tensor bias"}
_NO_SCALE = {Part.SCALES: "it has no scale"}
_NO_INTEGERS = {Part.BAD_VALUES: "it has no offsets, lengths or indices"}
_NO_SOFTMAX = {Part.LOGITS: "it takes no exponentials"} | _NO_BIAS | _NO_SCALE
_WINDOW_FITS = {Part.NO_TOKENS: "a Neighborhood must fit its axes"}
_SOME_HEADS = {Part.NO_HEADS: "its heads must divide its channels"}
_BY_SHAPE = _ALL_USED | _NO_BIAS | _NO_INTEGERS


# Attention


def _attending(draw, inputs, pattern, options=lambda t: {}, *, plain_pattern=None, **rest):
    """`pattern` and `options` are functions of the inputs."""
    scale = draw.scale

    def ours(t):
        return foveal.attention(
            t["query"], t["key"], t["value"], pattern(t), scale=scale, return_lse=True, **options(t)
        )

    def plain(t):
        return dense_attention(t["query"], t["key"], t["value"], (plain_pattern or pattern)(t), scale, **options(t))

    return Case(inputs, ours, plain, **rest)


def _by_shape(pattern):
    return lambda draw: _attending(draw, draw.operands(), lambda t: pattern)


def _image(draw):
    """Token axes with at least as many tokens as there are queries, and windows that fit them."""
    tokens = -(-draw.queries // 7), min(draw.queries, 7)
    return tokens, tuple(min(size, 3) for size in tokens)


def _neighborhood(draw):
    tokens, window = _image(draw)
    inputs = draw.operands(tokens, tokens) | {"table": draw.normal(draw.heads, *(2 * size - 1 for size in window))}
    return _attending(draw, inputs, lambda t: Neighborhood(window), lambda t: {"bias": RelativeBias(t["table"])})


def _partition(draw):
    tokens = _image(draw)[0]
    inputs = draw.operands(tokens, tokens) | {"table": draw.normal(draw.heads, 5, 5)}
    return _attending(draw, inputs, lambda t: foveal.Partition(3, 1), lambda t: {"bias": RelativeBias(t["table"])})


def _strided(draw):
    size, dilation = min(draw.queries, 4), 1 + (draw.queries >= 8)
    pattern = Neighborhood(size, stride=min(size, 2), dilation=dilation, causal=True)
    return _attending(draw, draw.operands(keys=(draw.queries,)), lambda t: pattern)


def _volume_shape(queries):
    """Three token axes with at least that many tokens."""
    return min(queries, 2), min(queries, 3), -(-queries // 6)


def _volume(draw):
    """The first axis is causal, the second strided and the third dilated."""
    tokens = _volume_shape(draw.queries)
    window = tuple(min(size, 2) for size in tokens)
    dilation = 1, 1, 1 + (tokens[2] >= 4)
    pattern = Neighborhood(window, stride=(1, window[1], 1), dilation=dilation, causal=(True, False, False))
    return _attending(draw, draw.operands(tokens, tokens), lambda t: pattern)


def _volume_blocks(draw):
    """Boxes of queries, cut off at the edges, see runs of a sequence of keys."""
    tokens, box = _volume_shape(draw.queries), (2, 2, 4)
    boxes = math.prod(-(-length // side) for length, side in zip(tokens, box, strict=True))
    inputs = draw.operands(tokens) | {"layout": draw.layout(boxes, heads=[draw.heads]).mask.clone()}
    return _attending(draw, inputs, lambda t: Blocks(t["layout"], box, key_block_shape=BLOCK))


def _dropout(draw):
    rewind, pattern = functools.partial(torch.manual_seed, 1), Causal("end")
    rewind()
    kept = kept_pairs(draw.batch, draw.heads, draw.queries, draw.keys, 0.25, draw.device)
    case = _attending(draw, draw.operands(), lambda t: pattern, lambda t: {"dropout_p": 0.25}, rewind=rewind)
    return case._replace(
        plain=lambda t: dense_attention(
            t["query"], t["key"], t["value"], pattern, draw.scale, dropout_p=0.25, kept=kept
        )
    )


def _packed(draw):
    """One sequence has no queries, one has no keys, one has neither, and the last tokens are in none."""
    queries, keys, draw.batch = draw.queries, draw.keys, 1
    offsets = {
        "query_offsets": draw.listed([0, 0, queries // 4, queries // 4, queries // 2, queries - queries // 8]),
        "key_offsets": draw.listed([0, keys // 4, keys // 4, keys // 4, keys // 3, keys - keys // 8]),
    }
    unused = {
        name: _past(offsets[f"{name}_offsets"][-1:], count) for name, count in (("query", queries), ("key", keys))
    }
    return _attending(
        draw,
        draw.operands() | offsets,
        lambda t: Packed(t["query_offsets"], t["key_offsets"]) & Causal("end"),
        unused=unused | {"value": unused["key"]},
        bad_values={"key_offsets": draw.listed([0, -7, 9, 4, 2**31 - 1, 5])},
    )


def _lengths(draw):
    """A KV cache, under a window too wide for an int32."""
    lengths = {"key_lengths": draw.lengths(draw.keys), "query_lengths": draw.lengths(draw.queries).clamp_min(1)}
    lengths["query_lengths"].clamp_(max=draw.queries)
    keys, queries = _past(lengths["key_lengths"], draw.keys), _past(lengths["query_lengths"], draw.queries)
    bad = draw.listed([(2**31 - 1, -(2**31))[entry % 2] for entry in range(draw.batch)])
    return _attending(
        draw,
        draw.operands() | lengths,
        lambda t: Lengths(t["key_lengths"], t["query_lengths"]) & Window(HUGE, 0, "end"),
        unused={"query": queries, "key": keys, "value": keys},
        bad_values={"key_lengths": bad},
    )


def _extents(draw):
    tokens, window = _image(draw)
    extents = torch.stack([draw.lengths(tokens[0]), draw.listed([tokens[1] - tokens[1] // 3] * draw.batch)], 1)
    padding = _past(extents[:, 0], tokens[0])[:, :, None] | _past(extents[:, 1], tokens[1])[:, None]
    return _attending(
        draw,
        draw.operands(tokens, tokens) | {"key_lengths": extents},
        lambda t: Lengths(t["key_lengths"]) & Neighborhood(window),
        unused=dict.fromkeys(("query", "key", "value"), padding),
        bad_values={"key_lengths": extents + draw.listed([0, 2**30])},
    )


def _on_grid(draw):
    """Two tokens come before the grid, and one after it."""
    tokens, window = _image(draw)
    inputs = draw.operands(*[(math.prod(tokens) + 3,)] * 2)
    inputs["table"] = draw.normal(draw.heads, *(2 * size - 1 for size in window))

    def pattern(t):
        count = getattr(t["query"], "shape", inputs["query"].shape)[1]  # The query may be longer, or no tensor.
        return foveal.OnGrid(Neighborhood(window), ((count - 3) // tokens[1], tokens[1]), 2)

    return _attending(
        draw,
        inputs,
        pattern,
        lambda t: {"bias": RelativeBias(t["table"])},
    )


def _blocks(draw):
    layout = draw.layout(heads=[draw.heads]).mask.clone()
    return _attending(draw, draw.operands() | {"layout": layout}, lambda t: Blocks(t["layout"], BLOCK))


def _listed_blocks(draw):
    indices = draw.integers(blocks_in(draw.keys), draw.batch, draw.heads, blocks_in(draw.queries), 2)
    indices[:, :, :-1][:, :, :1] = -1
    if not draw.keys:
        indices.fill_(-1)
    bad = torch.where(draw.bools(*indices.shape), indices, torch.tensor([2**32, -HUGE], device=draw.device))
    inputs = draw.operands() | {"indices": indices}
    return _attending(draw, inputs, lambda t: Blocks.from_indices(t["indices"], BLOCK), bad_values={"indices": bad})


def _choosing(draw, inputs, pattern, **rest):
    """The definition takes foveal's choice, which `test_adaptive` checks: near ties depend on the dtype."""

    def frozen(t):
        query, key = (t[name].detach().to(draw.dtype) for name in ("query", "key"))
        return foveal.prepare(pattern(t), query, key, scale=draw.scale).pattern

    return _attending(draw, inputs, pattern, plain_pattern=frozen, **rest)


def _adaptive(draw):
    return _choosing(draw, draw.operands(), lambda t: foveal.Adaptive(8, keep=0.4))


def _padded_adaptive(draw):
    inputs = draw.operands() | {"key_lengths": draw.lengths(draw.keys)}
    keys = _past(inputs["key_lengths"], draw.keys)
    return _choosing(
        draw,
        inputs,
        lambda t: foveal.Adaptive(8, mass=0.6) & Lengths(t["key_lengths"]),
        unused={"key": keys, "value": keys},
        bad_values={"key_lengths": draw.listed([2**31 - 1] * draw.batch)},
    )


def _visible(draw, batch):
    """The second query sees nothing, and the third only the last key."""
    visible = draw.bools(batch, draw.heads, draw.queries, draw.keys)
    visible[..., 1:3, :] = False
    visible[..., 2:3, -1:] = True
    return visible


def _mask(draw):
    return _attending(draw, draw.operands() | {"visible": _visible(draw, draw.batch)}, lambda t: Mask(t["visible"]))


def _preparing(draw):
    return _attending(
        draw,
        draw.operands() | {"visible": _visible(draw, draw.batch)},
        lambda t: foveal.prepare(Mask(t["visible"]), t["query"], t["key"]),
        plain_pattern=lambda t: Mask(t["visible"]),
    )


def _prepared(draw):
    """The layout changes after its snapshot is taken."""
    inputs, draw.batch = draw.operands(), 1
    layout = draw.layout(heads=[draw.heads]).mask
    changing = layout.clone()
    inputs["pattern"] = foveal.prepare(Blocks(changing, BLOCK), inputs["query"], inputs["key"])
    changing.logical_not_()
    return _attending(draw, inputs, lambda t: t["pattern"], plain_pattern=lambda t: Blocks(layout, BLOCK))


def _scored(draw):
    """The last batch entry has no extra tokens."""
    extra_mask = ~_past(draw.lengths(5), 5)
    extra_mask[-1:] = False
    inputs = draw.operands() | {
        "bias": draw.normal(draw.heads, draw.queries, draw.keys),
        "slopes": draw.normal(draw.heads).abs() / 16,
        "sink": draw.normal(draw.heads, mean=2),
        "extra_key": draw.normal(draw.batch, 5, draw.kv_heads, DIM),
        "extra_value": draw.normal(draw.batch, 5, draw.kv_heads, DIM),
        "extra_mask": extra_mask,
    }

    def options(t):
        named = {name: t[name] for name in ("sink", "extra_key", "extra_value", "extra_mask")}
        return named | {"bias": (t["bias"], Alibi(t["slopes"], "end")), "softcap": 2.5}

    unused = {"extra_key": ~extra_mask, "extra_value": ~extra_mask}
    return _attending(draw, inputs, lambda t: Causal("end"), options, unused=unused)


def _heads_first(mask):
    """`mask` makes `attn_mask`. Without one the call is causal."""

    def make(draw):
        inputs, scale = {name: x.transpose(1, 2).contiguous() for name, x in draw.operands().items()}, draw.scale

        def ours(t):
            operands = t["query"], t["key"], t["value"], t.get("attn_mask")
            out = foveal.scaled_dot_product_attention(*operands, is_causal=mask is None, scale=scale, enable_gqa=True)
            return out.transpose(1, 2)

        def plain(t):
            operands, given = [t[name].transpose(1, 2) for name in ("query", "key", "value")], t.get("attn_mask")
            if given is not None and given.is_floating_point():
                return dense_attention(*operands, None, scale, bias=given)[0]
            return dense_attention(*operands, Causal("start") if given is None else Mask(given), scale)[0]

        return Case(inputs if mask is None else inputs | {"attn_mask": mask(draw)}, ours, plain)

    return make


def _function(draw):
    inputs = draw.operands() | {"distances": draw.normal(draw.heads, 9)}

    def options(t):
        return {"score_mod": lambda s, b, h, i, j: s + t["distances"][h, (i - j).clamp(-4, 4) + 4]}

    case = _attending(draw, inputs, lambda t: Causal("end"), options)
    # Without a visible pair, the reference would not use the table.
    return case._replace(plain=lambda t: tuple(each + t["distances"][:0].sum() for each in case.plain(t)))


def _flex(draw):
    inputs, scale = {name: x.transpose(1, 2).contiguous() for name, x in draw.operands().items()}, draw.scale

    def causal(s, b, h, i, j):
        return torch.where(j <= i, s, -math.inf)

    def ours(t):
        out = foveal.flex_attention(t["query"], t["key"], t["value"], causal, None, scale, True)
        return out.transpose(1, 2).contiguous()

    def plain(t):
        operands = (t[name].transpose(1, 2) for name in ("query", "key", "value"))
        return dense_attention(*operands, Causal("start"), scale)[0]

    return Case(inputs, ours, plain)


def _additive(draw):
    visible = _visible(draw, draw.batch)
    return draw.normal(*visible.shape).masked_fill(~visible, -math.inf)


def _attention(name, make, covers, lacks, autocasts="query key value", **rest):
    return Operation(name, make, covers, lacks, _lifted_products, autocasts, has_every_derivative=True, **rest)


_SDPA = "scaled_dot_product_attention"
_ATTENTION = [
    _attention("dense", _by_shape(None), "attention", _BY_SHAPE | _ALL_SEE),
    _attention("causal", _by_shape(Causal("end")), "Causal", _BY_SHAPE),
    _attention("window", _by_shape(Window(5, 2, "start")), "Window", _BY_SHAPE),
    _attention("huge window", _by_shape(Window(3, HUGE, "start")), "Window", _BY_SHAPE),
    _attention(
        "neighborhood", _neighborhood, "Neighborhood RelativeBias", _BY_SHAPE | _ALL_SEE | _WINDOW_FITS, shared="table"
    ),
    _attention("strided neighborhood", _strided, "Neighborhood", _BY_SHAPE | _ALL_SEE | _WINDOW_FITS),
    _attention(
        "packed",
        _packed,
        "Packed",
        _NO_BIAS | dict.fromkeys([Part.NO_BATCH, Part.LARGE_BATCH], "its batch is 1"),
    ),
    _attention("lengths", _lengths, "Lengths", _NO_BIAS),
    _attention("blocks", _blocks, "Blocks", _BY_SHAPE),
    _attention("listed blocks", _listed_blocks, "Blocks", _ALL_USED | _NO_BIAS),
    _attention("adaptive", _adaptive, "Adaptive", _BY_SHAPE | _ALL_SEE),
    _attention("padded adaptive", _padded_adaptive, "Adaptive", _NO_BIAS, is_thorough=True),
    _attention("mask", _mask, "Mask", _BY_SHAPE),
    _attention("prepare", _preparing, "prepare", _BY_SHAPE | {Part.TRACING: "prepare is called outside traced code"}),
    _attention("prepared", _prepared, "prepare", _BY_SHAPE | {Part.ONE_GRAPH: "a snapshot has one token shape"}),
    _attention(
        "scored", _scored, "Alibi", _NO_INTEGERS, "query key value extra_key extra_value", shared="bias slopes sink"
    ),
    _attention("sdpa causal", _heads_first(None), _SDPA, _BY_SHAPE | _ALL_SEE),
    _attention("sdpa mask", _heads_first(lambda draw: _visible(draw, draw.batch)), _SDPA, _BY_SHAPE),
    _attention("sdpa bias", _heads_first(_additive), _SDPA, _ALL_USED | _NO_INTEGERS),
]
_FURTHER_ATTENTION = [
    _attention("volume", _volume, "Neighborhood", _BY_SHAPE | _ALL_SEE | _WINDOW_FITS),
    _attention("partition", _partition, "Partition", _BY_SHAPE | _ALL_SEE, shared="table"),
    _attention("extents", _extents, "Lengths", _NO_BIAS | _WINDOW_FITS),
    _attention(
        "on a grid",
        _on_grid,
        "OnGrid",
        _BY_SHAPE | _ALL_SEE | _WINDOW_FITS | {Part.ONE_GRAPH: "its pattern names the grid's shape"},
        shared="table",
    ),
    _attention("volume blocks", _volume_blocks, "Blocks", _BY_SHAPE),
    _attention("union", _by_shape(Prefix(2) | Window(5, 2, "start")), "Prefix", _BY_SHAPE | _ALL_SEE),
    _attention(
        "predicate",
        _by_shape(Predicate(lambda b, h, i, j: (i > 0) & ((i + j + h) % 3 > 0))),
        "Predicate",
        _BY_SHAPE,
    ),
    _attention("score_mod", _function, "attention", _BY_SHAPE, shared="distances", unchecked="distances")._replace(
        has_every_derivative=False
    ),
    _attention("flex", _flex, "flex_attention", _BY_SHAPE | _ALL_SEE, unchecked="key value"),  # It casts them.
    _attention(
        "dropout",
        _dropout,
        "attention",
        _BY_SHAPE
        | {Part.LARGE_BATCH: "copies of a batch entry drop other pairs"}
        | {Part.THREADS: "threads draw from one generator in any order"},
    ),
]


# Its parts


def _merge(draw):
    """The first query saw nothing in one branch, and the second in both."""
    shape, sums = (draw.batch, draw.queries, draw.heads), torch.promote_types(draw.dtype, torch.float32)
    inputs = {f"outs[{n}]": draw.normal(*shape, DIM) for n in range(2)}
    inputs |= {f"lses[{n}]": draw.normal(*shape, deviation=3, dtype=sums) for n in range(2)}
    inputs["lses[0]"][:, :2] = inputs["lses[1]"][:, 1:2] = -math.inf

    def ours(t):
        return foveal.merge([t["outs[0]"], t["outs[1]"]], [t["lses[0]"], t["lses[1]"]])

    def plain(t):
        outs, lses = (torch.stack([t[f"{kind}[0]"], t[f"{kind}[1]"]]) for kind in ("outs", "lses"))
        blind = lses.isneginf().all(0)
        lses = lses.masked_fill(blind, 0)
        weights, peak = lses.softmax(0).masked_fill(blind, 0), lses.detach().amax(0)
        lse = ((lses - peak).exp().sum(0).log() + peak).masked_fill(blind, -math.inf)
        return (weights.to(outs.dtype)[..., None] * outs).sum(0), lse

    return Case(inputs, ours, plain, {f"outs[{n}]": inputs[f"lses[{n}]"].isneginf() for n in range(2)})


def _causal_window(draw):
    return Neighborhood(min(draw.queries, 5), causal=True)


def _scores(draw):
    pattern, inputs = _causal_window(draw), draw.operands(keys=(draw.queries,))
    del inputs["value"]
    inputs["table"] = draw.normal(draw.heads, 2 * pattern.kernel_size - 1)

    def through(function):
        return lambda t: function(t["query"], t["key"], pattern, bias=RelativeBias(t["table"]))

    return Case(inputs, through(foveal.neighborhood_scores), through(plain_scores))


def _apply(draw):
    pattern = _causal_window(draw)
    weights = draw.normal(draw.batch, draw.queries, draw.heads, pattern.kernel_size)
    inputs = {"weights": weights, "value": draw.operands(keys=(draw.queries,))["value"]}
    masked = _past(draw.listed(range(1, draw.queries + 1)), pattern.kernel_size)[None, :, None]

    def through(function):
        return lambda t: function(t["weights"], t["value"], pattern)

    return Case(inputs, through(foveal.neighborhood_apply), through(plain_apply), {"weights": masked})


_UNFUSED = functools.partial(Operation, has_hopper=False, has_every_derivative=True)
_PARTS = [
    _UNFUSED(
        "merge",
        _merge,
        "merge",
        _NO_BIAS | _NO_SCALE | _NO_INTEGERS | {Part.OPERATORS: "traced, it is PyTorch's operations"},
        _lifted("lses[0]", "lses[1]"),
        autocasts="outs[0] outs[1]",
    ),
    _UNFUSED(
        "scores",
        _scores,
        "neighborhood_scores",
        _BY_SHAPE | _NO_SOFTMAX | _WINDOW_FITS,
        autocasts="query key",
        shared="table",
    ),
    _UNFUSED(
        "apply",
        _apply,
        "neighborhood_apply",
        _ALL_SEE | _NO_SOFTMAX | _NO_INTEGERS | _WINDOW_FITS,
        autocasts="weights value",
    ),
]


# Morphological attention and the modules


def _padded_tokens(draw):
    """`x` with its lengths, and the rest of its `Case`."""
    lengths = draw.lengths(draw.queries)
    inputs = {"x": draw.normal(draw.batch, draw.queries, draw.heads * DIM), "key_lengths": lengths}
    bad = draw.listed([(2**31 - 1, -(2**31))[entry % 2] for entry in range(draw.batch)])
    rest = {"x": _past(lengths, draw.queries)}, {"key_lengths": bad}
    return inputs, rest


def _unpadded(t):
    return Lengths(t["key_lengths"], t["key_lengths"])


_LOOKING_BACK = Window(HUGE, 0, "end")


def _morphological_weights(draw, names):
    width = draw.heads * DIM
    w_phi, w_v = (draw.normal(width, width, deviation=width**-0.5) for _ in range(2))
    gates = [draw.normal(draw.heads, DIM, deviation=0.25, mean=0.5) for _ in range(2)]
    return dict(zip(names.split(), (w_phi, *gates, w_v), strict=True))


def _taus(draw):
    """Warm and cold heads in turn."""
    return torch.tensor([_TAUS[head % 2] for head in range(draw.heads)]).to(draw.device, draw.dtype)


def _morphological(aggregate):
    def make(draw):
        (inputs, rest), names = _padded_tokens(draw), "w_phi gate_q gate_k w_v"
        inputs |= _morphological_weights(draw, names) | ({} if aggregate == "softmax" else {"tau": _taus(draw)})
        options = {"aggregate": aggregate, "scale": 1.0 if draw.scale is None else draw.scale}

        def through(function):
            return lambda t: function(
                t["x"],
                *[t[name] for name in names.split()],
                pattern=_unpadded(t) & _LOOKING_BACK,
                tau=t.get("tau", 1.0),
                **options,
            )

        return Case(inputs, through(foveal.morphological_attention), through(definition), *rest)

    return make


def _lifted_gates(inputs, level):
    """Each channel adds about `-gate_q / 4` to a score, and a logit is that over the temperature."""
    coldest = min(_TAUS) if inputs.keys() & {"tau", "log_tau"} else 1
    return inputs | {"gate_q": inputs["gate_q"] - level * coldest * 4 / DIM}


def _through_module(module):
    names = [name for name, _ in module.named_parameters()]
    return lambda t: torch.func.functional_call(module, {name: t[name] for name in names}, (t["x"], _unpadded(t)))


def _morphological_module(draw):
    (inputs, rest), names = _padded_tokens(draw), "W_phi gate_q gate_k W_V"
    inputs |= _morphological_weights(draw, names) | {"log_tau": _taus(draw).log()}
    options = {"aggregate": "dilation", "scale": 1.0 if draw.scale is None else draw.scale}
    module = foveal.nn.MorphologicalAttention(
        draw.heads * DIM, draw.heads, DIM, _LOOKING_BACK, device="meta", **options
    )

    def plain(t):
        weights = [t[name] for name in names.split()]
        return definition(t["x"], *weights, t["log_tau"].exp(), pattern=_unpadded(t) & _LOOKING_BACK, **options)

    return Case(inputs, _through_module(module), plain, *rest)


def _attention_module(draw):
    (inputs, rest), heads = _padded_tokens(draw), [draw.heads, draw.kv_heads, draw.kv_heads]
    width, scale = draw.heads * DIM, draw.scale
    module = foveal.nn.Attention(width, draw.heads, _LOOKING_BACK, kv_heads=draw.kv_heads, scale=scale, device="meta")
    module.proj.bias = None  # It would hide the zeros of queries that see nothing.
    inputs |= {name: draw.normal(*each.shape, deviation=width**-0.5) for name, each in module.named_parameters()}

    def plain(t):
        operands = linear(t["x"], t["qkv.weight"], t["qkv.bias"]).unflatten(-1, (sum(heads), DIM)).split(heads, -2)
        return linear(dense_attention(*operands, _unpadded(t) & _LOOKING_BACK, scale)[0].flatten(-2), t["proj.weight"])

    return Case(inputs, _through_module(module), plain, *rest)


_ATTENTION_WEIGHTS, _MORPHOLOGICAL_WEIGHTS = "qkv.weight qkv.bias proj.weight", "W_phi gate_q gate_k W_V log_tau"
_LAYERS = [
    *(
        Operation(
            f"morphological {aggregate}",
            _morphological(aggregate),
            "morphological_attention",
            _NO_BIAS | _SOME_HEADS,
            _lifted_gates,
            autocasts="x w_phi gate_q gate_k w_v",
            shared="w_phi gate_q gate_k w_v tau",
            has_hopper=aggregate == "softmax",
            has_every_derivative=aggregate == "softmax",
        )
        for aggregate in ("softmax", "dilation", "erosion")
    ),
    Operation(
        "attention module",
        _attention_module,
        "nn.Attention",
        _NO_BIAS | _SOME_HEADS | {Part.LOGITS: "its logits are no input, and are those of `lengths`"},
        autocasts=f"x {_ATTENTION_WEIGHTS}",
        shared=_ATTENTION_WEIGHTS,
        unchecked=_ATTENTION_WEIGHTS,
        has_every_derivative=True,
    ),
    Operation(
        "morphological module",
        _morphological_module,
        "nn.MorphologicalAttention",
        _NO_BIAS | _SOME_HEADS,
        _lifted_gates,
        autocasts="x W_phi gate_q gate_k W_V",
        shared=_MORPHOLOGICAL_WEIGHTS,
        unchecked=_MORPHOLOGICAL_WEIGHTS,
        has_hopper=False,
    ),
]


# Block-sparse tensors. An input called `values`, with or without a suffix, lies under the layout with that suffix.


def _sparse(t, suffix=""):
    return BlockSparse(t[f"values{suffix}"], t[f"layout{suffix}"])


def _dense(t, suffix=""):
    return densified(t[f"values{suffix}"], t[f"layout{suffix}"].mask)


def _at(dense, layout):
    return compressed(dense, layout.mask, BLOCK)


def _present(t):
    return elements(t["layout"].mask, BLOCK)


def _matrix(draw, suffix="", *grid):
    layout = draw.layout(*grid)
    return {f"values{suffix}": draw.values(layout), f"layout{suffix}": layout}


def _side(tokens):
    return blocks_in(tokens) * BLOCK


def _of_a_matrix(ours, plain):
    return lambda draw: Case(_matrix(draw), ours, plain)


def _sparse_by_dense(draw):
    """Rows of `right` that meet only absent blocks are unused."""
    inputs = _matrix(draw) | {"right": draw.normal(draw.batch, _side(draw.keys), DIM)}
    unused = {"right": ~_present(inputs).any(-2)}
    return Case(inputs, lambda t: sparse.matmul(_sparse(t), t["right"]), lambda t: _dense(t) @ t["right"], unused)


def _dense_by_dense(draw):
    left, right = (draw.normal(draw.batch, _side(tokens), DIM) for tokens in (draw.queries, draw.keys))
    inputs = {"left": left, "right": right.mT, "layout": draw.layout()}
    return Case(
        inputs,
        lambda t: sparse.matmul(t["left"], t["right"], at=t["layout"]).values,
        lambda t: _at(t["left"] @ t["right"], t["layout"]),
        {"left": ~_present(inputs).any(-1)},
    )


def _sparse_by_sparse(draw):
    inputs = _matrix(draw) | _matrix(draw, " right", blocks_in(draw.keys), 2)
    return Case(
        inputs, lambda t: (_sparse(t) @ _sparse(t, " right")).to_dense(), lambda t: _dense(t) @ _dense(t, " right")
    )


def _sparse_softmax(draw):
    """The second row of every block holds only -inf."""
    inputs = _matrix(draw)
    inputs["values"][:, 1] = -math.inf

    def plain(t):
        visible = _present(t) & ~_dense(t).isneginf()
        return _at(dense_softmax(_dense(t).masked_fill(~visible, 0), visible), t["layout"])

    return Case(inputs, lambda t: _sparse(t).softmax().values, plain)


def _from_dense(draw):
    inputs = {"x": draw.normal(draw.batch, _side(draw.queries), _side(draw.keys)), "layout": draw.layout()}
    return Case(
        inputs,
        lambda t: BlockSparse.from_dense(t["x"], t["layout"], BLOCK).values,
        lambda t: _at(t["x"], t["layout"]),
        {"x": ~_present(inputs)},
    )


def _indexing(ours, plain):
    """`plain` gets the dense matrix and indices. Those out of range point to a column past the last, of zeros."""

    def make(draw):
        inputs = _matrix(draw)
        index = draw.integers(_side(draw.keys), inputs["layout"].count, BLOCK, BLOCK)
        wild = torch.tensor([-1, _side(draw.keys), 2**32, -HUGE] * (BLOCK // 4), device=draw.device)

        def through_dense(t):
            dense, index = _dense(t), densified(t["values index"], t["layout"].mask)
            columns = dense.shape[-1]
            index = index.masked_fill((index < 0) | (index >= columns) | ~_present(t), columns)
            return _at(plain(pad(dense, (0, 1)), pad(index, (0, 1), value=columns))[..., :columns], t["layout"])

        return Case(
            inputs | {"values index": index},
            lambda t: ours(_sparse(t), BlockSparse(t["values index"], t["layout"])).values,
            through_dense,
            bad_values={"values index": torch.where(draw.bools(*index.shape), index, wild)},
        )

    return make


def _sparse_attention(draw):
    scale, sides = draw.scale, {"query": draw.queries, "key": draw.keys, "value": draw.keys}
    inputs = {name: draw.normal(draw.batch, draw.heads, _side(tokens), DIM) for name, tokens in sides.items()}

    def ours(t):
        return sparse.attention(t["query"], t["key"], t["value"], t["layout"], scale=scale).transpose(1, 2).contiguous()

    def plain(t):
        return dense_attention(*(t[name].transpose(1, 2) for name in sides), Blocks(t["layout"].mask, BLOCK), scale)[0]

    return Case(inputs | {"layout": draw.layout(heads=[draw.heads])}, ours, plain)


def _sparse_biased_attention(draw):
    """The mask hides the second row of each of its blocks, and the bias has another layout."""
    scale, inputs = draw.scale, _sparse_attention(draw).inputs
    masked, biased = (draw.layout(heads=[draw.heads]) for _ in range(2))
    hidden = ~draw.bools(masked.count, BLOCK, BLOCK)
    hidden[:, 1] = True
    inputs |= {"values mask": hidden, "layout mask": masked, "values bias": draw.values(biased), "layout bias": biased}

    def ours(t):
        terms = {"mask": _sparse(t, " mask"), "bias": _sparse(t, " bias"), "scale": scale}
        return sparse.attention(t["query"], t["key"], t["value"], t["layout"], **terms).transpose(1, 2).contiguous()

    def plain(t):
        operands = (t[name].transpose(1, 2) for name in ("query", "key", "value"))
        return dense_attention(*operands, Mask(_present(t) & ~_dense(t, " mask")), scale, bias=_dense(t, " bias"))[0]

    return Case(inputs, ours, plain)


def _dense_by_sparse(draw):
    """Of several block columns, the first is empty. Columns of `left` that meet only absent blocks are unused."""
    mask = draw.layout().mask
    mask[..., :-1][..., :1] = False
    layout = Layout(mask)
    inputs = {
        "values": draw.values(layout),
        "layout": layout,
        "left": draw.normal(draw.batch, DIM, _side(draw.queries)),
    }
    unused = {"left": ~_present(inputs).any(-1)[:, None]}
    return Case(inputs, lambda t: sparse.matmul(t["left"], _sparse(t)), lambda t: t["left"] @ _dense(t), unused)


def _sparse_linear(draw):
    def through(function, matrix):
        return lambda t: function(matrix(t), t["weight"], t["bias"])

    inputs = _matrix(draw) | {"weight": draw.normal(DIM, _side(draw.keys)), "bias": draw.normal(DIM)}
    return Case(inputs, through(lambda *given: sparse.linear(*given).to_dense(), _sparse), through(linear, _dense))


def _column_softmax(t):
    return _at(dense_softmax(_dense(t), _present(t), -2), t["layout"])


def _row_maxima(t):
    return pad(_dense(t).masked_fill(~_present(t), -math.inf), (0, 1), value=-math.inf).amax(-1)


def _normalised(rows):
    """A GPU's autocast widens `layer_norm`."""
    return layer_norm(rows, rows.shape[-1:]).to(rows.dtype) if rows.shape[-1] else rows


def _last_wins(x, index):
    places = torch.arange(x.shape[-1], device=x.device).expand_as(index)
    last = torch.zeros_like(index).scatter_reduce(-1, index, places, "amax")
    return torch.zeros_like(x).scatter_add(-1, index, x.masked_fill(last.gather(-1, index) != places, 0))


def _arithmetic(draw):
    """Between layouts, and with a number, a dense matrix, and a number for each row and for each column."""
    rows, columns = _side(draw.queries), _side(draw.keys)
    shapes = {"dense": (rows, columns), "by_row": (rows, 1), "by_column": (1, columns)}
    inputs = _matrix(draw) | _matrix(draw, " right")
    inputs |= {name: draw.normal(draw.batch, *shape) for name, shape in shapes.items()}

    def ours(t):
        x, y = _sparse(t), _sparse(t, " right")
        results = x * y, x - y, (x / 2 - t["by_row"]) * t["by_column"] + t["dense"]
        return tuple(each.to_dense() for each in results)

    def plain(t):
        x, y = _dense(t), _dense(t, " right")
        return x * y, x - y, ((x / 2 - t["by_row"]) * t["by_column"] + t["dense"]).masked_fill(~_present(t), 0)

    return Case(inputs, ours, plain)


def _outer(draw):
    rows, columns = (draw.normal(draw.batch, _side(tokens)) for tokens in (draw.queries, draw.keys))
    inputs = {"rows": rows, "columns": columns, "layout": draw.layout()}

    def ours(t):
        return tuple(
            f(t["rows"], t["columns"], t["layout"]).values for f in (sparse.broadcast_add, sparse.broadcast_sub)
        )

    def plain(t):
        return tuple(_at(f(t["rows"][..., None], t["columns"][:, None]), t["layout"]) for f in (torch.add, torch.sub))

    return Case(inputs, ours, plain, {"rows": ~_present(inputs).any(-1)})


def _moving(ours, plain, block=BLOCK):
    """Of a matrix with two batch axes, the second of size 2, and an even number of block columns."""

    def make(draw):
        layout = draw.layout(None, 2 * blocks_in(draw.keys), heads=[2])
        inputs = {"values": draw.normal(layout.count, block, block), "layout": layout}
        return Case(inputs, lambda t: ours(_sparse(t)).to_dense(), lambda t: plain(_dense(t)))

    return make


def _on_blocks(name, make, covers, lacks, **rest):
    lacks = lacks | {Part.NO_HEADS: "it has no heads"}
    return _UNFUSED(f"sparse {name}", make, " ".join(f"sparse.{each}" for each in covers.split()), lacks, **rest)


_LINEAR = _NO_SOFTMAX | _NO_INTEGERS
_NO_ROWS = {Part.BLIND_ROWS: "its result has only the blocks that it reads"}
_SPARSE = [
    _on_blocks("by dense", _sparse_by_dense, "matmul BlockSparse Layout", _LINEAR, autocasts="values right"),
    _on_blocks("at a layout", _dense_by_dense, "matmul", _LINEAR | _NO_ROWS, autocasts="left right"),
    _on_blocks("by sparse", _sparse_by_sparse, "matmul", _LINEAR | _ALL_USED, autocasts="values"),
    _on_blocks("softmax", _sparse_softmax, "BlockSparse.softmax", _BY_SHAPE | _NO_SCALE, lifted=_lifted("values")),
    _on_blocks(
        "row sums",
        _of_a_matrix(lambda t: _sparse(t).sum(-1), lambda t: _dense(t).sum(-1)),
        "BlockSparse.sum",
        _LINEAR | _ALL_USED,
    ),
    _on_blocks(
        "to dense", _of_a_matrix(lambda t: _sparse(t).to_dense(), _dense), "BlockSparse.to_dense", _LINEAR | _ALL_USED
    ),
    _on_blocks("from dense", _from_dense, "BlockSparse.from_dense", _LINEAR | _NO_ROWS),
    _on_blocks(
        "transpose",
        _of_a_matrix(lambda t: _sparse(t).mT.values, lambda t: compressed(_dense(t).mT, t["layout"].mask.mT, BLOCK)),
        "BlockSparse.mT BlockSparse.transpose",
        _LINEAR | _ALL_USED | _NO_ROWS,
    ),
    _on_blocks(
        "gather",
        _indexing(lambda x, index: x.gather(-1, index), lambda x, index: x.gather(-1, index)),
        "BlockSparse.gather",
        _NO_SOFTMAX | _ALL_USED,
    ),
    _on_blocks(
        "scatter",
        _indexing(
            lambda x, index: x.scatter_sum(-1, index, x.layout),
            lambda x, index: torch.zeros_like(x).scatter_add(-1, index, x),
        ),
        "BlockSparse.scatter_sum",
        _NO_SOFTMAX | _ALL_USED,
    ),
    _attention("sparse attention", _sparse_attention, "sparse.attention", _BY_SHAPE),
]

_FURTHER_SPARSE = [
    _on_blocks("from the right", _dense_by_sparse, "matmul", _LINEAR, autocasts="values left"),
    _on_blocks(
        "linear",
        _sparse_linear,
        "linear",
        _LINEAR | _ALL_USED | {Part.BLIND_ROWS: "its bias reaches every row"},
        autocasts="values weight bias",
        shared="weight bias",
    ),
    _on_blocks(
        "column softmax",
        _of_a_matrix(lambda t: _sparse(t).softmax(-2).values, _column_softmax),
        "BlockSparse.softmax",
        _BY_SHAPE | _NO_SCALE | _NO_ROWS,
        lifted=_lifted("values"),
    ),
    _on_blocks(
        "row maxima", _of_a_matrix(lambda t: _sparse(t).amax(-1), _row_maxima), "BlockSparse.amax", _LINEAR | _ALL_USED
    ),
    _on_blocks(
        "mapped rows",
        _of_a_matrix(
            lambda t: _sparse(t).map_rows(_normalised).values, lambda t: _at(_normalised(_dense(t)), t["layout"])
        ),
        "BlockSparse.map_rows",
        _LINEAR | _ALL_USED | _NO_ROWS,
    ),
    _on_blocks(
        "overwriting scatter",
        _indexing(lambda x, index: x.scatter(-1, index, x.layout), _last_wins),
        "BlockSparse.scatter",
        _NO_SOFTMAX | _ALL_USED,
    ),
    _on_blocks("arithmetic", _arithmetic, "BlockSparse", _LINEAR | _ALL_USED, unchecked="dense by_row by_column"),
    _on_blocks("outer sums", _outer, "broadcast_add broadcast_sub", _LINEAR | _NO_ROWS),
    *(
        _on_blocks(name, _moving(*moves), f"BlockSparse.{name}", _LINEAR | _ALL_USED)
        for name, *moves in [
            ("repeat", *[lambda x: x.repeat(1, 1, 2, 1)] * 2),
            ("repeat_interleave", *[lambda x: x.repeat_interleave(2, 1)] * 2),
            ("reshape", *[lambda x: x.reshape(x.shape[0] * 2, *x.shape[2:])] * 2),
            ("split", lambda x: x.split(2), lambda x: torch.stack(x.tensor_split(2, -1), 2).flatten(1, 2)),
            ("merge", lambda x: x.merge(2), lambda x: torch.cat(x.split(1, 1), -1)),
            ("reblock", lambda x: x.reblock(BLOCK), lambda x: x, 2 * BLOCK),
        ]
    ),
    _on_blocks(
        "BSR",
        _of_a_matrix(lambda t: BlockSparse.from_bsr(_sparse(t).to_bsr()).to_dense(), _dense),
        "BlockSparse.from_bsr BlockSparse.to_bsr",
        _LINEAR
        | _ALL_USED
        | {Part.TRACING: "it waits for the device", Part.TRANSFORMS: "PyTorch's BSR tensors refuse them"},
    ),
    _attention(
        "sparse biased attention",
        _sparse_biased_attention,
        "sparse.attention",
        _BY_SHAPE | {Part.ONE_GRAPH: "a side of one cell of the mask has its own graph"},
    ),
]

_FURTHER = [each._replace(is_thorough=True) for each in (*_FURTHER_ATTENTION, *_FURTHER_SPARSE)]
OPERATIONS = [*_ATTENTION, *_PARTS, *_LAYERS, *_SPARSE, *_FURTHER]

NOT_ON_A_GPU = ["prepare", "sdpa bias", "sparse by sparse", "volume blocks", "sparse linear", "sparse biased attention"]
"""They would compile many kernels. `prepared`, `scored`, `blocks` and the other products go through the same code."""
GPU_VARIANTS = {
    "scattered views": ["causal", "merge", "apply"],
    "another dtype": ["causal"],
    "scales": ["scored"],
    "one token": [each.name for each in OPERATIONS if each.name not in ("neighborhood", "scored", "volume")],
    "TF32": ["causal", "sparse by dense"],
}
"""Each of these compiles kernels of its own, so on a GPU only the entries listed take it. The interpreter runs all."""

_METHODS = "sparse.BlockSparse.{}"
WITHOUT_AN_ENTRY = {
    "is a namespace, whose names count one by one": ["nn", "sparse"],
    "computes no tensor from floats": [
        *["Pattern", "UnsupportedError", "explain", "plot"],
        *map("sparse.{}_layout".format, ["causal", "full", "product", "reached"]),
        *["sparse.layout_of", "sparse.causal_mask"],
    ],
    "translates onto the operations in the table": ["compat", "integrations"],
    "needs several processes, which test_distributed.py starts": ["distributed"],
    "is a language, whose kernels are the user's": ["tile"],
    "reads or wraps the values": [
        *map(_METHODS.format, ["values", "layout", "block_size", "shape", "ndim", "dtype", "device"]),
        *map(_METHODS.format, ["to", "detach", "clone", "requires_grad", "requires_grad_", "grad"]),
        *map(_METHODS.format, ["cpu", "cuda", "half", "bfloat16", "float", "double", "copy_"]),
        *map(_METHODS.format, ["is_meta", "is_floating_point", "is_complex"]),
    ],
    "is PyTorch's operations on the values": [
        *map(_METHODS.format, ["map", "abs", "exp", "log", "relu", "sigmoid", "sqrt", "tanh"]),
    ],
}
"""The other public names, by reason."""
