"""Packed documents in transformers' models, against eager attention on each document alone."""

import itertools

import pytest
import torch

import foveal
from tests.integrations.test_transformers import SMALL, assert_close, packed, pytestmark, registered, twins  # noqa: F401

ROWS = (6, 1, 7), (3, 11)
IMAGE = 49


def batch(*rows, with_offsets=False):
    inputs = packed(*rows)
    del inputs["use_cache"]
    if with_offsets:
        offsets = torch.tensor([0, *itertools.accumulate(itertools.chain(*rows))], dtype=torch.int32)
        inputs |= {"cu_seq_lens_q": offsets, "cu_seq_lens_k": offsets.clone()}
    return inputs


def each_alone(model, ids, *rows):
    """The first output of each document, laid out as the batch is."""
    documents = ids.flatten().split(list(itertools.chain(*rows)))
    return torch.cat([model(each[None])[0][0] for each in documents]).unflatten(0, ids.shape)


@pytest.mark.parametrize("model_type", ["gemma2", "llama4_text"])
@pytest.mark.parametrize("given", ["nothing", "mask", "static", "emptied", "offsets", "shifted", "embeds"])
@torch.no_grad()
def test_documents_stay_apart_whatever_else_is_given(model_type, given):
    (ours, eager), inputs = twins(model_type), batch(*ROWS, with_offsets=given == "offsets")
    want = each_alone(eager, inputs["input_ids"], *ROWS)
    if given == "mask":
        inputs["attention_mask"] = torch.ones(2, 14, dtype=torch.int64)
    elif given in ("static", "emptied"):
        cache = inputs["past_key_values"] = registered().StaticCache(config=ours.config, max_cache_len=20)
        if given == "emptied":
            ours(inputs["input_ids"][:, :3], past_key_values=cache)
            cache.reset()
    elif given == "offsets":
        del inputs["position_ids"]
    elif given == "shifted":
        inputs["position_ids"] += 2
    elif given == "embeds":
        inputs["inputs_embeds"] = ours.get_input_embeddings()(inputs.pop("input_ids"))
    assert_close(ours(**inputs).logits, want)


@pytest.mark.parametrize("model_type", ["mistral", "llama4_text"])
@torch.no_grad()
def test_packed_rows_may_be_padded_on_either_side(model_type):
    (ours, eager), inputs = twins(model_type), batch((3, 6, 5), (5, 7, 2))
    real = inputs["attention_mask"] = torch.tensor([[0] * 3 + [1] * 11, [1] * 12 + [0] * 2])
    want = each_alone(eager, inputs["input_ids"], (3, 6, 5), (5, 7, 2))
    assert_close(ours(**inputs).logits[real == 1], want[real == 1])


@torch.no_grad()
def test_positions_that_start_no_document():
    models, ids = twins("llama"), torch.randint(1, 50, (1, 6))
    for positions, real in [
        ([0, 1, 2, 40, 41, 42], [1] * 6),  # A gap.
        ([0, 1, 2, 2, 2, 3], [1] * 6),
        ([0, 1, 0, 0, 2, 3], [1, 1, 0, 0, 1, 1]),  # A hole in the padding, as `generate` numbers it.
    ]:
        inputs = {"position_ids": torch.tensor([positions]), "attention_mask": torch.tensor([real])}
        assert_close(*(model(ids, **inputs).logits for model in models))


@pytest.mark.parametrize(("model_type", "use_reentrant"), [("llama4_text", False), ("mistral", True)])
def test_gradients_through_checkpoints_and_a_direct_call_of_forward(model_type, use_reentrant):
    (ours, eager), inputs = twins(model_type, "AutoModel"), batch(*ROWS, with_offsets=use_reentrant)
    ours.train().gradient_checkpointing_enable({"use_reentrant": use_reentrant})
    weights = torch.randn(2, 14, 32)
    for result in ours.forward(**inputs)[0], each_alone(eager, inputs["input_ids"], *ROWS):
        (result * weights).mean().backward()
    assert_close(*([parameter.grad for parameter in model.parameters()] for model in (ours, eager)))


@torch.no_grad()
def test_a_backbone_within_a_model_of_the_users_own():
    transformers, (ours, eager), inputs = registered(), twins("llama", "AutoModel"), batch(*ROWS)

    class Scorer(transformers.PreTrainedModel):
        def forward(self, input_ids, position_ids):
            return self.backbone(input_ids, position_ids=position_ids)[0]

    scorer = Scorer(transformers.PreTrainedConfig(attn_implementation="foveal"))
    scorer.backbone = ours
    assert_close(scorer(**inputs), each_alone(eager, inputs["input_ids"], *ROWS))


