"""PYTHONPATH=tests python -m fuzz.costs: prints the random programs that cost far more on us than on JAX's CPU."""

import argparse
import itertools
import math
import os
import sys
import time
from typing import NamedTuple

os.environ["JAX_PLATFORMS"] = "anygpu,cpu"

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from fuzz import stages

LIMIT = 3
_SHORTEST_S, _LONGEST_S_TO_GROW = 1e-3, 0.05
# Less temporary memory than this, or than the arguments take, troubles nobody.
_FEW_BYTES = 1 << 20


class Cost(NamedTuple):
    """Ours over the CPU's."""

    time: float
    memory: float
    cpu_s: float


class Loaded:
    def __init__(self, function, arguments, platform):
        self._arguments = jax.device_put(arguments, jax.devices(platform)[0])
        self._compiled = jax.jit(function).lower(*self._arguments).compile()
        self.temporary_bytes = self._compiled.memory_analysis().temp_size_in_bytes
        self.best_s = math.inf
        self.run()

    def run(self):
        start = time.perf_counter()
        jax.block_until_ready(self._compiled(*self._arguments))
        self.best_s = min(self.best_s, time.perf_counter() - start)


def compare(function, arguments, theirs=None):
    """The two take turns. What looks slow gets more of them, since noise only ever adds time."""
    theirs, ours = theirs or Loaded(function, arguments, "cpu"), Loaded(function, arguments, "anygpu")
    end = time.perf_counter() + 1
    for turn in range(30):
        ours.run()
        theirs.run()
        if (turn >= 2 and ours.best_s < theirs.best_s) or time.perf_counter() > end:
            break
    allowed = max(theirs.temporary_bytes, _FEW_BYTES, sum(x.nbytes for x in jax.tree.leaves(arguments)))
    return Cost(ours.best_s / theirs.best_s, ours.temporary_bytes / allowed, theirs.best_s)


def load(seed):
    """The program, and a function from a number of rows to its arguments."""
    (source, d), names = stages.write(seed), {"jax": jax, "jnp": jnp, "lax": lax}
    exec(source, names)

    def arguments(n):
        rng = np.random.default_rng(seed)
        x, w, table = (rng.standard_normal(shape, np.float32) for shape in ((n, d), (d, d), (n, d)))
        w /= math.sqrt(d)
        return x, w, table, rng.integers(n, size=n, dtype=np.int32), w @ w.T + np.eye(d, dtype=np.float32)

    return names["program"], arguments


def measure(seed, grows):
    """The rows at which the CPU takes a millisecond, the cost there and, if `grows`, at ten times that."""
    program, arguments = load(seed)
    n = 2**16 // len(arguments(1)[1]) // 16 * 16
    while True:
        theirs = Loaded(program, arguments(n), "cpu")
        theirs.run()
        theirs.run()
        if theirs.best_s >= _SHORTEST_S:
            break
        n *= min(math.ceil(2 * _SHORTEST_S / theirs.best_s), 16)
    costs = [compare(program, arguments(n), theirs)]
    if grows and theirs.best_s < _LONGEST_S_TO_GROW:
        costs.append(compare(program, arguments(10 * n)))
    return n, costs


def complaints(costs):
    found = [
        f"{name} x{getattr(cost, name):.1f}"
        for cost in costs
        for name in Cost._fields[:2]
        if getattr(cost, name) > LIMIT
    ]
    # A lead that shrinks as fixed costs fade is no cliff.
    if (growth := costs[-1].time / max(costs[0].time, 1 / 2)) > LIMIT:
        found.append(f"growth x{growth:.1f}")
    return found


def random_programs(first_seed, grow_every):
    """Their names, sources and costs."""
    seen = set()
    for seed in itertools.count(first_seed):
        if (written := stages.write(seed)) not in seen:
            seen.add(written)
            n, costs = measure(seed, seed % grow_every == 0)
            yield f"Seed {seed}, {n}x{written[1]}", written[0], costs


def library_programs():
    from fuzz import libraries

    for name, function, arguments in libraries.programs():
        yield name, "", [compare(function, arguments)]


def main():
    parser = argparse.ArgumentParser(prog="python -m fuzz.costs", description=__doc__)
    parser.add_argument("--programs", type=int, default=1000, help="how many different ones to run")
    parser.add_argument("--seed", type=int, default=1, help="of the first program; each takes the next")
    parser.add_argument("--grow-every", type=int, default=1, metavar="N", help="try ten times the size on one in N")
    parser.add_argument("--libraries", action="store_true", help="run jax.scipy, Optax, Diffrax and NumPyro instead")
    options = parser.parse_args()
    programs = library_programs() if options.libraries else random_programs(options.seed, options.grow_every)
    ratios, flagged = [], 0
    for name, source, costs in itertools.islice(programs, options.programs):
        jax.clear_caches()
        ratios.append(costs[0].time)
        figures = "; ".join(f"time {c.time:.2f}, memory {c.memory:.2f}, CPU {c.cpu_s * 1e3:.1f} ms" for c in costs)
        print(f"{name}: {figures}", flush=True)
        if found := complaints(costs):
            flagged += 1
            print(f"# {', '.join(found)}\n{source}", flush=True)
    mean = math.exp(np.log(ratios).mean())
    print(f"{len(ratios)} programs, {flagged} flagged. Geometric mean of the time over the CPU's: {mean:.2f}")
    return int(flagged > 0)


if __name__ == "__main__":
    sys.exit(main())
