"""The tiles that flash attention may have, and where each thing lies in local memory."""

from __future__ import annotations

import itertools
from collections.abc import Iterator
from typing import NamedTuple

from anygpu.compiler.choices import Choices, FlashShape, ceil_div, power_of_two_above
from anygpu.compiler.schedules.gpu.tiles.multipliers import Matrices, Multiplier, Tile, multiplier_for
from anygpu.compiler.schedules.gpu.tiles.sizes import block_cost, busy_items, most_sums
from anygpu.compiler.schedules.gpu.tiles.staging import WORDS_AT_ONCE, Staging
from anygpu.ir.dtypes import DType

_MOST_LOCAL_BYTES = 47 << 10
# What one work-item holds beside its sums: scores, and words of an operand on their way.
_MOST_SCORES, _MOST_FETCHED = 32, 32
# In the time of one multiply-add: a score's way through local memory and its exponential.
_SCORE = 30
_LAYOUTS = list(itertools.product((True, False), repeat=2))


class Product(NamedTuple):
    multiplier: Multiplier
    tile: Tile

    def stagings(self, *run_along_k: bool) -> tuple[Staging, Staging]:
        return self.multiplier.stagings(self.tile, run_along_k)

    def words(self, side: int) -> int:
        """Of one operand, however it lies."""
        return max(self.stagings(*layout)[side].words for layout in _LAYOUTS)

    @property
    def sums(self) -> int:
        """Of each work-item."""
        height, width = self.multiplier.extent(self.tile)
        return height * width // self.multiplier.group_size(self.tile)


class Rooms(NamedTuple):
    """Where each starts, in words."""

    lefts: list[int]  # for the whole kernel
    right: int  # each right operand in turn
    tiles: list[int]  # scores, and then weights
    peaks: int
    factors: int
    vote: int
    end: int


class FlashTiling(NamedTuple):
    rows: int
    columns: int
    items: int
    scoring: tuple[Product, ...]
    mixing: tuple[Product, ...]

    @property
    def score_pitch(self) -> int:
        return self.columns + WORDS_AT_ONCE

    @property
    def factor_pitch(self) -> int:
        return max((each.multiplier.words_of_a_factor for each in self.mixing), default=1)

    @property
    def rooms(self) -> Rooms:
        tile = max([self.rows * self.score_pitch, *(each.words(0) for each in self.mixing)])
        sizes = [each.words(0) for each in self.scoring]
        sizes += [max(each.words(1) for each in (*self.scoring, *self.mixing))]
        sizes += [tile] * max(len(self.scoring), len(self.mixing)) + [self.items, self.rows * self.factor_pitch, 1]
        # Matrices start at multiples of 32 bytes.
        *starts, peaks, factors, vote, end = itertools.accumulate((ceil_div(n, 8) * 8 for n in sizes), initial=0)
        end = max([end, *(each.multiplier.words_to_leave(each.tile) for each in self.mixing)])
        count = len(self.scoring)
        return Rooms(starts[:count], starts[count], starts[count + 1 :], peaks, factors, vote, end)


def flash_tilings(shape: FlashShape, choices: Choices) -> list[FlashTiling]:
    """The best first."""
    for may_use_units in (True, False) if shape.dtype is DType.F32 else ():
        if fitting := [each for each in _all_tilings(shape, choices, may_use_units) if _fits(each, choices)]:
            return sorted(fitting, key=lambda each: (_is_crowded(each, choices), _cost(each, shape, choices)))
    return []


def _all_tilings(shape: FlashShape, choices: Choices, may_use_units: bool) -> Iterator[FlashTiling]:
    def multiplier(dtype: DType) -> Multiplier:
        return multiplier_for(dtype, shape.dtype, choices.target, may_use_units=may_use_units)

    sizes = dict.fromkeys(min(size, choices.group_size) for size in (128, 256, 64, 32))
    for rows, columns, items in itertools.product((64, 32, 16, 8, 4), (64, 32, 16, 8), sizes):
        if rows > max(power_of_two_above(shape.rows), 16) or not rows <= items <= rows * columns // 2:
            continue
        scoring = [_product(multiplier(dtype), (rows, columns, depth), items) for dtype, depth in shape.products]
        mixing = [_product(multiplier(dtype), (rows, width, columns), items) for dtype, width in shape.values]
        if not all((*scoring, *mixing)):
            continue
        tiling = FlashTiling(rows, columns, items, tuple(filter(None, scoring)), tuple(filter(None, mixing)))
        is_exact = all(each.multiplier.extent(each.tile)[1] == columns for each in tiling.scoring)
        if is_exact and all(each.tile.depth == columns for each in tiling.mixing):
            yield tiling


def _product(multiplier: Multiplier, shape: tuple[int, int, int], items: int) -> Product | None:
    """The cheapest way to share exactly these rows, and at least these columns and terms."""
    (height, width, depth), (m, n, k), workers = shape, multiplier.cell, items // multiplier.worker_size
    tiles, k = [], max(k, WORDS_AT_ONCE)
    for down in (1 << power for power in range(workers.bit_length())):
        across = workers // down
        columns = ceil_div(max(width, WORDS_AT_ONCE), across * n)
        if columns > 2 and not isinstance(multiplier, Matrices):
            columns = ceil_div(columns, WORDS_AT_ONCE) * WORDS_AT_ONCE
        if height % (down * m) == 0:
            tiles.append(Tile(down, across, height // (down * m), columns, ceil_div(depth, k) * k))
    best = min(tiles, key=lambda tile: block_cost(tile, multiplier, multiplier.extent(tile)[1]), default=None)
    return best and Product(multiplier, best)


def _fits(tiling: FlashTiling, choices: Choices, spare: int = 0) -> bool:
    products = (*tiling.scoring, *tiling.mixing)
    scores, fetched = sum(each.sums for each in tiling.scoring), max(each.words(1) for each in products) // tiling.items
    most = min(most_sums(each.multiplier, choices) for each in products)
    return (
        4 * tiling.rooms.end <= min(choices.local_bytes, _MOST_LOCAL_BYTES)
        and scores <= _MOST_SCORES
        and fetched <= _MOST_FETCHED
        and sum(each.sums for each in tiling.mixing) + scores + fetched <= max(most, 64) - spare
    )


def _is_crowded(tiling: FlashTiling, choices: Choices) -> bool:
    """A second product of scores is apt to spill where each work-item loads whole rows of its operands."""
    loads_rows = any(isinstance(x.multiplier, Matrices) and x.multiplier.turns_operands for x in tiling.scoring[1:])
    return loads_rows and not _fits(tiling, choices, spare=_MOST_FETCHED)


def _cost(tiling: FlashTiling, shape: FlashShape, choices: Choices) -> float:
    products = (*tiling.scoring, *tiling.mixing)
    per_tile = sum(block_cost(tile, multiplier, multiplier.extent(tile)[1]) for multiplier, tile in products)
    per_tile += _SCORE * (tiling.rows * tiling.columns / tiling.items + 2) + 2 * tiling.items / tiling.rows
    items = shape.batch * ceil_div(shape.rows, tiling.rows) * tiling.items
    # With few rows, it is the columns that are shared out.
    return max(items, busy_items(choices) if shape.rows > tiling.rows else 0) * per_tile / tiling.columns