@torch.no_grad()
def test_encoders():
    (ours, eager), inputs = twins("bert", "AutoModel"), batch(*ROWS)
    assert_close(ours(**inputs)[0], each_alone(eager, inputs["input_ids"], *ROWS))
    inputs["attention_mask"] = torch.ones(2, 14)  # A padded batch of sentence pairs, each numbered from 0.
    assert_close(ours(**inputs)[0], eager(**inputs)[0])


@pytest.mark.parametrize("words", [(3, 5), (2, 0)], ids=["more-tokens-than-patches", "as-many"])
@torch.no_grad()
def test_offsets_of_the_text_leave_the_vision_tower_alone(words):
    vision = {"model_type": "clip_vision_model", "image_size": 16, "patch_size": 4}
    vision |= {name: SMALL[name] for name in ("hidden_size", "intermediate_size", "num_attention_heads")}
    towers = {"text_config": SMALL | {"model_type": "llama"}, "vision_config": vision | {"num_hidden_layers": 2}}
    ours, eager = twins("llava", "AutoModelForImageTextToText", **towers, image_token_index=IMAGE)
    images = torch.randn(2, 3, 16, 16)
    documents = [torch.tensor([[IMAGE] * 16 + list(range(1, 1 + count))]) for count in words]
    want = torch.cat([eager(ids, image[None]).logits for ids, image in zip(documents, images, strict=True)], 1)
    inputs = batch([ids.shape[1] for ids in documents], with_offsets=True) | {"input_ids": torch.cat(documents, 1)}
    assert_close(ours(**inputs, pixel_values=images).logits, want)
    ours.set_attn_implementation({"": "sdpa", "text_config": "sdpa", "vision_config": "foveal"})
    assert_close(ours(**inputs, pixel_values=images, use_cache=False).logits, want)


@torch.no_grad()
def test_offsets_of_one_document_hide_no_compressed_keys():
    options = {"head_dim": 16, "partial_rotary_factor": 0.5, "q_lora_rank": 16, "o_groups": 2, "o_lora_rank": 8}
    options |= {"sliding_window": 4, "layer_types": ["compressed_sparse_attention"] * 2, "num_key_value_heads": 1}
    options |= {"index_n_heads": 2, "index_head_dim": 16, "index_topk": 8, "mlp_layer_types": ["moe"] * 2}
    options |= {"n_routed_experts": 2, "num_experts_per_tok": 2, "moe_intermediate_size": 16}
    (ours, eager), inputs = twins("deepseek_v4", **options), batch((18,), with_offsets=True)
    assert_close(ours(**inputs).logits, eager(inputs["input_ids"]).logits)


@torch.no_grad()
def test_a_filled_cache_needs_offsets_among_its_keys():
    (ours, eager), inputs = twins("llama"), batch((8, 4))
    ids, positions = inputs["input_ids"], inputs["position_ids"]
    cache = registered().DynamicCache(config=ours.config)
    ours(ids[:, :5], past_key_values=cache)
    rest = {"input_ids": ids[:, 5:], "position_ids": positions[:, 5:], "past_key_values": cache}
    with pytest.raises(foveal.UnsupportedError, match="the cache holds tokens of unknown documents"):
        ours(**rest)
    got = ours(**rest, cu_seq_lens_q=torch.tensor([0, 3, 7]), cu_seq_lens_k=torch.tensor([0, 8, 12])).logits
    assert_close(got, each_alone(eager, ids, (8, 4))[:, 5:])


@torch.no_grad()
def test_offsets_narrow_a_mask_of_the_callers_own_or_are_refused():
    inputs = batch((5, 7), with_offsets=True) | {"attention_mask": torch.ones(1, 1, 12, 12).tril().log()}
    ours, eager = twins("llama")
    assert_close(ours(**inputs).logits, each_alone(eager, inputs["input_ids"], (5, 7)))
    ours.model.layers[0].register_forward_pre_hook(
        lambda _, args, kwargs: (args, {name: kwargs[name] for name in kwargs if "cu_seq" not in name}),
        with_kwargs=True,
    )
    del ours.model.layers[1]
    with pytest.raises(foveal.UnsupportedError, match="does not tell its attention where they begin"):
        ours(**inputs)


def test_seq_idx_serves_the_recurrent_layers_that_read_it_on_a_gpu():
    transformers, seq_idx = registered(), torch.zeros(1, 8, device="meta")
    from foveal.integrations._transformers.mixing import mixing_layers

    lfm2 = transformers.Lfm2Config(num_hidden_layers=2, layer_types=["conv", "full_attention"])
    assert [mixing_layers(lfm2, True, each) for each in (None, torch.zeros(1, 8), seq_idx)] == ["conv", "conv", ""]
    assert mixing_layers(transformers.MiniMaxConfig(), True, seq_idx) == "linear_attention"


