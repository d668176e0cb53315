"""Kernel: loops, index arithmetic, vectors, local memory and barriers, free of any language's syntax.

Groups and the work-items in them are numbered along one axis each. Variables and buffers are compared
by identity, so one kernel's body can be placed inside another.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from enum import Enum
from typing import Any

from anygpu.ir.dtypes import DType
from anygpu.ir.functions import Fn


@dataclass(frozen=True, slots=True, eq=False)
class Var:
    dtype: DType
    lanes: int = 1
    mutable: bool = False


@dataclass(frozen=True, slots=True)
class Literal:
    """A scalar, by its bytes, so that -0.0 and each NaN stay themselves."""

    dtype: DType
    data: bytes
    lanes: int = 1
    mutable: bool = False

    @property
    def value(self) -> Any:
        return self.dtype.decode(self.data)


# A scalar operand of a vector expression stands for every lane.
Operand = Var | Literal


class Space(Enum):
    GLOBAL = "global"
    LOCAL = "local"  # shared within a work-group
    PRIVATE = "private"


@dataclass(frozen=True, slots=True, eq=False)
class Buffer:
    dtype: DType
    size: int
    space: Space = Space.GLOBAL

    @property
    def nbytes(self) -> int:
        return self.size * self.dtype.nbytes


MATRIX_ORDER = 8


@dataclass(frozen=True, slots=True, eq=False)
class Matrix:
    """A square of f32 that a subgroup holds together. All its work-items run a statement on it, with equal offsets."""


# Expressions


@dataclass(frozen=True, slots=True)
class Linear:
    """`constant + sum(factor * variable)`, which never overflows `dtype`."""

    terms: tuple[tuple[Var, int], ...] = ()
    constant: int = 0
    dtype: DType = DType.I32

    @property
    def lanes(self) -> int:
        return max((var.lanes for var, _ in self.terms), default=1)


@dataclass(frozen=True, slots=True)
class IndexOp:
    """`DIV` or `REM` of what is not negative by a constant, or `MIN`, `MAX`, `LT`, `LE` or `EQ` with one."""

    fn: Fn
    operand: Linear
    constant: int


@dataclass(frozen=True, slots=True)
class Apply:
    """A function as the hardware has it. Integers wrap, but these are for the builder to rule out or expand:

    division by zero, `INT_MIN / -1`, shifts by the width or more, floats that the integer type cannot
    hold, `MAX` and `MIN` of floats, and `ABS` of integers.
    """

    fn: Fn
    operands: tuple[Operand, ...]


@dataclass(frozen=True, slots=True)
class Call:
    function: Function
    operands: tuple[Operand, ...]


@dataclass(frozen=True, slots=True)
class Load:
    """A vector comes from consecutive elements if the offset is a scalar, else from each lane's own offset."""

    buffer: Buffer
    offset: Linear


@dataclass(frozen=True, slots=True)
class Shuffle:
    """Picks lanes of the operands laid end to end."""

    operands: tuple[Var, ...]
    picks: tuple[int, ...]


@dataclass(frozen=True, slots=True)
class LaneNumbers:
    """The vector 0, 1, 2, ..."""


@dataclass(frozen=True, slots=True)
class SubgroupExchange:
    """The value in the work-item whose number is this one's xor `mask`. The whole subgroup takes part."""

    value: Operand
    mask: int


Expression = Operand | Linear | IndexOp | Apply | Call | Load | Shuffle | LaneNumbers | SubgroupExchange


# Statements


@dataclass(frozen=True, slots=True)
class Let:
    var: Var
    value: Expression


@dataclass(frozen=True, slots=True)
class Assign:
    var: Var
    value: Operand


@dataclass(frozen=True, slots=True)
class Store:
    buffer: Buffer
    offset: Linear
    value: Operand
    lanes: int


@dataclass(frozen=True, slots=True)
class Declare:
    """A private array, alive to the end of the block."""

    buffer: Buffer


@dataclass(frozen=True, slots=True)
class Bind:
    """To the end of the block, `buffer` is `base` from element `offset` on, in the base's address space."""

    buffer: Buffer
    base: Buffer
    offset: Linear = Linear()


@dataclass(frozen=True, slots=True)
class For:
    var: Var
    start: Linear
    stop: Linear
    step: int
    body: Block
    unroll: int = 0  # how many steps to lay out in a row: 0 leaves it to the driver


@dataclass(frozen=True, slots=True)
class Loop:
    """Repeats until a Break."""

    body: Block


@dataclass(frozen=True, slots=True)
class Break:
    pass


@dataclass(frozen=True, slots=True)
class If:
    condition: Operand
    body: Block
    otherwise: Block = ()


@dataclass(frozen=True, slots=True)
class Barrier:
    """The group's work-items meet, and see one another's writes to local memory, or to all memory."""

    orders_global_memory: bool = False


@dataclass(frozen=True, slots=True)
class MatrixZero:
    """Declares the matrix."""

    matrix: Matrix


@dataclass(frozen=True, slots=True)
class MatrixLoad:
    """Declares the matrix, with rows that start `pitch` elements apart in local memory."""

    matrix: Matrix
    buffer: Buffer
    offset: Linear
    pitch: int


@dataclass(frozen=True, slots=True)
class MatrixMultiplyAdd:
    total: Matrix
    left: Matrix
    right: Matrix


@dataclass(frozen=True, slots=True)
class MatrixStore:
    matrix: Matrix
    buffer: Buffer
    offset: Linear
    pitch: int


MatrixStatement = MatrixZero | MatrixLoad | MatrixMultiplyAdd | MatrixStore
Statement = Let | Assign | Store | Declare | Bind | For | Loop | Break | If | Barrier | MatrixStatement
Block = tuple[Statement, ...]


@dataclass(frozen=True, slots=True, eq=False)
class Function:
    name: str
    parameters: tuple[Var, ...]
    body: Block
    result: Operand


@dataclass(frozen=True, slots=True, eq=False)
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


def blocks(statement: Statement) -> tuple[Block, ...]:
    if isinstance(statement, If):
        return statement.body, statement.otherwise
    return (statement.body,) if isinstance(statement, For | Loop) else ()


def walk(block: Sequence[Statement]) -> Iterator[Statement]:
    for statement in block:
        yield statement
        for inner in blocks(statement):
            yield from walk(inner)
