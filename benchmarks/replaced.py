"""Measure the host time that a replaced name adds to foveal's own call: `python benchmarks/replaced.py FOLDER`.

The tensors are on the GPU if there is one, and otherwise on the CPU.
"""

import functools
import importlib
import json
import statistics
import sys
import time
from collections.abc import Callable
from pathlib import Path

import torch

import foveal
from foveal import sparse
from foveal._bench import results

Pair = tuple[Callable[[], object], Callable[[], object]]
ROUNDS, AT_A_TIME = 100, 20


def natten_calls() -> dict[str, Pair]:
    foveal.compat.install("natten")
    import natten

    x, rpb, window = torch.randn(1, 3, 3, 2, 8), torch.randn(2, 5, 5), foveal.Neighborhood(3)
    first, attn, flat, lse = (
        torch.randn(1, 2, 3, 3, 8),
        torch.randn(1, 2, 3, 3, 9),
        x.flatten(1, 2),
        torch.randn(1, 9, 2),
    )
    ends = torch.tensor([0, 4, 9]).int()
    return {
        "natten.na2d": (lambda: natten.na2d(x, x, x, (3, 3)), lambda: foveal.attention(x, x, x, window)),
        "natten.attention": (
            lambda: natten.attention(flat, flat, flat, False, None, None, None, ends, ends, 5, 5),
            lambda: foveal.attention(flat, flat, flat, foveal.Packed(ends, ends)),
        ),
        "natten.merge_attentions": (
            lambda: natten.merge_attentions([flat, flat], [lse, lse]),
            lambda: foveal.merge([flat, flat], [lse, lse]),
        ),
        "natten2dqkrpb": (
            lambda: natten.functional.natten2dqkrpb(first, first, rpb, 3, 1),
            lambda: (
                foveal.neighborhood_scores(
                    first.movedim(1, 3), first.movedim(1, 3), window, bias=foveal.RelativeBias(rpb)
                )
                .movedim(3, 1)
                .contiguous()
            ),
        ),
        "natten2dav": (
            lambda: natten.functional.natten2dav(attn, first, 3, 1),
            lambda: (
                foveal.neighborhood_apply(attn.movedim(1, 3), first.movedim(1, 3), window).movedim(3, 1).contiguous()
            ),
        ),
    }


def blksprs_calls() -> dict[str, Pair]:
    """Where a call returns a layout or padded blocks, the native side makes them too."""
    foveal.compat.install("blksprs")
    from blksprs import BlksprsTensor, ops

    mask, values, dense = torch.ones(1, 2, 2).tril().bool(), torch.randn(3, 16, 16), torch.randn(1, 32, 32)
    layout, blocks = sparse.Layout(mask), BlksprsTensor.wrap(values)
    x = sparse.BlockSparse(values, layout)
    return {
        "blksprs.ops.to_sparse": (lambda: ops.to_sparse(dense, mask, 16), lambda: x.from_dense(dense, layout, 16)),
        "blksprs.ops.matmul": (
            lambda: ops.matmul(blocks, mask, blocks, mask, mask, 16),
            lambda: sparse.matmul(x, x, at=layout),
        ),
        "blksprs.ops.softmax": (lambda: ops.softmax(blocks, mask, 16), x.softmax),
        "blksprs.ops.flash_attention": (
            lambda: ops.flash_attention(blocks, mask, blocks, mask, blocks, mask, mask, 16),
            lambda: sparse.attention(x, x, x, layout),
        ),
        "blksprs.ops.split": (lambda: ops.split(blocks, mask, 2, 2, 16), lambda: x.split(2).layout.mask),
        "blksprs.ops.misc.row_wise_sum": (
            lambda: ops.misc.row_wise_sum(blocks, mask, 16),
            lambda: (torch.nn.functional.pad(x.sum(-1).view(-1, 16, 1), (0, 15)), layout.mask),
        ),
    }


def morphottention_calls() -> dict[str, Pair]:
    foveal.compat.install("morphottention")
    from morphottention import morpho_attention

    tensors = torch.randn(1, 4, 8), torch.randn(8, 8), *torch.randn(2, 1, 8), torch.randn(8, 8)
    return {
        "morpho_attention": (lambda: morpho_attention(*tensors, 1, 8), lambda: foveal.morphological_attention(*tensors))
    }


def flash_attn_calls(version: str, name: str) -> dict[str, Pair]:
    """The native call appends nothing, so the drop-in's appending counts as added."""
    foveal.compat.install("flash_attn", version)
    module, causal = importlib.import_module(name), foveal.Causal("end")
    query, *new = torch.randn(3, 2, 1, 2, 64, dtype=torch.float16)
    keys, values = torch.randn(2, 2, 256, 2, 64, dtype=torch.float16)
    lengths, ends, flat = torch.tensor([3, 9]).int(), torch.tensor([0, 100, 256]).int(), keys[0]
    cos, sin = torch.randn(2, 256, 32, dtype=torch.float16)
    step = functools.partial(module.flash_attn_with_kvcache, query, keys, values, cache_seqlens=lengths, causal=True)

    def decode() -> torch.Tensor:
        return foveal.attention(query, keys, values, foveal.Lengths(lengths) & causal)

    return {
        f"{name}.flash_attn_func": (
            lambda: module.flash_attn_func(keys, keys, values, causal=True),
            lambda: foveal.attention(keys, keys, values, causal),
        ),
        f"{name}.flash_attn_varlen_func": (
            lambda: module.flash_attn_varlen_func(flat, flat, flat, ends, ends, 156, 156, causal=True),
            lambda: foveal.attention(flat[None], flat[None], flat[None], foveal.Packed(ends) & causal)[0],
        ),
        f"{name}.flash_attn_with_kvcache": (step, decode),
        f"{name}.flash_attn_with_kvcache(k, v, rotary_cos, rotary_sin)": (
            lambda: step(*new, rotary_cos=cos, rotary_sin=sin),
            decode,
        ),
    }


def _seconds(call: Callable[[], object]) -> float:
    start = time.perf_counter()
    call()
    return time.perf_counter() - start


def added_microseconds(pairs: dict[str, Pair]) -> dict[str, float]:
    """The median difference between calls that follow each other, since the host's speed drifts by more than that."""
    differences: dict[str, list[float]] = {name: [] for name in pairs}
    for _ in range(ROUNDS):
        for name, (replaced, native) in pairs.items():
            if torch.cuda.is_available():
                torch.cuda.synchronize()  # Or a full queue would make calls wait.
            differences[name] += [_seconds(replaced) - _seconds(native) for _ in range(AT_A_TIME)]
    return {name: 1e6 * statistics.median(each) for name, each in differences.items()}


def main(folder: Path) -> None:
    torch.set_num_threads(1)
    device = "cuda" if torch.cuda.is_available() else "cpu"
    setting = results.setting(device)  # Before the stand-ins, which would count as installed peers.
    with torch.device(device):
        pairs = natten_calls() | blksprs_calls() | morphottention_calls()
        pairs |= flash_attn_calls("2", "flash_attn") | flash_attn_calls("3", "flash_attn_interface")
    added = added_microseconds(pairs)
    costs = {f"Added by `{name}`": f"{microseconds:.0f} µs" for name, microseconds in added.items()}
    text = json.dumps({"setting": setting, "costs": costs}, indent=1, ensure_ascii=False)
    (folder / "costs").mkdir(parents=True, exist_ok=True)
    results.file_for(folder / "costs", f"replaced {setting['device']}").write_text(text + "\n", encoding="utf-8")
    print(text)


if __name__ == "__main__":
    main(Path(sys.argv[1]))
