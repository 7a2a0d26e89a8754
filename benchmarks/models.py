"""Time whole models in transformers under each `attn_implementation`: `python benchmarks/models.py FOLDER [ROW...]`.

A row's sizes are its sequences, the shortest and the longest, the layers and the heads. The weights are random, except
in `generate-batch`, which downloads its model and needs transformers 5.27.
"""

import abc
import copy
import functools
import logging
import math
import sys
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch
import transformers
from record import record, record_some
from torch import Tensor
from turns import Turn

from foveal._bench import results
from foveal._bench.contenders import installed
from foveal._bench.masks import drawn
from foveal._bench.operations import Operation
from foveal.integrations.transformers import register

_IMPLEMENTATIONS = {"foveal": "foveal", "pytorch": "sdpa", "flash4": "flash_attention_4"}
_IGNORED = -100
_PAGE = 256  # The default of transformers.
_CHECKED_REQUESTS = 4


@dataclass(frozen=True)
class _Model(Operation):
    peers: tuple[str, ...] = field(default=("pytorch", "flash4"), kw_only=True)
    trains: bool = field(default=True, kw_only=True)

    @property
    def most_error(self) -> float:
        """Every layer rounds."""
        return 4 * super().most_error

    @property
    def lengths(self) -> tuple[int, ...]:
        """The longest comes first, so that the last, which is checked, has padding or a document before it."""
        shortest, *others, longest = drawn(*self.sizes[:3], is_skewed=True)
        return longest, shortest, *others

    def _architecture(self) -> tuple[Any, Any]:
        """Return the class that builds the model, and its config. These proportions are those of Qwen3-0.6B."""
        layers, heads = self.sizes[3:]
        sizes = {"hidden_size": 64 * heads, "intermediate_size": 192 * heads, "vocab_size": 2000 * heads}
        return transformers.AutoModelForCausalLM, transformers.LlamaConfig(
            num_hidden_layers=layers,
            num_attention_heads=heads,
            num_key_value_heads=heads // 2,
            head_dim=128,
            eos_token_id=None,
            **sizes,
        )

    def _llama(self) -> str:
        layers, heads = self.sizes[3:]
        return f"a Llama of {layers} layers, {heads} heads on {heads // 2}, dim 128"

    def _built(self, name: str) -> Any:
        builder, config = self._architecture()
        with torch.device(self.device):
            return builder.from_config(config, attn_implementation=_IMPLEMENTATIONS[name], dtype=self.dtype)

    @abc.abstractmethod
    def _batch(self, sequences: list[list[int]]) -> dict[str, Any]:
        """Return the model's arguments, on the CPU."""

    def inputs(self) -> list[Any]:
        start = self._built("pytorch")
        sequences = [torch.randint(3, start.config.vocab_size, (length,)).tolist() for length in self.lengths]
        return [start, self._batch(sequences), sequences[-1]]

    def _step(self, model: Any, optimizer: torch.optim.Optimizer, batch: dict[str, Any]) -> Any:
        """Return the logits from before the step."""
        with torch.set_grad_enabled(self.trains):
            out = model(**batch)
        if self.trains:
            out.loss.backward()
            optimizer.step()
            optimizer.zero_grad()
        return out.logits.detach()

    def _contender(self, name: str) -> Callable[..., Any]:
        @functools.cache
        def own(start: Any) -> tuple[Any, torch.optim.Optimizer]:
            model = self._built(name).train(self.trains)
            model.load_state_dict(start.state_dict())
            return model, torch.optim.AdamW(model.parameters(), 1e-5, fused=True)

        def run(start: Any, batch: dict[str, Any], _: object) -> Any:
            """Each step gets new tensors on the device, as it would from a data loader."""
            moved = {key: each.to(self.device) if isinstance(each, Tensor) else each for key, each in batch.items()}
            return self._step(*own(start), moved)

        return run

    def contenders(self) -> dict[str, Callable[..., Any]]:
        register()
        return {name: self._contender(name) for name in ("foveal", *self.peers) if installed(name)}

    def _exact(self, start: Any, tokens: list[int]) -> Tensor:
        """Return the logits of one sequence on its own."""
        with torch.no_grad():
            return copy.deepcopy(start).double().eval()(torch.tensor([tokens], device=self.device)).logits[0]


