"""Random shardings over all our devices. There are several under ANYGPU_VIRTUAL_DEVICES."""

import math
import random

import jax
import numpy as np


def some_sharding(shape, number, evenly=False):
    """Each axis of a mesh cuts some axis of the array, or none."""
    devices = np.array(jax.devices("anygpu"))
    if devices.size == 1:
        return devices.item()
    mesh = jax.sharding.Mesh(devices.reshape(2 - devices.size % 2, -1), ("x", "y"))
    choices, cuts = random.Random(f"{number} {shape}"), [() for _ in shape]
    for name in choices.sample(mesh.axis_names, 2):
        parts = [math.prod(mesh.shape[each] for each in (*cut, name)) for cut in cuts]
        axes = [axis for axis, n in enumerate(shape) if n > 1 and not (evenly and n % parts[axis])]
        if axes and choices.random() < 0.85:
            cuts[choices.choice(axes)] += (name,)
    return jax.NamedSharding(mesh, jax.P(*cuts))


def sharded(x, number):
    return jax.lax.with_sharding_constraint(x, some_sharding(x.shape, number)) if jax.device_count() > 1 else x
