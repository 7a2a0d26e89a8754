"""`attn_implementation="foveal"` against eager attention. transformers is imported late, as that takes seconds."""

import contextlib
import copy
import functools
import importlib.util
import itertools
import os
import socket
import subprocess
import sys
import threading
import types
import urllib.parse
import urllib.request

import numpy as np
import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

import foveal
from tests.support.snippets import runs

pytestmark = [
    pytest.mark.xdist_group("drop-ins"),  # One worker pays for the imports.
    pytest.mark.filterwarnings("ignore:.* is deprecated:FutureWarning"),  # The oldest release lacks the new names.
    pytest.mark.skipif(importlib.util.find_spec("transformers") is None, reason="needs transformers"),
]
SMALL = {
    "vocab_size": 50,
    "hidden_size": 32,
    "intermediate_size": 32,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 8,
    "initializer_range": 0.2,  # With the default, attention is nearly uniform.
    "init_std": 0.2,
    "pad_token_id": 0,
    "bos_token_id": None,
    "eos_token_id": None,
}
DECODERS = {
    "mistral": {"sliding_window": 5},
    "gemma2": {"sliding_window": 5, "attn_logit_softcapping": 1.0, "query_pre_attn_scalar": 4},
    "gpt_oss": {"sliding_window": 5, "num_local_experts": 2, "num_experts_per_tok": 2},
    "llama4_text": {"attention_chunk_size": 4, "no_rope_layers": [1, 0], "moe_layers": [], "intermediate_size_mlp": 32},
}


@functools.cache
def hub_is_reachable():
    """The hub's client retries for minutes, and a name lookup has no timeout."""
    if os.environ.get("HF_HUB_OFFLINE", "").upper() in ("1", "ON", "YES", "TRUE"):
        return False
    address = urllib.request.getproxies().get("https") or os.environ.get("HF_ENDPOINT", "https://huggingface.co")
    url, reached = urllib.parse.urlsplit(address), threading.Event()

    def connect():
        with contextlib.suppress(OSError), socket.create_connection((url.hostname, url.port or url.scheme), 1.5):
            reached.set()

    thread = threading.Thread(target=connect, daemon=True)
    thread.start()
    thread.join(1.5)
    return reached.is_set()


def registered():
    import transformers

    foveal.integrations.transformers.register()
    return transformers


def pretrained(kind, name, **options):
    if not hub_is_reachable():
        pytest.skip(f"offline: cannot download {name}")
    try:
        return getattr(registered(), kind).from_pretrained(name, **options)
    except OSError as error:
        pytest.skip(f"cannot download {name}: {error}")


def twins(model_type, kind="AutoModelForCausalLM", **options):
    """The same random model with foveal and with eager attention."""
    transformers = registered()
    config = transformers.AutoConfig.for_model(model_type, **SMALL | DECODERS.get(model_type, {}) | options)
    ours, eager = (
        getattr(transformers, kind).from_config(copy.deepcopy(config), attn_implementation=name).eval()
        for name in ("foveal", "eager")
    )
    eager.load_state_dict(ours.state_dict())
    return ours, eager


def left_padded(tokens=13):
    mask = (torch.arange(tokens) >= torch.tensor([[0], [3]])).long()
    return {"input_ids": torch.randint(1, 50, mask.shape) * mask, "attention_mask": mask}


def packed(*rows):
    positions = torch.stack([torch.cat([torch.arange(length) for length in row]) for row in rows])
    return {"input_ids": torch.randint(1, 50, positions.shape), "position_ids": positions, "use_cache": False}


def assert_close(got, want):
    """float32 rounding, through a few layers. Eager attention's softmax is float32 in any model."""
    torch.testing.assert_close(got, want, rtol=1e-4, atol=1e-4)


def gradients(model, inputs):
    """Of the next-token loss. Padded queries see nothing, where eager attention lets them see everything."""
    labels = inputs["input_ids"].clone()
    if "attention_mask" in inputs:
        labels[:, 1:][inputs["attention_mask"][:, :-1] == 0] = -100
    model.train().zero_grad()
    model(**inputs, labels=labels).loss.backward()
    return {name: parameter.grad for name, parameter in model.named_parameters()}