@dataclass(frozen=True)
class PackedLlama(_Model):
    def problem(self) -> str:
        count, shortest, longest = self.sizes[:3]
        documents = f"{count} packed documents of {shortest} to {longest}, {sum(self.lengths)} tokens"
        return f"a training step of {self._llama()}, on {documents}"

    def _batch(self, sequences: list[list[int]]) -> dict[str, Any]:
        """With a cache, `"sdpa"` would not keep the documents apart."""
        collate = transformers.DataCollatorWithFlattening(return_flash_attn_kwargs=True)
        return {**collate([{"input_ids": each} for each in sequences]), "use_cache": False}

    def on_a_slice(self, out: Tensor, *inputs: Any) -> tuple[Tensor, Tensor]:
        start, _, last = inputs
        return out[0, -len(last) :], self._exact(start, last)


@dataclass(frozen=True)
class PaddedBert(_Model):
    def problem(self) -> str:
        count, shortest, longest, layers, heads = self.sizes
        model = f"a BERT of {layers} layers, {heads} heads, dim 64"
        batch = f"{count} padded sequences of {shortest} to {longest}"
        return f"{'a training step' if self.trains else 'inference'} of {model}, on {batch}"

    def _architecture(self) -> tuple[Any, Any]:
        """It has no dropout, which FlashAttention 4 would skip."""
        layers, heads = self.sizes[3:]
        return transformers.AutoModelForTokenClassification, transformers.BertConfig(
            num_hidden_layers=layers,
            num_attention_heads=heads,
            hidden_size=64 * heads,
            intermediate_size=256 * heads,
            attention_probs_dropout_prob=0,
            hidden_dropout_prob=0,
            num_labels=16,
        )

    def _batch(self, sequences: list[list[int]]) -> dict[str, Any]:
        tokens = torch.nn.utils.rnn.pad_sequence([torch.tensor(each) for each in sequences], batch_first=True)
        labels = {"labels": torch.where(tokens > 0, tokens % 16, _IGNORED)} if self.trains else {}
        return {"input_ids": tokens, "attention_mask": (tokens > 0).long(), **labels}

    def on_a_slice(self, out: Tensor, *inputs: Any) -> tuple[Tensor, Tensor]:
        start, _, last = inputs
        return out[-1, : len(last)], self._exact(start, last)


@dataclass(frozen=True)
class Generate(_Model):
    """Its sizes are the prompts, their length, and the length that they are continued to."""

    peers: tuple[str, ...] = field(default=("pytorch",), kw_only=True)
    trains: bool = field(default=False, kw_only=True)

    @property
    def lengths(self) -> tuple[int, ...]:
        return (self.sizes[1],) * self.sizes[0]

    def problem(self) -> str:
        count, prompt, length = self.sizes[:3]
        return f"`generate` of {length - prompt} tokens after {count} × {prompt}, by {self._llama()}"

    def _batch(self, sequences: list[list[int]]) -> dict[str, Any]:
        tokens = torch.tensor(sequences)
        return {"input_ids": tokens, "attention_mask": torch.ones_like(tokens)}

    def _step(self, model: Any, optimizer: torch.optim.Optimizer, batch: dict[str, Any]) -> Any:
        new = self.sizes[2] - self.sizes[1]
        return model.generate(**batch, max_new_tokens=new, output_logits=True, return_dict_in_generate=True)

    def on_a_slice(self, out: Any, *inputs: Any) -> tuple[Tensor, Tensor]:
        logits = torch.stack(out.logits)[:, -1]
        return logits, self._exact(inputs[0], out.sequences[-1, :-1].tolist())[-len(logits) :]


