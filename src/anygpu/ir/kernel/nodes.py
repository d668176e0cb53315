"""A Kernel has loops, index arithmetic, vectors, local memory and barriers, free of any language's syntax.

Groups and the work-items in them are numbered along one axis each. Variables and buffers are compared
by identity, so one kernel's body can be placed inside another.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from enum import Enum
from typing import Any, Protocol

from anygpu.ir.dtypes import DType
from anygpu.ir.functions import Fn
from anygpu.ir.target import MatrixUnit


class Mapper(Protocol):
    """A Mapper says what each part of a statement becomes. The node's own `mapped` knows where its parts are."""

    def operand(self, x: Operand) -> Operand: ...
    def defined(self, var: Var) -> Var: ...
    def index(self, linear: Linear) -> Linear: ...
    def place(self, buffer: Buffer, offset: Linear) -> tuple[Buffer, Linear]: ...
    def array(self, buffer: Buffer) -> Buffer: ...
    def callee(self, function: Function) -> Function: ...
    def body(self, block: Block) -> Block: ...


class Expression:
    __slots__ = ()

    def mapped(self, m: Mapper) -> Expression:
        return self


class Statement:
    __slots__ = ()

    def mapped(self, m: Mapper) -> Statement:
        return self

    @property
    def blocks(self) -> tuple[Block, ...]:
        return ()

    def with_blocks(self, *blocks: Block) -> Statement:
        return self


Block = tuple[Statement, ...]


@dataclass(frozen=True, slots=True, eq=False)
class Var(Expression):
    dtype: DType
    lanes: int = 1
    mutable: bool = False

    def mapped(self, m: Mapper) -> Expression:
        return m.operand(self)


@dataclass(frozen=True, slots=True)
class Literal(Expression):
    """A Literal is a scalar, held as its bytes so that -0.0 and each NaN stay themselves."""

    dtype: DType
    data: bytes
    lanes: int = 1
    mutable: bool = False

    @property
    def value(self) -> Any:
        return self.dtype.decode(self.data)

    def mapped(self, m: Mapper) -> Expression:
        return m.operand(self)


# A scalar operand of a vector expression stands for every lane.
Operand = Var | Literal


class Space(Enum):
    GLOBAL = "global"
    LOCAL = "local"  # shared within a work-group
    PRIVATE = "private"


@dataclass(frozen=True, slots=True, eq=False)
class Buffer:
    """A Buffer starts at a multiple of 16 bytes. Only in global memory are 4-bit and 2-bit elements packed."""

    dtype: DType
    size: int
    space: Space = Space.GLOBAL

    @property
    def nbytes(self) -> int:
        return self.dtype.array_bytes(self.size) if self.space is Space.GLOBAL else self.size * self.dtype.nbytes


class Role(Enum):
    LEFT = "left"
    RIGHT = "right"
    ACCUMULATOR = "accumulator"


@dataclass(frozen=True, slots=True, eq=False)
class Fragment:
    """A Fragment is a matrix that a subgroup holds. All its work-items run a statement on it, with equal offsets."""

    unit: MatrixUnit
    role: Role

    @property
    def dtype(self) -> DType:
        return self.unit.accumulator if self.role is Role.ACCUMULATOR else self.unit.operands

    @property
    def shape(self) -> tuple[int, int]:
        _, _, _, m, n, k = self.unit
        return {Role.LEFT: (m, k), Role.RIGHT: (k, n), Role.ACCUMULATOR: (m, n)}[self.role]


class Arrangement(Enum):
    """This says how a product's operand lies in words, as lines a pitch apart. Its side is its rows or its columns."""

    ALONG_K = "along k"  # a line for each place on its side
    ACROSS_K = "across k"  # a line for each k
    INTERLEAVED = "interleaved"  # a line for each word's worth of k, with a word for each place on its side


# Expressions


