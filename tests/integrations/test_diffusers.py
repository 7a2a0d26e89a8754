"""Patterns in diffusers' transformers, against the stock models. diffusers is imported late, as that takes seconds."""

import contextlib
import copy
import functools
import importlib.util
import io
import math
import types
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import torch.nn.functional as F
from torch.utils._pytree import tree_map_only

import foveal
from foveal import Neighborhood
from foveal.integrations._diffusers import product
from foveal.integrations._diffusers.product import Takeover, Tokens
from foveal.integrations.diffusers import PatternProcessor, apply, remove

pytestmark = [
    pytest.mark.xdist_group("drop-ins"),  # One worker pays for the imports.
    pytest.mark.skipif(importlib.util.find_spec("diffusers") is None, reason="needs diffusers"),
]

TEXT = 7
"""The tokens of a prompt. No grid here has as many, so the count tells a product over the grid from any other."""
IMAGE, VIDEO = (4, 6), (3, 4, 5)
SMALL = {"num_attention_heads": 2, "attention_head_dim": 16, "in_channels": 4, "out_channels": 4, "num_layers": 2}
_WAN = {"text_dim": 8, "freq_dim": 8, "ffn_dim": 16, "rope_max_seq_len": 32}
_FLUX = {"num_layers": 1, "num_single_layers": 1, "joint_attention_dim": 8, "axes_dims_rope": (4, 6, 6)}
MODELS = {
    "dit": ("DiTTransformer2DModel", {"sample_size": 8, "num_embeds_ada_norm": 4}),
    "pixart": ("PixArtTransformer2DModel", {"sample_size": 8, "cross_attention_dim": 32, "caption_channels": 8}),
    "sd3": (
        "SD3Transformer2DModel",
        {"joint_attention_dim": 8, "caption_projection_dim": 32, "pooled_projection_dim": 8, "pos_embed_max_size": 8}
        | {"dual_attention_layers": (0,), "qk_norm": "rms_norm"},
    ),
    "flux": (
        "FluxTransformer2DModel",
        {"num_layers": 1, "num_single_layers": 1, "joint_attention_dim": 8, "pooled_projection_dim": 8}
        | {"axes_dims_rope": (4, 6, 6)},
    ),
    "wan": ("WanTransformer3DModel", _WAN),
    "cogvideox": (
        "CogVideoXTransformer3DModel",
        {"time_embed_dim": 8, "text_embed_dim": 8, "patch_size_t": 2, "use_rotary_positional_embeddings": True},
    ),
    "hunyuan": (
        "HunyuanVideoTransformer3DModel",
        {"num_layers": 1, "num_single_layers": 2, "num_refiner_layers": 1, "text_embed_dim": 8}
        | {"pooled_projection_dim": 8, "rope_axes_dim": (4, 6, 6), "guidance_embeds": False},
    ),
    "ltx": ("LTXVideoTransformer3DModel", {"cross_attention_dim": 32, "caption_channels": 8}),
    "ltx2": (
        "LTX2VideoTransformer3DModel",
        {"cross_attention_dim": 32, "caption_channels": 8, "audio_in_channels": 4, "audio_out_channels": 4}
        | {"audio_num_attention_heads": 2, "audio_attention_head_dim": 8, "audio_cross_attention_dim": 16}
        | {"perturbed_attn": True},
    ),
    "flux2": ("Flux2Transformer2DModel", _FLUX | {"axes_dims_rope": (4,) * 4, "guidance_embeds": False}),
    "chroma": ("ChromaTransformer2DModel", _FLUX | {"approximator_hidden_dim": 8, "approximator_layers": 1}),
    "qwen": ("QwenImageTransformer2DModel", {"joint_attention_dim": 8, "axes_dims_rope": (4, 6, 6)}),
    "hunyuan15": (
        "HunyuanVideo15Transformer3DModel",
        {"num_refiner_layers": 1, "text_embed_dim": 8, "text_embed_2_dim": 8, "image_embed_dim": 8, "patch_size": 2}
        | {"rope_axes_dim": (4, 6, 6)},
    ),
    "mochi": ("MochiTransformer3DModel", {"pooled_projection_dim": 16, "text_embed_dim": 8, "time_embed_dim": 8}),
    "cosmos": (
        "CosmosTransformer3DModel",
        {"text_embed_dim": 8, "adaln_lora_dim": 4, "max_size": (4, 16, 16), "concat_padding_mask": False},
    ),
    "vace": ("WanVACETransformer3DModel", _WAN | {"vace_layers": [0], "vace_in_channels": 4}),
    "animate": (
        "WanAnimateTransformer3DModel",
        _WAN
        | {"in_channels": 12, "latent_channels": 4, "image_dim": None, "motion_encoder_size": 8, "motion_dim": 4}
        | {"motion_encoder_channel_sizes": {"4": 8, "8": 8}, "motion_style_dim": 8, "motion_encoder_dim": 8}
        | {"face_encoder_hidden_dim": 8, "face_encoder_num_heads": 2, "inject_face_latents_blocks": 2},
    ),
    "skyreels": ("SkyReelsV2Transformer3DModel", _WAN),
    "chronoedit": ("ChronoEditTransformer3DModel", _WAN),
    "z-image": (
        "ZImageTransformer2DModel",
        {"dim": 32, "n_layers": 1, "n_refiner_layers": 1, "n_heads": 2, "n_kv_heads": 2, "cap_feat_dim": 8}
        | {"in_channels": 4, "axes_dims": [4, 6, 6], "axes_lens": [64, 16, 16]},
    ),
    "aura": (
        "AuraFlowTransformer2DModel",
        {"num_mmdit_layers": 1, "num_single_dit_layers": 1, "joint_attention_dim": 8, "caption_projection_dim": 32}
        | {"num_attention_heads": 2, "attention_head_dim": 16, "sample_size": 16, "pos_embed_max_size": 64},
    ),
}
USUAL = "dit", "pixart", "sd3", "flux", "wan", "cogvideox", "hunyuan", "mochi", "z-image"
KNOWN = [name for name in MODELS if name != "aura"]
GRIDS = {"dit": (5, 5), "z-image": (5, 7)} | dict.fromkeys(
    ("pixart", "sd3", "flux", "flux2", "chroma", "qwen", "aura"), IMAGE
)
TEXT_FIRST = {"flux", "flux2", "chroma", "qwen", "cogvideox"}