def test_distilgpt2_generates_the_same_tokens():
    model = pretrained("AutoModelForCausalLM", "distilbert/distilgpt2", attn_implementation="foveal")
    tokenizer = pretrained("AutoTokenizer", "distilbert/distilgpt2", padding_side="left", pad_token="<|endoftext|>")
    inputs = tokenizer(["The eye sees most sharply at the centre of", "Paris is"], padding=True, return_tensors="pt")
    assert model.config._attn_implementation == "foveal"
    assert not inputs["attention_mask"].all()
    generate = functools.partial(model.generate, **inputs, max_new_tokens=10, pad_token_id=tokenizer.pad_token_id)
    got = generate()
    model.set_attn_implementation("eager")
    assert torch.equal(got, generate())


@torch.no_grad()
def test_dinov2_gives_the_same_features():
    model = pretrained("AutoModel", "facebook/dinov2-small", attn_implementation="foveal")
    from PIL import Image

    from foveal._cli.images import sample

    with Image.open(sample()) as image:
        pixels = np.asarray(image.resize((196, 224))) / 255
    pixels = torch.tensor((pixels - [0.485, 0.456, 0.406]) / [0.229, 0.224, 0.225]).float().permute(2, 0, 1)[None]
    assert model.config._attn_implementation == "foveal"
    got = model(pixels).last_hidden_state
    model.set_attn_implementation("eager")
    assert_close(got, model(pixels).last_hidden_state)


def test_a_training_step_with_grouped_queries_and_a_sliding_window(native):
    """The gradients err at most twice as much as eager attention's do in the same dtype, plus rounding."""
    ours, eager = twins("mistral", hidden_size=64, head_dim=64, sliding_window=40, initializer_range=0.1)
    inputs = {name: tensor.to(native.device) for name, tensor in left_padded(150).items()}
    exact = copy.deepcopy(eager).to(native.dtype).to(native.device, torch.float64)
    exact.set_attn_implementation("sdpa")  # Eager attention's float32 softmax turns a float64 mask into NaN.
    want = gradients(exact, inputs)
    got, plain = (gradients(model.to(native.device, native.dtype), inputs) for model in (ours, eager))
    unit = torch.finfo(native.dtype).eps + 16 * torch.finfo(torch.float32).eps
    for name, grad in want.items():
        assert (got[name] - grad).norm() <= 2 * (plain[name] - grad).norm() + unit * grad.norm(), name


@pytest.mark.parametrize("model_type", DECODERS)
def test_generation(model_type):
    models, inputs = twins(model_type), left_padded()
    for cache in ["dynamic"] if model_type == "llama4_text" else ["dynamic", "static"]:  # It fails on static chunks.
        options = {"max_new_tokens": 3, "output_logits": True, "return_dict_in_generate": True}
        assert_close(*(model.generate(**inputs, **options, cache_implementation=cache).logits for model in models))


@torch.no_grad()
@pytest.mark.parametrize("model_type", ["gemma2", "llama4_text"])
def test_filling_a_cache_in_steps(model_type):
    transformers, models, inputs = registered(), twins(model_type), left_padded()
    ids, mask = inputs["input_ids"], inputs["attention_mask"]
    want = models[1](**inputs).logits[mask == 1]
    for kind in transformers.DynamicCache, functools.partial(transformers.StaticCache, max_cache_len=20):
        cache = kind(config=models[0].config)
        steps = [
            models[0](ids[:, start:end], attention_mask=mask[:, :end], past_key_values=cache).logits
            for start, end in ((0, 2), (2, 7), (7, 8), (8, 13))
        ]
        assert_close(torch.cat(steps, 1)[mask == 1], want)


def test_documents_packed_by_positions():
    models, inputs = twins("gemma2"), packed((6, 1, 7), (3, 11))
    assert_close(*(gradients(model, inputs) for model in models))


