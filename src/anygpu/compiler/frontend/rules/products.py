"""These rules are for matrix products and convolutions.

Both become Dots; a convolution's reads a View of sliding windows.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from typing import NamedTuple, cast

from jaxlib.mlir.dialects import stablehlo

from anygpu.compiler.cost.library import FEW_PHASES, MOST_PHASES, SMALLEST_STACKED_SIDE
from anygpu.compiler.frontend.elements import BY_MLIR_NAME
from anygpu.compiler.frontend.operation import Operation
from anygpu.compiler.frontend.registry import rule
from anygpu.compiler.frontend.tensor import Tensor, convert, decode, encode, full
from anygpu.compiler.library.indices import Window, pad_for_windows
from anygpu.compiler.library.maths import Complex, Expr, bilinear
from anygpu.ir.dtypes import DType
from anygpu.ir.functions import Fn
from anygpu.ir.graph.builder import GraphBuilder, sum_dtype, with_item
from anygpu.ir.graph.nodes import Value
from anygpu.ir.graph.ops import Affine, Precision


def multiply(op: Operation, product: Callable[[Value, Value], Value], left: Tensor, right: Tensor) -> Tensor:
    """Return a product that sums in the result's compute type, or in int32 if that is smaller, and rounds once."""
    element, shape = op.result
    if not left.size or not right.size or 0 in shape:
        return full(op.g, shape, 0, element)
    total, operand = element.compute if element.compute.bits >= 32 else DType.I32, left.element.storage
    widens_by_itself = operand.bits < 32 and total is {"float": DType.F32, "integer": DType.I32}.get(left.element.kind)
    if left.element is right.element and widens_by_itself:
        return encode(Expr(op.g, product(left.value, right.value)), element)
    return encode(bilinear(product, *(decode(op.g, x).convert(total) for x in (left, right))), element)


def _precision(op: Operation) -> Precision:
    """Return the higher of the precisions that are asked for the two operands."""
    asked = [Precision(stablehlo.PrecisionAttr(each).value) for each in op.attribute("precision_config") or ()]
    return max(asked, key=list(Precision).index, default=Precision.DEFAULT)


def _as_its_algorithm_says(op: Operation, x: Tensor) -> Tensor:
    """Return an operand, rounded to 16 bits if the algorithm says so. Any other algorithm is served by f32."""
    if (attribute := op.attribute("algorithm")) is None or x.element.storage is not DType.F32 or x.element.is_complex:
        return x
    algorithm = stablehlo.DotAlgorithm(attribute)
    types = {BY_MLIR_NAME.get(str(each)) for each in (algorithm.lhs_precision_type, algorithm.rhs_precision_type)}
    element = types.pop()
    is_narrow = element and not types and element.storage in (DType.F16, DType.BF16)
    return convert(op.g, x, element) if element and is_narrow and algorithm.num_primitive_operations == 1 else x


@rule("dot_general")
def dot_general(op: Operation, a: Tensor, b: Tensor) -> Tensor:
    numbers = stablehlo.DotDimensionNumbers(op.attribute("dot_dimension_numbers"))
    batch = numbers.lhs_batching_dimensions
    shared = [*batch, *numbers.lhs_contracting_dimensions]
    partner = dict(zip([*numbers.rhs_batching_dimensions, *numbers.rhs_contracting_dimensions], shared, strict=True))
    left, right = range(a.rank), [partner.get(axis, a.rank + axis) for axis in range(b.rank)]
    result = [*batch, *(label for label in (*left, *right) if label not in shared)]
    a, b = (_as_its_algorithm_says(op, x) for x in (a, b))
    if a.element.is_complex and a.element is b.element is op.result[0] and _fills_tiles(a, b, right, result):
        x, y = (cast(Complex, decode(op.g, each)) for each in (a, b))
        return encode(_as_one_product(x, y, left, right, result, _precision(op)), a.element)
    return multiply(op, partial(op.g.dot, left=left, right=right, result=result, precision=_precision(op)), a, b)


def _fills_tiles(a: Tensor, b: Tensor, right: Sequence[int], result: Sequence[int]) -> bool:
    """Return whether a product has enough rows, columns and terms to be tiled. The left's labels are its axes."""
    rows = math.prod(n for label, n in enumerate(a.shape) if label not in right)
    columns = math.prod(n for label, n in zip(right, b.shape, strict=True) if label >= a.rank)
    terms = math.prod(n for label, n in enumerate(a.shape) if label not in result)
    return min(rows, columns, terms) >= SMALLEST_STACKED_SIDE and a.size > 0


def _as_one_product(
    a: Complex, b: Complex, left: Sequence[int], right: Sequence[int], result: Sequence[int], precision: Precision
) -> Complex:
    """Return a complex product whose four real ones share a kernel, as each operand's parts lie along a new axis."""
    g, p, q = a.g, max(*left, *right) + 1, max(*left, *right) + 2
    x, y = (g.concatenate([g.reshape(part, (1, *part.shape)) for part in each.parts], 0) for each in (a, b))
    products = g.dot(x, y, [p, *left], [q, *right], [p, q, *result], precision)

    def of(i: int, j: int) -> Expr:
        return Expr(g, g.reshape(g.slice_axis(g.slice_axis(products, 0, i, 1), 1, j, 1), products.shape[2:]))

    return Complex(of(0, 0) - of(1, 1), of(0, 1) + of(1, 0))


