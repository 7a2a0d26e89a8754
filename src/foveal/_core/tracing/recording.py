"""Running operators on meta tensors, and noting the `Value` of each result."""

from __future__ import annotations

import contextlib
import itertools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..._runtime.torch_compat import pytree
from .indexing import Subscripts
from .lowering import KEEP_SIZES, LOWERINGS, Elements, Position, Value
from .program import Scalar, TooLong
from .scalars import cast, checked_index, widened
from .torch_compat import DispatchMode, decomposition_of, is_mutating, operator_name

_INDICES = torch.int32, torch.int64
_MOST_ON_CPU = 1 << 16  # Elements.
_NEEDS_A_VALUE = (
    "use &, | and torch.where in place of `and`, `or` and `if`, and tensors in place of lists and `math`, "
    "since data-dependent control flow or .item()"
)
_NAMESAKES = {("approx", "tanh")}
"""Custom operators that mean what `aten`'s of that name do. This is attention-gym's softcap."""


class Untraceable(Exception):
    """A function does something that has no meaning for many pairs at once. The message is what that is."""


class Call(NamedTuple):
    """How a traced tensor came about. Its arguments hold `Traced` values."""

    operator: Any
    arguments: tuple[Any, ...]
    options: dict[str, Any]
    output: int


class Traced(Value):
    """A value with its origin, which serves where it cannot be lowered: see `replay`."""

    origin: Call | tuple[str, int]
    """A call, or else "argument" or "tensor" with its number."""
    fixed_sizes: frozenset[int] = frozenset()
    """The lengths that its lowering depends on."""


def _values_in(tensor: Tensor) -> dict[Any, Traced]:
    """Return the values of the views of a tensor's storage. Autograd hands back other objects for those it saves."""
    return vars(tensor.untyped_storage()).setdefault("traced", {})


def _view(tensor: Tensor) -> tuple[Any, ...]:
    return tuple(tensor.shape), tensor.stride(), tensor.storage_offset(), tensor.dtype


def value_of(tensor: Tensor) -> Traced:
    """Return the value of a traced tensor, or of one that wraps a Python number."""
    if tensor.is_meta and (known := _values_in(tensor).get(_view(tensor))):
        return known
    if not tensor.is_cpu or tensor.ndim:
        raise Untraceable(
            f"a tensor of shape {tuple(tensor.shape)} inside one of PyTorch's functions or a backward pass"
        )
    number = tensor.item()
    value = Traced(tensor, lambda _: cast(number, tensor.dtype))
    value.origin = Call(torch.ops.aten.scalar_tensor.default, (number,), {"dtype": tensor.dtype}, 0)
    return value


def new_argument(number: int, dtype: torch.dtype) -> Tensor:
    """Return the meta tensor for one of the function's arguments."""
    tensor = torch.empty((), dtype=dtype, device="meta")
    value = _values_in(tensor)[_view(tensor)] = Traced(tensor, lambda _: Scalar("argument", dtype, (), (number,)))
    value.origin = "argument", number
    return tensor


def new_captured(number: int, shape: Sequence[int], dtype: torch.dtype) -> Tensor:
    """Return the meta tensor for a captured tensor."""
    tensor = torch.empty(shape, dtype=dtype, device="meta")
    sizes = [Scalar("size", torch.int64, (), (number, axis)) for axis in range(len(shape))]

    def load(position: Position) -> Scalar:
        cast(0, dtype)  # It raises for a dtype that programs lack.
        indices = (
            index if isinstance(index, Scalar) and index.operands[1:] == (size,) else checked_index(index, size)
            for index, size in zip(position, sizes, strict=True)
        )
        return Scalar("load", dtype, tuple(indices), (number,))

    value = _values_in(tensor)[_view(tensor)] = Traced(tensor, load, sizes)
    value.origin = "tensor", number
    return tensor


def _failing(what: str) -> Elements:
    def elements(position: Position) -> Scalar:
        raise NotImplementedError(what)

    return elements


def _on_meta(like: Tensor) -> Tensor:
    return torch.empty(like.shape, dtype=like.dtype, device="meta")


def _run(operator: Any, arguments: Any, options: Any) -> Any:
    """Return meta tensors like an operator's results.

    Small ones are worked out on the CPU, since PyTorch's meta kernels take a second to import, and some are missing.
    """
    tensors = [each for each in pytree.tree_leaves((arguments, options)) if isinstance(each, Tensor)]
    if operator is torch.ops.aten.index.Tensor and all(i is None or i.dtype in _INDICES for i in arguments[1]):
        if all(index is None or index.ndim == 0 for index in arguments[1]):
            axes = itertools.zip_longest(arguments[0].shape, arguments[1])
            return torch.empty([n for n, index in axes if index is None], dtype=arguments[0].dtype, device="meta")
    elif torch.Tag.dynamic_output_shape in operator.tags:
        raise Untraceable(f"{operator.overloadpacket}, whose shape depends on its data,")
    is_traced = "device" in options or any(each.is_meta for each in tensors)
    if is_traced and not operator.is_view and all(each.numel() <= _MOST_ON_CPU for each in tensors):
        ones = pytree.tree_map_only(Tensor, lambda t: torch.ones(t.shape, dtype=t.dtype, device="cpu"), arguments)
        with contextlib.suppress(IndexError, RuntimeError):  # Such as for an index of 1. A real fault recurs below.
            on_cpu = options | {"device": torch.device("cpu")} if "device" in options else options
            return pytree.tree_map_only(Tensor, _on_meta, operator(*ones, **on_cpu))
    return operator(*arguments, **options)


