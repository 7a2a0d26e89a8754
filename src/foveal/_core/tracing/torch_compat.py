"""The private names of PyTorch that tracing needs. Those of Dynamo are imported only while it traces."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch.utils import _python_dispatch

_C: Any = torch._C

frame_callback = _C._dynamo.eval_frame.get_eval_frame_callback
"""What Dynamo does with each function that this thread calls. It is None outside compiled code."""


class DispatchMode(_python_dispatch.TorchDispatchMode):
    """A dispatch mode for a thread of its own, which Dynamo never sees."""

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False

    def __enter__(self) -> Any:
        _C._push_on_torch_dispatch_stack(self)  # The base class would also set flags that all threads share.
        return self

    def __exit__(self, *_: object) -> None:
        _C._pop_torch_dispatch_stack(None)


def operator_name(operator: Any) -> tuple[str, str, str]:
    """Return an operator's namespace, name and overload."""
    namespace, name = operator._schema.name.split("::")
    return namespace, name, operator._overloadname


def is_mutating(operator: Any) -> bool:
    return operator._schema.is_mutable


def decomposition_of(operator: Any) -> Callable[..., Any]:
    """Return PyTorch's definition of an operator in terms of others. It returns `NotImplemented` if there is none."""
    from torch._decomp import decomposition_table

    return decomposition_table.get(operator, operator.decompose)


def _traced_frame() -> Any:
    from torch._dynamo.symbolic_convert import InstructionTranslator

    return InstructionTranslator.current_tx().output.current_tx


def traced_nodes(name: str) -> list[torch.fx.Node]:
    """Return the graph's nodes for a list of tensors, which is a local variable of the frame that Dynamo is tracing."""
    return [each.as_proxy().node for each in _traced_frame().symbolic_locals[name].items]


def set_traced_tensors(name: str, calls: Sequence[tuple[Any, tuple[Any, ...], dict[str, Any]]]) -> list[torch.fx.Node]:
    """Add these calls to Dynamo's graph and return their nodes. The results become a list in the frame it traces."""
    from torch._dynamo.variables import ListVariable
    from torch._dynamo.variables.builder import wrap_fx_proxy

    frame, results = _traced_frame(), []
    for function, arguments, options in calls:
        as_proxy: Any = functools.partial(torch.fx.Proxy, tracer=frame.output.current_tracer)
        proxies = torch.fx.map_arg(arguments, as_proxy)
        results.append(wrap_fx_proxy(frame, frame.output.create_proxy("call_function", function, proxies, options)))
    frame.symbolic_locals[name] = ListVariable(results)
    return traced_nodes(name)


def push_traced_mode(name: str) -> None:
    """Have Dynamo trace under the function mode that is this local variable of its frame."""
    frame = _traced_frame()
    frame.symbolic_torch_function_state.push_torch_function_mode(frame.symbolic_locals[name])


def pop_traced_mode() -> None:
    _traced_frame().symbolic_torch_function_state.pop_torch_function_mode()


def set_grad_enabled(is_enabled: bool) -> None:
    """Switch autograd, unseen by the modes with which `torch.export` would record that."""
    with _C.DisableTorchFunction():
        _C._set_grad_enabled(is_enabled)


def size_hint(size: Any) -> int:
    """Return the example of a size that may be symbolic, without a guard. One that depends on data has none."""
    hint: Any = size.node.hint if isinstance(size, torch.SymInt) else size
    return 1021 if hint is None else hint


def graph_attribute(node: torch.fx.Node) -> Any:
    """Return what a `get_attr` node of Dynamo's graph stands for, such as the subgraph of an `autograd.Function`."""
    return _traced_frame().output.nn_modules.get(node.target)