@dataclass(frozen=True, slots=True)
class Linear(Expression):
    """A Linear is `constant + sum(factor * variable)`, which never overflows `dtype`."""

    terms: tuple[tuple[Var, int], ...] = ()
    constant: int = 0
    dtype: DType = DType.I32

    @property
    def lanes(self) -> int:
        return max((var.lanes for var, _ in self.terms), default=1)

    def is_multiple_of(self, unit: int) -> bool:
        return not self.constant % unit and not any(factor % unit for _, factor in self.terms)

    def shifted(self, amount: int) -> Linear:
        return Linear(self.terms, self.constant + amount, self.dtype)

    def divided(self, unit: int) -> Linear:
        """Return this divided by `unit`, of which it must be a multiple."""
        return Linear(tuple((var, factor // unit) for var, factor in self.terms), self.constant // unit, self.dtype)

    def mapped(self, m: Mapper) -> Expression:
        return m.index(self)


@dataclass(frozen=True, slots=True)
class IndexOp(Expression):
    """This is `DIV` or `REM` of what is not negative by a constant, or `MIN`, `MAX`, `LT`, `LE` or `EQ` with one."""

    fn: Fn
    operand: Linear
    constant: int

    def mapped(self, m: Mapper) -> Expression:
        return IndexOp(self.fn, m.index(self.operand), self.constant)


@dataclass(frozen=True, slots=True)
class Apply(Expression):
    """This applies a function with the meaning that `functions.py` gives it.

    Vectors may be bitcast to other numbers of lanes.

    After legalisation it never meets what hardware leaves undefined: division by zero, `INT_MIN / -1`, shifts by
    the width or more, floats that the integer type cannot hold, `MAX` and `MIN` of floats, and `ABS` of integers.
    """

    fn: Fn
    operands: tuple[Operand, ...]

    def mapped(self, m: Mapper) -> Expression:
        return Apply(self.fn, tuple(map(m.operand, self.operands)))


@dataclass(frozen=True, slots=True)
class Call(Expression):
    function: Function
    operands: tuple[Operand, ...]

    def mapped(self, m: Mapper) -> Expression:
        return Call(m.callee(self.function), tuple(map(m.operand, self.operands)))


@dataclass(frozen=True, slots=True)
class Load(Expression):
    """A Load's vector comes from consecutive elements if the offset is a scalar, and else from each lane's offset."""

    buffer: Buffer
    offset: Linear

    def mapped(self, m: Mapper) -> Expression:
        return Load(*m.place(self.buffer, self.offset))


@dataclass(frozen=True, slots=True)
class LoadWords(Expression):
    """This is the bits of consecutive elements, as 1, 2 or 4 lanes of u32.

    The first is aligned to the size of them all.
    """

    buffer: Buffer
    offset: Linear

    def mapped(self, m: Mapper) -> Expression:
        return LoadWords(*m.place(self.buffer, self.offset))


@dataclass(frozen=True, slots=True)
class Shuffle(Expression):
    """A Shuffle picks lanes from the concatenation of its operands."""

    operands: tuple[Var, ...]
    picks: tuple[int, ...]

    def mapped(self, m: Mapper) -> Expression:
        return Shuffle(tuple(_variable(m, x) for x in self.operands), self.picks)


@dataclass(frozen=True, slots=True)
class Vector(Expression):
    """A Vector is made of these scalars."""

    elements: tuple[Operand, ...]

    def mapped(self, m: Mapper) -> Expression:
        return Vector(tuple(map(m.operand, self.elements)))


@dataclass(frozen=True, slots=True)
class SubgroupExchange(Expression):
    """This is the value in the work-item whose number is this one's xor `mask`. The whole work-group takes part."""

    value: Operand
    mask: int

    def mapped(self, m: Mapper) -> Expression:
        return SubgroupExchange(m.operand(self.value), self.mask)


@dataclass(frozen=True, slots=True)
class MatrixElement(Expression):
    """This is one of the sums that a work-item holds, by its register's number in the fragment's Layout."""

    matrix: Fragment
    number: int


@dataclass(frozen=True, slots=True)
class HiddenZero(Expression):
    """This is a u64 that the driver's compiler cannot know to be zero, nor perhaps to be equal in all work-items."""

    seems_to_vary: bool = False


# Statements


@dataclass(frozen=True, slots=True)
class Let(Statement):
    var: Var
    value: Expression

    def mapped(self, m: Mapper) -> Statement:
        value = self.value.mapped(m)
        return Let(m.defined(self.var), value)


@dataclass(frozen=True, slots=True)
class Assign(Statement):
    var: Var
    value: Operand

    def mapped(self, m: Mapper) -> Statement:
        return Assign(_variable(m, self.var), m.operand(self.value))


@dataclass(frozen=True, slots=True)
class Store(Statement):
    buffer: Buffer
    offset: Linear
    value: Operand
    lanes: int

    def mapped(self, m: Mapper) -> Statement:
        return Store(*m.place(self.buffer, self.offset), m.operand(self.value), self.lanes)


@dataclass(frozen=True, slots=True)
class StoreWords(Statement):
    """This is the reverse of LoadWords."""

    buffer: Buffer
    offset: Linear
    words: tuple[Operand, ...]

    def mapped(self, m: Mapper) -> Statement:
        return StoreWords(*m.place(self.buffer, self.offset), tuple(map(m.operand, self.words)))


@dataclass(frozen=True, slots=True)
class Atomic(Statement):
    """A 32-bit integer in memory becomes `fn(itself, value)`, for `ADD`, `AND`, `OR`, `XOR`, `MIN` or `MAX`."""

    fn: Fn
    buffer: Buffer
    offset: Linear
    value: Operand
    earlier: Var | None = None  # a variable that is assigned what the integer was

    def mapped(self, m: Mapper) -> Statement:
        earlier = self.earlier and _variable(m, self.earlier)
        return Atomic(self.fn, *m.place(self.buffer, self.offset), m.operand(self.value), earlier)


@dataclass(frozen=True, slots=True)
class Declare(Statement):
    """This declares a private array, alive to the end of the block."""

    buffer: Buffer

    def mapped(self, m: Mapper) -> Statement:
        return Declare(m.array(self.buffer))


@dataclass(frozen=True, slots=True)
class Bind(Statement):
    """To the end of the block, `buffer` is another name for `base` from element `offset` on. They have one type."""

    buffer: Buffer
    base: Buffer
    offset: Linear = Linear()

    def mapped(self, m: Mapper) -> Statement:
        return Bind(self.buffer, *m.place(self.base, self.offset))


@dataclass(frozen=True, slots=True)
class For(Statement):
    var: Var
    start: Linear
    stop: Linear
    step: int
    body: Block
    unroll: int = 0  # how many steps to lay out in a row: 0 leaves it to the driver
    most_steps: int = 1  # for the cost model, where the bounds are not known

    def mapped(self, m: Mapper) -> Statement:
        bounds = m.index(self.start), m.index(self.stop)
        return For(m.defined(self.var), *bounds, self.step, m.body(self.body), self.unroll, self.most_steps)

    @property
    def steps(self) -> int | None:
        """This is the number of steps, or None unless that is known."""
        is_known = self.start.terms == self.stop.terms
        return -((self.start.constant - self.stop.constant) // self.step) if is_known else None

    @property
    def blocks(self) -> tuple[Block, ...]:
        return (self.body,)

    def with_blocks(self, *blocks: Block) -> Statement:
        return For(self.var, self.start, self.stop, self.step, blocks[0], self.unroll, self.most_steps)


@dataclass(frozen=True, slots=True)
class Loop(Statement):
    """A Loop repeats until a Break."""

    body: Block
    unroll: int = 0

    def mapped(self, m: Mapper) -> Statement:
        return Loop(m.body(self.body), self.unroll)

    @property
    def blocks(self) -> tuple[Block, ...]:
        return (self.body,)

    def with_blocks(self, *blocks: Block) -> Statement:
        return Loop(blocks[0], self.unroll)


@dataclass(frozen=True, slots=True)
class Break(Statement):
    pass


@dataclass(frozen=True, slots=True)
class If(Statement):
    condition: Operand
    body: Block
    otherwise: Block = ()

    def mapped(self, m: Mapper) -> Statement:
        return If(m.operand(self.condition), m.body(self.body), m.body(self.otherwise))

    @property
    def blocks(self) -> tuple[Block, ...]:
        return self.body, self.otherwise

    def with_blocks(self, *blocks: Block) -> Statement:
        return If(self.condition, *blocks)


@dataclass(frozen=True, slots=True)
class Barrier(Statement):
    """The group's work-items meet, and see one another's writes to local memory, or to all memory."""

    orders_global_memory: bool = False


@dataclass(frozen=True, slots=True)
class Fence(Statement):
    """The driver's compiler moves no access to memory across this."""

    orders_global_memory: bool = False


@dataclass(frozen=True, slots=True)
class Prefetch(Statement):
    """A Prefetch asks a CPU to bring an element's line into its second-level cache, and does not wait for that."""

    buffer: Buffer
    offset: Linear

    def mapped(self, m: Mapper) -> Statement:
        return Prefetch(*m.place(self.buffer, self.offset))


@dataclass(frozen=True, slots=True)
class Pause(Statement):
    """A Pause asks the driver's compiler to move no instruction across it, as it might until registers run out."""


@dataclass(frozen=True, slots=True)
class MatrixZero(Statement):
    """This declares a fragment of zeros."""

    matrix: Fragment


@dataclass(frozen=True, slots=True)
class MatrixLoad(Statement):
    """This declares an operand, from a local array of u32. The offset and the pitch count words."""

    matrix: Fragment
    buffer: Buffer
    offset: Linear
    pitch: int
    arrangement: Arrangement

    def mapped(self, m: Mapper) -> Statement:
        return MatrixLoad(self.matrix, *m.place(self.buffer, self.offset), self.pitch, self.arrangement)

    @property
    def is_column_major(self) -> bool:
        return (self.arrangement is Arrangement.ALONG_K) == (self.matrix.role is Role.RIGHT)


@dataclass(frozen=True, slots=True)
class MatrixOfElements(Statement):
    """This declares an operand of 16 bits from floats that lie as sums do, in one matrix after another along k."""

    matrix: Fragment
    elements: tuple[Operand, ...]

    def mapped(self, m: Mapper) -> Statement:
        return MatrixOfElements(self.matrix, tuple(map(m.operand, self.elements)))


@dataclass(frozen=True, slots=True)
class MatrixOfWords(Statement):
    """This declares an operand, from each work-item's part of it. Only legalisation makes this."""

    matrix: Fragment
    words: tuple[Operand, ...]

    def mapped(self, m: Mapper) -> Statement:
        return MatrixOfWords(self.matrix, tuple(map(m.operand, self.words)))


@dataclass(frozen=True, slots=True)
class MatrixMultiplyAdd(Statement):
    total: Fragment
    left: Fragment
    right: Fragment


@dataclass(frozen=True, slots=True)
class MatrixStore(Statement):
    """The bits of sums go to a local array of u32, in rows that are `pitch` apart."""

    matrix: Fragment
    buffer: Buffer
    offset: Linear
    pitch: int

    def mapped(self, m: Mapper) -> Statement:
        return MatrixStore(self.matrix, *m.place(self.buffer, self.offset), self.pitch)


@dataclass(frozen=True, slots=True)
class MatrixScale(Statement):
    """This multiplies each row of sums by a float, whose bits start a row as MatrixStore has them.

    For an opaque unit, they fill that row.
    """

    matrix: Fragment
    buffer: Buffer
    offset: Linear
    pitch: int

    def mapped(self, m: Mapper) -> Statement:
        return MatrixScale(self.matrix, *m.place(self.buffer, self.offset), self.pitch)


@dataclass(frozen=True, slots=True)
class MatrixMultiplyElements(Statement):
    """This multiplies each of the sums that this work-item holds."""

    matrix: Fragment
    factors: tuple[Operand, ...]

    def mapped(self, m: Mapper) -> Statement:
        return MatrixMultiplyElements(self.matrix, tuple(map(m.operand, self.factors)))


MatrixAccess = MatrixLoad | MatrixStore | MatrixScale


@dataclass(frozen=True, slots=True, weakref_slot=True, eq=False)
class Function:
    name: str
    parameters: tuple[Var, ...]
    body: Block
    result: Operand


@dataclass(frozen=True, slots=True, weakref_slot=True, eq=False)
class Kernel:
    name: str
    buffers: tuple[Buffer, ...]
    written: frozenset[Buffer]
    scalars: tuple[Var, ...]
    local_arrays: tuple[Buffer, ...]
    group: Var  # below `groups`
    item: Var  # below `group_size`
    groups: int
    group_size: int
    body: Block
    # Whether the driver's compiler may make vectors of work-items, or of a loop's steps.
    may_be_vectorised: bool = True

    def with_body(self, body: Block) -> Kernel:
        return replace(self, body=body)

    @property
    def computes_in_f64(self) -> bool:
        """This says whether it does more with an f64 than move it or choose it."""
        values = (each.value for each in walk(self.body) if isinstance(each, Let))
        arithmetic = (
            x for x in values if isinstance(x, Call) or (isinstance(x, Apply) and x.fn not in (Fn.SELECT, Fn.BITCAST))
        )
        return any(operand.dtype is DType.F64 for x in arithmetic for operand in x.operands)

    @property
    def uses_subgroups(self) -> bool:
        values = (each.value if isinstance(each, Let) else each for each in walk(self.body))
        return any(isinstance(each, SubgroupExchange | MatrixZero) for each in values)


def _variable(m: Mapper, var: Var) -> Var:
    mapped = m.operand(var)
    assert isinstance(mapped, Var)
    return mapped


def walk(block: Sequence[Statement]) -> Iterator[Statement]:
    for statement in block:
        yield statement
        for inner in statement.blocks:
            yield from walk(inner)
