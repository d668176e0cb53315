"""This module checks that a Kernel is well formed and fits its target. A failure is a fault in the compiler."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from typing import Any, ClassVar

from anygpu.ir.dtypes import DType
from anygpu.ir.functions import Fn, is_defined_on, result_dtype
from anygpu.ir.kernel import nodes as kn
from anygpu.ir.kernel.fragments import role_like_accumulator
from anygpu.ir.kernel.nodes import Buffer, Kernel, Linear, Literal, Operand, Space, Var
from anygpu.ir.kernel.rewriter import Uses
from anygpu.ir.target import Target

_INDEX_TYPES = (DType.I32, DType.I64)
_INDEX_FUNCTIONS = (Fn.DIV, Fn.REM, Fn.MIN, Fn.MAX, Fn.LT, Fn.LE, Fn.EQ)
_WORD_COUNTS = (1, 2, 4)


class InvalidKernelError(Exception):
    pass


def verify_kernel(kernel: Kernel, target: Target, *, is_legal: bool = False) -> None:
    """Check a kernel. One that `is_legal` must also have nothing that legalisation removes."""
    try:
        _check_limits(kernel, target)
        names: list[Var | Buffer] = [*kernel.buffers, *kernel.scalars, *kernel.local_arrays, kernel.group, kernel.item]
        _Types(target, names, frozenset(kernel.buffers) - kernel.written).block(kernel.body)
        if is_legal:
            _check_legal(kernel.body, target)
        if any(map(_needs_all_items, kn.walk(kernel.body))):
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


def _needs_all_items(statement: kn.Statement) -> bool:
    is_exchange = isinstance(statement, kn.Let) and isinstance(statement.value, kn.SubgroupExchange)
    return is_exchange or isinstance(statement, kn.Barrier | kn.MatrixMultiplyAdd | kn.MatrixOfElements)


def _check_legal(block: kn.Block, target: Target) -> None:
    for statement in kn.walk(block):
        _require(not isinstance(statement, kn.Bind), "a buffer has two names")
        uses = Uses(statement)
        _require(not any(x.dtype.is_narrow for x in uses.buffers), "a buffer has a narrow type")
        has_doubles = DType.F64 in {x.dtype for x in uses.buffers} | {x.dtype for x in uses.variables}
        _require(target.has_f64 or not has_doubles, "f64 is used on a target that lacks it")
        for function in uses.functions:
            _check_legal(function.body, target)
        if not isinstance(statement, kn.Let):
            continue
        var, value = statement.var, statement.value
        _require(not var.dtype.is_narrow, "a value has a narrow type")
        _require(var.lanes <= target.vector_lanes or isinstance(value, kn.LoadWords), "a vector is too wide")
        if isinstance(value, kn.Apply):
            is_undefined = value.fn in (Fn.MAX, Fn.MIN) if var.dtype.is_float else value.fn is Fn.ABS
            _require(not is_undefined, f"the hardware's {value.fn} of {var.dtype} is used")
        if isinstance(value, kn.SubgroupExchange):
            _require(var.dtype is DType.U32 and value.mask < target.exchange_width, "the target lacks an exchange")


class _Types:
    """This checks scopes, element types and lanes."""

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
        _require(isinstance(name, Buffer) or name.lanes.bit_count() == 1, "the lanes are not a power of two")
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
        regroups = fn is Fn.BITCAST and source.bits != result.dtype.bits
        for position, x in enumerate(apply.operands):
            self._use(x, DType.BOOL if fn is Fn.SELECT and not position else source, None if regroups else result.lanes)
        if fn is Fn.BITCAST:
            fits = not regroups or source.bits * apply.operands[0].lanes == result.dtype.bits * result.lanes
            _require(fits and result.dtype is not DType.BOOL, "widths differ")
        elif fn is not Fn.CONVERT:
            _require(result.dtype is result_dtype(fn, source), "types differ")
        _require(is_defined_on(fn, source), f"{fn} is not a function of {source}")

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
        _require(exchange.mask > 0, "a work-item exchanges with itself")

    def _vector(self, vector: kn.Vector, result: Var) -> None:
        _require(len(vector.elements) == result.lanes, "lanes differ")
        for x in vector.elements:
            self._use(x, result.dtype, 1)

    def _words(self, buffer: Buffer, offset: Linear, count: int) -> None:
        self._access(buffer, offset, buffer.dtype, 1)
        _require(
            count in _WORD_COUNTS and offset.is_multiple_of(4 * count // buffer.dtype.nbytes), "words are not aligned"
        )

    def _load_words(self, load: kn.LoadWords, result: Var) -> None:
        _require(result.dtype is DType.U32, "types differ")
        self._words(load.buffer, load.offset, result.lanes)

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
        kn.LoadWords: _load_words,
        kn.Vector: _vector,
        kn.MatrixElement: lambda self, x, result: _require(result.dtype is x.matrix.dtype, "types differ"),
        kn.HiddenZero: lambda self, x, result: _require(result.dtype is DType.U64, "types differ"),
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
        self._write(store.buffer)

    def _store_words(self, store: kn.StoreWords) -> None:
        for word in store.words:
            self._use(word, DType.U32, 1)
        self._words(store.buffer, store.offset, len(store.words))
        self._write(store.buffer)

    def _atomic(self, atomic: kn.Atomic) -> None:
        self._use(atomic.value, lanes=1)
        self._access(atomic.buffer, atomic.offset, atomic.value.dtype, 1)
        _require(atomic.buffer.dtype in (DType.I32, DType.U32), "only 32-bit integers are atomic")
        if atomic.earlier:
            self._assign(kn.Assign(atomic.earlier, atomic.value))
        self._write(atomic.buffer)

    def _write(self, buffer: Buffer) -> None:
        _require(self._visible[buffer] not in self._read_only, "a buffer is written that is declared not to be")

    def _declare(self, declare: kn.Declare) -> None:
        _require(declare.buffer.space is Space.PRIVATE and declare.buffer.size, "a private array is not one")
        self._define(declare.buffer)

    def _bind(self, bind: kn.Bind) -> None:
        self._use(bind.base, bind.buffer.dtype)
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
        for block in branch.blocks:
            with self._scope():
                self.block(block)

    def _matrix_access(self, access: kn.MatrixAccess) -> None:
        self._matrix(access)
        self._access(access.buffer, access.offset, DType.U32, 1)
        _require(
            (access.matrix.role is kn.Role.ACCUMULATOR) != isinstance(access, kn.MatrixLoad),
            "a matrix has another role",
        )

    def _matrix(self, statement: kn.MatrixZero | kn.MatrixAccess | kn.MatrixOfElements | kn.MatrixOfWords) -> None:
        _require(statement.matrix.unit in self._target.matrix_units, "the target lacks a kind of matrix")

    def _matrix_of_elements(self, made: kn.MatrixOfElements) -> None:
        self._matrix(made)
        unit, role = made.matrix.unit, made.matrix.role
        _require(not unit.is_opaque and role_like_accumulator(unit) is role, "a fragment does not lie as sums do")
        for element in made.elements:
            self._use(element, DType.F32, 1)

    def _matrix_product(self, step: kn.MatrixMultiplyAdd) -> None:
        matrices = step.left, step.right, step.total
        _require([(x.unit, x.role) for x in matrices] == [(step.total.unit, x) for x in kn.Role], "matrices do not fit")

    _STATEMENTS: ClassVar[dict[type, Callable[[_Types, Any], None]]] = {
        kn.Let: _let,
        kn.Assign: _assign,
        kn.Store: _store,
        kn.StoreWords: _store_words,
        kn.Atomic: _atomic,
        kn.Fence: lambda self, statement: None,
        kn.Prefetch: lambda self, x: self._access(x.buffer, x.offset, x.buffer.dtype, 1),
        kn.Pause: lambda self, statement: None,
        kn.Declare: _declare,
        kn.Bind: _bind,
        kn.For: _loop,
        kn.Loop: _loop,
        kn.If: _if,
        kn.MatrixZero: _matrix,
        kn.MatrixOfElements: _matrix_of_elements,
        kn.MatrixOfWords: _matrix,
        kn.MatrixLoad: _matrix_access,
        kn.MatrixStore: _matrix_access,
        kn.MatrixScale: _matrix_access,
        kn.MatrixMultiplyElements: _matrix,
        kn.MatrixMultiplyAdd: _matrix_product,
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
            uses = Uses(statement)
            varies = not self._varying.isdisjoint([*uses.variables, *uses.buffers])
            _require(not (diverged and _needs_all_items(statement)), "only some work-items reach a barrier")
            if isinstance(statement, kn.If):
                self._block(statement.body + statement.otherwise, diverged or varies, loop)
            elif isinstance(statement, kn.For | kn.Loop):
                self._varying.update([statement.var] if varies and isinstance(statement, kn.For) else ())
                self._block(statement.body, diverged or varies or id(statement) in self._varying, id(statement))
            elif isinstance(statement, kn.Atomic) and statement.earlier:
                self._varying.add(statement.earlier)
            elif diverged or varies:
                self._varying.update([loop] if isinstance(statement, kn.Break) else _changes(statement))


def _changes(statement: kn.Statement) -> list[Var | Buffer]:
    """Return what a statement changes for one work-item alone.

    Memory that the group shares looks the same to all of it.
    """
    if isinstance(statement, kn.Let | kn.Assign):
        return [statement.var]
    if isinstance(statement, kn.Bind) or (isinstance(statement, kn.Store) and statement.buffer.space is Space.PRIVATE):
        return [statement.buffer]
    return []
