"""The tiled matmul, which also serves convolutions: tiles in local memory, sums in registers."""

import math

from anygpu.compiler.choices import Choices, ceil_div
from anygpu.compiler.groups import Group, Task
from anygpu.compiler.schedules.common.contraction import Contraction, contraction_of
from anygpu.compiler.schedules.common.emitter import Emitter
from anygpu.compiler.schedules.gpu.choices import GpuTile, gpu_tiles
from anygpu.compiler.schedules.gpu.matmul_units import UnitTile, unit_matmul, unit_tiles
from anygpu.compiler.schedules.gpu.staging import stage
from anygpu.ir.kernel.builder import literal
from anygpu.ir.kernel.index import unflatten


def schedule_matmul(group: Group, choices: Choices) -> list[Task]:
    product = contraction_of(group, choices)
    if tiles := unit_tiles(product.shape, choices):
        e = unit_matmul(product, UnitTile(*choices.pick(f"gpu {product.key} units", tiles)), choices)
    else:
        e = tiled_matmul(
            product, GpuTile(*choices.pick(f"gpu {product.key}", gpu_tiles(product.shape, choices))), choices
        )
    return [product.task(e)]


def tiled_matmul(product: Contraction, tile: GpuTile, choices: Choices) -> Emitter:
    shape = product.shape
    height, width = tile.items_m * tile.rows, tile.items_n * tile.columns
    grid = (shape.batch, ceil_div(shape.m, height), ceil_div(shape.n, width))
    e = Emitter(product.group, choices, math.prod(grid))
    batch, tile_row, tile_column = unflatten(e.group, grid)
    top, side = tile_row * height, tile_column * width
    # A work-item's rows and columns are interleaved with its neighbours', so that stores coalesce.
    y, x = unflatten(e.item, (tile.items_m, tile.items_n))
    # Both tiles are k-major; an odd pitch keeps transposing stores off a single memory bank.
    left_tile, right_tile = (e.local_array(shape.dtype, tile.depth * (n + 1)) for n in (height, width))
    sums = e.private_array(shape.dtype, tile.rows * tile.columns)
    with e.loop(sums.size, unroll=True) as cell:
        e.store(sums, cell, literal(0, shape.dtype))
    with e.loop(ceil_div(shape.k, tile.depth)) as block:
        first = block * tile.depth
        stage(e, product.left, left_tile, (batch, top, first), (height, tile.depth), (1, height + 1))
        stage(e, product.right, right_tile, (batch, first, side), (tile.depth, width), (width + 1, 1))
        e.barrier()
        with e.loop(tile.depth, unroll=2) as k:
            columns = [e.load(right_tile, k * (width + 1) + j * tile.items_n + x) for j in range(tile.columns)]
            with e.loop(tile.rows, unroll=True) as i:
                a = e.load(left_tile, k * (height + 1) + i * tile.items_m + y)
                for number, b in enumerate(columns):
                    cell = i * tile.columns + number
                    e.store(sums, cell, product.multiply_add(e, a, b, e.load(sums, cell)))
        e.barrier()
    with e.loop(tile.rows, unroll=True) as i, e.loop(tile.columns, unroll=True) as j:
        row, column = top + i * tile.items_m + y, side + j * tile.items_n + x
        with e.when(e.all(e.less(row, shape.m), e.less(column, shape.n))):
            product.store(e, batch, row, column, e.load(sums, i * tile.columns + j))
    return e
