"""Tracing a function inside `torch.compile`.

Dynamo traces the function itself, on tensors without axes, and guards its Python values. The nodes that this adds to
its graph are then run on symbols, and removed.
"""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.fx import Node, map_arg

from ..._runtime.torch_compat import assume_constant_result, tensor_version
from .functions import Signature, dtype_of, run
from .indexing import Subscripts
from .torch_compat import graph_attribute, pop_traced_mode, push_traced_mode, set_traced_tensors, traced_nodes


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
    mode = Subscripts()  # noqa: F841  The next call reads it.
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

    nodes = [max(markers)]
    while nodes[-1].next.op != "root":
        nodes.append(nodes[-1].next)

    def read(node: Node, user: Node | None = None) -> Any:
        if node in values:
            return values[node]
        example = graph_attribute(node) if node.op == "get_attr" else None
        example = node.meta.get("example_value", example)
        if isinstance(example, Tensor) and not example.is_inference() and tensor_version(example):
            example = example.clone()  # The function may write to it again, so this user gets a copy.
        else:
            user = None
        sources[id(example)] = node, user, example
        return example

    def interpret(*arguments: Any) -> Any:
        values.update(zip(markers, arguments, strict=True))
        for node in nodes[1:]:
            is_switch = getattr(node.target, "__name__", "") == "_set_grad_enabled"
            if is_switch or any(each in values for each in node.all_input_nodes):
                args, kwargs = map_arg((node.args, node.kwargs), functools.partial(read, user=node))
                is_method = node.op == "call_method"
                function: Any = getattr(args[0], node.target) if is_method else node.target  # type: ignore[arg-type]
                values[node] = function(*args[is_method:], **kwargs)  # type: ignore[index]
        return read(result)

    text, captured = run(interpret, Signature(*fields), device, shares=False)
    calls: list[Any] = []
    for each in captured:
        if id(each) not in sources:  # A constant from `new_tensor`.
            calls.append((torch.tensor, (each.tolist(),), {"dtype": each.dtype, "device": device}))
        elif isinstance(each, Tensor):
            calls.append(
                (torch.clone if sources[id(each)][1] else torch.ops.aten.alias.default, (sources[id(each)][0],), {})
            )
        else:
            calls.append((torch.full, ((), sources[id(each)][0]), {"dtype": dtype_of(each), "device": device}))
    for each, copy in zip(captured, set_traced_tensors("captured", calls), strict=True):
        if id(each) in sources and (user := sources[id(each)][1]):
            user.prepend(copy)
    for node in reversed([each for each in values if each not in markers and each.all_input_nodes]):
        with contextlib.suppress(RuntimeError):  # A tensor that the function has stored somewhere is still in use.
            node.graph.erase_node(node)
    return text
