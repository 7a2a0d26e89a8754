"""Patterns over the token grid of diffusers' image and video transformers."""

from __future__ import annotations

import copy
import functools
import inspect
import warnings
from collections.abc import Callable, Sequence
from typing import Any, Literal

import torch
from torch import Tensor
from torch.nn import Module

from .._core.ops.checks import EVERYTHING, check_precision, checked_pattern
from .._core.patterns import Everything, Pattern
from .._core.patterns.checks import integer
from .._core.patterns.encoding import decode, encode
from ._diffusers import saving
from ._diffusers.calls import Watch, current_grid, is_dense_step, unwatch, watch_of
from ._diffusers.families import Grid, layers_of, named_modules, recognised
from ._diffusers.fitting import fitted
from ._diffusers.product import Takeover, Tokens

__all__ = ["PatternProcessor", "apply", "register", "remove"]

_Precision = Literal["8bit"] | None
_TRIMMING = "MochiAttnProcessor2_0"  # It drops the padding of each prompt, and so has a product for each.


class PatternProcessor:
    """An attention processor that runs another, and serves its attention product with a pattern.

    Projections, norms and rotary embeddings remain the stock processor's. It is not for cross-attention layers.

    Args:
        stock: the layer's own processor. It must call PyTorch's `scaled_dot_product_attention` or diffusers'
            `dispatch_attention_fn` once.
        pattern: which tokens of the grid each of them sees. A window shrinks on an axis that is too short for it.
        grid: the sizes of the one to three axes, such as `(frames, height, width)`, that the tokens run through
            row-major.
        text: `"before"` or `"after"`, if the product has other tokens on that side of the grid. They see every token,
            and every token sees them, as far as the layer's own mask allows.
        precision: as for `attention`.

    Raises:
        ValueError, TypeError: an argument is wrong. A call raises ValueError if its tokens do not fit the grid, or if
            its product could not be taken over.
    """

    def __init_subclass__(cls) -> None:
        if cls.__module__ != __name__:
            raise TypeError(f"{cls.__name__} cannot subclass PatternProcessor: wrap a processor of your own in one")

    def __init__(
        self,
        stock: Any,
        pattern: Pattern | None,
        grid: Sequence[int],
        *,
        text: Literal["before", "after"] | None = None,
        precision: _Precision = None,
    ) -> None:
        if text not in (None, "before", "after"):
            raise ValueError(f"text must be None, 'before' or 'after', got {text!r}")
        self._wrap(stock, pattern, _checked_grid(grid), text, False, None, precision)

    def _wrap(
        self,
        stock: Any,
        pattern: Pattern | None,
        grid: Grid | None,
        text: str | None,
        masks_only_text: bool,
        copies: dict[torch.device, Pattern] | None = None,
        precision: _Precision = None,
    ) -> None:
        """Without a grid, it takes that of the model's call. Layers with one loaded pattern share its `copies`."""
        check_precision(precision)
        self._copies, self._precision = copies, precision
        self._stock: Any = stock._stock if isinstance(stock, PatternProcessor) else stock
        self._native = _on_native_backend(_checked_stock(self._stock))
        self._pattern, self._grid = checked_pattern(pattern), grid
        self._text, self._masks_only_text = text, masks_only_text
        if grid is not None:
            fitted(self._pattern, grid)._check(grid, grid)
        self.__class__ = _taking(tuple(inspect.signature(self._stock.__call__).parameters))
        register()

    @property
    def _parallel_config(self) -> None:
        """`enable_parallelism` sets it on the processors that have it, and splits the tokens for all of them."""

    @_parallel_config.setter
    def _parallel_config(self, config: Any) -> None:
        _check_not_parallel(config)

    def __reduce__(self) -> tuple[Any, ...]:
        tokens = self._grid, self._text, self._masks_only_text
        return _processor, (self._stock, self._pattern, *tokens, self._copies, self._precision)

    @property
    def _needs_no_grid(self) -> bool:
        return self._grid is None and isinstance(self._pattern, Everything)

    def __call__(self, attn: Module, hidden_states: Tensor, *args: Any, **kwargs: Any) -> Any:
        is_dense = self._needs_no_grid or is_dense_step()
        takeover = (
            Takeover(EVERYTHING, None, self._precision) if is_dense else self._on_grid(hidden_states, args, kwargs)
        )
        with takeover:
            result = self._native(attn, hidden_states, *args, **kwargs)
        is_once = (
            takeover.products == 1 or takeover.entries == hidden_states.shape[0] or (is_dense and takeover.products)
        )
        is_skipped = kwargs.get("all_perturbed") or kwargs.get("perturbation_mask") is not None  # In LTX-2's guidance.
        if not (is_once or (is_skipped and takeover.products == 0)):
            raise ValueError(
                f"the pattern cannot be applied: {type(self._stock).__name__} must call scaled_dot_product_attention "
                f"once, but did so {takeover.products} times"
            )
        return result

    def _on_grid(self, hidden_states: Tensor, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Takeover:
        context = args[0] if args else kwargs.get("encoder_hidden_states")
        has_context = isinstance(context, Tensor) and context is not hidden_states
        if has_context and self._text is None:
            raise ValueError(
                "the layer is given encoder_hidden_states; if they join the grid's tokens, pass text='before' or "
                "text='after', and if it is cross-attention, leave it its own processor"
            )
        grid = current_grid() if self._grid is None else self._grid
        if grid is None:
            raise ValueError(
                "the grid is unknown, because the layer runs outside a call of its model. Call the model itself rather "
                "than its forward or a block, and checkpoint with enable_gradient_checkpointing; or pass grid= to apply"
            )
        is_whole = has_context and type(self._stock).__name__ != _TRIMMING
        tokens = Tokens(grid, self._text, context.shape[1] if is_whole else None, self._masks_only_text)  # type: ignore[union-attr]
        return Takeover(fitted(self._pattern_on(hidden_states.device), grid), tokens, self._precision)

    def _pattern_on(self, device: torch.device) -> Pattern:
        """Return the pattern. A loaded one follows the model to its device, since nobody else holds its tensors."""
        if self._copies is None:
            return self._pattern
        if device in self._copies:
            return self._copies[device]
        kind, numbers, tensors = encode(self._pattern)
        if torch.compiler.is_compiling():
            return decode(kind, numbers, [tensor.to(device) for tensor in tensors])
        with torch.inference_mode(False):  # The model may train later.
            return self._copies.setdefault(device, decode(kind, numbers, [tensor.to(device) for tensor in tensors]))


def _processor(*arguments: Any) -> PatternProcessor:
    processor = PatternProcessor.__new__(PatternProcessor)
    processor._wrap(*arguments)
    return processor


@functools.cache
def _taking(names: tuple[str, ...]) -> Any:
    """A subclass whose `__call__` shows these parameters.

    A layer drops the keywords that the signature of `processor.__call__` lacks, rotary embeddings among them. Dynamo
    cannot trace a `__call__` that is set on the instance.
    """

    def call(self: Any, *args: Any, **kwargs: Any) -> Any:
        return PatternProcessor.__call__(self, *args, **kwargs)

    parameters = [inspect.Parameter(name, inspect.Parameter.POSITIONAL_OR_KEYWORD) for name in ("self", *names)]
    vars(call)["__signature__"] = inspect.Signature(parameters)
    return type(PatternProcessor.__name__, (PatternProcessor,), {"__call__": call, "__module__": __name__})


def apply(
    model: Module,
    pattern: Pattern | Callable[[str], Pattern | None] | None = None,
    *,
    grid: Sequence[int] | None = None,
    precision: _Precision = None,
    dense_steps: int = 0,
) -> None:
    """Give a `PatternProcessor` to each layer of a transformer that attends over the grid, in place of any earlier one.

    Args:
        model: a transformer, or a module that wraps one. One whose order of tokens is unknown takes only `None`.
        pattern: over `(height, width)` or `(frames, height, width)`, counted in patches. It may also be a function
            that gives the pattern for a layer's name, such as `"blocks.0.attn1"`.
        grid: the only grid that calls may have. Left out, each call's own is used.
        precision: as for `attention`.
        dense_steps: how many denoising steps at the start of each generation go without the pattern.

    Raises:
        ValueError, TypeError: an argument is wrong; the model is unchanged.
    """
    transformer, family = recognised(_checked_model(model), is_dense=pattern is None and grid is None)
    dense_steps = integer("dense_steps", dense_steps, 0)
    given = None if grid is None else _checked_grid(grid)
    layers = layers_of(transformer, family)
    if not layers:
        raise ValueError(f"{type(transformer).__name__} has no layer that attends over the grid")
    processors = []
    for name, layer in layers.items():
        _check_not_skipped(name, layer)
        own: Any = pattern(name) if callable(pattern) and not isinstance(pattern, type) else pattern
        processors.append(_processor(layer.processor, own, given, family.text, family.masks_only_text, None, precision))
    _release(transformer)
    for layer, processor in zip(layers.values(), processors, strict=True):
        layer.processor = processor
    Watch(transformer, family, layers, given, PatternProcessor).dense_steps = dense_steps


def remove(model: Module) -> None:
    """Undo `apply`, and put the stock processor back in place of every `PatternProcessor` in the model."""
    module: Any
    for module in _checked_model(model).modules():
        _release(module)
        if isinstance(processor := vars(module).get("processor"), PatternProcessor):
            module.processor = processor._stock


def register() -> None:
    """Let `from_pretrained` give a model the patterns that it was saved with. Calling it again does no harm.

    `apply` and `PatternProcessor` call it themselves, so that `save_pretrained` stores their patterns.
    """
    saving.extend(_describe, _restore)


def _describe(model: Module) -> saving.Record | None:
    """Return what there is to store of a model's patterns, if it has any."""
    found = {name: vars(layer).get("processor") for name, layer in named_modules(model).items()}
    processors = {name: each for name, each in found.items() if isinstance(each, PatternProcessor)}
    if not processors:
        return None
    patterns = {id(each._pattern): each._pattern for each in processors.values()}
    records = {key: saving.to_record(pattern) for key, pattern in patterns.items()}
    distinct = [record for at, record in enumerate(records.values()) if record not in list(records.values())[:at]]
    if None in distinct:
        warnings.warn("foveal cannot save a Predicate: call apply again after loading this model", stacklevel=2)
    layers = {
        name: {"pattern": distinct.index(records[id(each._pattern)]), "grid": each._grid}
        | {"text": each._text, "masks_only_text": each._masks_only_text, "precision": each._precision}
        for name, each in processors.items()
    }
    watch = watch_of(model)
    applied = None if watch is None else {"grid": watch.given, "dense_steps": watch.dense_steps}
    return {"patterns": distinct, "layers": layers, "apply": applied}


def _restore(model: Module, record: saving.Record) -> None:
    """Give a new model the patterns that `_describe` recorded."""
    if None in record["patterns"]:
        message = "foveal could not save this model's Predicate, so it attends densely until apply is called again"
        warnings.warn(message, stacklevel=2)
        return
    patterns, modules = [saving.from_record(each) for each in record["patterns"]], named_modules(model)
    copies: list[Any] = [{} if pattern._tensors() else None for pattern in patterns]
    if record["apply"] is not None:
        apply(model, None, **record["apply"])
    for name, layer in record["layers"].items():
        if name in modules:  # `from_pretrained` may have been told to build fewer layers.
            grid = None if layer["grid"] is None else _checked_grid(layer["grid"])
            options = (
                patterns[layer["pattern"]],
                grid,
                layer["text"],
                layer["masks_only_text"],
                copies[layer["pattern"]],
                layer.get("precision"),
            )
            modules[name].processor = _processor(modules[name].processor, *options)


def _release(model: Module) -> None:
    """`fuse_qkv_projections` sets processors aside, and `unfuse_qkv_projections` would bring their old pattern back."""
    unwatch(model)
    aside = vars(model).get("original_attn_processors") or {}
    aside.update({name: each._stock for name, each in aside.items() if isinstance(each, PatternProcessor)})


def _checked_model(model: Any) -> Module:
    if not isinstance(model, Module):
        hint = "; pass its transformer" if hasattr(model, "transformer") else ""
        raise TypeError(f"model must be a torch.nn.Module, got {type(model).__name__}{hint}")
    return model


def _checked_grid(grid: Any) -> Grid:
    if not isinstance(grid, (tuple, list)):
        raise TypeError(f"grid must be a tuple of sizes, such as (height, width), got {grid!r}")
    if not 1 <= len(grid) <= 3:
        raise ValueError(f"grid must have 1 to 3 axes, got {grid!r}")
    return tuple(integer("grid", size, 1) for size in grid)


def _checked_stock(stock: Any) -> Any:
    if isinstance(stock, type) or not callable(stock):
        found = f"the class {stock.__name__}" if isinstance(stock, type) else type(stock).__name__
        raise TypeError(f"stock must be a layer's processor, got {found}")
    if isinstance(stock, Module):
        raise TypeError(
            f"{type(stock).__name__} cannot be wrapped: it is a module, whose weights would leave the state dict"
        )
    _check_not_parallel(getattr(stock, "_parallel_config", None))
    return stock


def _check_not_parallel(config: Any) -> None:
    if config is not None:
        raise ValueError("a pattern needs the whole grid, but diffusers' context parallelism splits it")


def _check_not_skipped(name: str, layer: Module) -> None:
    """That hook intercepts the attention product too, and would never see it. After `apply`, diffusers refuses it."""
    hooks = getattr(getattr(layer, "_diffusers_hook", None), "hooks", {})
    if any(getattr(hook, "skip_attention_scores", False) for hook in hooks.values()):
        raise ValueError(f"{name} cannot take a pattern, because apply_layer_skip has it skip its attention scores")


def _on_native_backend(stock: Any) -> Any:
    """Diffusers' other backends do not call PyTorch's function. A copy leaves alone the layers that share `stock`."""
    if not hasattr(stock, "_attention_backend"):
        return stock
    from diffusers.models.attention_dispatch import AttentionBackendName

    native = copy.copy(stock)
    native._attention_backend = AttentionBackendName.NATIVE
    return native
