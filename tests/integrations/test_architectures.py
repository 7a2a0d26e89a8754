"""Every architecture that transformers has: it runs on foveal or says that it does not, and keeps documents apart.

CI takes the named architectures, each of which once went wrong in a way of its own. The thorough tests take them all.
"""

import collections
import warnings

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

import foveal
from tests.integrations.test_transformers import pytestmark, registered  # noqa: F401
from tests.support.architectures import build, class_names, eager_models, run, working_inputs

LANGUAGE_MODELS = "MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES", "MODEL_FOR_CAUSAL_LM_MAPPING_NAMES"
DOCUMENTS = [list(range(3, 8)), list(range(10, 21)), [2], list(range(22, 29))]
PACKINGS = {
    "positions": {},
    "both": {"return_flash_attn_kwargs": True},
    "offsets": {"return_flash_attn_kwargs": True, "return_position_ids": False},
    "seq_idx": {"return_flash_attn_kwargs": True, "return_seq_idx": True},
}


class Operators(TorchDispatchMode):
    ran_foveal = False

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        self.ran_foveal |= function.namespace == "foveal"
        return function(*args, **kwargs or {})


def is_close(got, want):
    """Relative to the largest value, since random models of every depth and scale are compared."""
    return got.shape == want.shape and bool((got - want).abs().max() <= 2e-4 * want.abs().max())


def main_output(model, inputs):
    """The first of floats, if there is one. Quantisers give only codes."""
    tensors = [each for each in tree_leaves(run(model, inputs)) if torch.is_tensor(each)]
    return next((each for each in tensors if each.is_floating_point()), tensors[0])


def check_runs_or_says_so(model_type):
    """Returns what the model says of foveal, and whether all of it was run, or its parts, or it was only built."""
    transformers, class_name, chosen = registered(), class_names()[model_type], None
    for config, eager in eager_models(model_type, class_name):
        inputs = None if eager is None else working_inputs(eager)
        if inputs or chosen is None or chosen[1] is None:
            chosen = config, eager, inputs
        if inputs:
            break
    if chosen is None:
        return "unknown", "unbuilt"
    config, eager, inputs = chosen
    model_class = getattr(transformers, class_name)
    with warnings.catch_warnings(record=True) as raised:
        warnings.simplefilter("always")
        model = build(model_class, config, "foveal", "meta" if eager is None else "cpu")
    said = [str(each.message) for each in raised if "on foveal" in str(each.message)]
    assert len(said) <= 1, said
    verdict = "runs" if not said else "partly" if "only partly" in said[0] else "does not"

    calls = {"": inputs} if inputs else {}
    for name, part in () if eager is None else eager.named_modules():
        if name and isinstance(part, transformers.PreTrainedModel) and not (inputs and part.config is eager.config):
            calls[name] = working_inputs(part)
    calls = {name: each for name, each in calls.items() if each}
    for name, each in calls.items():
        with Operators() as operators:
            got = main_output(model.get_submodule(name), each)
        assert not (verdict == "does not" and operators.ran_foveal), name
        assert name or said or operators.ran_foveal, "it ran its own attention without a word"
        # Eager attention differs where a query sees nothing, and gives NaN in some models.
        if not is_close(got, main_output(eager.get_submodule(name), each)):
            assert is_close(got, main_output(build(model_class, config, "sdpa").get_submodule(name), each)), name
    return verdict, "whole" if inputs else "parts" if calls else "built"


