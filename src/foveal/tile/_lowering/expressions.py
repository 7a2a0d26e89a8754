"""Translating an application's expressions."""

from __future__ import annotations

import ast
import contextlib
import operator
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from .._algebra.expressions import Kind, of
from .._algebra.printing import call, parsed
from . import constants, tiles, truths
from .context import Context, Demoted, Local, Scope, Thunk, assignment
from .effects import has_raw_access, is_loading, is_raw
from .nodes import Load, Size
from .premises import premises_of
from .values import A_SIZE, Code, Items, Level, Method, Source, Static, Value, View, expr_of, size

_RING: dict[type, Callable[[Any, Any], Any]] = {ast.Add: operator.add, ast.Sub: operator.sub, ast.Mult: operator.mul}
_DIVISIONS: dict[type, Callable[[Any, Any], Any]] = {ast.FloorDiv: operator.floordiv, ast.Mod: operator.mod}
_POWERS: dict[type, Callable[[Any, Any], Any]] = {ast.Pow: operator.pow, ast.LShift: operator.lshift}
_UNARY: dict[type, Callable[[Any], Any]] = {ast.USub: operator.neg, ast.UAdd: operator.pos, ast.Not: operator.not_}
_COMPARISONS: dict[type, Callable[[Any, Any], Any]] = {
    ast.Eq: operator.eq,
    ast.NotEq: operator.ne,
    ast.Is: operator.is_,
    ast.IsNot: operator.is_not,
    ast.Lt: operator.lt,
    ast.LtE: operator.le,
    ast.Gt: operator.gt,
    ast.GtE: operator.ge,
    ast.In: lambda item, items: item in items,
    ast.NotIn: lambda item, items: item not in items,
}
UNKNOWN = object()


def python(value: Value) -> Any:
    """The Python object, or `UNKNOWN`."""
    if isinstance(value, Items):
        items = tuple(map(python, value.values))
        return UNKNOWN if any(item is UNKNOWN for item in items) else items
    return value.value if isinstance(value, Static) else UNKNOWN


