"""Time foveal on one CPU thread against what a user would call instead: `python benchmarks/cpu.py [WORDS]`.

Only rows whose name holds all of WORDS run. Times are the least CPU time of calls that take turns. PyTorch gets ready
masks, and the fastest of a row's peers counts. `Lengths` and `Packed` are built inside the call.
"""

import copy
import itertools
import math
import sys
import time
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn.attention.flex_attention import create_block_mask
from torch.nn.functional import scaled_dot_product_attention

import foveal
from foveal import Blocks, Causal, Lengths, Mask, Neighborhood, OnGrid, Packed, Partition, Window

Call = tuple[Callable[..., Tensor], list[Tensor]]
"""A function and its arguments. A row gives foveal's, and then its peers'."""
Heads = tuple[int, int, int]
"""Query heads, key heads and dim."""


def draw(batch: int, queries: tuple[int, ...], keys: tuple[int, ...], heads: Heads) -> list[Tensor]:
    shapes = (*queries, heads[0]), (*keys, heads[1]), (*keys, heads[1])
    return [torch.randn(batch, *shape, heads[2]) for shape in shapes]


def sdpa(*inputs: Tensor, **options: Any) -> Tensor:
    """Call PyTorch on heads-last query, key and value, and perhaps a bias."""
    heads_first = (x.flatten(1, -3).transpose(1, 2) for x in inputs[:3])
    return scaled_dot_product_attention(*heads_first, *inputs[3:], enable_gqa=True, **options)


def additive(visible: Tensor) -> Tensor:
    return torch.zeros(visible.shape).masked_fill_(~visible, -math.inf)


def attention(
    batch: int, tokens: tuple[int, ...], heads: Heads, pattern: Any = None, keys: int = 0, ours: Any = None
) -> list[Call]:
    inputs, options = draw(batch, tokens, (keys,) if keys else tokens, heads), {"is_causal": pattern == Causal()}
    if pattern is not None and pattern != Causal():
        visible = pattern.visible if isinstance(pattern, Mask) else pattern.to_dense(tokens)
        options["attn_mask"] = additive(visible)
    return [(ours or partial(foveal.attention, pattern=pattern), inputs), (partial(sdpa, **options), inputs)]


def biased(batch: int, tokens: int, heads: Heads, is_learned: bool) -> list[Call]:
    inputs, bias = draw(batch, (tokens,), (tokens,), heads), torch.randn(1, heads[0], tokens, tokens)
    if is_learned:
        return [(lambda *x: foveal.attention(*x[:3], bias=x[3]), [*inputs, bias]), (sdpa, [*inputs, bias])]
    return [(partial(foveal.attention, bias=bias), inputs), (partial(sdpa, attn_mask=bias), inputs)]


def growing(keys: int, heads: Heads) -> list[Call]:
    def call(function: Callable[..., Tensor]) -> Call:
        ends = itertools.count(keys)
        return lambda query, key, value: function(query, key[:, : (end := next(ends))], value[:, :end]), inputs

    inputs = draw(1, (1,), (4 * keys,), heads)
    return [call(foveal.attention), call(sdpa)]


def sequences(count: int, shortest: int, longest: int, heads: Heads, options: str) -> list[Call]:
    """`options` has any of `packed`, `causal`, `decode`, `skewed` for mostly short ones, `both` for query lengths."""
    shares = torch.rand(count, dtype=torch.float32) ** (8 if "skewed" in options else 1)
    lengths = shortest + (shares * (longest + 1 - shortest)).long()
    is_causal, queries = "causal" in options, 1 if "decode" in options else longest
    padded, is_real = draw(count, (queries,), (longest,), heads), torch.arange(longest) < lengths[:, None]
    mask = is_real[:, None, None].expand(-1, 1, queries, -1).tril() if is_causal else is_real[:, None, None]
    offsets, counts = torch.cat([lengths.new_zeros(1), lengths.cumsum(0)]), lengths.tolist()

    def ours(*inputs: Tensor) -> Tensor:
        pattern = Packed(offsets) if "packed" in options else Lengths(lengths, lengths if "both" in options else None)
        return foveal.attention(*inputs, pattern & Causal() if is_causal else pattern)

    def looped(*inputs: Tensor) -> Tensor:
        documents = zip(*(x.transpose(1, 2).split(counts, 2) for x in inputs), strict=True)
        return torch.cat([scaled_dot_product_attention(*d, is_causal=is_causal, enable_gqa=True) for d in documents], 2)

    masked = partial(sdpa, attn_mask=mask), padded
    if "packed" not in options:
        return [(ours, padded), masked]
    packed = [x[is_real][None] for x in padded]
    return [(ours, packed), (looped, packed), *([masked] if longest <= 64 else [])]


def module(batch: int, tokens: int, dim: int, heads: int, wrap: Any = lambda function: function) -> list[Call]:
    x, stock = [torch.randn(batch, tokens, dim)], torch.nn.MultiheadAttention(dim, heads, batch_first=True)
    return [(wrap(foveal.nn.Attention(dim, heads)), x), (wrap(lambda x: stock(x, x, x, need_weights=False)[0]), x)]


