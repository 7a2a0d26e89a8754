"""attention-gym's masks and mods, through `foveal.flex_attention` and through compiled FlexAttention.

    pip install --no-deps attn-gym
    python benchmarks/gym.py [--check] [NAME ...]

It times both on a GPU, each with a `BlockMask` that is made beforehand. `--check` instead compares outputs and
gradients with uncompiled FlexAttention in float64, on any device.
"""

import argparse
import contextlib
import functools
import sys
import warnings

import torch
from attn_gym import masks, mods
from torch._dynamo.exc import BackendCompilerFailed
from torch._inductor.exc import InductorError
from torch.nn.attention.flex_attention import create_block_mask, create_mask, flex_attention
from turns import Turn, in_turns

import foveal
from foveal._bench import timing

BATCH, HEADS = 2, 16
SIDE, CHECKED_SIDE = 64, 16  # Of a square of tokens.


def cases(side: int, device: str) -> dict:
    """Return by name a `mask_mod`, or a function from leaves to a `score_mod` and those leaves' shapes."""
    tokens, tile = side * side, side // 4

    def ints(high, *shape):
        return torch.randint(high, shape, device=device)

    offsets = torch.tensor([0, tokens // 7, tokens // 3, tokens - 9, tokens], device=device)
    intervals = torch.stack([offsets[:-1], offsets[1:] + 5], 1)
    parents = [-1, *(n // 2 for n in range(tokens - 1))]
    distances = functools.cache(lambda: ints(7, BATCH, tokens, tokens).int())
    paths = functools.cache(lambda: ints(5, BATCH, tokens, tokens, 3).int())
    frames = {"prompt_length": 0, "num_frames": 4, "token_per_frame": tokens // 4}
    return {
        "causal": lambda: masks.causal_mask,
        "sliding-window": lambda: masks.generate_sliding_window(tokens // 8),
        "dilated-window": lambda: masks.generate_dilated_sliding_window(tokens // 8, 3),
        "global-window": lambda: masks.generate_global_sliding_window(tokens // 16, ints(tokens // 4, tokens) == 0),
        "prefix-lm": lambda: masks.generate_prefix_lm_mask(tokens // 4),
        "documents": lambda: masks.generate_doc_mask_mod(masks.causal_mask, offsets),
        "packed-documents": lambda: masks.generate_packed_causal_doc_mask_mod(offsets),
        "shared-prefix": lambda: masks.generate_shared_prefix_mask_mod(offsets, offsets.new_tensor([0, 0, 2, 0])),
        "batchify": lambda: masks.batchify_mask_mod(masks.causal_mask, tokens // 4),
        "block-diffusion": lambda: masks.generate_block_diffusion_mask(tokens // 2, 16),
        "flamingo": lambda: masks.generate_vision_cross_attention_mask_mod(intervals, tokens // 4),
        "jetspec-tree": lambda: masks.generate_jetspec_tree_causal_mask_mod(
            0, masks.jetspec.build_tree_ancestor_matrix(parents, device)
        ),
        "jetspec-training": lambda: masks.generate_jetspec_training_mask_mod(tokens // 8, 12),
        "natten": lambda: masks.generate_natten(side, side, 7, 7),
        "natten-tiled": lambda: masks.generate_tiled_natten(side, side, 7, 7, 8, 8),
        "natten-morton": lambda: masks.generate_morton_natten(side, side, 7, 7),
        "sta-2d": lambda: masks.generate_sta_mask_mod_2d((side, side), (3 * tile, 3 * tile), (tile, tile)),
        "sta-3d": lambda: masks.generate_sta_mask_mod_3d((4, side // 2, side // 2), (2, tile, tile), (2, tile, tile)),
        "svg-spatial": lambda: masks.generate_spatial_head_mask_mod(**frames, round_width=tokens // 32),
        "svg-temporal": lambda: masks.generate_temporal_head_mask_mod(**frames, width=1),
        "vsa": lambda: masks.generate_vsa_mask_mod(ints(tokens // 64, BATCH, HEADS, tokens // 64, 2), 64),
        "alibi": (lambda: mods.generate_alibi_bias(HEADS),),
        "softcap": (lambda: mods.generate_tanh_softcap(30),),
        "softcap-approx": (lambda: mods.generate_tanh_softcap(30, approx=True),),
        "sandwich": (lambda: mods.generate_sandwich_bias(HEADS, tokens, device=device),),
        "activation": (mods.generate_activation_score_mod,),
        "graphormer": (lambda table: mods.generate_graphormer_spatial_bias(table, distances()), (HEADS, 7)),
        "graphormer-edges": (
            lambda table: mods.generate_graphormer_edge_bias(table, paths(), distances() % 4),
            (HEADS, 3, 5),
        ),
        "mla-rope": (
            lambda query, key: mods.generate_mla_rope_score_mod(query.detach(), key.detach(), HEADS, 0.1),
            (BATCH, HEADS, tokens, 32),
            (BATCH, 1, tokens, 32),
        ),
    }


def prepare(case, tokens: int, dim: int, dtype: torch.dtype, device: str) -> tuple:
    """Return the leaves, a function from those after the value to the `score_mod`, and the mask. Mods are causal."""
    make, *shapes = case if isinstance(case, tuple) else (lambda: None,)
    mask_mod = masks.causal_mask if isinstance(case, tuple) else case()
    planes = (BATCH, HEADS) if "vsa" in mask_mod.__name__ else (None, None)
    leaves = [torch.randn(BATCH, tokens, HEADS, dim, device=device, dtype=dtype).transpose(1, 2) for _ in range(3)]
    leaves += [torch.randn(shape, device=device, dtype=torch.promote_types(dtype, torch.float32)) for shape in shapes]
    return (
        [leaf.requires_grad_() for leaf in leaves],
        make,
        create_block_mask(mask_mod, *planes, tokens, tokens, device),
    )


def differentiate(out: torch.Tensor, leaves: list, grad: torch.Tensor) -> tuple:
    return torch.autograd.grad(out, leaves, grad, retain_graph=True, allow_unused=True, materialize_grads=True)


def check(case, tokens: int, device: str) -> str:
    """Compare the output with FlexAttention's. That has no backward on a CPU, so gradients go through `torch.vmap`."""
    leaves, make, mask = prepare(case, tokens, 16, torch.float32, device)
    exact = [leaf.detach().double().requires_grad_() for leaf in leaves]
    got, score_mod = foveal.flex_attention(*leaves[:3], make(*leaves[3:]), mask), make(*exact[3:])
    with torch.no_grad(), warnings.catch_warnings(action="ignore"):
        want = flex_attention(*(each.detach() for each in exact[:3]), score_mod, mask)
    scores = exact[0] @ exact[1].mT / 4
    if score_mod is not None:
        pairs = torch.cartesian_prod(*(torch.arange(size, device=device) for size in scores.shape)).unbind(1)
        scores = torch.vmap(score_mod)(scores.flatten(), *pairs).view(scores.shape)
    visible = create_mask(mask.mask_mod, BATCH, HEADS, tokens, tokens, device)
    dense = scores.masked_fill(~visible, -1e300).softmax(-1).mul(visible) @ exact[2]
    grad = torch.randn_like(got)
    results = zip(
        (got, *differentiate(got, leaves, grad)), (want, *differentiate(dense, exact, grad.double())), strict=True
    )
    error = max(((a - b).abs().max() / b.abs().max().clamp_min(1)).item() for a, b in results)
    return f"largest error {error:.1e}" + (" WRONG" if not error < 1e-4 else "")


def time(name: str, turn: Turn) -> None:
    torch.compiler.reset()
    torch.manual_seed(0)
    leaves, make, mask = prepare(cases(SIDE, "cuda")[name], SIDE * SIDE, 128, torch.bfloat16, "cuda")
    sides = {"foveal": foveal.flex_attention, "flex": torch.compile(flex_attention, dynamic=False)}
    score_mod, grad = make(*leaves[3:]), torch.randn_like(leaves[0])
    forward, outs, backward = {}, {}, {}
    for side, attend in sides.items():
        call = functools.partial(attend, *leaves[:3], score_mod, mask)
        with contextlib.suppress(BackendCompilerFailed, InductorError):  # FlexAttention cannot compile a few.
            out = call()
            differentiate(out, leaves, grad)
            forward[side], outs[side], backward[side] = call, out, functools.partial(differentiate, out, leaves, grad)
    turn()
    times = [timing.race(calls, "gpu") for calls in (forward, backward)]
    if "flex" not in outs:
        passes, remark = (f"{each['foveal']:8.3f} {'':8} ms {'':7}" for each in times), "FlexAttention fails"
    else:
        apart = ((outs["foveal"] - outs["flex"]).float().norm() / outs["flex"].float().norm()).item()
        passes = (f"{t['foveal']:8.3f} {t['flex']:8.3f} ms {t['flex'] / t['foveal']:6.2f}×" for t in times)
        remark = f"outputs {apart:.0e} apart"
    print(f"{name:18} {'   '.join(passes)}   {remark}", flush=True)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--check", action="store_true")
    parser.add_argument("names", nargs="*")
    options, device = parser.parse_args(), "cuda" if torch.cuda.is_available() else "cpu"
    every = cases(CHECKED_SIDE, device)
    if not options.check:
        return in_turns(time, options.names or list(every))
    for name in options.names or every:
        torch.manual_seed(0)
        print(f"{name:18} {check(every[name], CHECKED_SIDE**2, device)}", flush=True)
    return 0


if __name__ == "__main__":
    sys.exit(main())
