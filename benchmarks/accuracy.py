"""Errors of the query's and key's gradients in bfloat16, beside those of cuDNN, FlashAttention 4 and plain PyTorch.

python benchmarks/accuracy.py capture FILE          saves GPT-2's activations; it needs transformers, and no GPU
python benchmarks/accuracy.py FOLDER FILE           measures, and records the errors in FOLDER/accuracy
"""

import json
import pydoc_data.topics
import sys
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.functional import scaled_dot_product_attention

import foveal
from foveal._bench import results
from foveal._bench.regimes import REGIMES, in_regime

MODEL, TOKENS = "openai-community/gpt2", 512
Attend = Callable[[Tensor, Tensor, Tensor], Tensor]


def capture(file: Path) -> None:
    """Save each layer's query, key, value and output gradient, for the loss on a page of Python's manual."""
    import transformers

    layers = []

    def record(_module: Any, *inputs: Any, **_options: Any) -> tuple[Tensor, None]:
        query, key, value = (tensor.transpose(1, 2) for tensor in inputs[:3])
        out = plain(query, key, value).contiguous()
        out.retain_grad()
        layers.append((query, key, value, out))
        return out, None

    transformers.AttentionInterface.register("record", record)
    model = transformers.AutoModelForCausalLM.from_pretrained(MODEL, attn_implementation="record").eval()
    text = " ".join(pydoc_data.topics.topics["types"].split())
    ids = transformers.AutoTokenizer.from_pretrained(MODEL)(text, truncation=True, max_length=TOKENS).input_ids
    model(torch.tensor([ids]), labels=torch.tensor([ids])).loss.backward()
    torch.save([[t.detach().bfloat16().contiguous() for t in (*inputs, out.grad)] for *inputs, out in layers], file)


def plain(query: Tensor, key: Tensor, value: Tensor) -> Tensor:
    logits = torch.einsum("bihd,bjhd->bhij", query, key) * query.shape[-1] ** -0.5
    hidden = torch.ones(logits.shape[-2:], dtype=torch.bool, device=query.device).triu(1)
    return torch.einsum("bhij,bjhd->bihd", logits.masked_fill(hidden, -torch.inf).softmax(-1), value)


def cudnn(*inputs: Tensor) -> Tensor:
    query, key, value = (tensor.transpose(1, 2) for tensor in inputs)
    with sdpa_kernel(SDPBackend.CUDNN_ATTENTION):
        return scaled_dot_product_attention(query, key, value, is_causal=True).transpose(1, 2)


def flash_attention_4(*inputs: Tensor) -> Tensor:
    from flash_attn.cute import flash_attn_func

    return flash_attn_func(*inputs, causal=True)[0]


CONTENDERS: dict[str, Attend] = {
    "foveal": lambda *inputs: foveal.attention(*inputs, foveal.Causal()),
    "portable": lambda *inputs: foveal.attention(*inputs, foveal.Causal(), backend="portable"),
    "cuDNN": cudnn,
    "FlashAttention 4": flash_attention_4,
    "plain PyTorch": plain,
}


def _gradients(attend: Attend, tensors: Sequence[Tensor]) -> Tensor:
    leaves = [tensor.detach().requires_grad_() for tensor in tensors[:3]]
    return torch.stack(torch.autograd.grad(attend(*leaves), leaves, tensors[3])[:2]).double()


def errors(tensors: Sequence[Tensor]) -> dict[str, dict[str, list[float]]]:
    """Return the relative errors of dq and dk in percent: over all heads, and of the worst head."""
    exact, found = _gradients(plain, [tensor.double() for tensor in tensors]), {}
    sizes = exact.square().sum((2, 4)).flatten(1)
    for name, attend in CONTENDERS.items():
        misses = (_gradients(attend, tensors) - exact).square().sum((2, 4)).flatten(1)
        ratios = {"all heads": misses.sum(1) / sizes.sum(1), "worst head": (misses / sizes).amax(1)}
        found[name] = {over: [float(f"{100 * each:.3g}") for each in ratio.sqrt()] for over, ratio in ratios.items()}
    return found


def main(folder: Path, file: Path) -> None:
    torch.manual_seed(0)
    *inputs, grad = torch.randn(4, 1, 2048, 8, 128, device="cuda", dtype=torch.bfloat16)
    found = {regime: errors([*in_regime(regime, *inputs), grad]) for regime in REGIMES}
    found["GPT-2"] = errors([torch.cat(layers).cuda() for layers in zip(*torch.load(file), strict=True)])
    setting = results.setting("cuda")
    text = json.dumps({"setting": setting, "errors": found}, indent=1)
    (folder / "accuracy").mkdir(parents=True, exist_ok=True)
    results.file_for(folder / "accuracy", setting["device"]).write_text(text + "\n", encoding="utf-8")
    for case, by_name in found.items():
        print(case, *(f"{name} {each['all heads']} {each['worst head']}" for name, each in by_name.items()), sep=" | ")


if __name__ == "__main__":
    match sys.argv[1:]:
        case ["capture", file]:
            capture(Path(file))
        case [folder, file]:
            main(Path(folder), Path(file))
        case _:
            sys.exit(__doc__)
