"""Any of Keras's applications as a Network, with seeded weights and no download."""

import inspect
import math
import os
from typing import Any

import jax
import numpy as np

from anygpu.errors import AnygpuError
from anygpu.tools.bench.inference import Network
from anygpu.tools.bench.models.layers import Floats, Seeded, Tree


def keras_network(name: str) -> Network:
    os.environ["KERAS_BACKEND"] = "jax"
    try:
        import keras
    except ImportError:
        raise AnygpuError("This benchmark needs Keras. Install it with `pip install keras`.") from None
    builders = dict(inspect.getmembers(keras.applications, inspect.isfunction))
    spelt = {known.lower(): known for known in builders}.get(name.lower().replace("_", "").replace("-", ""))
    if spelt is None:
        raise AnygpuError(f"Keras has no application {name!r}. It has {', '.join(builders)}.")
    with jax.default_device(jax.devices("cpu")[0]):
        model = builders[spelt](weights=None, classifier_activation=None)

    def apply(weights: Tree, images: jax.Array) -> jax.Array:
        logits: jax.Array = model.stateless_call(*weights, images, training=False)[0]
        return logits

    seeded = Seeded()
    groups = model.trainable_variables, model.non_trainable_variables
    weights = [[_lively(variable, seeded) for variable in group] for group in groups]
    return Network(spelt, apply, weights, tuple(size or 224 for size in model.input_shape[1:]))


def _lively(variable: Any, seeded: Seeded) -> Floats:
    """Keras's initial weights let the signal die out, and any compiler gets a row of zeros right."""
    initial = np.asarray(variable.value)
    if initial.dtype != np.float32:
        return initial
    if initial.ndim > 1:
        is_depthwise = "depthwise" in variable.path or (initial.ndim == 4 and initial.shape[3] == 1)
        fan_in = math.prod(initial.shape[: 2 if is_depthwise else -1])
        return seeded.normal(*initial.shape, scale=(1.5 / fan_in) ** 0.5)
    return initial + seeded.normal(*initial.shape, scale=0.05)
