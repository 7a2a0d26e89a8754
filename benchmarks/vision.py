"""Time a training step of Swin-T and of DiNAT-Mini in transformers: `python benchmarks/vision.py FOLDER [ROW...]`.

A row's sizes are the images and their side. The weights are random, in float32 under autocast.
"""

import abc
import copy
import functools
import sys
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
import transformers
from record import record_some
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention

from foveal._bench.operations import Operation
from foveal.integrations.transformers import register

_WINDOW = 7


@dataclass(frozen=True)
class _Classifier(Operation):
    @property
    def most_error(self) -> float:
        """Every layer rounds."""
        return 4 * super().most_error

    @abc.abstractmethod
    def _built(self, name: str) -> Any:
        """Return the model for a contender."""

    def _step_of(self, model: str) -> str:
        return f"a training step of {model}, on {self.sizes[0]} images of {self.sizes[1]}×{self.sizes[1]}"

    def inputs(self) -> list[Any]:
        register()
        count, side = self.sizes
        images, start = torch.randn(count, 3, side, side, device=self.device), self._built("pytorch").to(self.device)
        for name, parameter in start.named_parameters():
            if name.endswith(("rpb", "bias_table")):
                torch.nn.init.normal_(parameter)
        return [start, images, torch.arange(count, device=self.device) % start.config.num_labels]

    def _contender(self, name: str) -> Callable[..., Tensor]:
        @functools.cache
        def own(start: Any) -> tuple[Any, torch.optim.Optimizer]:
            model = self._built(name).to(self.device).train()
            model.load_state_dict(start.state_dict())
            return model, torch.optim.AdamW(model.parameters(), 1e-5, fused=True)

        def step(start: Any, images: Tensor, labels: Tensor) -> Tensor:
            model, optimizer = own(start)
            with torch.autocast(self.device, self.dtype, enabled=self.dtype != torch.float32):
                out = model(images, labels=labels)
            out.loss.backward()
            optimizer.step()
            optimizer.zero_grad()
            return out.logits.detach()

        return step

    def on_a_slice(self, out: Tensor, *inputs: Any) -> tuple[Tensor, Tensor]:
        with torch.no_grad():
            return out[-1:], copy.deepcopy(inputs[0]).double().eval()(inputs[1][-1:].double()).logits


class Swin(_Classifier):
    def problem(self) -> str:
        return self._step_of("Swin-T")

    def _built(self, name: str) -> Any:
        config = transformers.SwinConfig(drop_path_rate=0.0, num_labels=1000)
        implementation = {"pytorch": "sdpa"}.get(name, name.split()[-1])
        return transformers.AutoModelForImageClassification.from_config(config, attn_implementation=implementation)

    def contenders(self) -> dict[str, Callable[..., Tensor]]:
        return {name: self._contender(name) for name in ("foveal", "pytorch", "pytorch eager")}


@functools.cache
def _tiles(side: int, dilation: int, most: int, device: torch.device) -> tuple[Tensor, ...]:
    """Cut a square map into tiles of up to `most` queries a side, within each residue class.

    Return the tiles' queries, their keys, the place of each token among the queries, and each pair's entry in the table
    or -1.
    """
    length = side // dilation
    size = length if length <= most else _WINDOW
    reach, places = min(size + _WINDOW, length), torch.arange(length).view(-1, size)
    keys = (places[:, :1] - _WINDOW // 2).clamp(0, length - reach) + torch.arange(reach)
    first = (places - _WINDOW // 2).clamp(0, length - _WINDOW)[..., None]
    offsets = keys[:, None] - places[..., None] + _WINDOW - 1
    offsets = offsets.where((keys[:, None] >= first) & (keys[:, None] < first + _WINDOW), -(side**2))
    offsets = offsets.repeat(dilation, 1, 1)
    entries = offsets[:, None, :, None, :, None] * (2 * _WINDOW - 1) + offsets[None, :, None, :, None, :]

    def numbers(along: Tensor) -> Tensor:
        along = (along * dilation + torch.arange(dilation)[:, None, None]).flatten(0, 1)
        return (along[:, None, :, None] * side + along[None, :, None, :]).flatten(2).flatten(0, 1)

    rows = numbers(places)
    tables = rows, numbers(keys), rows.flatten().argsort(), entries.clamp_min(-1).reshape(*rows.shape, -1)
    return tuple(table.to(device) for table in tables)


def _in_tiles(most: int, layer: Any, tokens: Tensor, output_attentions: bool = False) -> tuple[Tensor]:
    """DiNAT's attention in plain PyTorch: each tile gathers its keys, and has the table and the mask as one bias."""
    rows, columns, order, entries = _tiles(tokens.shape[1], layer.dilation, most, tokens.device)

    def gathered(project: Any, numbers: Tensor) -> Tensor:
        heads = project(tokens).flatten(1, 2).unflatten(-1, (-1, layer.attention_head_size))
        return heads.transpose(1, 2).index_select(2, numbers.flatten()).unflatten(2, numbers.shape).flatten(1, 2)

    query, key, value = gathered(layer.query, rows), gathered(layer.key, columns), gathered(layer.value, columns)
    bias = torch.constant_pad_nd(layer.rpb.flatten(1), (0, 1), -torch.inf)[:, entries].flatten(0, 1)
    out = scaled_dot_product_attention(query, key, value, bias[None].to(query.dtype))
    out = out.reshape(len(tokens), len(layer.rpb), len(order), -1).transpose(1, 2).index_select(1, order)
    return (out.view(tokens.shape),)


class Dinat(_Classifier):
    """PyTorch is credited with the faster of two sizes up to which a residue class is one tile."""

    def problem(self) -> str:
        return self._step_of("DiNAT-Mini")

    def _built(self, name: str) -> Any:
        model = transformers.DinatForImageClassification(transformers.DinatConfig(drop_path_rate=0.0, num_labels=1000))
        for layer in [each for each in model.modules() if hasattr(each, "rpb") and name != "foveal"]:
            layer.forward = functools.partial(_in_tiles, 14 if name == "pytorch" else 28, layer)
        return model

    def contenders(self) -> dict[str, Callable[..., Tensor]]:
        return {name: self._contender(name) for name in ("foveal", "pytorch", "pytorch larger")}


ROWS = {
    "swin-t": Swin("swin-t", (128, 224), torch.bfloat16, "pytorch", 1.0),
    "dinat-mini": Dinat("dinat-mini", (128, 224), torch.bfloat16, "pytorch", 1.0),
}


if __name__ == "__main__":
    sys.exit(record_some("models", ROWS, *sys.argv[1:]) if sys.argv[1:] else __doc__)
