"""MobileNet v1 for 224x224 images, with its batch norm left unfolded."""

from dataclasses import dataclass

import jax
import jax.numpy as jnp

from anygpu.tools.bench.models.layers import Seeded, Tree, convolve, dense, normalise

IMAGE_SHAPE = (224, 224, 3)
CLASSES = 1000


@dataclass(frozen=True, slots=True)
class Convolution:
    """A convolution that batch norm and ReLU6 follow."""

    size: int
    inputs: int
    outputs: int
    stride: int = 1
    groups: int = 1


def _convolutions() -> tuple[Convolution, ...]:
    blocks = ((64, 1), (128, 2), (128, 1), (256, 2), (256, 1), (512, 2), *[(512, 1)] * 5, (1024, 2), (1024, 1))
    layers = [Convolution(3, 3, 32, stride=2)]
    for outputs, stride in blocks:
        width = layers[-1].outputs
        layers += [Convolution(3, width, width, stride, groups=width), Convolution(1, width, outputs)]
    return tuple(layers)


CONVOLUTIONS = _convolutions()


def seeded_weights(seeded: Seeded) -> Tree:
    layers = [
        {"filters": seeded.filter(layer.size, layer.inputs // layer.groups, layer.outputs)}
        | seeded.affine(layer.outputs)
        | seeded.statistics(layer.outputs)
        for layer in CONVOLUTIONS
    ]
    return {"layers": layers, "classifier": seeded.dense(CONVOLUTIONS[-1].outputs, CLASSES)}


def logits(weights: Tree, images: jax.Array) -> jax.Array:
    x = images
    for layer, own in zip(CONVOLUTIONS, weights["layers"], strict=True):
        x = convolve(x, own["filters"], layer.stride, layer.groups)
        x = jnp.clip(normalise(x, own["mean"], own["variance"], own), 0, 6)
    return dense(x.mean((1, 2)), weights["classifier"])