@dataclass(frozen=True)
class GenerateBatch(_Model):
    """Its sizes are the requests, their shortest and longest prompt, and the tokens that each generates."""

    checkpoint: str = field(default="distilbert/distilgpt2", kw_only=True)
    peers: tuple[str, ...] = field(default=("pytorch",), kw_only=True)
    trains: bool = field(default=False, kw_only=True)

    @property
    def most_error(self) -> float:
        """GPT-2's logits lie near -100, where float16 has steps of 0.06."""
        return 0.05

    @property
    def tokens(self) -> int:
        return self.sizes[0] * self.sizes[3]

    def problem(self) -> str:
        count, shortest, longest, _ = self.sizes
        prompts = f"{count} prompts of {shortest} to {longest}"
        return f"`generate_batch` of {self.tokens} tokens for {prompts}, by {self.checkpoint}"

    def _built(self, name: str) -> Any:
        options = {"attn_implementation": _IMPLEMENTATIONS[name], "dtype": self.dtype, "use_kernels": False}
        return transformers.AutoModelForCausalLM.from_pretrained(self.checkpoint, **options).to(self.device)

    def _batch(self, sequences: list[list[int]]) -> dict[str, Any]:
        """The manager stays, as a server's would. Without sharing, a later run cannot skip its prompts."""
        count, _, longest, new = self.sizes
        batching = transformers.ContinuousBatchingConfig(
            page_size=_PAGE,
            num_blocks=2 * count * math.ceil((longest + new) / _PAGE),
            max_batch_tokens=1024,
            allow_block_sharing=False,
            auto_switch_to_flash=False,
            return_logprobs=True,
        )
        greedy = transformers.GenerationConfig(max_new_tokens=new, do_sample=False, eos_token_id=-1)
        return {"inputs": sequences, "generation_config": greedy, "continuous_batching_config": batching}

    def _step(self, model: Any, optimizer: torch.optim.Optimizer, batch: dict[str, Any]) -> Any:
        logging.getLogger("ContinuousBatchingLogger").setLevel(logging.ERROR)  # It warns of the lasting manager.
        outputs = list(model.generate_batch(**copy.deepcopy(batch), persistent_manager=True).values())
        if sum(len(each.generated_tokens) for each in outputs) != self.tokens:
            raise RuntimeError(f"some requests failed: { ({each.error for each in outputs}) }")
        return outputs

    def on_a_slice(self, out: Any, *inputs: Any) -> tuple[Tensor, Tensor]:
        got, want = [], []
        for each in out[-_CHECKED_REQUESTS:]:
            logits = self._exact(inputs[0], each.prompt_ids + each.generated_tokens[:-1])[-len(each.logprobs) :]
            want.append(logits.log_softmax(-1)[range(len(logits)), each.generated_tokens])
            got += each.logprobs
        return torch.tensor(got, device=self.device), torch.cat(want)


def _record(folder: Path, row: _Model, turn: Turn) -> None:
    record(folder, row, turn)
    if isinstance(row, GenerateBatch):
        saved = results.load(results.file_for(folder, results.setting(row.device)["device"]))
        for name, ms in saved[row.name]["forward"]["ms"].items():
            print(f"{row.name} | {name} | {1e3 * row.tokens / ms:.0f} tokens per second", flush=True)


_ROWS = [
    PackedLlama("llama-packed", (24, 32, 2048, 4, 16), torch.bfloat16, "pytorch", 1.0),
    PackedLlama("llama-packed-small", (12, 32, 512, 4, 16), torch.bfloat16, "pytorch", 1.0),
    PaddedBert("bert-padded", (64, 16, 512, 12, 12), torch.bfloat16, "pytorch", 1.0),
    PaddedBert("bert-inference", (32, 8, 128, 12, 12), torch.bfloat16, "pytorch", 1.0, trains=False),
    Generate("generate", (1, 200, 232, 4, 16), torch.bfloat16, "pytorch", 1.1),
    GenerateBatch("generate-batch", (64, 16, 512, 32), torch.float16, "pytorch", 1.0, clock="host"),
]
ROWS = {row.name: row for row in _ROWS}


if __name__ == "__main__":
    sys.exit(record_some("models", ROWS, *sys.argv[1:], job=_record) if sys.argv[1:] else __doc__)