@functools.cache
def built(name):
    import diffusers

    torch.manual_seed(0)
    cls, options = MODELS[name]
    model = getattr(diffusers, cls)(**(options if name in ("z-image", "aura") else SMALL | options)).eval()
    with torch.no_grad():  # As initialised, attention is nearly uniform and its gates nearly shut.
        for parameter in model.parameters():
            parameter.nan_to_num_().clamp_(-3, 3)  # Some are left unset.
            parameter += 0.1 * torch.randn_like(parameter)
    return model


def ids_of(grid):
    return F.pad(torch.cartesian_prod(*map(torch.arange, grid)), (1, 0)).float()


def inputs_for(name, grid):
    torch.manual_seed(1)
    *frames, height, width = grid
    latents, pooled = torch.randn(2, 4, *frames, 2 * height, 2 * width), torch.randn(2, 8)
    unpadded = (torch.arange(TEXT) < torch.tensor([[TEXT], [3]])).long()
    inputs = {"hidden_states": latents, "timestep": torch.tensor([1, 2])}
    if name == "dit":
        return inputs | {"class_labels": torch.tensor([0, 3])}
    inputs["encoder_hidden_states"] = torch.randn(2, TEXT, 8)
    if name == "z-image":
        captions = [torch.randn(TEXT, 8), torch.randn(3, 8)]
        return {"x": list(latents[:, :, None]), "t": torch.tensor([0.1, 0.2]), "cap_feats": captions}
    if name in ("flux", "flux2", "chroma", "qwen", "ltx", "ltx2"):
        inputs["hidden_states"] = torch.randn(2, math.prod(grid), 4)
    if name in ("pixart", "hunyuan", "hunyuan15", "ltx", "ltx2", "mochi"):
        inputs["encoder_attention_mask"] = unpadded
    if name in ("sd3", "flux", "hunyuan"):
        inputs["pooled_projections"] = pooled
    if name in ("flux", "flux2", "chroma"):
        ids = {"img_ids": ids_of(grid), "txt_ids": torch.zeros(TEXT, 3)}
        inputs |= {key: F.pad(each, (0, name == "flux2")) for key, each in ids.items()}
    if name == "qwen":
        inputs |= {"img_shapes": [[(1, *grid)]] * 2, "encoder_hidden_states_mask": unpadded}
    if name == "hunyuan15":
        inputs |= {"encoder_hidden_states_2": torch.randn(2, 2, 8), "encoder_attention_mask_2": unpadded[:, 2:4]}
        inputs |= {"image_embeds": torch.randn(2, 2, 8), "timestep": torch.tensor([1.0, 2.0])}
    if name == "vace":
        inputs["control_hidden_states"] = torch.randn_like(latents)
    if name == "animate":
        inputs |= {"hidden_states": latents.repeat(1, 3, 1, 1, 1), "pose_hidden_states": latents[:, :, 1:]}
        inputs["face_pixel_values"] = torch.randn(2, 3, 4 * grid[0] - 7, 8, 8)
    if name == "ltx2":
        inputs |= {"audio_hidden_states": torch.randn(2, 5, 4), "audio_encoder_hidden_states": torch.randn(2, TEXT, 8)}
        inputs |= {"audio_num_frames": 5, "spatio_temporal_guidance_blocks": [1]}
    if name in ("ltx", "ltx2"):
        inputs |= {"num_frames": grid[0], "height": height, "width": width}
    if name == "cogvideox":
        angles = torch.randn(math.prod(grid), 8).repeat_interleave(2, 1)
        inputs["hidden_states"] = torch.randn(2, 2 * grid[0], 4, 2 * height, 2 * width)
        inputs["image_rotary_emb"] = angles.cos(), angles.sin()
    return inputs


