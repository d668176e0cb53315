"""This module writes Fourier transforms of any length in O(n log n): one Fft or two if their lines fit, else a few
small products.

Each stage of Stockham's algorithm multiplies by twiddle factors and applies one small DFT matrix,
and leaves its result in order. Lengths with a large prime factor become a convolution (Bluestein).
"""

from __future__ import annotations

import math
from typing import Any

import numpy as np
from numpy.typing import NDArray

from anygpu.compiler.cost.library import (
    LARGEST_PRIME,
    LARGEST_RADIX,
    LARGEST_SINGLE_STAGE,
    LARGEST_TWIDDLE_TABLE,
    is_worth_folding,
)
from anygpu.compiler.cost.model import CostModel
from anygpu.compiler.integers import prime_factors
from anygpu.compiler.library.maths import Complex, Expr, Number, from_parts
from anygpu.ir.dtypes import DType
from anygpu.ir.graph import ops
from anygpu.ir.graph.builder import GraphBuilder, with_item
from anygpu.ir.graph.nodes import Value

# A butterfly of more points would not stay in registers.
_LARGEST_BUTTERFLY = 13


def half_spectrum(x: Expr, costs: CostModel) -> Number:
    """Return the spectrum of real signals along the last axis. Samples pair up, for a transform of half the length."""
    g, (*lines, length), bins = x.g, x.shape, x.shape[-1] // 2 + 1
    if length % 2 or not _suits_butterflies(math.prod(lines), length // 2, x.dtype, costs):
        return transform(x, len(lines), costs).map(lambda part: g.slice_axis(part, len(lines), 0, bins))
    pairs = g.reshape(x.value, (math.prod(lines), length // 2, 1, 2))
    return _reshaped(_by_butterflies(g, pairs, ops.Fft(is_inverse=False, is_real=True, scale=1.0)), *lines, bins)


def _suits_butterflies(lines: int, length: int, dtype: DType, costs: CostModel) -> bool:
    return length > 1 and max(prime_factors(length)) <= _LARGEST_BUTTERFLY and costs.fft_lines(lines, length, dtype) > 0


def _by_butterflies(g: GraphBuilder, pairs: Value, op: ops.Fft) -> Number:
    order, count = op.lengths(pairs.shape[1])
    roots = _roots(np.arange(order), order, 1 if op.is_inverse else -1)
    table = g.constant(np.stack([roots.real, roots.imag], 1), pairs.dtype)
    shape = with_item(pairs.shape, 1, count)
    bins = g.value(op, [pairs, table], pairs.dtype, shape)
    return from_parts(g, [g.reshape(g.slice_axis(bins, 3, part, 1), shape[:3]) for part in range(2)])


def transform(x: Number, axis: int, costs: CostModel, *, inverse: bool = False, real_result: bool = False) -> Number:
    """Return the transform along an axis.

    The inverse is divided by the length. `real_result` asks for the real part only.
    """
    shape, length = x.shape, x.shape[axis]
    lines = _reshaped(x, math.prod(shape[:axis]), length, math.prod(shape[axis + 1 :]))
    sign, scale = (1, 1 / length) if inverse else (-1, 1.0)
    lines = _transformed(lines, sign, scale, costs, real_result)
    return _reshaped(lines.re if real_result else lines, *shape)


def _transformed(x: Number, sign: int, scale: float, costs: CostModel, real_result: bool = False) -> Number:
    """Return the transform along the middle axis of three, which is where each of the methods below has it."""
    size, length = math.prod(x.shape), x.shape[1]
    if _suits_butterflies(size // length, length, x.dtype, costs):
        return _one_pass(x, sign, scale)
    if first := _first_of_two_passes(size, length, x.dtype, costs):
        return _two_passes(x, first, sign, scale)
    if max(prime_factors(length), default=1) > LARGEST_PRIME:
        folds = length % 2 and is_worth_folding(length, size // length, costs.target)
        return _folded(x, sign, scale) if folds else _bluestein(x, sign, scale, costs)
    return _stockham(x, sign, scale, real_result)


def _one_pass(x: Number, sign: int, scale: float) -> Number:
    parts = [*x.parts, x.g.full(x.shape, 0, x.dtype)][:2]
    pairs = x.g.concatenate([x.g.reshape(part, (*x.shape, 1)) for part in parts], 3)
    return _by_butterflies(x.g, pairs, ops.Fft(sign > 0, False, scale))


def _first_of_two_passes(size: int, length: int, dtype: DType, costs: CostModel) -> int:
    """Return the factor nearest the root, or 0 if the lines of either pass would not fit."""
    first = next(n for n in range(math.isqrt(length), 0, -1) if length % n == 0)
    return first if all(_suits_butterflies(size // n, n, dtype, costs) for n in (first, length // first)) else 0


def _two_passes(x: Number, first: int, sign: int, scale: float) -> Number:
    """Transform by two of Stockham's stages, whose radices are so large that each is a transform of its own."""
    outer, length, inner = x.shape
    second = length // first
    x = _one_pass(_reshaped(x, outer, first, second * inner), sign, 1.0)
    x = _twiddled(_reshaped(x, outer, first, second, inner), sign)
    x = x.map(lambda part: x.g.transpose(part, [0, 2, 1, 3]))
    return _reshaped(_one_pass(_reshaped(x, outer, second, first * inner), sign, scale), outer, length, inner)


def whole_spectrum(half: Number, length: int) -> Number:
    """Extend the last axis of a real signal's spectrum by its mirror image."""
    g, axis, kept = half.g, len(half.shape) - 1, length // 2 + 1
    mirror = half.conj().map(lambda part: g.slice_axis(part, axis, length - kept, length - kept, -1))
    return from_parts(g, [g.concatenate(pair, axis) for pair in zip(half.parts, mirror.parts, strict=True)])


def _reshaped(x: Number, *shape: int) -> Number:
    return x.map(lambda part: x.g.reshape(part, shape))


def _radices(length: int) -> list[int]:
    """Return as few as possible, and nearly equal. The largest comes last, where it is the contiguous axis."""
    if length <= LARGEST_SINGLE_STAGE:
        return [length] if length > 1 else []
    primes = prime_factors(length)
    for count in range(1, len(primes)):
        radices = [1] * count
        for prime in reversed(primes):
            radices[radices.index(min(radices))] *= prime
        if all(radix <= LARGEST_RADIX or radix in primes for radix in radices):
            return sorted(radices)
    return primes


def _roots(exponents: NDArray[Any], order: int, sign: int) -> NDArray[Any]:
    """Return powers of a root of unity. Angles are reduced in integers, so 1, i, -1 and -i come out exact."""
    quarters, rest = np.divmod(4 * (exponents % order), order)
    roots: NDArray[Any] = np.array([1, 1j, -1, -1j])[quarters] * np.exp(0.5j * np.pi * rest / order)
    return roots if sign > 0 else roots.conj()


def _constant(like: Number, array: NDArray[Any], *shape: int) -> Complex:
    re, im = (Expr(like.g, like.g.constant(part.reshape(shape), like.dtype)) for part in (array.real, array.imag))
    return Complex(re, im)


def _twiddled(x: Number, sign: int) -> Number:
    """Multiply `x[:, k, p, :]` by the root of order `done * radix` to the power `k * p`."""
    outer, done, radix, rest = x.shape
    fine = done
    if done * radix > LARGEST_TWIDDLE_TABLE:
        fine = next(n for n in range(math.isqrt(done), done + 1) if done % n == 0)

    def table(ks: NDArray[Any], *shape: int) -> Complex:
        return _constant(x, _roots(np.outer(ks, np.arange(radix)), done * radix, sign), *shape, radix, 1)

    x = _reshaped(x, outer, done // fine, fine, radix, rest) * table(np.arange(fine), 1, fine)
    if fine < done:
        x *= table(np.arange(0, done, fine), done // fine, 1)
    return _reshaped(x, outer, done, radix, rest)


def _stockham(x: Number, sign: int, scale: float, real_result: bool) -> Number:
    """Transform by Stockham's stages, as products.

    Before a stage, `x[:, k, m]` is bin `k` of the `m`th interleaved subsequence.
    """
    g, shape = x.g, x.shape
    outer, length, inner = shape
    done = 1
    for radix in _radices(length):
        is_last = done * radix == length
        x = _reshaped(x, outer, done, radix, length // (done * radix) * inner)
        if done > 1:
            x = _twiddled(x, sign)
        dft = _roots(np.outer(np.arange(radix), np.arange(radix)), radix, sign) * (scale if is_last else 1)
        # A complex product as a real one: [result's part, its bin, operand's part, its sample].
        matrix = np.array([[dft.real, -dft.imag], [dft.imag, dft.real]]).transpose(0, 2, 1, 3)
        matrix = matrix[: 1 if is_last and real_result else 2, :, : len(x.parts)]
        parts = g.concatenate([g.reshape(part, (1, *part.shape)) for part in x.parts], 0)
        to_part, to_bin, part, sample, line, k, m = range(7)
        labels = [to_part, to_bin, part, sample], [part, line, k, sample, m], [to_part, line, to_bin, k, m]
        both = g.dot(g.constant(matrix, x.dtype), parts, *labels)
        x = from_parts(g, [g.reshape(g.slice_axis(both, 0, i, 1), shape) for i in range(len(matrix))])
        done *= radix
    return x


def _folded(x: Number, sign: int, scale: float) -> Number:
    """Transform an odd length by two real products of half the order.

    Samples `j` and `-j` have equal cosines and opposite sines, and so have bins `k` and `-k`.
    """
    g, length, half = x.g, x.shape[1], x.shape[1] // 2
    x = from_parts(g, [g.store(part) for part in (*x.parts, g.full(x.shape, 0, x.dtype))[:2]])
    roots = _roots(np.outer(np.arange(half + 1), np.arange(half + 1)), length, sign) * scale

    def run(x: Number, first: int, step: int, count: int = half) -> Number:
        return x.map(lambda part: g.slice_axis(part, 1, first, count, step))

    def times(matrix: NDArray[Any], x: Number) -> Number:
        # Where bins are neighbours in the result, a product is spared a transposition if they are in the matrix too.
        matrix, labels = (matrix.T, (1, 0)) if x.shape[2] == 1 else (matrix, (0, 1))
        weights = g.constant(matrix, x.dtype)
        return x.map(lambda part: g.dot(weights, part, labels, (2, 1, 3), (2, 0, 3)))

    forward, backward = run(x, 1, 1), run(x, length - 1, -1)
    even, odd = times(roots.real[:, 1:], forward + backward), times(roots.imag[:, 1:], forward - backward)
    assert isinstance(odd, Complex)
    even, turned = even + run(x, 0, 1, 1) * scale, Complex(-odd.im, odd.re)
    halves = zip((even + turned).parts, run(even - turned, half, -1).parts, strict=True)
    return from_parts(g, [g.concatenate(pair, 1) for pair in halves])


def _smooth_length(least: int) -> int:
    odd_parts = (1, 3, 5, 9, 15, 45)
    return min(odd << (-(-least // odd) - 1).bit_length() for odd in odd_parts)


def _bluestein(x: Number, sign: int, scale: float, costs: CostModel) -> Number:
    """Transform by Bluestein's method.

    As `jk = (j² + k² - (k - j)²) / 2`, the transform is a convolution between two multiplications by a chirp.
    """
    g, length = x.g, x.shape[1]
    padded = _smooth_length(2 * length - 1)
    chirp = _roots(np.arange(length, dtype=np.int64) ** 2, 2 * length, sign)
    response = np.concatenate([chirp, np.zeros(padded - 2 * length + 1), chirp[:0:-1]]).conj()
    weights = _constant(x, chirp, length, 1)
    extended = (x * weights).map(lambda part: g.pad(part, 0, (0, 0, 0), with_item((0, 0, 0), 1, padded - length)))
    spectrum = _transformed(extended, -1, 1.0, costs) * _constant(x, np.fft.fft(response), padded, 1)
    convolved = _transformed(spectrum, 1, scale / padded, costs)
    return convolved.map(lambda part: g.slice_axis(part, 1, 0, length)) * weights
