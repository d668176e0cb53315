"""MobileNet's arguments in the layout that the peers prefer: NCHW images and OIHW filters."""

import numpy as np

from anygpu.tools.bench.models.layers import Tree
from anygpu.tools.bench.models.mobilenet import Convolution
from anygpu.tools.bench.program import Program


def arguments(program: Program) -> tuple[Tree, ...]:
    if program.peer_program != "mobilenet":
        return program.arguments
    weights, images = program.arguments
    layers = [own | {"filters": own["filters"].transpose(3, 2, 0, 1).copy()} for own in weights["layers"]]
    return weights | {"layers": layers}, np.ascontiguousarray(images.transpose(0, 3, 1, 2))


def same_padding(layer: Convolution) -> tuple[int, int]:
    """Before and after each axis. A strided layer's input has an even size, so it pads the end alone."""
    total = layer.size - layer.stride
    return total // 2, total - total // 2