class Recorder(DispatchMode):
    """Gives each result of an operator its value."""

    def __init__(self, rounds_halves: bool = True) -> None:
        super().__init__()
        self._rounds_halves = rounds_halves
        """False for derivatives, which stay in float32."""

    def __torch_dispatch__(self, operator: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs, (_, name, _) = kwargs or {}, operator_name(operator)
        reads_values = name in ("item", "is_nonzero") or torch.Tag.data_dependent_output in operator.tags
        if reads_values and any(getattr(each, "is_meta", False) for each in args):
            raise Untraceable(_NEEDS_A_VALUE)
        if name == "_is_any_true":  # Autograd's anomaly mode, which all threads share, is looking for a NaN.
            return torch.zeros((), dtype=torch.bool, device="cpu")
        if torch.Tag.nondeterministic_seeded in operator.tags:
            raise Untraceable(f"the random {operator.overloadpacket} (capture a tensor of random numbers instead)")
        if is_mutating(operator):
            return self._mutate(operator, args, kwargs)
        if "device" in kwargs:
            kwargs = kwargs | {"device": torch.device("meta")}
        results = _run(operator, args, kwargs)
        outs = [each for each in pytree.tree_leaves(results) if isinstance(each, Tensor)]
        if not all(out.is_meta for out in outs):
            return results
        values, options = pytree.tree_map_only(Tensor, value_of, (args, kwargs))
        inputs = [each for each in pytree.tree_leaves((values, options)) if isinstance(each, Traced)]
        fixed = frozenset().union(*(v.fixed_sizes | set(() if name in KEEP_SIZES else v.shape) for v in inputs))
        if name == "index":
            fixed |= {size for index in values[1] if index is not None for size in index.shape}
        try:
            lowered = self._lower(operator, outs, (args, kwargs), (values, options))
        except NotImplementedError as error:
            lowered = [_failing(str(error) if isinstance(error, TooLong) else str(operator.overloadpacket))] * len(outs)
        for number, (out, each) in enumerate(zip(outs, lowered, strict=True)):
            elements, sizes = each if isinstance(each, tuple) else (each, None)
            if name in KEEP_SIZES and sizes is None and inputs and inputs[0].shape == out.shape:
                sizes = inputs[0].sizes
            value = Traced(out, self._typed(elements, out.dtype), sizes)
            value.origin, value.fixed_sizes = Call(operator, values, options, number), fixed
            _values_in(out).setdefault(_view(out), value)
        return results

    def _mutate(self, operator: Any, args: Any, kwargs: Any) -> Tensor:
        """Give a tensor a new value. Only PyTorch's own definitions do that, to tensors that they have just made."""
        namespace, name, _ = operator_name(operator)
        functional = getattr(getattr(torch.ops, namespace), name.removesuffix("_"), None)
        is_new = len(_values_in(args[0])) == 1 and "token" not in vars(args[0].untyped_storage())  # Not a symbol's.
        if not name.endswith("_") or functional is None or not is_new:
            raise Untraceable(f"the write of {operator.overloadpacket}")
        with self:
            result = functional(*args, **kwargs).to(args[0].dtype)
        _values_in(args[0])[_view(args[0])] = value_of(result)
        return args[0]

    def _typed(self, elements: Callable[[Position], Any], dtype: torch.dtype) -> Elements:
        dtype = dtype if self._rounds_halves else widened(dtype)
        return lambda position: cast(elements(position), dtype)

    def _lower(self, operator: Any, outs: list[Tensor], given: Any, values: Any) -> list[Any]:
        """Return the elements of each result, by the operator's own lowering or else through its decomposition."""
        namespace, name, overload = operator_name(operator)
        is_known = name in LOWERINGS and (namespace in ("aten", "prims") or (namespace, name) in _NAMESAKES)
        if is_known and len(outs) == 1 and (name, overload) != ("view", "dtype"):
            return [LOWERINGS[name](outs[0], *values[0], **values[1])]
        decompose = decomposition_of(operator)
        try:  # Under a function mode, `operator.decompose` would call the operator again.
            with self, contextlib.nullcontext() if decompose == operator.decompose else Subscripts():
                results = decompose(*given[0], **given[1])
        except (RuntimeError, Untraceable) as error:
            raise NotImplementedError from error
        if results is NotImplemented:
            raise NotImplementedError
        parts = [value_of(each) for each in pytree.tree_leaves(results) if isinstance(each, Tensor)]
        return [_blamed(part.at, str(operator.overloadpacket)) for part in parts]


def _blamed(elements: Elements, name: str) -> Elements:
    """Have a failure inside a decomposition name the operator that the user called."""

    def named(position: Position) -> Scalar:
        try:
            return elements(position)
        except NotImplementedError as error:
            raise NotImplementedError(name) if str(error).startswith("prims.") else error from None

    return named