class Case:
    """A model of its own, with inputs."""

    def __init__(self, name, device="cpu", grid=None):
        self.name, self.grid = name, grid or GRIDS.get(name, VIDEO)
        self.model = copy.deepcopy(built(name)).to(device)
        self.inputs = tree_map_only(torch.Tensor, lambda tensor: tensor.to(device), inputs_for(name, self.grid))

    def output(self, model=None):
        sample = (self.model if model is None else model)(**self.inputs).sample
        return torch.stack(sample) if isinstance(sample, list) else sample

    def gradients(self, output):
        weights = torch.linspace(-1, 1, output.numel(), device=output.device).view(output.shape)
        names, parameters = zip(*self.model.named_parameters(), strict=True)
        gradients = torch.autograd.grad((output * weights).mean(), parameters, allow_unused=True)
        return {"output": output, **dict(zip(names, gradients, strict=True))}

    def results(self, model=None):
        return self.gradients(self.output(model))

    @contextlib.contextmanager
    def masked(self, *patterns):
        """The stock model's products over the grid get these patterns as dense masks, in turn; the last one stays."""
        stock, cells, turns = F.scaled_dot_product_attention, math.prod(self.grid), list(patterns)

        def product(query, key, value, attn_mask=None, **options):
            total = key.shape[2]
            if total >= cells and query.shape[2] == total:
                pattern = turns.pop(0) if len(turns) > 1 else turns[0]
                seen = torch.ones(total, total, dtype=torch.bool, device=key.device)
                grid = slice(total - cells, None) if self.name in TEXT_FIRST else slice(cells)
                if pattern is not None:
                    seen[grid, grid] = pattern.to_dense(self.grid, device=key.device)[0, 0]
                if attn_mask is None or attn_mask.dtype == torch.bool:
                    attn_mask = seen if attn_mask is None else seen & attn_mask
                else:
                    attn_mask = torch.where(seen, attn_mask, -torch.inf)
            return stock(query, key, value, attn_mask, **options)

        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(F, "scaled_dot_product_attention", product)
            yield

    def under_mask(self, *patterns):
        with self.masked(*patterns):
            return self.results()


def reloaded(case, folder):
    case.model.save_pretrained(folder)
    if case.model._keep_in_fp32_modules:  # Its `from_pretrained` needs accelerate.
        model = type(case.model).from_config(type(case.model).load_config(folder))
        model.load_state_dict(case.model.state_dict())
        return model.eval()
    return type(case.model).from_pretrained(folder)


def assert_same(got, want):
    torch.testing.assert_close(got, want, atol=2e-5, rtol=1e-4)


def assert_different(got, other):
    assert (got - other).abs().max() > 1e-2


