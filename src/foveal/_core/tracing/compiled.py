"""Tracing a function inside `torch.compile`.

Dynamo traces the function itself, on tensors without axes, and guards its Python values. The nodes that this adds to
its graph are then run on symbols, and removed.
"""

from __future__ import annotations

import contextlib
import operator
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.fx import Node, map_arg
from torch.overrides import TorchFunctionMode

from ..._runtime.torch_compat import assume_constant_result
from .functions import Signature, dtype_of, run
from .indexing import subscript
from .torch_compat import graph_attribute, pop_traced_mode, push_traced_mode, set_traced_tensors, traced_nodes


class _Subscripts(TorchFunctionMode):
    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return (subscript if function is Tensor.__getitem__ or function is operator.getitem else function)(
            *args, **(kwargs or {})
        )


def trace_in_dynamo(
    fn: Callable[..., Any], signature: Signature, device: torch.device, sources: Sequence[Tensor]
) -> tuple[str, list[Tensor]]:
    """Return the function's text and captured tensors. The score needs a gradient if one of its `sources` does."""
    ends = [torch.zeros((), dtype=torch.int64, device=device) for _ in range(4)]
    if signature.score is not None:
        score = torch.zeros((), dtype=signature.score, device=device)
        for source in [each for each in sources if each.requires_grad][:1]:
            score = score + source[None][:0].sum().to(signature.score)
        ends = [score, *ends]
    mode = _Subscripts()  # noqa: F841  The next call reads it.
    _enter_mode()
    try:
        result = fn(*ends)
    finally:
        _leave_mode()
    if not isinstance(result, Tensor):
        result = torch.full((), result, dtype=torch.bool if isinstance(result, bool) else None, device=device)
    ends = [*ends, result]
    captured: list[Tensor] = []
    text = _lower_nodes(signature.name, signature.score, signature.differentiates, signature.must_lower)
    return text, captured


@assume_constant_result
def _enter_mode() -> None:
    """Enter the caller's `mode`. Dynamo would take `with` for a side effect, which a checkpoint must not have."""
    push_traced_mode("mode")


@assume_constant_result
def _leave_mode() -> None:
    pop_traced_mode()


@assume_constant_result
def _lower_nodes(*fields: Any) -> str:
    """Trace the nodes between the caller's `ends`, and set its `captured`. Dynamo runs this while it traces."""
    *markers, result = traced_nodes("ends")
    if any(each.op == "placeholder" for each in markers):
        raise NotImplementedError(f"{fields[0]} cannot be compiled in pieces: remove its graph break")
    device, values, sources = markers[0].meta["example_value"].device, dict[Node, Any](), {}

    def read(node: Node) -> Any:
        if node in values:
            return values[node]
        example = graph_attribute(node) if node.op == "get_attr" else None
        example = node.meta.get("example_value", example)
        sources[id(example)] = node
        return example

    def interpret(*arguments: Any) -> Any:
        values.update(zip(markers, arguments, strict=True))
        node = max(markers).next
        while node.op != "root":
            is_switch = getattr(node.target, "__name__", "") == "_set_grad_enabled"
            if is_switch or any(each in values for each in node.all_input_nodes):
                args, kwargs = map_arg(node.args, read), map_arg(node.kwargs, read)
                is_method = node.op == "call_method"
                function: Any = getattr(args[0], node.target) if is_method else node.target  # type: ignore[arg-type]
                values[node] = function(*args[is_method:], **kwargs)  # type: ignore[index]
            node = node.next
        return read(result)

    text, captured = run(interpret, Signature(*fields), device, shares=False)
    calls: list[Any] = []
    for each in captured:
        if isinstance(each, Tensor):
            calls.append((torch.ops.aten.alias.default, (sources[id(each)],), {}))
        else:
            calls.append((torch.full, ((), sources[id(each)]), {"dtype": dtype_of(each), "device": device}))
    set_traced_tensors("captured", calls)
    for node in reversed([each for each in values if each not in markers and each.all_input_nodes]):
        with contextlib.suppress(RuntimeError):  # A tensor that the function has stored somewhere is still in use.
            node.graph.erase_node(node)
    return text
