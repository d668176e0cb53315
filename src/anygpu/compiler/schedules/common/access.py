"""A dry run finds how a group's operations walk memory, and which vectors fit that walk."""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

from anygpu.compiler.cost.model import CostModel
from anygpu.compiler.groups import Group
from anygpu.compiler.schedules.common.emitter import Emitter
from anygpu.ir.dtypes import DType
from anygpu.ir.functions import Fn
from anygpu.ir.graph.nodes import Value
from anygpu.ir.kernel import index as ix
from anygpu.ir.kernel.builder import Offset
from anygpu.ir.kernel.index import Index, Position
from anygpu.ir.kernel.nodes import Apply, Call, Let, Linear, Load, Statement, Var, walk


class Probe(Emitter):
    """A Probe visits one symbolic position of `shape`, and notes every index that is computed on the way."""

    def __init__(self, fused: Group, costs: CostModel, shape: Sequence[int]) -> None:
        super().__init__(fused, costs)
        self.shape = tuple(shape)
        self.position = tuple(self.symbol(Var(DType.I32), 0, length - 1) for length in shape)
        self._indices: set[Index] = set()

    def linear(self, offset: Offset) -> Linear:
        self._indices.add(ix.of(offset))
        return super().linear(offset)

    def step(self, index: Index, axis: int) -> int:
        """Return how far an index moves from one position to the next along an axis."""
        key = self.position[axis].terms[0][0].key
        return next((factor for atom, factor in index.terms if atom.key == key), 0)

    @property
    def is_plain_load(self) -> bool:
        """This says whether the visit was one load and nothing else."""
        return len(self._block) == 1

    @property
    def ends_in_a_load(self) -> bool:
        """This says whether the visit did nothing with what it loaded last, whatever its address took."""
        return any(isinstance(each, Let) and isinstance(each.value, Load) for each in self._block[-1:])

    @property
    def operations(self) -> int:
        """This is the arithmetic in one visit, not counting that of indices. A multiply-add is two."""
        return _operations(self._block)

    def instructions(self) -> tuple[float, float]:
        """Return the instructions of the visit so far: those of addresses and loads, and those of arithmetic."""
        is_arithmetic = [isinstance(each, Let) and isinstance(each.value, Apply | Call) for each in self._block]
        arithmetic = tuple(itertools.compress(self._block, is_arithmetic))
        whole, part = (self.costs.work_of(self.kernel("").with_body(x), 0) for x in (tuple(self._block), arithmetic))
        return whole.instructions - part.instructions, part.instructions

    def overwrites(self, outputs: Sequence[Value]) -> list[tuple[Value, Value]]:
        """Return each output with every input of its type that is read only where the output is written."""
        here, size = {ix.flatten(self.position, self.shape)}, math.prod(self.shape)
        aligned = [x for x, offsets in self.offsets.items() if offsets == here and x.size == size]
        return [(output, x) for output in outputs for x in aligned if x.dtype is output.dtype]

    def moves_along(self, axis: int) -> bool:
        """Return whether what is read depends on the position along an axis."""
        offsets = (offset for each in self.offsets.values() for offset in each)
        return any(atom.key in offset.key for offset in offsets for atom, _ in self.position[axis].terms)

    @property
    def least_step(self) -> int:
        """The nearest elements that are read of the largest input are so far apart."""
        largest = max(self.offsets, key=lambda x: x.size, default=None)
        axes = [axis for axis, length in enumerate(self.shape) if length > 1]
        steps = (abs(self.step(offset, axis)) for offset in self.offsets[largest] for axis in axes) if largest else ()
        return min(filter(None, steps), default=1)

    def contiguous_axis(self) -> int | None:
        """Return the axis along which the most bytes are read one after another; the later one in a tie."""
        votes = {axis: self.elements_along(axis) for axis, length in enumerate(self.shape) if length > 1}
        return max(filter(votes.get, votes), key=lambda axis: (votes[axis], axis), default=None)

    def elements_along(self, axis: int) -> int:
        """Return how many of the inputs' elements are read one after another along an axis."""
        return sum(
            min(value.size, math.prod(self.shape))
            for value, offsets in self.offsets.items()
            if any(abs(self.step(self._seen(offset), axis)) == 1 for offset in offsets)
        )

    def _seen(self, offset: Index) -> Index:
        """Return an offset as neighbours see it. Work-items are neighbours between its clamps, where no vector fits."""
        return offset.unclamped() if self.costs.target.vector_lanes == 1 else offset

    def run(self, axes: Sequence[int]) -> int:
        """Return how many positions at the end of `axes` every index treats as one axis."""
        length, inner = 1, None
        for axis in reversed([axis for axis in axes if self.shape[axis] > 1]):
            if inner is not None and any(self.step(i, axis) != self.step(i, inner) * length for i in self._indices):
                break
            length, inner = length * self.shape[axis], axis if inner is None else inner
        return length


def probe(fused: Group, costs: CostModel, shape: Sequence[int], visit: Callable[[Emitter, Position], object]) -> Probe:
    dry = Probe(fused, costs, shape)
    visit(dry, dry.position)
    return dry


@dataclass(frozen=True, slots=True)
class Strips:
    """Strips are `size` positions, as rows of `run`, covered by vectors that never cross from one row to the next.

    Where `lanes` does not divide `run`, a row's last vector overlaps the one before, so no mask is needed.
    """

    size: int
    run: int
    lanes: int

    @staticmethod
    def covering(size: int, run: int, most_lanes: int) -> Strips:
        return Strips(size, run, min(most_lanes, 1 << (run.bit_length() - 1)))

    @property
    def per_row(self) -> int:
        return -(-self.run // self.lanes)

    @property
    def count(self) -> int:
        return self.size // self.run * self.per_row

    @property
    def overlaps(self) -> bool:
        return self.run % self.lanes != 0

    @property
    def lane(self) -> Index:
        return ix.lane_numbers(self.lanes)

    def column(self, number: Index) -> Index:
        """Return where a row's vector starts within the row."""
        return (number * self.lanes).at_most(self.run - self.lanes) if self.overlaps else number * self.lanes

    def start(self, number: Index) -> Index:
        """Return where a vector starts. One beyond the last stands for the last."""
        if not self.overlaps:
            return number.at_most(self.count - 1) * self.lanes
        row, within = ix.unflatten(number.at_most(self.count - 1), (self.size // self.run, self.per_row))
        return row * self.run + self.column(within)

    def walk(self, e: Emitter, first: Index, end: Index, *, unroll: bool = False) -> Iterator[Index]:
        """Yield the starts of vectors `first` to `end`, row by row, so that what belongs to a row is computed once."""
        if self.size == self.run or self.per_row == 1:
            with e.loop(end, first) as number:
                yield self.start(number)
            return
        with e.loop((end + (self.per_row - 1)) // self.per_row, first // self.per_row, unroll=unroll) as row:
            before = row * self.per_row
            with e.loop((end - before).at_most(self.per_row), (first - before).at_least(0), unroll=unroll) as number:
                yield row * self.run + self.column(number)

    def covered(self, count: Index) -> Index:
        """Return how many positions the first `count` vectors cover."""
        if not self.overlaps:
            return count * self.lanes
        return count // self.per_row * self.run + count % self.per_row * self.lanes


def _operations(block: Sequence[Statement]) -> int:
    values = [statement.value for statement in walk(block) if isinstance(statement, Let)]
    own = sum(2 if value.fn in (Fn.FMA, Fn.MULTIPLY_ADD) else 1 for value in values if isinstance(value, Apply))
    return own + sum(_operations(value.function.body) for value in values if isinstance(value, Call))