class Expressions(Context):
    def called(self, node: ast.Call, scope: Scope) -> Value:
        raise NotImplementedError

    def code(self, value: Value) -> ast.expr:
        """For Triton to evaluate, which loads a parameter."""
        match value:
            case Code(node, _):
                return node
            case Static():
                return constants.spelled(self, value)
            case Items(values):
                return ast.Tuple([self.code(each) for each in values])
            case View(alias=tuple(key)):
                raise Demoted(key)
            case View():
                return Load(tiles.place(self, value, "load"))
        kinds = {Level: "an inner level of", Source: "the source of", Method: "a method of"}
        owner = value.owner if isinstance(value, Method) else value
        raise self.error(f"{kinds[type(value)]} {owner.parameter.name} is not a value")

    def translated(self, node: ast.expr, scope: Scope) -> ast.expr:
        return self.code(self.value(node, scope))

    def condition(self, node: ast.expr, scope: Scope) -> Value:
        """A value of which only the truth counts."""
        value = self._logical(node, scope, is_test=True) if isinstance(node, ast.BoolOp) else self.value(node, scope)
        return Static(bool(value.values)) if isinstance(value, Items) else value

    def value(self, node: ast.expr, scope: Scope) -> Value:
        self.spend()
        match node:
            case ast.Constant(constant):
                return Static(constant)
            case ast.Name(name):
                return self._named(name, scope)
            case ast.Attribute(owner, name):
                return self._attribute(self.value(owner, scope), name)
            case ast.Subscript(owner, key):
                return self._subscript(self.value(owner, scope), key, scope)
            case ast.Tuple(elements) | ast.List(elements):
                return Items(tuple(self.items(elements, scope)))
            case ast.Slice(lower, upper, step):
                return Code(ast.Slice(*(part and self.translated(part, scope) for part in (lower, upper, step))))
            case ast.Call():
                return self.called(node, scope)
            case ast.BinOp(left, op, right):
                (first,), second = self.after([self.value(left, scope)], right, scope)
                return self.binary(first, op, second)
            case ast.UnaryOp(unary, operand):
                return self._unary(
                    unary, (self.condition if isinstance(unary, ast.Not) else self.value)(operand, scope)
                )
            case ast.Compare(left, ops, rights):
                return self._comparison(self.items([left, *rights], scope), ops)
            case ast.BoolOp():
                return self._logical(node, scope, is_test=False)
            case ast.IfExp(test, body, orelse):
                return self._choice(self.condition(test, scope), body, orelse, scope)
            case ast.ListComp(element, [generator]) | ast.GeneratorExp(element, [generator]):
                return self._comprehension(element, generator, scope)
            case ast.JoinedStr(parts):
                return Code(ast.JoinedStr([self._formatted(part, scope) for part in parts]))
        raise self.error(f"`{ast.unparse(node)}` cannot be translated: a kernel has no {type(node).__name__}")

    def items(self, nodes: Sequence[ast.expr], scope: Scope) -> list[Value]:
        values: list[Value] = []
        for node in nodes:
            if isinstance(node, ast.Starred):
                unpacked = self.value(node.value, scope)
                if not isinstance(unpacked, Items):
                    raise self.error(f"only a tuple of known length can be unpacked, not {ast.unparse(node.value)}")
                values += unpacked.values
            else:
                values, last = self.after(values, node, scope)
                values.append(last)
        return values

    def after(self, earlier: list[Value], node: ast.expr, scope: Scope) -> tuple[list[Value], Value]:
        """Evaluate the next operand. If a function that it calls has effects, the earlier ones are read first."""
        effects, emitted = self.effects, list[ast.stmt]()
        with self.having(statements=emitted):
            value = self.value(node, scope)
        if self.effects != effects:
            earlier = [self.loaded(each) for each in earlier]
        elif emitted:
            may_write = has_raw_access(emitted, self.body)
            earlier = [
                self.loaded(each) if is_raw(each, self.body) or (may_write and is_loading(each)) else each
                for each in earlier
            ]
        self.statements += emitted
        return earlier, value

    @contextlib.contextmanager
    def branch(self, test: ast.expr, holds: bool) -> Iterator[None]:
        with self.having(premises=(*self.premises, *premises_of(self.interface, test, holds))):
            yield

    def loaded(self, value: Value) -> Value:
        """As it is now, whatever later statements do."""
        if isinstance(value, Items):
            return Items(tuple(map(self.loaded, value.values)))
        is_slice = isinstance(value, Code) and isinstance(value.node, ast.Slice)
        is_one_block = isinstance(value, View) and tiles.is_one_block(value)
        if is_slice or isinstance(value, Static) or (is_settled(value) and not is_one_block):
            return value
        return Code(self.temporary("value", self.code(value)))

    def indices(self, owner: View | Source, key: ast.expr, value: Value) -> list[tiles.Index | None]:
        """Those in `value`, which is that of `key`. None stands for `:`."""
        values = _parts(value)
        nodes = key.elts if isinstance(key, ast.Tuple) else [key]
        outside = len(owner.parameter.middle) - len(owner.indices) if isinstance(owner, View) else len(values)
        indices: list[tiles.Index | None] = []
        for at, index in enumerate(values):
            match index:
                case Code(ast.Slice(None, None, None)):
                    indices.append(None)
                case Code(ast.Slice()) | Static() | Items() if expr_of(index) is None:
                    raise self.error(f"[{ast.unparse(key).strip('()')}] must have an integer for each dimension")
                case _:
                    expr = expr_of(index) or tiles.checked_index(self, self.code(index), at >= outside, None in indices)
                    indices.append(tiles.Index(expr, len(nodes) == len(values) and _is_negative_number(nodes[at])))
        return indices

    def folded(self, function: Callable[..., Any], *arguments: Any, **keywords: Any) -> Value:
        try:
            result = function(*arguments, **keywords)
        except (ArithmeticError, LookupError, TypeError, ValueError) as error:
            raise self.error(f"{type(error).__name__}: {error}") from None
        return constants.found(self, result, "")

    def binary(self, left: Value, op: ast.operator, right: Value) -> Value:
        if isinstance(left, Items) and isinstance(right, Items) and isinstance(op, ast.Add):
            return Items(left.values + right.values)
        a, b = expr_of(left), expr_of(right)
        exact = (_RING | _DIVISIONS).get(type(op))
        if a is not None and b is not None and a.constant is not None and b.constant is not None:
            fold = exact or (_POWERS.get(type(op)) if b.constant in range(64) else None)
            if fold is not None:
                result = self.folded(fold, a.constant, b.constant)
                is_size = any(isinstance(each, Static) and each.name == A_SIZE for each in (left, right))
                return size(of(fold(a.constant, b.constant))) if is_size else result
        if a is None or b is None or exact is None:
            return Code(ast.BinOp(self.code(left), op, self.code(right)))
        # Triton's division rounds towards zero, and the algebra's down.
        is_exact = type(op) in _RING or (a.is_nonnegative and b.is_nonnegative)
        expr = exact(a, b) if is_exact and len(a.terms) * len(b.terms) < 64 else None
        return Code(ast.BinOp(self.code(left), op, self.code(right)), expr if expr and expr.constant is None else None)

    def _named(self, name: str, scope: Scope) -> Value:
        binding = scope.bindings.get(name)
        if isinstance(binding, Thunk):
            return self.value(*binding)
        if isinstance(binding, Local):
            if binding.is_spent:
                raise self.error(f"{name} counted a loop, and has no value after it: copy it to a variable in the loop")
            return binding.known or Code(ast.Name(binding.name))
        if binding is not None:
            return binding
        if name in (*scope.function.__code__.co_varnames, *scope.function.__code__.co_cellvars):
            raise self.error(f"{name} is used before it is assigned")
        for value in constants.outside(scope, name):
            return constants.found(self, value, name)
        raise self.error(f"{name} is not defined")

    def _attribute(self, owner: Value, name: str) -> Value:
        if name in ("to", "cast") and expr_of(owner) is not None:  # It may be a constant, which has no methods.
            owner = Code(call("tl.cast", self.code(owner), parsed("tl.int64")))
        if isinstance(owner, Static):
            return constants.attribute(self, owner, name)
        own = tiles.attribute(self, owner, name) if isinstance(owner, (View, Level, Source)) else None
        return own or Code(ast.Attribute(self.code(owner), name))

    def _subscript(self, owner: Value, key: ast.expr, scope: Scope) -> Value:
        if isinstance(owner, Items) and isinstance(key, ast.Slice):
            bounds: list[Any] = [part and python(self.value(part, scope)) for part in (key.lower, key.upper, key.step)]
            if all(bound is None or isinstance(bound, int) for bound in bounds):
                return Items(owner.values[slice(*bounds)])
        index = self.value(key, scope)
        if isinstance(owner, View) and is_in_memory(owner, index):
            return tiles.indexed(self, owner, self.indices(owner, key, index))
        if isinstance(owner, Source):
            return Code(Load(tiles.root_place(self, owner.parameter, self.indices(owner, key, index), "load")))
        if isinstance(owner, Items) and isinstance(at := python(index), int):
            if not -len(owner.values) <= at < len(owner.values):
                raise self.error(f"the index {at} is out of range for a tuple of {len(owner.values)}")
            return owner.values[at]
        if isinstance(owner, Static) and python(index) is not UNKNOWN:
            return self.folded(operator.getitem, owner.value, python(index))
        return Code(ast.Subscript(self.code(owner), self.code(index)))

    def _unary(self, op: ast.unaryop, operand: Value) -> Value:
        if isinstance(operand, Static) and type(op) in _UNARY:
            return self.folded(_UNARY[type(op)], operand.value)
        if isinstance(op, ast.Not):
            return Code(truths.opposite(self, self.code(operand)))
        expr = expr_of(operand) if isinstance(op, ast.USub) else None
        return Code(ast.UnaryOp(op, self.code(operand)), expr and -expr)

    def _comparison(self, sides: list[Value], ops: list[ast.cmpop]) -> Value:
        repeated = sides[not isinstance(ops[0], (ast.In, ast.NotIn)) : -1]
        if any(is_raw(side, self.body) for side in repeated):  # Those are in several tests, but must run once.
            sides = [self.loaded(side) for side in sides]
        pairs = list(zip(sides, ops, sides[1:], strict=False))
        if all(python(side) is not UNKNOWN for side in sides):
            return self.folded(lambda: all(_COMPARISONS[type(op)](python(a), python(b)) for a, op, b in pairs))
        if isinstance(sides[0], View) and isinstance(ops[0], (ast.Is, ast.IsNot)) and python(sides[1]) is None:
            return Static(isinstance(ops[0], ast.IsNot))
        tests = [self._compared(*pair) for pair in pairs]
        return Code(tests[0] if len(tests) == 1 else ast.BoolOp(ast.And(), tests))

    def _compared(self, left: Value, op: ast.cmpop, right: Value) -> ast.expr:
        if not isinstance(op, (ast.In, ast.NotIn)):
            return ast.Compare(self.code(left), [op], [self.code(right)])
        if not isinstance(right, Items):
            raise self.error("`in` needs a tuple that is written out, or known to `make`")
        return truths.membership(self, self.code(left), op, [self.code(item) for item in right.values])

    def _logical(self, node: ast.BoolOp, scope: Scope, is_test: bool) -> Value:
        kept: list[Value] = []
        for operand in node.values:
            count, effects = len(self.statements), self.effects
            value = (self.condition if is_test else self.value)(operand, scope)
            if kept and (self.effects != effects or has_raw_access(self.statements[count:], self.body)):
                raise self.error("a function with side effects or raw accesses cannot follow `and` or `or`: use `if`")
            is_decisive = isinstance(value, Static) and bool(value.value) == isinstance(node.op, ast.Or)
            is_result = operand is node.values[-1] and (not kept or (isinstance(node.op, ast.And) and not is_test))
            if is_decisive or is_result or not isinstance(value, Static):
                kept.append(value)
            if is_decisive:
                break
        if not is_test and (chosen := self._defaulted([each for each in kept if each is not value], node.op, value)):
            return chosen
        return (
            kept[0]
            if len(kept) == 1
            else Code(truths.joined(self, node.op, [self.code(each) for each in kept], is_test))
        )

    def _defaulted(self, earlier: list[Value], op: ast.boolop, last: Value) -> Value | None:
        """`scale or 1.0` for a scalar parameter, where Triton would keep only the truth of the two."""
        match earlier, last:
            case [Code(ast.Name(name) as scalar)], Static(int() | float() as number) if not isinstance(number, bool):
                ways = (scalar, self.code(last)) if isinstance(op, ast.Or) else (self.code(last), scalar)
                for parameter in self.interface.parameters:
                    if parameter.variable == name and parameter.root.constexpr:
                        return Code(ast.BoolOp(op, [scalar, self.code(last)]))
                    if parameter.variable == name and parameter.is_scalar:
                        return Code(call("tl.where", parsed(f"{name} != 0"), *ways))
        return None

    def _choice(self, test: Value, body: ast.expr, orelse: ast.expr, scope: Scope) -> Value:
        if isinstance(test, Static):
            return self.value(body if test.value else orelse, scope)
        condition = self.code(test)
        blocks: list[list[ast.stmt]] = [[], []]
        results = []
        for node, block in zip((body, orelse), blocks, strict=True):
            with self.branch(condition, node is body), self.having(statements=block):
                results.append(self.translated(node, scope))
        if not any(blocks):
            return Code(ast.IfExp(condition, *results))
        name = self.names.new("chosen")  # An inlined call's statements run only in their own branch.
        for result, block in zip(results, blocks, strict=True):
            with self.having(statements=block):
                self.emit(assignment(name, result))
        self.emit(ast.If(condition, *blocks))
        return Code(ast.Name(name))

    def _comprehension(self, element: ast.expr, generator: ast.comprehension, scope: Scope) -> Value:
        if generator.ifs or not isinstance(generator.target, ast.Name):
            raise self.error("a comprehension must have the form [... for name in a_tuple]")
        name, over = generator.target.id, self.value(generator.iter, scope)

        def each(binding: Local | Value) -> Value:
            bindings = scope.bindings | {name: binding}
            with self.having(repeated=True):
                return self.value(element, Scope(scope.function, scope.path, scope.caller, scope.called_from, bindings))

        if isinstance(over, Items):
            return Items(tuple(map(each, over.values)))
        local = Local(self.names.new(name))
        clause = ast.comprehension(ast.Name(local.name), self.code(over), [], 0)
        return Code(ast.ListComp(self.code(each(local)), [clause]))

    def _formatted(self, part: ast.expr, scope: Scope) -> ast.expr:
        if isinstance(part, ast.FormattedValue):
            return ast.FormattedValue(self.translated(part.value, scope), part.conversion)
        return part

    def padded(self, shape: Value) -> Value:
        """A shape that the user gives for a new block, as the blocks of parameters have it."""
        if isinstance(shape, Items):
            return Items(tuple(map(self.padded, shape.values)))
        expr = expr_of(shape)
        if expr is None or expr.has(Kind.INDEX, Kind.SIZE, Kind.LENGTH) or (expr.constant or 0) < 0:
            return shape
        self.body.padded[expr] = None
        return Code(Size(expr, is_padded=True))


def _parts(key: Value) -> tuple[Value, ...]:
    return key.values if isinstance(key, Items) else (key,)


def is_in_memory(owner: View, key: Value) -> bool:
    """Whether `owner[key]` names a part of the tensor. Otherwise it adds axes to the loaded block."""
    return not tiles.is_block(owner) or not any(python(part) is None for part in _parts(key))


def _is_negative_number(node: ast.expr) -> bool:
    match node:
        case ast.UnaryOp(ast.USub(), ast.Constant(int(number))):
            return number > 0
    return False


def is_settled(value: Value) -> bool:
    """Whether it means the same wherever it is mentioned, so that a variable can simply stand for it."""
    match value:
        case Items(values):
            return all(is_settled(each) or isinstance(each, Static) for each in values)
        case Code(_, expr):
            return expr is not None and not expr.has(Kind.INDEX)
        case Static(constant, name):  # In Triton, a number that is assigned becomes a tensor.
            return name == A_SIZE or not isinstance(constant, (int, float))
        case View():
            return not tiles.is_block(value) and not any(index.has(Kind.INDEX) for index in value.indices)
    return True