@rule("dot")
def dot(op: Operation, a: Tensor, b: Tensor) -> Tensor:
    left, right = range(a.rank), range(a.rank - 1, a.rank - 1 + b.rank)
    return multiply(
        op, partial(op.g.dot, left=left, right=right, result=[*left[:-1], *right[1:]], precision=_precision(op)), a, b
    )


class Style(NamedTuple):
    """A Style has a convolution's counts of groups, of which at most one is above 1, and its precision."""

    feature_groups: int
    batch_groups: int
    precision: Precision


@rule("convolution")
def convolution(op: Operation, image: Tensor, kernel: Tensor) -> Tensor:
    g, dims = op.g, stablehlo.ConvDimensionNumbers(op.attribute("dimension_numbers"))
    image_order = [dims.input_batch_dimension, *dims.input_spatial_dimensions, dims.input_feature_dimension]
    kernel_order = [*dims.kernel_spatial_dimensions, dims.kernel_input_feature_dimension]
    kernel_order.append(dims.kernel_output_feature_dimension)
    result_order = [dims.output_batch_dimension, *dims.output_spatial_dimensions, dims.output_feature_dimension]
    ones = [1] * (image.rank - 2)
    windows = list(
        map(
            Window,
            [op.result.shape[axis] for axis in dims.output_spatial_dimensions],
            [kernel.shape[axis] for axis in dims.kernel_spatial_dimensions],
            op.integers("window_strides") or ones,
            op.integers("rhs_dilation") or ones,
            op.integers("padding")[::2] or [0] * len(ones),
            op.integers("lhs_dilation") or ones,
        )
    )
    style = Style(op.integer("feature_group_count", 1), op.integer("batch_group_count", 1), _precision(op))
    flipped = [axis for axis, flag in enumerate(op.integers("window_reversal")) if flag]

    def product(x: Value, weights: Value) -> Value:
        x, weights = g.transpose(x, image_order), g.reverse(g.transpose(weights, kernel_order), flipped)
        return g.transpose(
            _way_for(windows)(g, x, weights, windows, style), [result_order.index(a) for a in range(x.rank)]
        )

    return multiply(op, product, image, kernel)


def _way_for(windows: Sequence[Window]) -> Callable[[GraphBuilder, Value, Value, Sequence[Window], Style], Value]:
    spread, phases = [w for w in windows if w.spread > 1], math.prod(map(_period, windows))
    is_a_gradient = all(w.stride == 1 and (w.dilation == 1 or w.taps == 1) for w in spread)
    if spread and is_a_gradient and (phases > FEW_PHASES or not any(w.taps % w.spread for w in spread)):
        return _convolve_phases_at_once
    return _convolve_by_phases if spread and phases <= MOST_PHASES else _convolve


