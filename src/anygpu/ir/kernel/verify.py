"""Checks that a Kernel keeps the promises of `kernel.py` and fits its target. A failure is a fault in the compiler."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from typing import Any, ClassVar

from anygpu.ir import kernel as kn
from anygpu.ir.dtypes import DType
from anygpu.ir.functions import COMPARISONS, Fn, result_dtype
from anygpu.ir.kernel import Buffer, Kernel, Linear, Literal, Operand, Space, Var
from anygpu.ir.target import Target

_INDEX_TYPES = (DType.I32, DType.I64)
_INDEX_FUNCTIONS = (Fn.DIV, Fn.REM, Fn.MIN, Fn.MAX, Fn.LT, Fn.LE, Fn.EQ)
_LANES = (1, 2, 4, 8, 16)


class InvalidKernelError(Exception):
    pass


def verify_kernel(kernel: Kernel, target: Target) -> None:
    try:
        _check_limits(kernel, target)
        names: list[Var | Buffer] = [*kernel.buffers, *kernel.scalars, *kernel.local_arrays, kernel.group, kernel.item]
        _Types(target, names, frozenset(kernel.buffers) - kernel.written).block(kernel.body)
        if any(isinstance(statement, kn.Barrier) for statement in kn.walk(kernel.body)):
            _Divergence(kernel.item).check(kernel.body)
    except InvalidKernelError as error:
        raise InvalidKernelError(f"In the kernel {kernel.name}, {error}") from None


def _require(condition: object, message: str) -> None:
    if not condition:
        raise InvalidKernelError(message)


def _check_limits(kernel: Kernel, target: Target) -> None:
    _require(kernel.groups > 0 and 0 < kernel.group_size <= target.max_group_size, "the groups do not fit")
    _require(len(kernel.buffers) + len(kernel.scalars) <= target.max_kernel_arguments, "there are too many arguments")
    _require(all(x.space is Space.GLOBAL for x in kernel.buffers), "an argument is not in global memory")
    _require(all(x.space is Space.LOCAL and x.size for x in kernel.local_arrays), "a local array is not one")
    _require(sum(x.nbytes for x in kernel.local_arrays) <= target.local_memory_bytes, "local memory is overdrawn")


class _Types:
    """Scopes, element types and lanes."""

    def __init__(self, target: Target, names: Iterable[Var | Buffer], read_only: frozenset[Buffer]) -> None:
        self._target, self._read_only = target, read_only
        # What each name stands for: a buffer that is bound to another stands for that one.
        self._visible: dict[Var | Buffer, Var | Buffer] = {}
        self._loops: list[type] = []
        self._functions: set[kn.Function] = set()
        for name in names:
            self._define(name)

    def block(self, block: kn.Block) -> None:
        for statement in block:
            self._STATEMENTS[type(statement)](self, statement)

    @contextmanager
    def _scope(self) -> Iterator[None]:
        known = len(self._visible)
        yield
        while len(self._visible) > known:
            self._visible.popitem()

    def _define(self, name: Var | Buffer, meaning: Var | Buffer | None = None) -> None:
        _require(name not in self._visible, "a name is defined twice")
        _require(name.dtype is not DType.F64 or self._target.has_f64, "f64 is used on a target that lacks it")
        if isinstance(name, Var) and name.lanes > 1:
            _require(name.lanes in _LANES and self._target.family == "cpu", "a vector has lanes that the target lacks")
        self._visible[name] = meaning or name

    def _use(self, x: Operand | Buffer, dtype: DType | None = None, lanes: int | None = None) -> None:
        _require(isinstance(x, Literal) or x in self._visible, "a name is used outside its scope")
        _require(dtype is None or x.dtype is dtype, "types differ")
        _require(lanes is None or isinstance(x, Buffer) or x.lanes in (1, lanes), "lanes differ")

    def _index(self, linear: Linear, lanes: int) -> None:
        _require(linear.dtype in _INDEX_TYPES, "an index is not i32 or i64")
        _require(linear.dtype.lowest <= linear.constant <= linear.dtype.highest, "an index overflows")
        for var, _ in linear.terms:
            self._use(var, lanes=lanes)
            _require(var.dtype in _INDEX_TYPES, "an index is not i32 or i64")

    def _access(self, buffer: Buffer, offset: Linear, dtype: DType, lanes: int) -> None:
        self._use(buffer, dtype)
        self._index(offset, lanes)

    # Expressions, each with the variable that it is given to

    def _linear(self, linear: Linear, result: Var) -> None:
        self._index(linear, result.lanes)
        _require(result.dtype in _INDEX_TYPES, "an index is not i32 or i64")

    def _index_op(self, op: kn.IndexOp, result: Var) -> None:
        self._index(op.operand, result.lanes)
        _require(op.fn in _INDEX_FUNCTIONS, f"{op.fn} is not a function of indices")
        _require(op.constant > 0 or op.fn not in (Fn.DIV, Fn.REM), "an index is divided by what is not positive")
        _require(op.operand.dtype.lowest <= op.constant <= op.operand.dtype.highest, "an index overflows")
        _require(result.dtype is result_dtype(op.fn, op.operand.dtype), "types differ")

    def _apply(self, apply: kn.Apply, result: Var) -> None:
        fn, source = apply.fn, apply.operands[-1].dtype
        for position, x in enumerate(apply.operands):
            self._use(x, DType.BOOL if fn is Fn.SELECT and not position else source, result.lanes)
        if fn is Fn.BITCAST:
            _require(source.bits == result.dtype.bits and DType.BOOL not in (source, result.dtype), "widths differ")
        elif fn is not Fn.CONVERT:
            _require(result.dtype is result_dtype(fn, source), "types differ")
        is_undefined = fn in (Fn.MAX, Fn.MIN) if source.is_float else fn is Fn.ABS
        _require(not is_undefined, f"the hardware's {fn} of {source} is used")
        is_logical = fn in COMPARISONS or fn in (Fn.AND, Fn.OR, Fn.XOR, Fn.NOT, Fn.SELECT, Fn.CONVERT)
        _require(source is not DType.BOOL or is_logical, f"{fn} is not a function of booleans")

    def _call(self, call: kn.Call, result: Var) -> None:
        function = call.function
        _require(len(call.operands) == len(function.parameters), "a call has the wrong number of operands")
        for x, parameter in zip(call.operands, function.parameters, strict=True):
            self._use(x, parameter.dtype, parameter.lanes)
        _require((result.dtype, result.lanes) == (function.result.dtype, function.result.lanes), "types differ")
        if function not in self._functions:
            self._functions.add(function)
            inner = _Types(self._target, function.parameters, frozenset())
            inner.block(function.body)
            inner._use(function.result)

    def _shuffle(self, shuffle: kn.Shuffle, result: Var) -> None:
        lanes = shuffle.operands[0].lanes
        for x in shuffle.operands:
            self._use(x, result.dtype)
            _require(x.lanes == lanes, "lanes differ")
        _require(len(shuffle.picks) == result.lanes, "lanes differ")
        _require(all(0 <= pick < lanes * len(shuffle.operands) for pick in shuffle.picks), "a lane does not exist")

    def _exchange(self, exchange: kn.SubgroupExchange, result: Var) -> None:
        self._use(exchange.value, result.dtype, 1)
        _require(0 < exchange.mask < self._target.subgroup_size, "a value comes from outside the subgroup")

    _EXPRESSIONS: ClassVar[dict[type, Callable[[_Types, Any, Var], None]]] = {
        Var: lambda self, x, result: self._use(x, result.dtype, result.lanes),
        Literal: lambda self, x, result: self._use(x, result.dtype),
        Linear: _linear,
        kn.IndexOp: _index_op,
        kn.Apply: _apply,
        kn.Call: _call,
        kn.Load: lambda self, x, result: self._access(x.buffer, x.offset, result.dtype, result.lanes),
        kn.Shuffle: _shuffle,
        kn.SubgroupExchange: _exchange,
        kn.LaneNumbers: lambda self, x, result: _require(result.dtype is DType.I32, "types differ"),
    }

    # Statements

    def _let(self, let: kn.Let) -> None:
        self._EXPRESSIONS[type(let.value)](self, let.value, let.var)
        self._define(let.var)

    def _assign(self, assign: kn.Assign) -> None:
        self._use(assign.var)
        self._use(assign.value, assign.var.dtype, assign.var.lanes)
        _require(assign.var.mutable, "a constant is assigned to")

    def _store(self, store: kn.Store) -> None:
        self._use(store.value, lanes=store.lanes)
        self._access(store.buffer, store.offset, store.value.dtype, store.lanes)
        _require(self._visible[store.buffer] not in self._read_only, "a buffer is written that is declared not to be")

    def _declare(self, declare: kn.Declare) -> None:
        _require(declare.buffer.space is Space.PRIVATE and declare.buffer.size, "a private array is not one")
        self._define(declare.buffer)

    def _bind(self, bind: kn.Bind) -> None:
        self._use(bind.base)
        self._index(bind.offset, 1)
        self._define(bind.buffer, self._visible[bind.base])

    def _loop(self, loop: kn.For | kn.Loop) -> None:
        self._loops.append(type(loop))
        with self._scope():
            if isinstance(loop, kn.For):
                self._linear(loop.start, loop.var)
                self._linear(loop.stop, loop.var)
                _require(loop.step > 0 and loop.var.lanes == 1, "a loop does not count upwards")
                self._define(loop.var)
            self.block(loop.body)
        self._loops.pop()

    def _if(self, branch: kn.If) -> None:
        self._use(branch.condition, DType.BOOL, 1)
        for block in kn.blocks(branch):
            with self._scope():
                self.block(block)

    def _matrix(self, statement: kn.MatrixStatement) -> None:
        _require(self._target.has_matrix_units, "matrices are used on a target that lacks them")
        if isinstance(statement, kn.MatrixLoad | kn.MatrixStore):
            self._access(statement.buffer, statement.offset, DType.F32, 1)
            _require(statement.buffer.space is Space.LOCAL, "a matrix is not in local memory")

    _STATEMENTS: ClassVar[dict[type, Callable[[_Types, Any], None]]] = {
        kn.Let: _let,
        kn.Assign: _assign,
        kn.Store: _store,
        kn.Declare: _declare,
        kn.Bind: _bind,
        kn.For: _loop,
        kn.Loop: _loop,
        kn.If: _if,
        **dict.fromkeys((kn.MatrixZero, kn.MatrixLoad, kn.MatrixMultiplyAdd, kn.MatrixStore), _matrix),
        kn.Break: lambda self, statement: _require(self._loops, "a break is outside any loop"),
        kn.Barrier: lambda self, statement: None,
    }


class _Divergence:
    """All of a group's work-items must reach a barrier, so no condition around it may depend on which one asks."""

    def __init__(self, item: Var) -> None:
        # Variables and private arrays that may differ between work-items, and loops (by id) that they leave apart.
        self._varying: set[Var | Buffer | int] = {item}

    def check(self, body: kn.Block) -> None:
        known = 0
        while known < len(self._varying):
            known = len(self._varying)
            self._block(body, False, 0)

    def _block(self, block: kn.Block, diverged: bool, loop: int) -> None:
        for statement in block:
            varies = not self._varying.isdisjoint(_reads(statement))
            if isinstance(statement, kn.Barrier):
                _require(not diverged, "only some work-items reach a barrier")
            elif isinstance(statement, kn.If):
                self._block(statement.body + statement.otherwise, diverged or varies, loop)
            elif isinstance(statement, kn.For | kn.Loop):
                self._varying.update([statement.var] if varies and isinstance(statement, kn.For) else ())
                self._block(statement.body, diverged or varies or id(statement) in self._varying, id(statement))
            elif diverged or varies:
                self._varying.update([loop] if isinstance(statement, kn.Break) else _changes(statement))


def _reads(thing: object) -> list[Var | Buffer]:
    if isinstance(thing, Var | Buffer):
        return [thing]
    if isinstance(thing, Linear):
        return [var for var, _ in thing.terms]
    names = ("value", "operand", "offset", "buffer", "base", "start", "stop", "condition")
    parts = [*(getattr(thing, name, None) for name in names), *getattr(thing, "operands", ())]
    return [x for part in parts if part and not isinstance(part, Literal) for x in _reads(part)]


def _changes(statement: kn.Statement) -> list[Var | Buffer]:
    """Memory that the group shares looks the same to all of it."""
    if isinstance(statement, kn.Let | kn.Assign):
        return [statement.var]
    if isinstance(statement, kn.Bind) or (isinstance(statement, kn.Store) and statement.buffer.space is Space.PRIVATE):
        return [statement.buffer]
    return []