@pytest.mark.parametrize(
    "name", [pytest.param(name, marks=() if name in ("flux", "wan") else pytest.mark.thorough) for name in KNOWN]
)
def test_a_full_window_is_the_stock_model(name, place):
    case = Case(name, place)
    want = case.results()
    apply(case.model, Neighborhood(case.grid))
    assert_same(case.results(), want)


@pytest.mark.parametrize("name", [pytest.param(n, marks=() if n in USUAL else pytest.mark.thorough) for n in KNOWN])
def test_a_small_window_is_the_stock_model_under_a_mask(name, place):
    case = Case(name, place)
    pattern = Neighborhood((2, 3, 2)[-len(case.grid) :], dilation=(1, 1, 2)[-len(case.grid) :])
    dense, want = case.output(), case.under_mask(pattern)
    apply(case.model, pattern)
    assert_same(case.results(), want)
    assert_different(want["output"], dense)


@pytest.mark.parametrize("name", ["aura", "flux", "pixart"])
def test_any_model_may_be_dense_in_8_bits(name, monkeypatch, tmp_path):
    """A CPU computes in full precision. Flux has two images here, as in Kontext."""
    case, asked = Case(name), []
    if name == "flux":
        case.inputs["img_ids"] = torch.cartesian_prod(*map(torch.arange, (2, 3, 4)))
    monkeypatch.setattr(product, "attention", lambda *a, **k: asked.append(k["precision"]) or foveal.attention(*a, **k))
    with torch.no_grad():
        want = case.output()
        apply(case.model, precision="8bit")
        for model in case.model, copy.deepcopy(case.model), reloaded(case, tmp_path):
            assert_same(case.output(model), want)
    assert asked == ["8bit"] * 6


@torch.no_grad()
@pytest.mark.parametrize("name", ["wan", "z-image"])
def test_the_first_steps_stay_dense(name, tmp_path):
    case, steps, window = Case(name), [900, 900, 700, 700, 500, 100, 900, 800, 800, 300], Neighborhood(3)

    def outputs(model=None):
        for step in steps:
            case.inputs |= (
                {"t": torch.full((2,), 1 - step / 1000)} if "t" in case.inputs else {"timestep": torch.full((2,), step)}
            )
            yield case.output(model)

    dense = list(outputs())
    with case.masked(window):
        want = [each if step > 500 else own for step, each, own in zip(steps, dense, outputs(), strict=True)]
    apply(case.model, window, dense_steps=2)
    for model in case.model, reloaded(case, tmp_path):
        assert_same(list(outputs(model)), want)


def test_adaptive_blocks_beside_text():
    case = Case("flux")
    dense = case.results()
    apply(case.model, foveal.Adaptive((2, 2), keep=1))
    assert_same(case.results(), dense)
    apply(case.model, foveal.Adaptive((2, 2), keep=0.1))
    assert_different(case.output(), dense["output"])


def test_half_precision_errs_like_the_stock_model(place):
    case, pattern = Case("flux", place), Neighborhood(3)
    with case.masked(pattern):
        exact = case.output()
        with torch.autocast(place, torch.bfloat16):
            stock = case.output()
    apply(case.model, pattern)
    with torch.autocast(place, torch.bfloat16):
        got = case.output()
    assert got.dtype == stock.dtype
    assert (got - exact).norm() <= 2 * (stock - exact).norm()


@pytest.mark.parametrize(
    ("shape", "dtype"),
    [((2, 1, 1), torch.bool), ((2, 1, 31), torch.bool), ((1, 2, 31), torch.float32), ((2, 1, 1), torch.float32)],
    ids=str,
)
def test_the_layers_own_mask_still_applies(shape, dtype, place):
    case, pattern = Case("flux", place), Neighborhood(3)
    noise = torch.randn(*shape, TEXT + math.prod(IMAGE), device=place)
    mask = noise if dtype.is_floating_point else (noise > -0.5).index_fill(-1, torch.tensor(2, device=place), True)
    case.inputs["joint_attention_kwargs"] = {"attention_mask": mask}
    want = case.under_mask(pattern)
    apply(case.model, pattern)
    assert_same(case.results(), want)


