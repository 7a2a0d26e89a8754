"""A small random model of any architecture that transformers has, and inputs for it."""

import contextlib
import copy
import functools
import inspect

import torch


def _by_name(names_by_size):
    return {name: size for size, names in names_by_size.items() for name in names.split()}


_SHALLOW = _by_name(
    {
        0: "num_kv_shared_layers num_nextn_predict_layers",
        1: "n_group topk_group first_k_dense_replace n_shared_experts",
        2: "num_hidden_layers n_layer n_layers num_layers encoder_layers decoder_layers num_decoder_layers depth "
        "num_encoder_layers num_experts_per_tok moe_topk moe_k top_k_experts zero_expert_num",
        4: "num_experts num_local_experts n_routed_experts moe_num_experts sliding_window attention_chunk_size",
        32: "intermediate_size ffn_dim d_ff n_inner dff d_inner encoder_ffn_dim decoder_ffn_dim ffn_hidden_size "
        "intermediate_size_mlp moe_intermediate_size shared_expert_intermediate_size shared_intermediate_size "
        "mlp_dim dense_intermediate_size expert_ffn_hidden_size",
        64: "vocab_size vocab_size_per_layer_input src_vocab_size tgt_vocab_size decoder_vocab_size entity_vocab_size "
        "encoder_hash_byte_group_vocab",
    }
)
_NARROW = _SHALLOW | _by_name(
    {
        1: "n_groups mamba_n_groups",
        2: "num_attention_heads n_head n_heads num_heads attention_heads encoder_attention_heads "
        "decoder_attention_heads num_key_value_heads num_kv_heads index_n_heads o_groups linear_num_key_heads "
        "linear_num_value_heads linear_num_heads swa_num_attention_heads swa_num_key_value_heads",
        4: "mamba_n_heads mamba_num_heads n_mamba_heads mamba_d_state ssm_state_size state_size mamba_chunk_size",
        8: "patch_size qk_rope_head_dim qk_nope_head_dim rotary_dim hidden_size_per_layer_input",
        16: "head_dim d_kv d_head kv_channels v_head_dim qk_head_dim q_lora_rank kv_lora_rank o_lora_rank index_topk "
        "index_head_dim linear_key_head_dim linear_value_head_dim linear_head_dim mamba_d_head mamba_head_dim "
        "global_head_dim swa_head_dim",
        32: "hidden_size d_model n_embd embed_dim dim emb_dim embedding_size word_embed_proj_dim hidden_dim image_size "
        "embedding_dim projection_dim out_hidden_size lru_width true_hidden_size intra_bottleneck_size "
        "pooler_hidden_size entity_emb_size attention_hidden_size text_hidden_size encoder_hidden_size",
        64: "mamba_d_ssm",
    }
)
_ONE_HEAD = _NARROW | {  # For multimodal rotary embeddings, whose sections add up to the usual head.
    name: {2: 1, 16: 128, 32: 128}[size]
    for name, size in _NARROW.items()
    if name in ("num_attention_heads", "num_key_value_heads", "head_dim", "hidden_size", "out_hidden_size")
}
_NEEDED = "num_key_value_heads head_dim num_experts_per_tok n_routed_experts num_experts n_group topk_group vocab_size "
_NEEDED += "num_local_experts moe_intermediate_size n_shared_experts top_k_experts"
"""Sizes that some default configs leave at None."""
_SPECIAL = {
    "bamba": {"attn_layer_indices": [1]},
    "chameleon": {"vocabulary_map": {"<image>": 63}},
    "dbrx": {"attn_config": {"rope_theta": 1e4, "clip_qkv": 8.0}, "ffn_config": {"hidden_size": 32, "moe_top_k": 2}},
    "emu3": {"vocabulary_map": {"<image>": 63, "<|extra_200|>": 62}},
    "gpt_neo": {"attention_types": [[["global", "local"], 1]], "window_size": 4},
    "granitemoehybrid": {"layer_types": ["linear_attention", "full_attention"]},
    "jamba": {"attn_layer_period": 2, "attn_layer_offset": 1},
    "lfm2": {"layer_types": ["conv", "full_attention"]},
    "lfm2_moe": {"layer_types": ["conv", "full_attention"], "num_dense_layers": 1},
    "longcat_flash": {"head_dim": 8},
    "mimo_v2_flash": {"num_attention_heads": 4},
    "recurrent_gemma": {"num_hidden_layers": 3},
    "xmod": {"default_language": "en_XX"},
    "zamba": {"layers_block_type": ["hybrid", "linear_attention", "hybrid"], "num_hidden_layers": 3},
    "zaya": {"num_experts_per_tok": 1},
    **{name: {"prediction_length": 4} for name in ("autoformer", "informer", "time_series_transformer")},
    **{  # Their default backbone needs timm.
        name: {"backbone_config": {"model_type": "resnet", "depths": [1] * 4, "out_indices": [2, 3, 4]}}
        for name in ("conditional_detr", "dab-detr", "deformable_detr", "detr", "table-transformer")
    },
}
MOST_PARAMETERS = 60_000_000
TOKENS = 12


@functools.cache
def class_names(*mappings):
    """A class for each model type in these of transformers' auto mappings, or in any."""
    from transformers.models.auto import modeling_auto

    mappings = mappings or [
        name for name in vars(modeling_auto) if name.startswith("MODEL_") and name.endswith("_NAMES")
    ]
    pairs = [pair for mapping in reversed(mappings) for pair in getattr(modeling_auto, mapping).items()]
    return dict(sorted({kind: names if isinstance(names, str) else names[0] for kind, names in pairs}.items()))


