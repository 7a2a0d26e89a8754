"""Translating an application's statements."""

from __future__ import annotations

import ast
from collections.abc import Sequence

from .._algebra.expressions import ONE, ZERO, Expr, Kind, Var, of, serials
from .._algebra.layout import magnitudes
from . import constants, tiles, truths
from .calls import Calls
from .context import Demoted, Key, Local, Scope, Thunk, assignment
from .expressions import is_in_memory, is_settled
from .nodes import Load, Place, Size, Store
from .values import Code, Items, Source, Static, Value, View, expr_of


class Statements(Calls):
    def run(self, statements: Sequence[ast.stmt], scope: Scope) -> Value | None:
        for statement in statements:
            self.spend()
            self.origin = scope.origin(statement)
            result = self._statement(statement, scope)
            if result is not None:
                return result
        return None

    def _statement(self, statement: ast.stmt, scope: Scope) -> Value | None:
        match statement:
            case ast.Pass() | ast.Expr(ast.Constant()) | ast.AnnAssign(value=None):
                pass
            case ast.Expr(node):
                self._effect(self.value(node, scope))
            case ast.Assign(targets, node):
                value = self.value(node, scope)
                value = self.loaded(value) if len(targets) > 1 else value
                for target in targets:
                    self._assign(target, value, scope)
            case ast.AnnAssign(target, annotation, ast.expr() as node):
                self._annotated(target, annotation, self.value(node, scope), scope)
            case ast.AugAssign(target, op, node):
                self._update(target, op, node, scope)
            case ast.If(test, body, orelse):
                condition = self.condition(test, scope)
                if isinstance(condition, Static):
                    return self.run(body if condition.value else orelse, scope)
                self._if(self.code(condition), body, orelse, scope)
            case ast.For(target, over, body, []):
                self._for(target, over, body, scope)
            case ast.While(test, body, []):
                with self.having(is_in_loop=True):
                    self._while(test, body, scope)
            case ast.Assert(test, message):
                self.emit(ast.Assert(self._test(test, scope), message and self.translated(message, scope)))
            case ast.Return(returned):
                return self._return(Static(None) if returned is None else self.value(returned, scope), scope)
            case _:
                raise self.error("a kernel cannot have this statement")
        return None

    def _test(self, node: ast.expr, scope: Scope) -> ast.expr:
        return self.code(self.condition(node, scope))

    def _block(self, statements: Sequence[ast.stmt], scope: Scope) -> list[ast.stmt]:
        block: list[ast.stmt] = []
        spent = [each for each in scope.bindings.values() if isinstance(each, Local) and each.is_spent]
        with self.having(statements=block, origin=self.origin, may_return=False):
            self.run(statements, scope)
        for local in spent:  # The block may not run.
            local.is_spent = True
        return block

    def _if(self, test: ast.expr, body: Sequence[ast.stmt], orelse: Sequence[ast.stmt], scope: Scope) -> None:
        with self.branch(test, holds=True):
            taken = self._block(body, scope)
        with self.branch(test, holds=False):
            self.emit(ast.If(test, taken, self._block(orelse, scope)))

    def _effect(self, value: Value) -> None:
        if isinstance(value, Items):
            for each in value.values:
                self._effect(each)
        elif isinstance(value, Code):
            self.effects += 1
            self.emit(ast.Expr(value.node))

    def _return(self, value: Value, scope: Scope) -> Value:
        if scope.caller is None:
            if not (isinstance(value, Static) and value.value is None):
                raise self.error("an application returns nothing: assign to a parameter")
            self.emit(ast.Return(None))
        elif not self.may_return:
            raise self.error("a function that is inlined can only `return` at its end")
        return value

    def _while(self, test: ast.expr, body: Sequence[ast.stmt], scope: Scope) -> None:
        count, node = len(self.statements), self._test(test, scope)
        if len(self.statements) == count:
            return self.emit(ast.While(truths.loop_test(node), self._repeated(body, scope, test), []))
        name = self.names.new("is_looping")  # The test takes statements, which run again after the body.
        self.emit(assignment(name, truths.loop_test(node)))
        block = self._repeated(body, scope)
        with self.having(statements=block):
            self.emit(assignment(name, truths.loop_test(self._test(test, scope))))
        self.emit(ast.While(ast.Name(name), block, []))

    def _for(self, target: ast.expr, over: ast.expr, body: Sequence[ast.stmt], scope: Scope) -> None:
        """A loop over a tuple is unrolled, and its targets stand for the items, as arguments passed by name do."""
        function = self.value(over.func, scope) if isinstance(over, ast.Call) else None
        if isinstance(function, Static) and isinstance(over, ast.Call) and isinstance(target, ast.Name):
            is_range = function.value is range or constants.route_of(function) in ("tl.range", "tl.static_range")
            if is_range and all(keyword.arg for keyword in over.keywords):
                return self._loop(target.id, function, over, body, scope)
        items = self.value(over, scope)
        if not isinstance(items, Items):
            raise self.error("a loop must run over range(), ntl.range(), ntl.static_range() or a tuple")
        origin = self.origin
        for item in [self.kept(each, "item") for each in items.values]:
            self.origin = origin
            self._stand_for(target, item, scope)
            with self.having(may_return=False):
                if self.run(body, scope) is not None:
                    break

    def _stand_for(self, target: ast.expr, item: Value, scope: Scope) -> None:
        if isinstance(target, ast.Tuple) and isinstance(item, Items) and len(target.elts) == len(item.values):
            for each in zip(target.elts, item.values, strict=True):
                self._stand_for(*each, scope)
        elif not isinstance(target, ast.Name):
            raise self.error(f"an item of the loop cannot be unpacked into {ast.unparse(target)}")
        elif isinstance(scope.bindings.get(target.id), Local | Thunk) or (*scope.path, target.id) in self.variables:
            self._assign(target, item, scope)
        elif scope.caller is None and self._is_parameter(target.id):
            raise self.error(f"{target.id} is a parameter, so it cannot count a loop or be declared")
        else:
            scope.bindings[target.id] = item

    def _loop(self, name: str, function: Static, over: ast.Call, body: Sequence[ast.stmt], scope: Scope) -> None:
        bounds = self.items(over.args, scope)
        if not 1 <= len(bounds) <= 3:
            raise self.error(f"a range takes 1 to 3 bounds, got {len(bounds)}")
        keywords = {keyword.arg: self.value(keyword.value, scope) for keyword in over.keywords if keyword.arg}
        if len(bounds) == 1 and "arg2" in keywords:
            bounds.append(keywords.pop("arg2"))
        if len(bounds) < 3 and "step" in keywords:
            bounds = [*[Static(0), *bounds][-2:], keywords.pop("step")]
        exprs, sign = [self._limit(bound) for bound in bounds], None
        is_unrolled = constants.route_of(function) == "tl.static_range"
        if not is_unrolled:  # A `Size` has 64 bits where the launch needs them.
            pairs = zip(bounds, exprs, strict=True)
            bounds = [Code(Size(expr)) if expr and expr.has(Kind.INDEX) else bound for bound, expr in pairs]
            if len(bounds) == 3 and not isinstance(bounds[2], Static) and not (exprs[2] and exprs[2].is_nonnegative):
                bounds, sign = self._upwards(bounds)
        iterator = self._call(function, bounds, keywords)
        local = self._local(name, scope)
        if (*scope.path, name) not in self.variables:
            start, stop, step = [ZERO, *exprs, ONE] if len(exprs) == 1 else [*exprs, ONE][:3]
            local.known = Code(ast.Name(local.name), of(self._counter(local.name, start, stop, step)))
        target = ast.Name(local.name if sign is None else self.names.new("turn"))
        block: list[ast.stmt] = []
        with self.having(is_in_loop=True, statements=block):
            if sign is not None:
                self.emit(assignment(local.name, ast.BinOp(target, ast.Mult(), sign)))
            block += self._repeated(body, scope)
        self.emit(ast.For(target, iterator, block, [], lineno=0))
        local.known, local.is_spent = None, not is_unrolled

    def _upwards(self, bounds: list[Value]) -> tuple[list[Value], ast.expr]:
        """The bounds times the step's sign, and that sign. Triton counts down only by a compile-time step."""
        nodes = [self.temporary("bound", self.code(bound)) for bound in bounds]
        choice = [ast.Compare(nodes[2], [ast.Lt()], [ast.Constant(0)]), ast.Constant(-1), ast.Constant(1)]
        sign = self.temporary("sign", ast.Call(ast.Attribute(ast.Name("tl"), "where"), choice, []))
        return [Code(ast.BinOp(node, ast.Mult(), sign)) for node in nodes], sign

    def _repeated(self, body: Sequence[ast.stmt], scope: Scope, test: ast.expr | None = None) -> list[ast.stmt]:
        """A loop's block. If a variable ends up spent in it, the next turn is tried too, which must not read it."""
        variables = [each for each in scope.bindings.values() if isinstance(each, Local) and each.known is None]
        unspent, block = [each for each in variables if not each.is_spent], self._block(body, scope)
        if any(each.is_spent for each in unspent):
            with self.having(statements=[]):
                if test is not None:
                    self._test(test, scope)
                self._block(body, scope)
        return block

    def _limit(self, bound: Value) -> Expr | None:
        """None unless a launch can tell that it does not overflow."""
        expr = expr_of(bound)
        if expr is None or any(self.body.counters.get(each, ZERO) is None for each in expr.variables):
            return None
        self.body.limits.append(expr)
        return expr

    def _counter(self, name: str, start: Expr | None, stop: Expr | None, step: Expr | None) -> Var:
        is_natural = all(each is not None and each.is_nonnegative for each in (start, step))
        counter = Var(name, Kind.INDEX, next(serials), least=0 if is_natural else None)
        most = {each: bound for each, bound in self.body.counters.items() if bound is not None}
        self.body.counters[counter] = start and stop and magnitudes(start, most)[0] + magnitudes(stop, most)[0]
        if is_natural and stop is not None:
            self.ranges[counter] = stop
        return counter

    def _local(self, name: str, scope: Scope) -> Local:
        """The variable that is about to be assigned."""
        binding = scope.bindings.get(name)
        if binding is None:
            binding = scope.bindings[name] = Local(self.names.new(name))
        elif scope.caller is None and not isinstance(binding, Local) and self._is_parameter(name):
            if isinstance(binding, View):
                raise self.error(f"{name} is a parameter, so it cannot count a loop or be declared")
            raise self.error(f"{name} is a scalar, passed by value: assign to another name, or store into a tensor")
        elif not isinstance(binding, Local) or binding.known is not None:
            raise Demoted((*scope.path, name))
        binding.is_spent = False
        return binding

    def _is_parameter(self, name: str) -> bool:
        return any(parameter.name == name for parameter in self.interface.parameters)

    def _destination(self, target: ast.expr, scope: Scope) -> tuple[ast.expr, Scope]:
        """Follows arguments that were passed by name, as far as they can be assigned to."""
        while isinstance(target, ast.Name) and isinstance(thunk := scope.bindings.get(target.id), Thunk):
            if not self._is_assignable(*thunk):
                raise Demoted((*scope.path, target.id))
            self.effects += 1
            target, scope = thunk
        return target, scope

    def _is_assignable(self, node: ast.expr, scope: Scope) -> bool:
        if isinstance(node, ast.Subscript):
            with self.having(statements=[]):
                owner = self.value(node.value, scope)
                if isinstance(owner, View):
                    return is_in_memory(owner, self.value(node.slice, scope))
            return isinstance(owner, Source)
        if not isinstance(node, ast.Name):
            return False
        binding = scope.bindings.get(node.id)
        if binding is None:
            return node.id in scope.function.__code__.co_varnames or not constants.outside(scope, node.id)
        return isinstance(binding, (Local, Thunk, View)) or scope.caller is not None

    def _place(self, target: ast.expr, scope: Scope) -> Place | None:
        """Where a target stores. None for a variable."""
        if isinstance(target, ast.Name):
            view = scope.bindings.get(target.id)
            return tiles.place(self, view, "store") if isinstance(view, View) else None
        if isinstance(target, ast.Subscript):
            owner = self.value(target.value, scope)
            if isinstance(owner, (Source, View)):
                indices = self.indices(owner, target.slice, self.value(target.slice, scope))
                if isinstance(owner, Source):
                    return tiles.root_place(self, owner.parameter, indices, "store")
                return tiles.place(self, tiles.indexed(self, owner, indices), "store")
        raise self.error(f"{ast.unparse(target)} cannot be assigned to: only a parameter's elements can be stored")

    def _store(self, place: Place, value: Value) -> None:
        self.effects += 1
        self.emit(Store(place, self.code(value)))

    def _assign(self, target: ast.expr, value: Value, scope: Scope) -> None:
        target, scope = self._destination(target, scope)
        if isinstance(target, (ast.Tuple, ast.List)):
            return self._unpack(target.elts, value, scope)
        place = self._place(target, scope)
        if place is not None:
            return self._store(place, value)
        assert isinstance(target, ast.Name)
        if _repeats(scope.bindings.get(target.id), value):
            return None
        is_first = target.id not in scope.bindings and (*scope.path, target.id) not in self.variables
        local = self._local(target.id, scope)
        if is_first and is_settled(value):
            local.known = _aliased(value, (*scope.path, target.id))
        else:
            self.emit(assignment(local.name, self.code(value)))

    def _unpack(self, targets: Sequence[ast.expr], value: Value, scope: Scope) -> None:
        if isinstance(value, Items):
            if len(value.values) != len(targets):
                raise self.error(f"{len(value.values)} values cannot be assigned to {len(targets)} targets")
            is_safe = self._can_go_in_turn(targets, value.values, scope)
            values = [each if is_safe else self.loaded(each) for each in value.values]
        else:
            names = [ast.Name(self.names.new("value")) for _ in targets]
            self.emit(ast.Assign([ast.Tuple([*names])], self.code(value), lineno=0))
            values = [Code(name) for name in names]
        for target, each in zip(targets, values, strict=True):
            self._assign(target, each, scope)

    def _can_go_in_turn(self, targets: Sequence[ast.expr], values: Sequence[Value], scope: Scope) -> bool:
        """Whether the targets are variables that no later value reads."""
        written: set[str] = set()
        for target, value in zip(targets, values, strict=True):
            if not isinstance(target, ast.Name) or not isinstance(value, (Code, Static, View)):
                return False
            read = (
                {node.id for node in ast.walk(value.node) if isinstance(node, ast.Name)}
                if isinstance(value, Code)
                else set()
            )
            binding = scope.bindings.get(target.id)
            if not isinstance(binding, Local | None) or read & written:
                return False
            written |= {binding.name} if binding else set()
        return True

    def _annotated(self, target: ast.expr, annotation: ast.expr, value: Value, scope: Scope) -> None:
        if not (isinstance(target, ast.Name) and "constexpr" in ast.unparse(annotation)):
            return self._assign(target, value, scope)
        is_first = target.id not in scope.bindings and (*scope.path, target.id) not in self.variables
        local = self._local(target.id, scope)
        if is_first and (isinstance(value, Static) or is_settled(value)):
            local.known = value
        else:
            constexpr = ast.Attribute(ast.Name("tl"), "constexpr")
            self.emit(ast.AnnAssign(ast.Name(local.name), constexpr, self.code(value), 1))

    def _update(self, target: ast.expr, op: ast.operator, node: ast.expr, scope: Scope) -> None:
        destination, owner = self._destination(target, scope)
        place = self._place(destination, owner)
        if place is not None:
            self.body.places.append(("load", place))
            self.use(place.parameter, "load")
            (old,), change = self.after([Code(Load(place))], node, scope)
            return self._store(place, self.binary(old, op, change))
        assert isinstance(destination, ast.Name)
        current, name = self.value(destination, owner), self._local(destination.id, owner).name
        (old,), change = self.after([current], node, scope)
        if old is current:
            return self.emit(ast.AugAssign(ast.Name(name), op, self.code(change)))
        self.emit(assignment(name, self.code(self.binary(old, op, change))))


def _aliased(value: Value, key: Key) -> Value:
    if isinstance(value, Items):
        return Items(tuple(_aliased(each, key) for each in value.values))
    if isinstance(value, View) and value.alias is None and tiles.is_one_block(value):
        return value._replace(alias=key)
    return value


def _repeats(binding: Local | Thunk | Value | None, value: Value) -> bool:
    """Whether a variable that stands for a size is assigned that size again."""
    if not isinstance(binding, Local) or binding.known is None or not is_settled(value):
        return False
    return expr_of(value) is not None and expr_of(value) == expr_of(binding.known)