@pytest.mark.parametrize("how", ["plain", "autocast", "compiled"])
def test_no_rounded_outputs_are_merged(how):
    """All keys tie, and the last value is a step above the others. The mean of the text's two is rounded down."""
    step, dtype = torch.finfo(torch.bfloat16).eps, torch.float32 if how == "autocast" else torch.bfloat16
    query, key, value = (torch.full((1, 1, 4, 32), fill, dtype=dtype) for fill in (1, 0, 1))
    value[:, :, 3] += step

    def product(key):
        with Takeover(Neighborhood(2), Tokens((2,), "after", 2, False)):
            return F.scaled_dot_product_attention(query, key, value, query.new_zeros(4, 4), scale=1.0)

    product = torch.compile(product, backend="aot_eager", fullgraph=True) if how == "compiled" else product
    with torch.autocast("cpu", enabled=how == "autocast"):
        out = product(key.requires_grad_())
    assert out.dtype == torch.bfloat16
    assert torch.autograd.grad(out[:, :, 0].sum(), key)[0][0, 0, :, 0].tolist() == [-2 * step] * 3 + [6 * step]


def test_padded_latents_stay_hidden():
    case, pattern = Case("pixart"), Neighborhood(3)
    case.inputs["attention_mask"] = (torch.arange(24) % 6 < torch.tensor([[6], [5]])).long()
    want = case.under_mask(pattern)
    apply(case.model, pattern)
    assert_same(case.results(), want)


@pytest.mark.parametrize(
    ("name", "layers"),
    [
        ("wan", ["blocks.0.attn1", "blocks.1.attn1"]),
        ("sd3", ["transformer_blocks.0.attn", "transformer_blocks.0.attn2", "transformer_blocks.1.attn"]),
        ("flux", ["transformer_blocks.0.attn", "single_transformer_blocks.0.attn"]),
    ],
)
def test_each_layer_may_have_its_own_pattern(name, layers):
    case = Case(name)
    patterns = dict(zip(layers, [None, Neighborhood(2, stride=2), foveal.Window(3, 1)], strict=False))
    want, before = case.under_mask(*patterns.values()), case.model.attn_processors
    apply(case.model, patterns.pop)
    assert not patterns
    assert_same(case.results(), want)
    changed = [path for path, processor in case.model.attn_processors.items() if processor is not before[path]]
    assert changed == [f"{layer}.processor" for layer in layers]


def test_apply_replaces_and_remove_restores():
    case = Case("wan")
    case.model.enable_gradient_checkpointing()
    dense, want = case.output(), case.under_mask(Neighborhood(3))
    processors, attributes, weights = case.model.attn_processors, dict(vars(case.model)), list(case.model.state_dict())
    apply(case.model, Neighborhood(1), grid=(1, 1, 1))
    apply(case.model, Neighborhood(3))
    assert_same(case.results(), want)
    assert list(case.model.state_dict()) == weights
    remove(case.model)
    assert (case.model.attn_processors, vars(case.model)) == (processors, attributes)
    assert not case.model._forward_pre_hooks
    assert not case.model._forward_hooks
    assert torch.equal(case.output(), dense)


def test_copies_are_independent():
    case = Case("flux")
    dense, want = case.output(), case.under_mask(Neighborhood(3))["output"]
    apply(case.model, Neighborhood(3))
    torch.save(case.model, saved := io.BytesIO())
    copies = copy.deepcopy(case.model), torch.load(io.BytesIO(saved.getvalue()), weights_only=False)
    remove(case.model)
    for model in copies:
        assert_same(case.output(model), want)
        remove(model)
        assert_same(case.output(model), dense)


@pytest.mark.parametrize("name", [pytest.param("flux", marks=pytest.mark.thorough), "pixart"])
def test_a_checkpoint_keeps_the_grid_of_its_call(name):
    """Both grids have 24 tokens, and a GPU's backward runs on another thread."""
    wide, tall = Case(name, grid=(4, 6)), Case(name, grid=(6, 4))
    wanted = [case.under_mask(Neighborhood(3)) for case in (wide, tall)]
    tall.model = wide.model
    apply(wide.model, Neighborhood(3))
    wide.model.enable_gradient_checkpointing()
    outputs = wide.output(), tall.output()
    with ThreadPoolExecutor(1) as thread:
        assert_same(list(thread.map(wide.gradients, outputs)), wanted)