def _options(config, sizes):
    """The arguments that give a default config these sizes, and one layer of each kind."""
    accepted, options = inspect.signature(type(config).__init__).parameters, {}
    values = {name: value for name, value in vars(config).items() if name in accepted}
    for name, value in values.items():
        if name in config.sub_configs and hasattr(value, "sub_configs"):
            options[name] = {"model_type": value.model_type} | _options(value, sizes)
        elif name in sizes and (type(value) is int or (value is None and name in _NEEDED.split())):
            options[name] = sizes[name]
        elif name.endswith(("_token_id", "pad_index")) and type(value) is int and "vocab_size" in values:
            options[name] = 0 if name.startswith("pad") else 63
        elif name in ("initializer_range", "init_std") and isinstance(value, float) and "hidden_size" in sizes:
            options[name] = 0.2 if sizes is _NARROW else 0.1  # With the default, attention is nearly uniform.
    layers = getattr(config, "num_hidden_layers", None)
    lists = {name: value for name, value in values.items() if isinstance(value, (list, tuple))}
    per_layer = {name: value for name, value in lists.items() if len(value) == layers and layers > 4}
    kinds = list(per_layer.get("layer_types") or per_layer.get("layers_block_type") or ())
    kept = sorted(set(map(kinds.index, kinds))) if len(set(kinds)) > 1 else [0, 1]
    options |= {name: [value[layer] for layer in kept] for name, value in per_layer.items()}
    if kinds and "num_hidden_layers" in options:
        options["num_hidden_layers"] = len(kept)
    if "qk_rope_head_dim" in options:
        options.pop("head_dim", None)
    return options | _SPECIAL.get(config.model_type, {})


def configs(model_type, **options):
    """Yields configs from the smallest to the default. No one set of sizes suits every architecture."""
    import transformers

    config_class = transformers.CONFIG_MAPPING[model_type]
    for sizes in _NARROW, _ONE_HEAD, _SHALLOW, None:
        try:
            chosen = _SPECIAL.get(model_type, {}) if sizes is None else _options(config_class(), sizes)
            config = config_class(**copy.deepcopy(chosen) | options)
        except Exception:
            continue
        yield config


def build(model_class, config, attention, device="cpu"):
    """Its weights depend only on the config."""
    torch.manual_seed(0)
    with torch.device(device):
        model = model_class._from_config(copy.deepcopy(config), attn_implementation=attention, dtype=torch.float32)
    return model.eval()


def eager_models(model_type, class_name, **options):
    """Yields each config that builds, with its model under eager attention, or None if that would be large."""
    import transformers

    for config in configs(model_type, **options):
        model = None
        try:
            model_class = getattr(transformers, class_name)
            if sum(each.numel() for each in build(model_class, config, "eager", "meta").parameters()) < MOST_PARAMETERS:
                model = build(model_class, config, "eager")
        except Exception:
            continue
        yield config, model


def _candidate_inputs(model):
    """Yields keyword arguments that the model may take, going by their names."""
    config, names = model.config, inspect.signature(model.forward).parameters
    generator = torch.Generator().manual_seed(0)
    vision = getattr(config, "vision_config", None) or config
    audio = getattr(config, "audio_config", None) or getattr(config, "encoder_config", None) or config

    def size_of(source, *attributes, default):
        return next((value for name in attributes if type(value := getattr(source, name, None)) is int), default)

    ids = torch.randint(3, 30, (2, TOKENS), generator=generator)
    side, channels = size_of(vision, "image_size", default=64), size_of(vision, "num_channels", default=3)
    frames, patch = size_of(vision, "num_frames", default=2), size_of(vision, "patch_size", default=1)
    bins = size_of(audio, "num_mel_bins", "input_feat_per_channel", "feature_projection_input_dim", default=80)
    patches = 16, channels * size_of(vision, "temporal_patch_size", default=1) * patch**2
    shapes = {
        "pixel_values": [(2, channels, side, side), (2, frames, channels, side, side), patches],
        "pixel_values_videos": [(2, frames, channels, side, side)],
        "hidden_states": [patches] * ("grid_thw" in names),
        "input_values": [(2, 1600), (2, 1, 1600)],
        "input_features": [
            (2, 64, bins),
            (2, bins, 64),
            (1, bins, 2 * size_of(audio, "max_source_positions", default=1)),
        ],
        "inputs_embeds": [(2, TOKENS, size_of(config, "hidden_size", default=32))],
    }
    known = {
        "decoder_input_ids": ids[:, :5],
        "qformer_input_ids": ids,
        "attention_mask": torch.tensor([[1] * TOKENS, [1] * (TOKENS - 3) + [0] * 3]),
        "grid_thw": torch.tensor([[1, 4, 4]]),
        "bbox": torch.zeros(2, TOKENS, 4, dtype=torch.int64),
    }
    known = {name: value for name, value in known.items() if name in names}
    padding = {"attention_mask": known.pop("attention_mask")} if "attention_mask" in known else {}
    text = {"input_ids": ids} | padding if "input_ids" in names else {}
    if text:
        yield text | known
    for name in [name for name in shapes if name in names]:
        for shape in [shape for shape in shapes[name] if torch.Size(shape).numel() < 2**20]:
            values = {name: torch.randn(shape, generator=generator)} | known
            yield from [values, values | text] if text else [values]


def run(model, inputs):
    """Some models draw random numbers in evaluation too."""
    torch.manual_seed(0)
    with torch.no_grad():
        return model(**inputs)


def working_inputs(model):
    """Inputs on which the model runs, or None."""
    for inputs in _candidate_inputs(model):
        with contextlib.suppress(Exception):
            run(model, inputs)
            return inputs
    return None
