"""Which work-item holds which elements of a tile."""

from __future__ import annotations

from typing import NamedTuple

from anygpu.ir.kernel.index import Index, unflatten

# So many neighbouring work-items, each with 128 bits, cover the banks of local memory once.
_LANES_ALONG_A_ROW = 8


class Axis(NamedTuple):
    """One side of a tile, from the coarsest cut to the finest. A work-item has `turns` runs of neighbours."""

    subgroups: int
    turns: int
    lanes: int
    run: int

    @property
    def held(self) -> int:
        return self.turns * self.run

    def start(self, owner: tuple[Index, Index], turn: Index | int) -> Index:
        subgroup, lane = owner
        return ((subgroup * self.turns + turn) * self.lanes + lane) * self.run


class Layout(NamedTuple):
    rows: Axis
    columns: Axis

    @staticmethod
    def compact(items: tuple[int, int], held: tuple[int, int], run: int, subgroup_size: int) -> Layout:
        """Each subgroup gets a patch of its own, so that its work-items share what they load."""
        across = min(items[1], max(_LANES_ALONG_A_ROW, subgroup_size // items[0]))
        lanes = min(items[0], max(subgroup_size // across, 1)), across
        runs = min(run, held[0]), min(run, held[1])
        rows, columns = (Axis(items[i] // lanes[i], held[i] // runs[i], lanes[i], runs[i]) for i in range(2))
        return Layout(rows, columns)

    def owner(self, item: Index) -> tuple[tuple[Index, Index], tuple[Index, Index]]:
        """A work-item's subgroup and lane, among the rows and among the columns."""
        rows, columns = self
        down, across, row, column = unflatten(item, (rows.subgroups, columns.subgroups, rows.lanes, columns.lanes))
        return (down, row), (across, column)