def test_fused_projections_and_other_backends():
    case = Case("flux")
    want = case.under_mask(Neighborhood(3))["output"]
    case.model.fuse_qkv_projections()
    for processor in case.model.attn_processors.values():
        processor._attention_backend = "flex"  # `set_attention_backend` would do so too.
    apply(case.model, Neighborhood(3))
    assert_same(case.output(), want)
    remove(case.model)
    assert {processor._attention_backend for processor in case.model.attn_processors.values()} == {"flex"}


def test_unfusing_brings_back_no_earlier_pattern():
    case = Case("pixart")
    dense = case.output()
    apply(case.model, Neighborhood(1))
    case.model.fuse_qkv_projections()
    replaced, removed = case.model, copy.deepcopy(case.model)
    apply(replaced, Neighborhood(3))
    remove(removed)
    for model in replaced, removed:
        model.unfuse_qkv_projections()
    assert_same(case.output(removed), dense)
    with pytest.raises(ValueError, match="attn1 has lost its pattern"):
        case.output(replaced)


@pytest.mark.parametrize("grid", [(2, 260), (260, 2)], ids=str)
def test_rounded_ids_still_tell_the_grid(grid):
    """A pipeline in bfloat16 gives ids in bfloat16, where 257 is 256."""
    case = Case("flux", grid=grid)
    case.inputs["img_ids"] = case.inputs["img_ids"].bfloat16()
    with case.masked(Neighborhood(2)):
        want = case.output()
    apply(case.model, Neighborhood(2))
    assert_same(case.output(), want)


@pytest.mark.thorough
def test_a_compiled_layer_keeps_its_keywords():
    case = Case("flux")
    layer = case.model.single_transformer_blocks[0].attn
    states, angles = torch.randn(2, 31, 32), torch.randn(31, 8).repeat_interleave(2, 1)
    options = {"image_rotary_emb": (angles.cos(), angles.sin())}
    with case.masked(Neighborhood(3)):
        want = layer(states, **options)
    apply(case.model, Neighborhood(3), grid=IMAGE)
    assert_same(torch.compile(layer, backend="eager", fullgraph=True)(states, **options), want)


@pytest.mark.thorough
@pytest.mark.parametrize(("name", "has_grid"), [("flux", True), ("sd3", False), ("wan", False), ("hunyuan", False)])
def test_it_compiles_as_one_graph(name, has_grid):
    case = Case(name)
    want = case.under_mask(Neighborhood(3))["output"]
    torch.compiler.reset()
    compiled = torch.compile(case.model, backend="eager", fullgraph=True)
    apply(compiled, Neighborhood(3), grid=case.grid if has_grid else None)
    assert_same(case.output(compiled), want)
    if has_grid:
        case.inputs["img_ids"] = ids_of(case.grid[::-1])
        with pytest.raises(RuntimeError, match="img_ids do not list one image of the grid"):
            case.output(compiled)


@pytest.mark.thorough
@pytest.mark.parametrize(
    ("name", "whole", "checkpoints"), [("flux", False, True), ("flux", True, True), ("pixart", True, False)]
)
def test_compiled_code_follows_the_grid(name, whole, checkpoints):
    cases = Case(name, grid=(4, 6)), Case(name, grid=(6, 4))
    wanted, model = [case.under_mask(Neighborhood(3)) for case in cases], cases[0].model
    apply(model, Neighborhood(3))
    if checkpoints:
        model.enable_gradient_checkpointing()
    torch.compiler.reset()
    if whole:
        model.compile(backend="aot_eager", fullgraph=name != "flux")
    else:
        model.compile_repeated_blocks(backend="aot_eager", fullgraph=True)
    outputs = [case.output(model) for case in cases]
    assert_same([cases[0].gradients(output) for output in outputs], wanted)


@pytest.mark.thorough
def test_a_pipeline_at_two_sizes():
    from diffusers import FlowMatchEulerDiscreteScheduler, FluxPipeline

    case = Case("flux")
    absent = dict.fromkeys(["vae", "text_encoder", "tokenizer", "text_encoder_2", "tokenizer_2"])
    pipeline = FluxPipeline(scheduler=FlowMatchEulerDiscreteScheduler(), transformer=case.model, **absent)
    pipeline.set_progress_bar_config(disable=True)
    prompt = {"prompt_embeds": torch.randn(1, TEXT, 8), "pooled_prompt_embeds": torch.randn(1, 8)}

    def generate(grid):
        options = {"height": 16 * grid[0], "width": 16 * grid[1], "generator": torch.Generator().manual_seed(0)}
        return pipeline(**prompt, **options, num_inference_steps=2, output_type="latent").images

    wanted = {}
    for case.grid in (4, 6), (6, 4):
        with case.masked(Neighborhood(3)):
            wanted[case.grid] = generate(case.grid)
    apply(pipeline.transformer, Neighborhood(3))
    assert_same({grid: generate(grid) for grid in wanted}, wanted)