@runs("integrations.md", "DataCollatorWithFlattening")
def test_the_packing_in_the_docs(snippets):
    ours, eager = twins("llama")
    exec(snippets[0], names := {"model": ours})
    first, second = (eager(ids, labels=ids).loss for ids in (torch.tensor([[5, 6, 7]]), torch.tensor([[8, 9]])))
    assert_close(names["loss"], (2 * first + second) / 3)


@pytest.mark.parametrize("use_cache", [False, True])
def test_documents_packed_by_offsets(use_cache):
    (ours, eager), inputs = twins("gemma2"), packed((6, 1, 7), (3, 11)) | {"use_cache": use_cache}
    offsets = torch.tensor([0, 6, 7, 14, 17, 28], dtype=torch.int32)
    got = ours(**inputs, cu_seq_lens_q=offsets, cu_seq_lens_k=offsets).logits.flatten(0, 1)
    documents = inputs["input_ids"].flatten().split(offsets.diff().tolist())
    assert_close(got, torch.cat([eager(ids[None]).logits[0] for ids in documents]))


@pytest.mark.parametrize(
    ("model_type", "sizes"),
    [
        ("t5", {"d_ff": 32, "num_layers": 2, "num_decoder_layers": 2}),
        ("bart", {"decoder_layers": 2, "decoder_attention_heads": 4, "encoder_ffn_dim": 32, "decoder_ffn_dim": 32}),
    ],
    ids=["t5", "bart"],
)
def test_encoders_cross_attention_and_position_biases(model_type, sizes):
    models = twins(model_type, "AutoModelForSeq2SeqLM", **sizes, decoder_start_token_id=1)
    inputs, labels = left_padded(), torch.randint(1, 50, (2, 6))
    for model in models:
        model(**inputs, labels=labels).loss.backward()
    assert_close(*([parameter.grad for parameter in model.parameters()] for model in models))
    options = {"max_new_tokens": 3, "output_logits": True, "return_dict_in_generate": True}
    assert_close(*(model.generate(**inputs, **options).logits for model in models))


def test_a_model_that_adds_the_mask_itself():
    with pytest.warns(UserWarning, match="BloomForCausalLM does not run on foveal"):
        models, inputs = twins("bloom"), left_padded()
    assert torch.equal(*(model(**inputs).logits for model in models))


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_an_edit_to_the_mask_of_a_static_cache(mode):
    transformers, ids, logits = registered(), torch.randint(1, 50, (1, 6)), []
    for model in twins("llama", num_hidden_layers=1):
        with mode():
            cache = transformers.StaticCache(config=model.config, max_cache_len=9)
            model(ids[:, :5], past_key_values=cache)
            mask = transformers.masking_utils.create_causal_mask(
                model.config, torch.zeros(1, 1, 32), None, past_key_values=cache
            )
            mask[..., :3] = torch.finfo(mask.dtype).min
            logits.append(model(ids[:, 5:], attention_mask=mask, past_key_values=cache).logits)
    assert_close(*logits)


@pytest.mark.thorough
def test_per_sample_gradients_with_padding():
    def per_sample(model):
        def loss(parameters, inputs):
            row = {name: tensor[None] for name, tensor in inputs.items()} | {"use_cache": False}
            return torch.func.functional_call(model, parameters, (), row).logits[:, 3:].square().mean()

        return torch.vmap(torch.func.grad(loss), (None, 0))(dict(model.named_parameters()), inputs)

    inputs = left_padded()
    assert_close(*map(per_sample, twins("mistral", num_hidden_layers=1)))


def test_custom_masks():
    (ours, eager), ids = twins("llama"), torch.randint(1, 50, (2, 9))
    visible = (torch.rand(2, 1, 9, 9) > 0.5) | torch.eye(9, dtype=torch.bool)
    bias = torch.randn(1, 4, 9, 9)
    for mask, additive in (visible, visible.float().log()), (bias, bias):
        assert_close(ours(ids, attention_mask=mask).logits, eager(ids, attention_mask=additive).logits)


