"""Classify a stream of images, from host memory to host memory, on us and on JAX's CPU."""

import math
import time
from collections.abc import Callable
from dataclasses import dataclass

import jax
import numpy as np

from anygpu.tools.bench import timing
from anygpu.tools.bench.checking import Verdict, compare
from anygpu.tools.bench.models import mobilenet
from anygpu.tools.bench.models.layers import Floats, Seeded, Tree
from anygpu.tools.bench.program import Device

_DISTINCT_BATCHES = 4
# JAX's CPU runs one batch between our turns. Giving it every example would take minutes.
_TURNS = 16


@dataclass(frozen=True, slots=True)
class Network:
    name: str
    apply: Callable[[Tree, jax.Array], jax.Array]
    weights: Tree
    image_shape: tuple[int, ...]


@dataclass(frozen=True, slots=True)
class Report:
    compile_s: float
    cpu_compile_s: float
    execution_s: float
    per_example_s: float
    cpu_per_example_s: float
    verdict: Verdict


def mobilenet_network() -> Network:
    return Network("MobileNet v1", mobilenet.logits, mobilenet.seeded_weights(Seeded()), mobilenet.IMAGE_SHAPE)


class _Classifier:
    def __init__(self, network: Network, device: Device, images: Floats) -> None:
        self._device = device
        self._weights = jax.device_put(network.weights, device)
        lowered = jax.jit(network.apply).lower(self._weights, jax.device_put(images, device))
        start = time.perf_counter()
        self._compiled = lowered.compile()
        self.compile_s = time.perf_counter() - start
        self.spent_s = 0.0
        self._classify(images)  # some drivers finish building at the first launch

    def _classify(self, images: Floats) -> Floats:
        return np.asarray(self._compiled(self._weights, jax.device_put(images, self._device)))

    def __call__(self, images: Floats) -> Floats:
        start = time.perf_counter()
        result = self._classify(images)
        self.spent_s += time.perf_counter() - start
        return result


def measure(network: Network, device: Device, examples: int, batch: int, advance: Callable[[int], object]) -> Report:
    """Runs whole batches, at least `examples` in all. `advance` hears of each batch's size when it is done."""
    batches = math.ceil(examples / batch)
    seeded = Seeded(1)
    inputs = [seeded.normal(batch, *network.image_shape) for _ in range(min(batches, _DISTINCT_BATCHES))]
    ours, cpu = (_Classifier(network, where, inputs[0]) for where in (device, jax.devices("cpu")[0]))
    turns = np.array_split(np.arange(batches), min(batches, _TURNS))
    results, references = [], []
    for number, turn in enumerate(turns):
        timing.pause()
        references.append(cpu(inputs[number % len(inputs)]))
        timing.pause()
        for index in turn:
            results.append(ours(inputs[index % len(inputs)]))
            advance(batch)
    verdict = compare(results, [references[index % len(inputs)] for index in range(batches)])
    per_example_s, cpu_per_example_s = ours.spent_s / (batches * batch), cpu.spent_s / (len(turns) * batch)
    return Report(ours.compile_s, cpu.compile_s, ours.spent_s, per_example_s, cpu_per_example_s, verdict)
