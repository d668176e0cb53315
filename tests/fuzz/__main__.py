"""PYTHONPATH=tests python -m fuzz: runs random programs on us and on JAX's CPU, and prints those that differ."""

import argparse
import itertools
import os
import sys
import time
from pathlib import Path

os.environ["JAX_PLATFORMS"] = "anygpu,cpu"

from fuzz.rounds import Round

EXAMPLES_PER_ROUND = 200


def main():
    parser = argparse.ArgumentParser(prog="python -m fuzz", description=__doc__)
    parser.add_argument("--programs", type=int, default=1000, help="how many different ones to run")
    parser.add_argument("--seed", type=int, default=1, help="of the first round; each round takes the next")
    parser.add_argument("--schedule", choices=["cpu", "gpu"], help="by default, rounds take turns")
    parser.add_argument("--nests", action="store_true", help="only programs with loops of unknown length in loops")
    parser.add_argument("--keep-going", action="store_true", help="print every failure as it is, without shrinking")
    parser.add_argument("--trace", type=Path, help="a file that holds the programs that are running, for a crash")
    options = parser.parse_args()

    seen, failed = set(), 0
    for seed in itertools.count(options.seed):
        round_ = Round(seed, EXAMPLES_PER_ROUND, options.schedule, options.nests)
        sources = [source for source in round_.sources() if source not in seen][: options.programs - len(seen)]
        seen.update(sources)

        def announce(batch, setup=round_.setup):
            if options.trace:
                options.trace.write_text(f"# {setup}\n" + "\n".join(batch))

        for failure in round_.failures(sources, announce):
            failed += 1
            print(f"\n# Seed {seed} fails:\n{failure if options.keep_going else round_.shrunk(failure)}\n", flush=True)
            if not options.keep_going:
                return 1
        progress = f"{len(seen)} programs, {failed} failed, {time.process_time():.0f} CPU-seconds"
        print(f"Seed {seed}: {len(sources)} with {round_.setup}. So far {progress}", flush=True)
        if len(seen) >= options.programs:
            return int(failed > 0)


sys.exit(main())
