"""This module decides where one way to write an operation in terms of others gives way to the next."""

from typing import NamedTuple

from anygpu.compiler.integers import ceil_div
from anygpu.ir.target import Target

# A stage of an FFT by products does arithmetic that grows with its radix, while every stage costs a pass over memory.
LARGEST_RADIX = 32
# Up to these lengths, one dense matrix is cheaper than two stages, and than Bluestein's convolution.
LARGEST_SINGLE_STAGE, LARGEST_PRIME = 64, 128
# A larger table of twiddle factors is held as the product of two small ones, which stay in cache.
LARGEST_TWIDDLE_TABLE = 4096
# From these orders on, one right side is solved by columns, which waits for no sum; and in two halves, to skip zeros.
SHORTEST_BY_COLUMNS, SHORTEST_IN_HALVES = 16, 96
# A narrower panel would spend its time on the launches between panels.
NARROWEST_PANEL = 8
# A window, or a fold that must stay in order, is written out element by element up to this size, and builds quickly.
MOST_UNROLLED_TAPS = 16
# An unrolled sum has so many terms in each chain, since every addition waits for the one before it.
TERMS_PER_CHAIN = 9
# So many arrays, of so many bytes for each element, go through every pass of a sort. Others are fetched afterwards.
CARRIED_ARRAYS, CARRIED_BYTES = 4, 16
# For the k largest, one pass over a row for each beats a sort while k is this small and the row this much longer.
MOST_TOP_K_PASSES, ELEMENTS_PER_TOP_K_PASS = 8, 64
# Otherwise only the chunks with the largest maxima are sorted, and shorter chunks than this would save nothing.
SHORTEST_TOP_K_CHUNK = 4
# Each phase of a transposed convolution is a kernel. So many are cheap to build, and so many still beat the zeros.
FEW_PHASES, MOST_PHASES = 4, 256
# A product with no longer side has too few tiles to skip any.
_LONGEST_UNSKIPPED = 256


class Factorisation(NamedTuple):
    """These are the sizes in which a family factors matrices."""

    block: int  # the most columns that are factored with pivots or reflectors, one by one
    complex_block: int  # the same of complex columns, whose steps are four times the work
    triangle: int  # the largest triangle that is factored or solved row by row
    slab: int  # the columns that update the rest of a large matrix at once
    share: int  # the elements that make a good share for a work-group
    largest_share: int


def block_of(order: int, most: int) -> int:
    """Return a block that divides the order if a large one does, and else one of whole vectors that pads it little."""
    even = ceil_div(ceil_div(order, ceil_div(order, most)), 16) * 16
    divisors = (n for n in range(most, most // 2, -1) if order % n == 0 and (n % 16 == 0 or order <= 512))
    return order if order <= most else next(divisors, min(even, most))


def stage_count(order: int, is_complex: bool) -> int:
    """Return how often a factorisation moves on to a smaller matrix. Each saves bytes, and builds new kernels."""
    if is_complex and _LONGEST_UNSKIPPED // 2 < order <= _LONGEST_UNSKIPPED:
        return 2  # each step multiplies the whole matrix, four times over
    return 1 if order <= 2048 else 2 if order <= 3072 else 4


def is_worth_skipping(rows: int, columns: int, terms: int) -> bool:
    """Return whether a product has many tiles or blocks of terms. A smaller one may be part of a loop's one kernel."""
    return (
        min(rows, columns) >= 16
        and max(rows, columns, terms) > _LONGEST_UNSKIPPED
        and rows * columns * terms >= 1 << 21
    )


def is_worth_folding(length: int, lines: int, target: Target) -> bool:
    """Return whether products beat Bluestein's two long transforms, as they can on a core's wide vectors."""
    return length <= 32 * target.vector_lanes and lines >= 2 * target.vector_lanes


def fits_registers(batch: int, order: int, columns: int, parts: int) -> bool:
    """Return whether there are enough tiny matrices to repay building a kernel with every step written out."""
    return batch >= 256 and order <= 6 and parts * order * (order + columns) <= 72


# A complex product with a shorter side is written out as element-wise work, or is a GEMV, in four parts.
SMALLEST_STACKED_SIDE = 8