def check_documents(model_type):
    """Returns for each way of packing whether the logits are those of each document alone.

    Otherwise the call is refused, or the documents stay apart in a model whose positions count through the whole row.
    """
    transformers = registered()
    for config, eager in eager_models(model_type, class_names(*LANGUAGE_MODELS)[model_type]):  # noqa: B007
        try:
            alone = torch.cat([run(eager, {"input_ids": torch.tensor([ids])}).logits for ids in DOCUMENTS], 1)
        except Exception:
            continue
        if alone.shape[1] == sum(map(len, DOCUMENTS)):
            break
    else:
        return {}
    model, outcomes, first = build(type(eager), config, "foveal"), {}, len(DOCUMENTS[0])

    def logits(documents, options):
        batch = transformers.DataCollatorWithFlattening(**options)([{"input_ids": ids} for ids in documents])
        return run(model, {name: value for name, value in batch.items() if name != "labels"}).logits

    for packing, options in PACKINGS.items():
        try:
            got = logits(DOCUMENTS, options)
        except (foveal.UnsupportedError, ValueError) as error:
            if "keep packed" not in str(error):
                raise
            outcomes[packing] = "refused"
            continue
        outcomes[packing] = "alone" if is_close(got, alone) else "apart"
        changed = logits([list(range(30, 30 + first)), *DOCUMENTS[1:]], options)
        assert is_close(changed[:, first:], got[:, first:]), f"the first document reaches the others under {packing}"
    return outcomes


def over_all(check, model_types):
    """Returns each one's result, after all have been tried."""
    results, failures = {}, []
    for model_type in model_types:
        try:
            results[model_type] = check(model_type)
        except Exception as error:
            failures.append(f"{model_type}: {error!r:.300}")
    assert not failures, "\n".join(failures)
    return results


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(
    ("model_type", "verdict"),
    [
        ("bloom", "does not"),
        ("mpnet", "does not"),
        ("sam_vision_model", "does not"),
        ("gpt_neo", "does not"),
        ("mamba", "does not"),
        ("longt5", "partly"),
        ("siglip", "runs"),
        ("bridgetower", "partly"),
        ("deformable_detr", "runs"),
        ("phi4_multimodal", "runs"),
        ("diffusion_gemma", "runs"),
        ("nemotron_asr_streaming_encoder", "runs"),
    ],
)
def test_a_model_runs_on_foveal_or_says_that_it_does_not(model_type, verdict):
    result = check_runs_or_says_so(model_type)
    if result[1] == "unbuilt":
        pytest.skip("its default config does not build in this transformers")
    assert result == (verdict, "whole")


def test_switching_to_foveal_says_so_too():
    registered()
    _, model = next(eager_models("longt5", "LongT5Model"))
    with pytest.warns(UserWarning, match="LongT5Model runs only partly on foveal: attention in LongT5LocalAttention"):
        model.set_attn_implementation("foveal")


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(
    ("model_type", "outcome"),
    [
        *[(name, "alone") for name in ("falcon", "stablelm", "nemotron", "llama4_text", "deepseek_v32", "bloom")],
        *[(name, "refused") for name in ("deepseek_v4", "jamba", "lfm2", "openai-gpt")],
    ],
)
def test_packed_documents_are_as_if_alone_or_refused(model_type, outcome):
    assert check_documents(model_type) == dict.fromkeys(PACKINGS, outcome)


@pytest.mark.thorough
@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("model_type", ["blt", "canine", "convbert", "led", "mobilebert", "nystromformer"])
def test_other_models_that_mix_neighbouring_tokens_refuse_documents(model_type):
    registered()
    config, eager = next(eager_models(model_type, class_names()[model_type]))
    inputs = {"input_ids": torch.ones(1, 8, dtype=torch.int64), "use_cache": False}
    offsets = dict.fromkeys(("cu_seq_lens_q", "cu_seq_lens_k"), torch.tensor([0, 4, 8]))
    with pytest.raises(foveal.UnsupportedError, match="mixes tokens outside attention"):
        run(build(type(eager), config, "foveal"), inputs | offsets)


@pytest.mark.thorough
@pytest.mark.timeout(3600)
@pytest.mark.filterwarnings("ignore")
def test_every_model_runs_on_foveal_or_says_that_it_does_not():
    results = over_all(check_runs_or_says_so, class_names())
    print(collections.Counter(results.values()))
    assert sum(extent in ("whole", "parts") for _, extent in results.values()) > 0.75 * len(results)


@pytest.mark.thorough
@pytest.mark.timeout(3600)
@pytest.mark.filterwarnings("ignore")
def test_every_language_model_keeps_documents_apart():
    results = over_all(check_documents, class_names(*LANGUAGE_MODELS))
    counts = collections.Counter(outcomes.get("positions", "not run") for outcomes in results.values())
    print(counts)
    assert counts["alone"] > 0.5 * len(results)