def test_a_processor_serves_another_model(place):
    case, pattern = Case("ltx", place), Neighborhood(3)
    want = case.under_mask(pattern)
    stock = case.model.attn_processors
    for block in case.model.transformer_blocks:
        block.attn1.set_processor(PatternProcessor(block.attn1.processor, pattern, VIDEO))
    assert_same(case.results(), want)
    remove(case.model)
    assert case.model.attn_processors == stock


@pytest.mark.parametrize(
    ("name", "grid", "text", "message"),
    [
        ("flux", IMAGE, "before", None),
        ("sd3", IMAGE, "after", None),
        ("flux", IMAGE, None, "pass text='before'"),
        ("wan", VIDEO, None, "if it is cross-attention, leave it"),
        ("flux", (4, 5), "before", r"31 tokens, 7 of them text, do not fit the grid \(4, 5\)"),
        ("dit", (4, 5), None, r"25 tokens do not fit the grid \(4, 5\)"),
        ("wan", VIDEO, "after", "needs self-attention"),
    ],
)
def test_a_processor_is_told_where_the_text_lies(name, grid, text, message):
    case, pattern = Case(name), Neighborhood(3)
    want = case.under_mask(pattern) if message is None else None
    for layer in [module for module in case.model.modules() if hasattr(module, "processor")]:
        layer.set_processor(PatternProcessor(layer.processor, pattern, grid, text=text))
    if message is None:
        assert_same(case.results(), want)
    else:
        with pytest.raises(ValueError, match=message):
            case.output()


@pytest.mark.parametrize(
    ("name", "arguments", "error", "message"),
    [
        ("aura", {}, TypeError, "must be one of .* got AuraFlowTransformer2DModel"),
        ("wan", {"precision": "fp8"}, ValueError, "precision must be"),
        ("wan", {"dense_steps": -1}, ValueError, "dense_steps must be at least 0"),
        ("wan", {"model": types.SimpleNamespace(transformer=None)}, TypeError, "pass its transformer"),
        ("wan", {"pattern": 3}, TypeError, "pattern must be"),
        ("wan", {"pattern": Neighborhood}, TypeError, "the class Neighborhood"),
        ("wan", {"pattern": {"blocks.0.attn1": None, "blocks.1.attn1": 3}.get}, TypeError, "pattern must be"),
        ("wan", {"grid": 60}, TypeError, "grid must be a tuple"),
        ("wan", {"grid": (3, 0, 5)}, ValueError, "grid must be"),
        ("wan", {"grid": (3, 4, 5, 1)}, ValueError, "1 to 3 axes"),
    ],
)
def test_bad_arguments_leave_the_model_alone(name, arguments, error, message):
    model = Case(name).model
    before = model.attn_processors
    with pytest.raises(error, match=message):
        apply(**{"model": model, "pattern": Neighborhood(3)} | arguments)
    assert model.attn_processors == before
    assert not model._forward_pre_hooks


def test_skipped_scores_are_not_computed_after_all():
    from diffusers.hooks import LayerSkipConfig, apply_layer_skip

    model = Case("dit").model
    apply_layer_skip(model, LayerSkipConfig([1], skip_attention=False, skip_attention_scores=True))
    with pytest.raises(ValueError, match=r"transformer_blocks\.1\.attn1 cannot take a pattern"):
        apply(model, Neighborhood(3))


