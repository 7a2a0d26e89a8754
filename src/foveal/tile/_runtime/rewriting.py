"""Rewriting a kernel so that, run as Python by Triton's interpreter, it means what it does to the compiler."""

from __future__ import annotations

import ast
import builtins
import copy
import functools
from collections.abc import Callable, Iterator
from types import FunctionType
from typing import Any

import numpy as np
import triton.language as tl
from torch import Tensor
from triton.runtime import interpreter

from ..._runtime.triton_compat import numpy_dtype
from .._lowering.functions import closure, definition

_BFLOAT16 = tl.dtype("fp32")
"""Stands for bfloat16. It is float32 to Triton, and only its identity tells it apart."""


def interpreted(value: Any, type_: str) -> Any:
    if type_ == "constexpr":
        return value
    dtype = tl.pointer_type(_BFLOAT16) if type_ == "*bf16" else tl.str_to_ty(type_, None)
    data = np.array([value.data_ptr() if isinstance(value, Tensor) else value], numpy_dtype(dtype))
    return tl.tensor(interpreter.TensorHandle(data, dtype), dtype)


def counted(arg1: Any, arg2: Any = None, step: Any = None, **options: Any) -> Iterator[Any]:
    """`tl.range`, whose counter is a tensor, as on a GPU."""
    bounds = *((0, arg1) if arg2 is None else (arg1, arg2)), 1 if step is None else step
    span = range(*bounds)
    if span.step < 0 and isinstance(step, tl.tensor):
        raise ValueError(f"a GPU counts down only by a step that is known at compile time, got {span.step}")
    is_wide = any(getattr(bound, "dtype", None) == tl.int64 for bound in bounds) or max(-span.start, span.stop) >= 2**31
    return (interpreted(count, "i64" if is_wide else "i32") for count in span)


def _lone_element(value: Any) -> Any:
    """For Python to take its truth, or that of its items. The interpreter would take every block for true."""
    if isinstance(value, tl.tensor) and value.handle.data.size != 1:
        raise ValueError("a block of several elements is neither true nor false: use ntl.where, or reduce it")
    return tuple(map(_lone_element, value)) if isinstance(value, tuple) else value


def _every_element(value: Any) -> Any:
    return value.handle.data.all() if isinstance(value, tl.tensor) else value


def _extreme(name: str, plain: Callable[..., Any]) -> Callable[..., Any]:
    def extreme(*values: Any, **options: Any) -> Any:
        if not any(isinstance(value, tl.tensor) for value in values):
            return plain(*map(_lone_element, values))
        return functools.reduce(functools.partial(getattr(tl, name), **options), values)

    return extreme


def _logical(is_or: bool, first: Any, *others: Callable[[], Any]) -> Any:
    for other in others:
        if not isinstance(first, tl.tensor):
            first = first if bool(first) == is_or else other()
        else:
            first = (first != 0) | (other() != 0) if is_or else (first != 0) & (other() != 0)
    return first


def _not(value: Any) -> Any:
    return value == 0 if isinstance(value, tl.tensor) else not value


def _declared(value: Any) -> Any:
    if isinstance(value, tuple):
        return tuple(map(_declared, value))
    return tl.bfloat16 if value is _BFLOAT16 else value


def _names_a_dtype(node: ast.expr) -> bool:
    if isinstance(node, ast.Tuple):
        return any(map(_names_a_dtype, node.elts))
    return isinstance(node, ast.Attribute) and isinstance(vars(tl).get(node.attr), tl.dtype)


def _through(helper: str, node: ast.expr) -> ast.expr:
    return ast.Call(ast.Name(helper, ast.Load()), [node], [])


_HELPERS = {
    "range": counted,
    "min": _extreme("minimum", builtins.min),
    "max": _extreme("maximum", builtins.max),
    "_logical": _logical,
    "_not": _not,
    "_lone_element": _lone_element,
    "_every_element": _every_element,
    "_declared": _declared,
    "_bfloat16": _BFLOAT16,
}


class _Elementwise(ast.NodeTransformer):
    """The compiler applies `and`, `or` and `not` to each element, and Python would not.

    Also widens bfloat16, except where the kernel asks which dtype it has.
    """

    def visit_Attribute(self, node: ast.Attribute) -> ast.AST:
        if node.attr == "bfloat16":
            return ast.Name("_bfloat16", ast.Load())
        self.generic_visit(node)
        if node.attr in ("is_bf16", "is_fp32"):
            node.value = _through("_declared", node.value)
        return node

    def visit_Compare(self, node: ast.Compare) -> ast.AST:
        is_of_dtypes = any(map(_names_a_dtype, (node.left, *node.comparators)))
        self.generic_visit(node)
        if is_of_dtypes:
            node.left, *node.comparators = (_through("_declared", each) for each in (node.left, *node.comparators))
        if isinstance(node.ops[0], (ast.In, ast.NotIn)):
            node.left, *node.comparators = (_through("_lone_element", each) for each in (node.left, *node.comparators))
        return node

    def _visit_test(self, node: ast.If | ast.IfExp | ast.While | ast.Assert) -> ast.AST:
        self.generic_visit(node)
        node.test = _through("_every_element" if isinstance(node, ast.Assert) else "_lone_element", node.test)
        return node

    visit_If = visit_IfExp = visit_While = visit_Assert = _visit_test

    def visit_BoolOp(self, node: ast.BoolOp) -> ast.AST:
        first, *others = map(self.visit, node.values)
        lazy = [ast.Lambda(ast.arguments([], [], None, [], [], None, []), other) for other in others]
        return ast.Call(ast.Name("_logical", ast.Load()), [ast.Constant(isinstance(node.op, ast.Or)), first, *lazy], [])

    def visit_UnaryOp(self, node: ast.UnaryOp) -> ast.AST:
        self.generic_visit(node)
        return _through("_not", node.operand) if isinstance(node.op, ast.Not) else node


@functools.lru_cache(maxsize=1024)
def rewritten(function: FunctionType) -> Callable[..., Any]:
    """With a copy of its globals, so that its module gains none."""
    tree = copy.deepcopy(definition(function))
    assert isinstance(tree, ast.FunctionDef)
    tree.decorator_list, tree.returns, tree.args.defaults = [], None, []
    for argument in tree.args.args:
        argument.annotation = None
    module = ast.Module([interpreter.ASTTransformer().visit(_Elementwise().visit(tree))], [])
    # Triton's transformer inserts calls of its own module's names, which differ between releases.
    namespace = vars(interpreter) | _HELPERS | function.__globals__ | closure(function)
    code = compile(ast.fix_missing_locations(module), function.__code__.co_filename, "exec", dont_inherit=True)
    made: dict[str, Any] = {}
    exec(code, namespace, made)
    made[tree.name].__defaults__ = function.__defaults__
    return made[tree.name]