def test_bad_offsets_raise():
    model, ids = twins("llama")[0], torch.randint(1, 50, (1, 9))
    for queries, keys in ([1, 9],) * 2, ([0, 5, 4, 9],) * 2, ([0, 10],) * 2, ([0, 4, 9], [0, 5, 9]):
        with pytest.raises(ValueError, match="must be equal without a cache, and rise from 0 to at most the tokens"):
            model(ids, cu_seq_lens_q=torch.tensor(queries), cu_seq_lens_k=torch.tensor(keys))
    with pytest.raises(TypeError, match="cu_seq_lens_q must be a tensor of int32 or int64"):
        model(ids, cu_seq_lens_q=[0, 9], cu_seq_lens_k=[0, 9])
    with pytest.raises(ValueError, match="must be given together"):
        model(ids, cu_seq_lens_q=torch.tensor([0, 9]))


@torch.no_grad()
def test_offsets_over_an_encoder_and_a_decoder():
    ours, eager = twins("t5gemma", "AutoModelForSeq2SeqLM", encoder=SMALL, decoder=SMALL)
    inputs, targets = batch((5, 7), with_offsets=True), torch.randint(1, 50, (1, 12))
    del inputs["position_ids"]
    pairs = zip(inputs["input_ids"].split((5, 7), 1), targets.split((5, 7), 1), strict=True)
    want = torch.cat([eager(ids, decoder_input_ids=target).logits for ids, target in pairs], 1)
    assert_close(ours(**inputs, decoder_input_ids=targets).logits, want)
    with pytest.raises(foveal.UnsupportedError, match="cannot apply one cu_seq_lens_q"):
        ours(**inputs, decoder_input_ids=torch.randint(1, 50, (1, 15)))


@pytest.mark.parametrize(
    "how",
    ["whole", *(pytest.param(how, marks=pytest.mark.thorough) for how in ("offsets", "dynamic", "layers", "inner"))],
)
@torch.no_grad()
def test_compiled_models_follow_each_calls_documents(how):
    ours, eager = twins("llama4_text")
    torch.compiler.reset()
    for part in {"layers": ours.model.layers, "inner": [ours.model]}.get(how, [ours]):
        part.compile(fullgraph=True, backend="aot_eager", dynamic=how == "dynamic")
    for rows in ROWS, ((14,), (5, 2, 4, 3)), *[((9, 8), (17,))] * (how == "dynamic"):
        inputs = batch(*rows, with_offsets=how == "offsets")
        assert_close(ours(**inputs).logits, each_alone(eager, inputs["input_ids"], *rows))


@pytest.mark.thorough
@pytest.mark.parametrize("strict", [False, True])
@torch.no_grad()
def test_exported_models_follow_each_calls_documents(strict):
    ours, eager = twins("mistral")
    others = {"attention_mask": torch.ones(2, 14), "use_cache": False}
    exported = torch.export.export(ours, (), batch((14,), (14,)) | others, strict=strict).module()
    inputs = batch(*ROWS)
    assert_close(exported(**inputs | others).logits, each_alone(eager, inputs["input_ids"], *ROWS))


@pytest.mark.gpu
@pytest.mark.parametrize("with_offsets", [False, True])
@torch.no_grad()
def test_documents_on_a_gpu(with_offsets):
    ours, eager = (model.cuda() for model in twins("llama4_text", head_dim=32))
    inputs = {name: tensor.cuda() for name, tensor in batch(*ROWS, with_offsets=with_offsets).items()}
    assert_close(ours(**inputs).logits, each_alone(eager, inputs["input_ids"], *ROWS))


@pytest.mark.parametrize("use_reentrant", [True, False])
def test_a_checkpoint_drops_the_weights_that_its_forward_dropped(use_reentrant):
    """GPT-2 gives the checkpoint its mask as an argument, and a reentrant one then asks for the mask's gradient."""
    transformers = registered()
    config = transformers.GPT2Config(vocab_size=50, n_embd=32, n_layer=2, n_head=2, attn_pdrop=0.5)
    model = transformers.AutoModelForCausalLM.from_config(config, attn_implementation="foveal").train()
    ids, positions = torch.randint(50, (2, 6)), torch.tensor([[0, 1, 2, 3, 0, 1], [0, 1, 0, 1, 2, 3]])

    def gradients():
        torch.manual_seed(0)
        model.zero_grad()
        model(ids, position_ids=positions, labels=ids, use_cache=False).loss.backward()
        return [parameter.grad for parameter in model.parameters()]

    want = gradients()
    model.gradient_checkpointing_enable({"use_reentrant": use_reentrant})
    torch.testing.assert_close(gradients(), want)
