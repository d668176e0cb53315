"""Train one small transformer on every device of a machine or a pod, laid out in several ways.

    ANYGPU_VIRTUAL_DEVICES=4 JAX_PLATFORMS=anygpu python examples/sharded_transformer.py
    anygpu pod run NAME examples/sharded_transformer.py

The model's code is the same for every layout. Only the shardings differ, so the losses agree within rounding.
"""

import argparse
import json

import jax
import numpy as np
from jax.sharding import Mesh, NamedSharding
from jax.sharding import PartitionSpec as P

VOCABULARY, HEADS, LENGTH = 256, 4, 16

# For each layout: how the batch is split, and how a weight is, given its name.
LAYOUTS = {
    "one-device": (P(), lambda name: P()),
    "data-parallel": (P("all"), lambda name: P()),
    "fully-sharded": (P("all"), lambda name: P("all")),
    "tensor-parallel": (P(), lambda name: P("all") if name in ("out", "down") else P(None, "all")),
}


def initial_weights(width, depth):
    rng = np.random.default_rng(0)

    def matrix(rows, columns):
        return rng.normal(0, rows**-0.5, (rows, columns)).astype(np.float32)

    def block():
        attention = {name: matrix(width, width) for name in ("query", "key", "value", "out")}
        return attention | {"up": matrix(width, 4 * width), "down": matrix(4 * width, width)}

    ends = {"embed": matrix(VOCABULARY, width), "place": matrix(LENGTH, width), "unembed": matrix(width, VOCABULARY)}
    return ends | {"blocks": [block() for _ in range(depth)]}


def loss_of(weights, tokens):
    inputs, targets = tokens[:, :-1], tokens[:, 1:]
    x = weights["embed"][inputs] + weights["place"]
    for block in weights["blocks"]:
        normal = jax.nn.standardize(x)
        q, k, v = ((normal @ block[name]).reshape(*inputs.shape, HEADS, -1) for name in ("query", "key", "value"))
        x += jax.nn.dot_product_attention(q, k, v, is_causal=True).reshape(x.shape) @ block["out"]
        x += jax.nn.gelu(jax.nn.standardize(x) @ block["up"]) @ block["down"]
    logits = jax.nn.standardize(x) @ weights["unembed"]
    return -(jax.nn.log_softmax(logits) * jax.nn.one_hot(targets, VOCABULARY)).sum(-1).mean()


def step(state, tokens):
    weights, velocity = state
    loss, gradients = jax.value_and_grad(loss_of)(weights, tokens)
    velocity = jax.tree.map(lambda v, g: 0.9 * v + g, velocity, gradients)
    return (jax.tree.map(lambda w, v: w - 0.02 * v, weights, velocity), velocity), loss


def train(layout, width, depth, batch, steps):
    """The losses, and the bytes that one step needs on each device."""
    mesh = Mesh(jax.local_devices()[:1] if layout == "one-device" else jax.devices(), ("all",))
    batch_spec, weight_spec = LAYOUTS[layout]

    def spread(array, spec):
        """Every host makes the whole array, and keeps the parts that its devices hold."""
        return jax.make_array_from_callback(array.shape, NamedSharding(mesh, spec), lambda part: array[part])

    weights = initial_weights(width, depth)
    state = weights, jax.tree.map(np.zeros_like, weights)
    state = jax.tree.map_with_path(lambda path, array: spread(array, weight_spec(path[-1].key)), state)
    tokens = spread(np.random.default_rng(1).integers(0, VOCABULARY, (batch, LENGTH + 1), np.int32), batch_spec)

    shardings = jax.tree.map(lambda array: array.sharding, state), NamedSharding(mesh, P())
    compiled = jax.jit(step, out_shardings=shardings, donate_argnums=0).lower(state, tokens).compile()
    losses = []
    for _ in range(steps):
        state, loss = compiled(state, tokens)
        losses.append(float(loss))
    memory = compiled.memory_analysis()
    results = memory.output_size_in_bytes - memory.alias_size_in_bytes
    return losses, memory.argument_size_in_bytes + memory.temp_size_in_bytes + results


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--layouts", nargs="+", choices=LAYOUTS, default=list(LAYOUTS))
    for name, default in {"width": 128, "depth": 2, "batch": 8, "steps": 4}.items():
        parser.add_argument(f"--{name}", type=int, default=default, help=f"default {default}")
    options = parser.parse_args()
    for layout in options.layouts:
        losses, peak_bytes = train(layout, options.width, options.depth, options.batch, options.steps)
        if jax.process_index() == 0:
            print(json.dumps({"layout": layout, "bytes_per_device": peak_bytes, "losses": losses}))


if __name__ == "__main__":
    main()
