"""This module holds the sizes of products and of attention, which is all that the model needs to know of them."""

import math
from typing import NamedTuple, cast

from anygpu.ir.dtypes import DType
from anygpu.ir.functions import Fn
from anygpu.ir.graph import ops
from anygpu.ir.graph.nodes import Graph, Node, all_nodes
from anygpu.ir.graph.ops import FLASH_BLOCK, Dot


class MatmulShape(NamedTuple):
    """A MatmulShape is a batch of products of `m` by `k` and `k` by `n` matrices. `dtype` is the accumulator's."""

    dtype: DType
    batch: int
    m: int
    n: int
    k: int

    def __str__(self) -> str:
        return f"{self.dtype} {self.batch}x{self.m}x{self.n}x{self.k}"

    @property
    def terms(self) -> int:
        return self.batch * self.m * self.n * self.k


class FlashShape(NamedTuple):
    """A FlashShape is a batch of tables of scores. `dtype` is the accumulators'."""

    dtype: DType
    batch: int
    rows: int
    columns: int
    # These have the type and the depth of each product, and the type and the width of each array of values.
    products: tuple[tuple[DType, int], ...]
    values: tuple[tuple[DType, int], ...]

    def __str__(self) -> str:
        products, values = (",".join(f"{dtype}x{n}" for dtype, n in each) for each in (self.products, self.values))
        return f"{self.batch}x{self.rows}x{self.columns} of {products} by {values}"

    @property
    def table_bytes(self) -> int:
        return self.batch * self.rows * self.columns * self.dtype.nbytes

    @property
    def is_tileable(self) -> bool:
        """This says whether attention can be tiled.

        With fewer than two blocks of columns, an online softmax has nothing to stream.
        """
        return self.columns >= 2 * FLASH_BLOCK


def label_sizes(product: Node) -> dict[int, int]:
    """Return the length of each of a Dot's labels."""
    op, (a, b) = cast(Dot, product.op), product.inputs
    return dict(zip((*op.left, *op.right), (*a.shape, *b.shape), strict=True))


def matmul_shape(product: Node) -> MatmulShape:
    """Return a Dot's sizes, with `m` from its left operand and `n` from its right."""
    op, sizes = cast(Dot, product.op), label_sizes(product)
    left, right, result = set(op.left), set(op.right), set(op.result)
    folds = left & right & result, left - right, right - left, left - result
    return MatmulShape(product.outputs[0].dtype, *(math.prod(sizes[label] for label in fold) for fold in folds))


def has_sequences(graph: Graph) -> bool:
    """Return whether a program is likely to come again with another length, as it may weigh positions by one another.

    That takes exponentials, and a product that is batched or square.
    """
    nodes = list(all_nodes(graph))
    shapes = (matmul_shape(node) for node in nodes if isinstance(node.op, ops.Dot))
    has_table = any(shape.batch > 1 or shape.m == shape.n for shape in shapes)
    return has_table and any(node.op == ops.Elementwise(Fn.EXP) for node in nodes)