def _convolve(g: GraphBuilder, x: Value, weights: Value, windows: Sequence[Window], style: Style) -> Value:
    """Return a convolution.

    `x` and the result are (batch, *space, features); `weights` is (*taps, features in, features out).
    """
    count, group_count = len(windows), style.feature_groups * style.batch_groups
    batch, (features_in, features_out) = x.shape[0] // style.batch_groups, weights.shape[-2:]
    outputs, taps = [w.outputs for w in windows], [w.taps for w in windows]
    padded = pad_for_windows(g, x, 0, [Window(x.shape[0]), *windows, Window(x.shape[-1])])

    # The labels are also the axes of the view: (batch, *outputs, *taps, [group], features in).
    output_labels, tap_labels = range(1, 1 + count), range(1 + count, 1 + 2 * count)
    group_shape, group_labels = ([group_count], [1 + 2 * count]) if group_count > 1 else ([], [])
    inner = 1 + 2 * count + len(group_labels)
    positions = [
        Affine(0, ((0, 1), *((label, batch) for label in group_labels if style.batch_groups > 1))),
        *(Affine(0, ((1 + a, w.stride), (1 + count + a, w.dilation))) for a, w in enumerate(windows)),
        Affine(0, ((inner, 1), *((label, features_in) for label in group_labels if style.feature_groups > 1))),
    ]
    patches = g.view(padded, [batch, *outputs, *taps, *group_shape, features_in], positions)
    weights = g.reshape(weights, [*taps, features_in, *group_shape, features_out // group_count])
    right, result = [*tap_labels, inner, *group_labels, inner + 1], [0, *output_labels, *group_labels, inner + 1]
    return g.reshape(
        g.dot(patches, weights, range(inner + 1), right, result, style.precision), [batch, *outputs, features_out]
    )


def _period(window: Window) -> int:
    """Return how far apart the outputs are that meet the input's elements with the same taps."""
    return min(window.spread // math.gcd(window.spread, window.stride), window.outputs)


def _phase(window: Window, phase: int) -> tuple[range, Window]:
    """Return the taps that miss the holes for one phase of the outputs, and their window without holes."""
    period, step = _period(window), window.spread // math.gcd(window.spread, window.dilation)
    start = phase * window.stride - window.low
    first = next((k for k in range(step) if (start + k * window.dilation) % window.spread == 0), window.taps)
    taps = range(first, window.taps, step)
    stride, dilation = period * window.stride // window.spread, step * window.dilation // window.spread
    low = -(start + first * window.dilation) // window.spread
    outputs = -(-window.outputs // period)
    return taps, Window(outputs, len(taps), stride, dilation, low)


def _convolve_by_phases(g: GraphBuilder, x: Value, weights: Value, windows: Sequence[Window], style: Style) -> Value:
    """Return a convolution of a spread input, as interleaved plain ones that never multiply by an inserted zero."""
    periods = [_period(window) for window in windows]
    lengths = [-(-window.outputs // period) for window, period in zip(windows, periods, strict=True)]
    batch, features = x.shape[0] // style.batch_groups, weights.shape[-1]
    block_shape = [batch, *(n for length in lengths for n in (length, 1)), features]
    blocks = []
    for phases in itertools.product(*map(range, periods)):
        taps, plain = zip(*map(_phase, windows, phases), strict=True)
        if not all(taps):
            blocks.append(g.full(block_shape, 0, sum_dtype(x.dtype)))
            continue
        shape = [*map(len, taps), *weights.shape[-2:]]
        used = g.slice(weights, [*(t.start for t in taps), 0, 0], shape, [*(t.step for t in taps), 1, 1])
        blocks.append(g.reshape(_convolve(g, x, used, plain, style), block_shape))
    for axis, period in reversed(list(enumerate(periods))):
        blocks = [g.concatenate(blocks[i : i + period], 2 + 2 * axis) for i in range(0, len(blocks), period)]
    woven = g.reshape(blocks[0], [batch, *(n * period for n, period in zip(lengths, periods, strict=True)), features])
    return g.slice(woven, [0] * x.rank, [batch, *(window.outputs for window in windows), features])


def _convolve_phases_at_once(
    g: GraphBuilder, x: Value, weights: Value, windows: Sequence[Window], style: Style
) -> Value:
    """Return a convolution of a spread input, as one plain convolution whose features are the phases of each feature.

    With the taps reversed, output `q * spread + p` is the sum over `j` of `x[q - j] * taps[j * spread + p]`.
    Taps that only some phases have are convolved apart: padding them with zeros would turn an infinite input into NaN.
    """
    for axis, w in enumerate(windows):
        if w.taps > w.spread and (odd := w.taps % w.spread):
            halves = (
                _convolve_phases_at_once(
                    g,
                    x,
                    g.slice_axis(weights, axis, first, taps),
                    with_item(windows, axis, replace(w, taps=taps, low=w.low - first)),
                    style,
                )
                for first, taps in ((0, odd), (odd, w.taps - odd))
            )
            return g.apply(Fn.ADD, *halves)
    count, groups, (inputs, features) = len(windows), style.feature_groups * style.batch_groups, weights.shape[-2:]
    plain, skipped = [], []
    for w in windows:
        taps, first = -(-w.taps // w.spread), w.taps - 1 - w.low
        outputs = (first + w.outputs - 1) // w.spread - first // w.spread + 1
        plain.append(Window(outputs, taps, low=taps - 1 - first // w.spread) if w.spread > 1 else w)
        skipped.append(first % w.spread)
    phases = [min(w.spread, w.taps) for w in windows]  # any others have no tap, and are zero
    pairs = [n for p, each in zip(plain, phases, strict=True) for n in (p.taps, each)]
    tap_axes, phase_axes = range(0, 2 * count, 2), range(1, 2 * count, 2)
    split = g.reverse(g.reshape(weights, [*pairs, inputs, groups, features // groups]), phase_axes)
    arranged = g.transpose(split, [*tap_axes, 2 * count, 2 * count + 1, *phase_axes, 2 * count + 2])
    folded = g.store(g.reshape(arranged, [*(p.taps for p in plain), inputs, features * math.prod(phases)]))
    y = _convolve(g, x, folded, plain, style)
    y = g.reshape(y, [*y.shape[:-1], groups, *phases, features // groups])
    y = g.pad(y, 0, [0] * y.rank, [*[0] * (count + 2), *(max(w.spread - w.taps, 0) for w in windows), 0])
    order = [0, *(axis for a in range(count) for axis in (1 + a, count + 2 + a)), count + 1, y.rank - 1]
    lengths = [p.outputs * w.spread for p, w in zip(plain, windows, strict=True)]
    woven = g.reshape(g.transpose(y, order), [y.shape[0], *lengths, features])
    return g.slice(woven, [0, *skipped, 0], [y.shape[0], *(w.outputs for w in windows), features])
