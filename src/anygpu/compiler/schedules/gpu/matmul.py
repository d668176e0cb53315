"""The matmul on register tiles, which also serves convolutions and their gradients."""

import math

from anygpu.compiler.choices import Choices, ceil_div
from anygpu.compiler.groups import Group, Task
from anygpu.compiler.schedules.common.contraction import Contraction, contraction_of
from anygpu.compiler.schedules.common.emitter import Emitter
from anygpu.compiler.schedules.gpu.choices import ACCESS_BITS
from anygpu.compiler.schedules.gpu.operands import lanes_of, source_of
from anygpu.compiler.schedules.gpu.tiles.multipliers import Matrices, Multiplier, Tile, multiplier_for
from anygpu.compiler.schedules.gpu.tiles.sizes import best_first, possible_tiles, rooms_for
from anygpu.compiler.schedules.gpu.tiles.staging import Block, Feed
from anygpu.ir.kernel import Operand
from anygpu.ir.kernel import index as ix
from anygpu.ir.kernel.index import Index, unflatten

_OFFERED_TILES = 16
# Work-groups go down so many rows of tiles before they go across, so those that run together share operands.
_ROWS_TOGETHER = 8
# With fewer rows, columns or terms, a matrix unit would multiply mostly padding.
_SHORTEST_FOR_UNITS = 4


def schedule_matmul(group: Group, choices: Choices) -> list[Task]:
    product = contraction_of(group, choices)
    shape, run_along_k = product.shape, product.run_along_k
    left, right = product.left.value.dtype, product.right.value.dtype
    for may_use_units in (min(shape.m, shape.n, shape.k) >= _SHORTEST_FOR_UNITS, False):
        multiplier = multiplier_for(
            left if left is right else shape.dtype, shape.dtype, choices.target, may_use_units=may_use_units
        )
        if tiles := possible_tiles(multiplier, run_along_k, choices):
            break
    kind = ("" if multiplier.operands is shape.dtype else f" of {multiplier.operands}") + " units" * isinstance(
        multiplier, Matrices
    )
    lanes = lanes_of(product.left, multiplier.operands), lanes_of(product.right, multiplier.operands)
    offered = best_first(tiles, multiplier, shape, lanes, choices)[:_OFFERED_TILES]
    key = f"gpu {product.key}{kind}"
    tile = Tile(*choices.pick(key, offered, tiles))
    rooms = rooms_for(tile, multiplier, run_along_k, shape, choices)
    (count,) = choices.pick(f"{key} rooms", [(each,) for each in rooms]) if len(rooms) > 1 else rooms
    return [product.task(_tiled(product, multiplier, tile, count, lanes, choices))]


def _tiled(
    product: Contraction,
    multiplier: Multiplier,
    tile: Tile,
    rooms: int,
    lanes: tuple[int, int],
    choices: Choices,
) -> Emitter:
    shape, (height, width) = product.shape, multiplier.extent(tile)
    down, across = ceil_div(shape.m, height), ceil_div(shape.n, width)
    e = Emitter(product.group, choices, shape.batch * down * across, multiplier.group_size(tile))
    together = next(rows for rows in range(_ROWS_TOGETHER, 0, -1) if down % rows == 0)
    batch, band, tile_column, tile_row = unflatten(e.group, (shape.batch, down // together, across, together))
    top, side = (band * together + tile_row) * height, tile_column * width

    stagings = multiplier.stagings(tile, product.run_along_k)
    sources = (
        source_of(product.left, batch, lanes[0], k_is_row=False),
        source_of(product.right, batch, lanes[1], k_is_row=True),
    )
    feeds = [Feed(e, *each) for each in zip(sources, stagings, (top, side), strict=True)]
    blocks, words, word_type = (
        ceil_div(shape.k, tile.depth),
        sum(each.words for each in stagings),
        stagings[0].word_type,
    )
    memory = e.local_array(word_type, max(rooms * words, multiplier.words_to_leave(tile)))

    def blocks_of(step: Index) -> list[Block]:
        return [
            Block(each, memory, step % rooms * words + start)
            for each, start in zip(stagings, (0, stagings[0].words), strict=True)
        ]

    def fetch(block: Index) -> None:
        for feed in feeds:
            feed.fetch(block * tile.depth)

    def stage(step: Index) -> None:
        for feed, block in zip(feeds, blocks_of(step), strict=True):
            feed.stage(block)
        e.barrier()

    # A last block that is not whole goes first, so that the loop checks no bounds.
    is_ragged = shape.k % tile.depth != 0
    sums = multiplier.zeros(e, tile)
    fetch(ix.of(blocks - 1 if is_ragged else 0))
    stage(ix.ZERO)
    with e.loop(blocks, unroll=1) as step:
        if blocks > 1:  # the last step fetches a block again, which costs less than a branch
            fetch(step.at_most(blocks - 2) + (0 if is_ragged else 1))
        sums.multiply_add(*blocks_of(step))
        if rooms == 1:
            e.barrier()
        if blocks > 1:
            stage(step + 1)

    def write(row: Index, column: Index, total: Operand) -> None:
        with e.when(e.all(e.less(top + row, shape.m), e.less(side + column, shape.n))):
            product.store(e, batch, top + row, side + column, e.convert(total, shape.dtype))

    narrowest = min(x.dtype.bits for x in product.group.outputs)
    sums.store(write, math.gcd(min(ACCESS_BITS // narrowest, 8), product.result.column_run), memory)
    return e