@pytest.mark.parametrize(
    ("create", "options"),
    [
        ("create_causal_mask", {"or_mask_function": lambda b, h, i, j: j < 5}),
        ("create_sliding_window_causal_mask", {"and_mask_function": lambda b, h, i, j: (i - j) % 2 == 0}),
        ("create_causal_mask", {"block_sequence_ids": torch.tensor([[-1] * 4 + [0] * 5 + [1] * 4, [0] * 13])}),
        ("create_bidirectional_sliding_window_mask", {}),
    ],
    ids=["or", "and", "blocks", "both-sides"],
)
def test_other_mask_functions(create, options):
    models, inputs = twins("mistral"), left_padded()
    create, padding = getattr(registered().masking_utils, create), inputs["attention_mask"]
    masks = [create(model.config, torch.empty(2, 13, 0), padding, past_key_values=None, **options) for model in models]
    for _ in range(2):
        assert_close(
            *(m(inputs["input_ids"], mask).logits[padding == 1] for m, mask in zip(models, masks, strict=True))
        )
        assert torch.equal(*masks)
        for mask in masks:  # An edit in place counts too.
            mask[..., 4] = 0


class Sizes(TorchDispatchMode):
    """The most elements in the storage of any result."""

    largest = 0

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        result = function(*args, **kwargs or {})
        sizes = [t.untyped_storage().nbytes() // t.itemsize for t in tree_leaves(result) if torch.is_tensor(t)]
        self.largest = max([self.largest, *sizes])
        return result


@pytest.mark.parametrize(("model_type", "cache"), [("gemma2", "static"), ("llama4_text", "dynamic")])
def test_no_mask_of_all_pairs_is_made(model_type, cache, monkeypatch):
    """Attention itself is left out here: its memory has tests of its own."""
    model, tokens = twins(model_type)[0], 1024
    from foveal.integrations._transformers import layer

    monkeypatch.setattr(layer, "attention", lambda query, *_, **__: query.contiguous())
    with Sizes() as sizes:
        model.generate(**left_padded(tokens), max_new_tokens=2, cache_implementation=cache)
        for use_reentrant in False, True:
            model.gradient_checkpointing_enable({"use_reentrant": use_reentrant})
            gradients(model, left_padded(tokens) if use_reentrant else packed((24, 1000), (512, 512)))
    assert 0 < sizes.largest < tokens**2 // 8


@torch.no_grad()
def test_a_compiled_model_makes_no_mask_either():
    (ours, eager), inputs, graphs = twins("mistral", num_hidden_layers=1), packed((6, 7), (3, 10)), []

    def backend(graph, _):
        graph.graph.eliminate_dead_code()
        graphs.append(graph)
        return graph

    torch.compiler.reset()
    assert_close(torch.compile(ours, fullgraph=True, backend=backend)(**inputs).logits, eager(**inputs).logits)
    shapes = [getattr(node.meta.get("example_value"), "shape", ()) for node in graphs[0].graph.nodes]
    assert (2, 13, 32) in shapes
    assert not any(shape[-2:] == (13, 13) for shape in shapes)


@torch.no_grad()
def test_a_compiled_layer_takes_a_mask_from_outside():
    from torch._dynamo.testing import CompileCounter

    (ours, eager), counter = twins("mistral", num_hidden_layers=1), CompileCounter()
    torch.compiler.reset()
    ours.model.layers[0].self_attn.compile(fullgraph=True, backend=counter)
    for _ in range(2):
        inputs = left_padded() | {"use_cache": False}
        assert_close(*(model(**inputs).logits[inputs["attention_mask"] == 1] for model in (ours, eager)))
    assert counter.frame_count == 1


@pytest.mark.parametrize("made", ["inside", "outside"])
@torch.no_grad()
def test_compiled_code_sees_its_own_edit_to_a_mask(made):
    (ours, eager), ids = twins("llama", num_hidden_layers=1), torch.randint(1, 50, (1, 6))
    make = registered().masking_utils.create_causal_mask

    def edited(model, mask):
        mask = make(model.config, torch.zeros(1, 6, 32), None, None) if mask is None else mask
        mask[..., 3:, 1].fill_(torch.finfo(mask.dtype).min)
        return model(ids, attention_mask=mask, use_cache=False).logits

    torch.compiler.reset()
    mask = make(ours.config, torch.zeros(1, 6, 32), None, None) if made == "outside" else None
    assert_close(torch.compile(edited, fullgraph=True, backend="aot_eager")(ours, mask), edited(eager, None))


@pytest.mark.parametrize("backend", ["aot_eager", pytest.param("inductor", marks=pytest.mark.thorough)])
@pytest.mark.parametrize("reader", ["compiled", "eager"])
@torch.no_grad()
def test_a_mask_from_compiled_code_may_be_edited_between_calls(reader, backend):
    ids, logits = torch.randint(1, 50, (1, 8)), []
    for model in twins("llama", num_hidden_layers=1):
        make = registered().masking_utils.create_causal_mask
        if model.config._attn_implementation == "foveal":
            torch.compiler.reset()
            make = torch.compile(make, fullgraph=True, backend=backend)
            if reader == "compiled":
                model.compile(fullgraph=True, backend=backend)
        mask = make(model.config, torch.zeros(1, 8, 32), None, None)
        steps = [model(ids, attention_mask=mask, use_cache=False).logits]
        for keys in slice(2), slice(2, 4):
            mask[..., 5:, keys] = torch.finfo(mask.dtype).min
            steps.append(model(ids, attention_mask=mask, use_cache=False).logits)
        logits.append(steps)
    assert_close(*logits)


@pytest.mark.thorough
@torch.no_grad()
def test_compiled_decoding_sees_an_edit_and_compiles_once_without():
    from torch._dynamo.testing import CompileCounterWithBackend

    transformers, ids, logits = registered(), torch.randint(1, 50, (1, 9)), []
    ours, eager = twins("llama", num_hidden_layers=1)
    torch.compiler.reset()
    counter = CompileCounterWithBackend("inductor")
    for model, step in (ours, torch.compile(ours, fullgraph=True, backend=counter)), (eager, eager):
        cache = transformers.StaticCache(config=model.config, max_cache_len=12)
        model(ids[:, :5], past_key_values=cache)
        logits.append([])
        for at in range(5, 9):
            mask = transformers.masking_utils.create_causal_mask(model.config, torch.zeros(1, 1, 32), None, cache)
            if at == 8:
                mask[..., :3] = torch.finfo(mask.dtype).min
            logits[-1].append(step(ids[:, at : at + 1], attention_mask=mask, past_key_values=cache).logits)
    assert_close(*logits)
    assert counter.frame_count == 2


@pytest.mark.parametrize(
    "place", [pytest.param("cpu", marks=pytest.mark.thorough), pytest.param("cuda", marks=pytest.mark.gpu)]
)
def test_generation_that_compiles_itself(place):
    """With a static cache, `generate` compiles its steps, and on a GPU records them in a CUDA graph."""
    ours, eager = (model.to(place) for model in twins("mistral", head_dim=32))
    inputs = {name: tensor.to(place) for name, tensor in left_padded().items()}
    options = {"max_new_tokens": 6, "output_logits": True, "return_dict_in_generate": True}
    config = registered().CompileConfig(fullgraph=True)
    config._compile_all_devices = True
    torch.compiler.reset()
    got = ours.generate(**inputs, **options, cache_implementation="static", compile_config=config).logits
    assert_close(got, eager.generate(**inputs, **options).logits)


@pytest.mark.thorough
def test_a_compiled_checkpoint_reads_a_mask_from_outside():
    (ours, eager), inputs = twins("bloom"), left_padded() | {"use_cache": False}
    torch.compiler.reset()
    ours.train().gradient_checkpointing_enable({"use_reentrant": False})
    ours.transformer.h[0] = torch.compile(ours.transformer.h[0], fullgraph=True, backend="aot_eager")
    assert_close(ours(**inputs).logits, eager(**inputs).logits)


@pytest.fixture
def patterns(monkeypatch):
    """The patterns that layers attend under."""
    from foveal.integrations._transformers import layer

    seen = []

    def attention(query, key, value, pattern, **options):
        seen.append(foveal.Window(None, None) if pattern is None else pattern)
        return foveal.attention(query, key, value, pattern, **options)

    monkeypatch.setattr(layer, "attention", attention)
    monkeypatch.setattr(layer, "can_repeat", lambda _: False)
    return seen


def assert_all_lengths(patterns):
    assert patterns
    for pattern in patterns:
        first, *others = pattern._conjuncts()
        assert isinstance(first, foveal.Lengths)
        assert all(isinstance(other, (foveal.Causal, foveal.Window)) for other in others)


@pytest.mark.parametrize(
    ("model_type", "kind", "options"),
    [
        ("llama", "AutoModelForCausalLM", {}),
        ("mistral", "AutoModelForCausalLM", {"sliding_window": 9}),
        ("bert", "AutoModelForMaskedLM", {}),
        (
            "t5",
            "AutoModelForSeq2SeqLM",
            {"d_ff": 32, "num_layers": 2, "num_decoder_layers": 2, "decoder_start_token_id": 1},
        ),
    ],
    ids=["causal", "window", "encoder", "cross"],
)
@pytest.mark.parametrize("padding", [(0, 3), (3, 0), (2, 4)], ids=["right", "left", "both"])
def test_padding_becomes_lengths(model_type, kind, options, padding, patterns):
    models, mask = twins(model_type, kind, **options), torch.ones(2, 13, dtype=torch.long)
    mask[1, : padding[0]], mask[1, 13 - padding[1] :] = 0, 0
    inputs = {"input_ids": torch.randint(1, 50, mask.shape) * mask, "attention_mask": mask}
    if model_type == "t5":
        inputs["decoder_input_ids"] = torch.randint(1, 50, (2, 13))
    sees_a_key = (mask.cumsum(1) > 0) | (kind != "AutoModelForCausalLM")
    logits = [model(**inputs).logits[sees_a_key] for model in models]
    assert_all_lengths([pattern for pattern in patterns if pattern._tensors()])
    assert_close(*logits)
    for each in logits:
        each.square().mean().backward()
    assert_close(*([parameter.grad for parameter in model.parameters()] for model in models))


@pytest.mark.parametrize("cache", ["dynamic", "static"])
def test_generation_after_padding_on_the_left_takes_lengths(native, cache, patterns):
    model = twins("gemma2", head_dim=64)[0].to(native.device, native.dtype)
    inputs = {name: tensor.to(native.device) for name, tensor in left_padded().items()}
    model.generate(**inputs, max_new_tokens=3, cache_implementation=cache, disable_compile=True)
    assert len(patterns) == 3 * 2
    assert_all_lengths([pattern for pattern in patterns if pattern._tensors()])
    assert all(pattern._tensors() for pattern in patterns[1::2])  # A window's cache may have dropped the padding.


@pytest.mark.parametrize("band", [(None, None), (None, 0), (2, 0), (2, 2)])
def test_lengths_stand_for_any_padding_that_they_can(band):
    """Against the dense mask, for every row of padding, number of queries and fill of a static cache."""
    from foveal.integrations._transformers.padding import find_unpadded

    keys, found = torch.arange(4), 0
    for row, filled, queries in itertools.product(itertools.product([False, True], repeat=4), (3, 4), (1, 3, 4)):
        if queries > filled:
            continue
        is_real = torch.tensor([row])
        unpadded = find_unpadded(is_real.numpy(), queries, filled, band, is_real.device)
        if unpadded is not None:
            ahead, found = keys - torch.arange(filled - queries, filled)[:, None], found + 1
            left, right = (4 if reach is None else reach for reach in band)
            want = is_real & (keys < filled) & (-left <= ahead) & (ahead <= right)
            pattern = unpadded.on("cpu") & foveal.Window(*band, unpadded.align)
            assert torch.equal(pattern.to_dense(queries, 4)[0, 0], want), (row, filled, queries)
    assert found >= 35


def test_a_cache_after_padding_on_the_right():
    inputs = {name: tensor.flip(1) for name, tensor in left_padded().items()}
    logits = []
    for model in twins("llama"):
        cache = model(inputs["input_ids"][:, :8], inputs["attention_mask"][:, :8]).past_key_values
        logits.append(model(inputs["input_ids"][:, 8:], inputs["attention_mask"], past_key_values=cache).logits)
    assert_close(*logits)


def test_layers_share_their_plans(monkeypatch):
    model, prepared = twins("gemma2", num_hidden_layers=4)[0], []
    from foveal.integrations._transformers import pairs

    monkeypatch.setattr(pairs, "prepare", lambda *call: prepared.append(call[0]) or foveal.prepare(*call))
    model(**left_padded())
    assert len(prepared) == 2
    model(**left_padded() | {"attention_mask": torch.ones(2, 13)})  # Plans that hold no tensor are cached anyway.
    assert len(prepared) == 2


def test_calls_without_a_mask():
    attend = registered().AttentionInterface()["foveal"]
    tensors, decoder = torch.randn(3, 2, 4, 9, 8), types.SimpleNamespace(is_causal=True)
    for options, pattern in [
        ({}, foveal.Causal()),
        ({"is_causal": False}, None),
        ({"sliding_window": 3}, foveal.Window(2, 0)),
        ({"sliding_window": (-1, 2), "is_causal": False}, foveal.Window(None, 2)),
    ]:
        torch.manual_seed(1)
        got, _ = attend(decoder, *tensors, None, dropout=0.5, scaling=0.2, **options)
        torch.manual_seed(1)
        assert torch.equal(got, foveal.attention(*tensors.transpose(2, 3), pattern, scale=0.2, dropout_p=0.5))


def test_listed_keys_and_a_sink_for_each_query():
    attend = registered().AttentionInterface()["foveal"]
    (query, key, value), sinks = torch.randn(3, 2, 4, 9, 8), torch.randn(2, 4, 9, 1)
    own_key = torch.stack([torch.arange(9), torch.full((9,), -1)], -1).expand(2, -1, -1)
    got, _ = attend(None, query, key, value, None, scaling=1.0, indices=own_key, sinks=sinks)
    weights = torch.cat([(query * key).sum(-1, keepdim=True), sinks], -1).softmax(-1)[..., :1]
    assert_close(got, (weights * value).transpose(1, 2))


def test_what_cannot_be_applied_raises():
    attend = functools.partial(registered().AttentionInterface()["foveal"], None, *torch.randn(3, 2, 4, 9, 8))
    offsets = torch.tensor([0, 4, 18])
    with pytest.raises(foveal.UnsupportedError, match="block_indices"):
        attend(None, block_indices=torch.zeros(2, 9, 1))
    with pytest.raises(foveal.UnsupportedError, match="cu_seq_lens_q needs a batch of 1"):
        attend(torch.zeros(2, 1, 9, 9), cu_seq_lens_q=offsets, cu_seq_lens_k=offsets)
    with pytest.raises(ValueError, match="must be given together"):
        attend(None, cu_seq_lens_q=offsets)
    with pytest.raises(ValueError, match=r"attention_mask must be bools or floats .* torch\.int64"):
        attend(torch.ones(2, 9).long())


@pytest.mark.parametrize("stand_in", [None, types.SimpleNamespace(__version__="4.57.1")], ids=["missing", "old"])
def test_register_says_what_to_install(stand_in, monkeypatch):
    monkeypatch.setitem(sys.modules, "transformers", stand_in)
    with pytest.raises(ImportError, match=r"pip install 'foveal\[transformers\]'"):
        foveal.integrations.transformers.register()


def test_foveal_does_not_import_transformers():
    code = f"import sys; sys.path = {sys.path}; import foveal; foveal.integrations.transformers.register; "
    subprocess.run([sys.executable, "-c", code + "assert 'transformers' not in sys.modules"], check=True)
