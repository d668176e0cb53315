"""ResNet-18 for 32x32 images, and a step of its training by SGD with momentum."""

import jax
import numpy as np

from anygpu.tools.bench.models.layers import Seeded, Tree, convolve, cross_entropy, dense, normalise

CLASSES = 10
# Each residual block's width and stride.
_BLOCKS = ((64, 1), (64, 1), (128, 2), (128, 1), (256, 2), (256, 1), (512, 2), (512, 1))


def seeded_state(seeded: Seeded) -> Tree:
    shapes = {"stem": (3, 3, 64)}
    inputs = 64
    for index, (width, stride) in enumerate(_BLOCKS):
        shapes |= {f"{index}.first": (3, inputs, width), f"{index}.second": (3, width, width)}
        if stride > 1:
            shapes[f"{index}.shortcut"] = (1, inputs, width)
        inputs = width
    weights = {name: {"filters": seeded.filter(*shape)} | seeded.affine(shape[2]) for name, shape in shapes.items()}
    weights["classifier"] = seeded.dense(inputs, CLASSES)
    statistics = {name: seeded.statistics(shape[2]) for name, shape in shapes.items()}
    return {"weights": weights, "statistics": statistics, "momentum": jax.tree.map(np.zeros_like, weights)}


def _loss(weights: Tree, images: jax.Array, labels: jax.Array) -> tuple[jax.Array, Tree]:
    statistics = {}

    def convolve_and_normalise(name: str, x: jax.Array, stride: int = 1) -> jax.Array:
        x = convolve(x, weights[name]["filters"], stride)
        mean, variance = x.mean((0, 1, 2)), x.var((0, 1, 2))
        statistics[name] = {"mean": mean, "variance": variance}
        return normalise(x, mean, variance, weights[name])

    x = jax.nn.relu(convolve_and_normalise("stem", images))
    for index, (_, stride) in enumerate(_BLOCKS):
        shortcut = convolve_and_normalise(f"{index}.shortcut", x, stride) if stride > 1 else x
        x = jax.nn.relu(convolve_and_normalise(f"{index}.first", x, stride))
        x = jax.nn.relu(convolve_and_normalise(f"{index}.second", x) + shortcut)
    return cross_entropy(dense(x.mean((1, 2)), weights["classifier"]), labels), statistics


def train_step(state: Tree, images: jax.Array, labels: jax.Array) -> tuple[Tree, jax.Array]:
    (loss, statistics), gradients = jax.value_and_grad(_loss, has_aux=True)(state["weights"], images, labels)
    momentum = jax.tree.map(lambda old, gradient: 0.9 * old + gradient, state["momentum"], gradients)
    return {
        "weights": jax.tree.map(lambda weight, step: weight - 1e-3 * step, state["weights"], momentum),
        "statistics": jax.tree.map(lambda old, new: 0.9 * old + 0.1 * new, state["statistics"], statistics),
        "momentum": momentum,
    }, loss