def test_what_cannot_be_wrapped():
    from diffusers.models.attention_processor import AttnProcessor2_0, IPAdapterAttnProcessor2_0

    parallel = Case("wan").model
    parallel.blocks[1].attn1.processor._parallel_config = object()
    with pytest.raises(ValueError, match="context parallelism"):
        apply(parallel, None)
    with pytest.raises(ValueError, match="context parallelism"):  # As `enable_parallelism` does after `apply`.
        PatternProcessor(AttnProcessor2_0(), None, IMAGE)._parallel_config = object()
    with pytest.raises(TypeError, match="holds 2"):
        apply(torch.nn.ModuleList([parallel, Case("dit").model]), None)
    with pytest.raises(TypeError, match="weights would leave the state dict"):
        PatternProcessor(IPAdapterAttnProcessor2_0(8, 8), None, IMAGE)
    with pytest.raises(TypeError, match="the class AttnProcessor2_0"):
        PatternProcessor(AttnProcessor2_0, None, IMAGE)
    with pytest.raises(TypeError, match="cannot subclass"):
        type("Mine", (PatternProcessor,), {})
    with pytest.raises(ValueError, match="text must be"):
        PatternProcessor(AttnProcessor2_0(), None, IMAGE, text="first")


@pytest.mark.parametrize(
    ("name", "pattern", "grid", "changes", "error", "message"),
    [
        ("wan", Neighborhood((3, 3)), None, {}, ValueError, "has 2 axes"),
        ("sd3", Neighborhood(3), (6, 4), {}, ValueError, r"form the grid \(4, 6\), but apply was given"),
        ("flux", Neighborhood(3), (6, 4), {}, ValueError, r"form the grid \(4, 6\), but apply was given"),
        ("flux", Neighborhood(3), None, {"img_ids": ids_of(IMAGE).flip(0)}, ValueError, "row by row"),
        ("flux", Neighborhood(3), None, {"img_ids": torch.zeros(24, 3)}, ValueError, "row by row"),
        ("qwen", Neighborhood(3), None, {"img_shapes": [[(1, 3, 4)] * 2]}, ValueError, "one image of one frame"),
        ("ltx", Neighborhood(3), None, {"height": None}, ValueError, "pass grid= to apply"),
        (
            "flux",
            Neighborhood(3),
            None,
            {"img_ids": torch.cartesian_prod(*map(torch.arange, (2, 3, 4)))},
            ValueError,
            "2 images",
        ),
        ("flux", Neighborhood(3), None, {"img_ids": None}, TypeError, "read from the tensor img_ids"),
    ],
)
def test_calls_that_do_not_fit(name, pattern, grid, changes, error, message):
    case = Case(name)
    case.inputs |= changes
    apply(case.model, pattern, grid=grid)
    with pytest.raises(error, match=message):
        case.output()


def test_a_layer_outside_the_models_call_needs_a_grid():
    case = Case("wan")
    want = case.under_mask(Neighborhood(3))["output"]
    apply(case.model, Neighborhood(3))
    case.output()
    with pytest.raises(ValueError, match="the grid is unknown"):
        case.output(case.model.forward)
    apply(case.model, Neighborhood(3), grid=VIDEO)
    assert_same(case.output(case.model.forward), want)


def test_it_never_falls_back_on_dense_attention():
    from diffusers.models.attention_processor import AttnProcessor

    case = Case("pixart")
    apply(case.model, Neighborhood(3))
    case.model.fuse_qkv_projections()
    with pytest.raises(ValueError, match="attn1 has lost its pattern"):
        case.output()
    case.model.set_attn_processor(AttnProcessor())  # It multiplies matrices itself.
    apply(case.model, Neighborhood(3))
    with pytest.raises(ValueError, match="AttnProcessor must call scaled_dot_product_attention once, but did so 0"):
        case.output()


@torch.no_grad()
def test_a_block_that_joins_later_is_not_left_dense():
    case, window = Case("wan"), Neighborhood(3)
    with case.masked(window):
        want = case.output()
    apply(case.model, window)
    case.model.blocks[1] = Case("wan").model.blocks[1]
    with pytest.raises(ValueError, match=r"blocks\.1\.attn1 has no pattern"):
        case.output()
    apply(case.model, window)
    torch.testing.assert_close(case.output(), want)


@pytest.mark.parametrize(("calls", "message"), [([{}, {}], "did so 2 times"), ([{"is_causal": True}], "causal")])
def test_products_that_cannot_be_served(calls, message):
    def stock(attn, states):
        return [F.scaled_dot_product_attention(states, states, states, **options) for options in calls]

    with pytest.raises(ValueError, match=message):
        PatternProcessor(stock, None, IMAGE)(torch.nn.Module(), torch.randn(1, 2, 24, 8))
