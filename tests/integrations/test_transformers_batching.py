"""Continuous batching under `attn_implementation="foveal"`, against each prompt by itself under eager attention."""

import pytest
import torch

import foveal
from tests.integrations.test_transformers import pytestmark, registered, twins  # noqa: F401

LENGTHS = 3, 17, 9, 1, 30
NEW_TOKENS = 7


@pytest.fixture
def tables(monkeypatch):
    """The page table of each call that a step makes, or None."""
    if tuple(map(int, registered().__version__.split(".")[:2])) < (5, 27):
        pytest.skip("needs transformers 5.27")
    from foveal.integrations._transformers import continuous

    seen = []

    def attention(*call, **options):
        seen.append(options.get("page_table"))
        return foveal.attention(*call, **options)

    monkeypatch.setattr(continuous, "attention", attention)
    return seen


def check(ours, eager, tolerance=1e-4, **options):
    """Long prompts come in chunks, beside others that decode. The last shares its first pages with the second."""
    transformers = registered()
    prompts = [torch.randint(1, 50, (length,)).tolist() for length in LENGTHS]
    prompts[-1][:12] = prompts[1][:12]
    sizes = {"page_size": 4, "num_blocks": 128, "max_batch_tokens": 16, "return_logprobs": True}
    implementation = ours.config._attn_implementation
    outputs = ours.generate_batch(
        prompts,
        transformers.GenerationConfig(max_new_tokens=NEW_TOKENS, do_sample=False, eos_token_id=-1),
        transformers.ContinuousBatchingConfig(**sizes | options),
        progress_bar=False,
    )
    assert ours.config._attn_implementation == implementation
    assert [each.prompt_ids for each in outputs.values()] == prompts
    for each in outputs.values():
        assert (each.error, len(each.generated_tokens)) == (None, NEW_TOKENS)
        ids = torch.tensor([each.prompt_ids + each.generated_tokens], device=eager.device)
        with torch.no_grad():
            logprobs = eager(ids).logits[0, -NEW_TOKENS - 1 : -1].float().log_softmax(-1)
        got = torch.tensor(each.logprobs, device=eager.device)
        for want in logprobs.amax(-1), logprobs.gather(1, ids[0, -NEW_TOKENS:, None])[:, 0]:
            torch.testing.assert_close(got, want, rtol=0, atol=tolerance)


@pytest.fixture
def copies(tables, monkeypatch):
    """For each copy that transformers makes of cached keys, the kind of layer and the step's longest query."""
    from transformers.generation.continuous_batching import PagedAttentionCache

    seen, update = [], PagedAttentionCache.update

    def updating(self, key, value, layer_idx, kwargs):
        result = update(self, key, value, layer_idx, kwargs)
        if result[0].data_ptr() != key.data_ptr():
            seen.append((self.layer_to_allocator[layer_idx].layer_type, kwargs["max_length_q"]))
        return result

    monkeypatch.setattr(PagedAttentionCache, "update", updating)
    return seen


@pytest.mark.parametrize("options", [{}, {"max_blocks_per_request": 2}], ids=["block-table", "longer-than-the-table"])
def test_every_step_reads_the_pages(options, tables, copies):
    check(*twins("llama"), **options)
    assert any(table is not None for table in tables)
    assert not copies


@pytest.mark.parametrize("model_type", ["llama", "gemma2"])
def test_padded_requests_write_to_no_page_in_use(model_type, tables, monkeypatch):
    """Steps are padded for CUDA graphs and compiled code."""
    from transformers.generation.continuous_batching.model_runner import ModelRunner

    monkeypatch.setattr(ModelRunner, "pad_inputs", property(lambda _: True, lambda *_: None), raising=False)
    monkeypatch.setattr(ModelRunner, "warmup", lambda *_, **__: None)
    check(*twins(model_type), max_requests_per_batch=8)
    assert any(table is not None and len(table) == 4 for table in tables)


@pytest.mark.parametrize("model_type", ["mistral", "gemma2", "gpt_oss"])
def test_windows_softcaps_and_sinks(model_type, copies):
    """Only a window's ring is copied, and only in steps with prompts."""
    check(*twins(model_type))
    assert {(kind, queries > 1) for kind, queries in copies} == {("sliding_attention", True)}


@pytest.mark.parametrize("model_type", ["jetmoe", pytest.param("diffllama", marks=pytest.mark.thorough)])
def test_a_model_that_changes_cached_keys_gets_their_copy(model_type, copies):
    check(*twins(model_type))
    assert copies


@pytest.mark.thorough
def test_compiled_steps(tables):
    torch.compiler.reset()
    config = registered().CompileConfig(backend="aot_eager", mode=None, dynamic=True)
    check(*twins("llama", num_hidden_layers=1), decode_compile_config=config, varlen_compile_config=config)
    assert any(table is not None for table in tables)


@pytest.mark.usefixtures("tables")
def test_other_implementations_are_left_alone():
    ours, eager = twins("llama")
    ours.set_attn_implementation("sdpa")
    manager = ours.init_continuous_batching(continuous_batching_config=registered().ContinuousBatchingConfig())
    assert manager.continuous_batching_config.max_blocks_per_request == 0
    eager.init_continuous_batching()
    assert eager.config._attn_implementation == "paged|eager"


@pytest.mark.gpu
@pytest.mark.parametrize("model_type", ["llama", "gemma2"])
def test_in_cuda_graphs(model_type, tables):
    check(*(model.to("cuda", torch.float16) for model in twins(model_type, head_dim=64)), tolerance=0.05)
    assert any(table is not None for table in tables)