def drop_in(batch: int, tokens: int, heads: Heads, is_padded: bool) -> list[Call]:
    inputs = [x.transpose(1, 2).contiguous() for x in draw(batch, (tokens,), (tokens,), heads)]
    is_real = torch.arange(tokens) < torch.randint(tokens // 2, tokens, (batch, 1, 1, 1))
    options: Any = {"attn_mask": is_real} if is_padded else {"is_causal": True}
    return [
        (partial(f, **options), inputs) for f in (foveal.scaled_dot_product_attention, scaled_dot_product_attention)
    ]


def flex(batch: int, tokens: int, heads: Heads) -> list[Call]:
    mask = create_block_mask(lambda b, h, i, j: (j <= i) & (i - j <= 200), None, None, tokens, tokens, "cpu")

    def ours(*inputs: Tensor) -> Any:
        return foveal.flex_attention(*(x.transpose(1, 2) for x in inputs), block_mask=mask)

    return attention(batch, (tokens,), heads, Window(200, 0), ours=ours)


def replaced(package: str, function: str, batch: int, tokens: Any, heads: Heads, pattern: Any, **options: Any) -> Any:
    foveal.compat.install(package)
    return attention(batch, tokens, heads, pattern, ours=partial(getattr(__import__(package), function), **options))


def language_model(kind: str, batch: int, tokens: int, is_padded: bool) -> list[Call]:
    import transformers

    foveal.integrations.transformers.register()
    sizes = {"hidden_size": 256, "intermediate_size": 768, "num_hidden_layers": 2, "num_attention_heads": 4}
    config = transformers.AutoConfig.for_model(kind, vocab_size=99, num_key_value_heads=2, use_cache=False, **sizes)
    mask = (torch.arange(tokens) < torch.randint(tokens // 2, tokens, (batch, 1))).long() if is_padded else None

    def build(name: str) -> Call:
        model = transformers.AutoModel.from_config(copy.deepcopy(config), attn_implementation=name).eval()
        return lambda x: model(inputs_embeds=x, attention_mask=mask)[0], [torch.randn(batch, tokens, 256)]

    return [build("foveal"), build("sdpa")]


def image_model(pattern: Any) -> list[Call]:
    import diffusers

    stock = diffusers.DiTTransformer2DModel(4, 64, num_layers=2, sample_size=64).eval()
    ours, zero = copy.deepcopy(stock), torch.zeros(1, dtype=torch.long)
    foveal.integrations.diffusers.apply(ours, pattern)
    return [(lambda x, model=model: model(x, zero, zero)[0], [torch.randn(1, 4, 64, 64)]) for model in (ours, stock)]


ROWS: dict[str, Callable[[], list[Call]]] = {
    "Dense, 1 of 16, 4 x 32": lambda: attention(1, (16,), (4, 4, 32)),
    "Dense, 64 of 50, 4 x 32": lambda: attention(64, (50,), (4, 4, 32)),
    "Dense, 4 of 197, 6 x 64": lambda: attention(4, (197,), (6, 6, 64)),
    "Dense, 1 of 1500, 4 x 64": lambda: attention(1, (1500,), (4, 4, 64)),
    "Dense, 2 of 1024 on 77 keys, 8 x 40": lambda: attention(2, (1024,), (8, 8, 40), keys=77),
    "Causal, 8 of 100, 4 x 64": lambda: attention(8, (100,), (4, 4, 64), Causal()),
    "Causal, 1 of 700, 8 on 2 x 128": lambda: attention(1, (700,), (8, 2, 128), Causal()),
    "Causal, 1 of 3000, 2 x 64": lambda: attention(1, (3000,), (2, 2, 64), Causal()),
    "Decoding, 1 of 300, 12 x 64": lambda: attention(1, (1,), (12, 12, 64), keys=300),
    "Decoding, 1 of 1000 and growing, 8 x 64": lambda: growing(1000, (8, 8, 64)),
    "Decoding, 4 of 2000, 16 on 4 x 128": lambda: attention(4, (1,), (16, 4, 128), keys=2000),
    "Window of 200, 1 of 1500, 4 x 64": lambda: attention(1, (1500,), (4, 4, 64), Window(200, 0)),
    "Mask, random, 4 of 300, 4 x 64": lambda: attention(4, (300,), (4, 4, 64), Mask(torch.rand(300, 300) < 0.5)),
    "Mask for each head, 4 of 200, 4 x 64": lambda: attention(
        4, (200,), (4, 4, 64), Mask(torch.rand(4, 4, 200, 200) < 0.5)
    ),
    "Bias, fixed, 4 of 300, 4 x 64": lambda: biased(4, 300, (4, 4, 64), False),
    "Bias, learned, 4 of 300, 4 x 64": lambda: biased(4, 300, (4, 4, 64), True),
    "Neighborhood of 7, 8 of 14 x 14, 4 x 32": lambda: attention(8, (14, 14), (4, 4, 32), Neighborhood(7)),
    "Partition of 7, 2 of 28 x 28, 4 x 32": lambda: attention(2, (28, 28), (4, 4, 32), Partition(7, 3)),
    "OnGrid, 2 of 1 + 24 x 24, 4 x 64": lambda: attention(2, (577,), (4, 4, 64), OnGrid(Neighborhood(7), (24, 24), 1)),
    "Blocks, a quarter, 1 of 1024, 4 x 64": lambda: attention(
        1, (1024,), (4, 4, 64), Blocks(torch.rand(16, 16).argsort() < 4, 64)
    ),
    "nn.Attention, 8 of 197, 4 x 64": lambda: module(8, 197, 256, 4),
    "nn.Attention, compiled, 8 of 197, 4 x 64": lambda: module(8, 197, 256, 4, torch.compile),
    "scaled_dot_product_attention, causal, 2 of 512, 4 x 64": lambda: drop_in(2, 512, (4, 4, 64), False),
    "scaled_dot_product_attention, padded, 8 of 200, 4 x 64": lambda: drop_in(8, 200, (4, 4, 64), True),
    "flex_attention, window of 200, 1 of 1024, 4 x 64": lambda: flex(1, 1024, (4, 4, 64)),
    "flash_attn, causal, 2 of 512, 4 x 64": lambda: replaced(
        "flash_attn", "flash_attn_func", 2, (512,), (4, 4, 64), Causal(), causal=True
    ),
    "natten, 7, 2 of 28 x 28, 4 x 32": lambda: replaced(
        "natten", "na2d", 2, (28, 28), (4, 4, 32), Neighborhood(7), kernel_size=7
    ),
    "transformers, Llama, 2 of 400": lambda: language_model("llama", 2, 400, False),
    "transformers, BERT, padded, 8 of 100": lambda: language_model("bert", 8, 100, True),
    "diffusers, DiT, 32 x 32": lambda: image_model(None),
    "diffusers, DiT, 32 x 32, Neighborhood of 9": lambda: image_model(Neighborhood(9)),
}
for count, shortest, longest, heads, options in [
    (2000, 1, 16, (2, 2, 32), ""),
    (2000, 1, 64, (2, 2, 32), ""),
    (1024, 1, 8, (4, 4, 16), ""),
    (1024, 5, 40, (4, 4, 32), "causal"),
    (256, 1, 50, (8, 8, 32), "both"),
    (64, 20, 128, (12, 12, 64), ""),
    (32, 120, 128, (12, 12, 64), ""),
    (256, 32, 32, (4, 4, 64), ""),
    (32, 8, 512, (8, 2, 64), "skewed causal"),
    (8, 10, 64, (4, 4, 32), ""),
    (1, 100, 100, (8, 8, 64), ""),
    (2, 1500, 2048, (4, 4, 64), ""),
    (64, 100, 1024, (16, 4, 64), "decode"),
    (1024, 1, 64, (4, 4, 32), "decode"),
    (2048, 64, 64, (1, 1, 32), "packed"),
    (8192, 1, 8, (2, 2, 32), "packed"),
    (128, 22, 157, (12, 12, 64), "packed"),
    (16, 75, 525, (8, 2, 128), "packed causal"),
    (512, 2, 600, (2, 2, 32), "packed skewed causal"),
    (3, 1000, 3000, (2, 2, 64), "packed causal"),
    (3, 1000, 3000, (2, 2, 64), "packed"),
]:
    name = "Sequences, {} of {} to {}, {} on {} x {} {}".format(count, shortest, longest, *heads, options)
    ROWS[name] = partial(sequences, count, shortest, longest, heads, options)


def measure(calls: list[Call], seconds: float = 0.5) -> list[list[float]]:
    """Return each call's milliseconds, forward without a gradient and backward, from at least three rounds."""
    best, rounds, end = [[math.inf, math.inf] for _ in calls], 0, time.process_time() + seconds
    while rounds < 3 or time.process_time() < end:
        rounds += 1
        for times, (function, inputs) in zip(best, calls, strict=True):
            with torch.no_grad():
                start = time.process_time()
                function(*inputs)
                times[0] = min(times[0], 1e3 * (time.process_time() - start))
            leaves = [x.detach().requires_grad_() for x in inputs]
            out = function(*leaves)
            grad = torch.ones_like(out)
            start = time.process_time()
            torch.autograd.grad(out, leaves, grad)
            times[1] = min(times[1], 1e3 * (time.process_time() - start))
    return best


def main(words: list[str]) -> None:
    torch.set_num_threads(1)
    print(f"{'':66}{'forward: ms, peer, speed':>25}{'backward':>26}")
    for dtype in torch.float32, torch.bfloat16:
        for row, make_calls in ROWS.items():
            name = f"{str(dtype).removeprefix('torch.')} {row}"
            if all(word in name for word in words):
                torch.manual_seed(0)
                torch.set_default_dtype(dtype)
                ours, *peers = measure(make_calls())
                pairs = zip(ours, map(min, zip(*peers, strict=True)), strict=True)
                print(f"{name:66}", *(f"{a:9.2f}{b:9.2f}{b / a:6.2f}x" for a, b in pairs), flush=True)


if __name__ == "__main__":
    main(sys.argv[1:])
