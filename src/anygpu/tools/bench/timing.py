"""Time several runners in turns, so that a busy or warming machine slows them all alike."""

import math
import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass

import numpy as np

# Does the work once, and returns when the result is there.
Runner = Callable[[], object]

_TURN_SECONDS = 0.1
# Worker threads spin for a while after their last task, and would take cores from the next runner.
_PAUSE_SECONDS = 0.02


@dataclass(frozen=True, slots=True)
class Timing:
    median_s: float
    best_s: float
    spread: float  # the interquartile range over the median


def seconds(runner: Runner, calls: int = 1) -> float:
    """The mean time of a call."""
    start = time.perf_counter()
    for _ in range(calls):
        runner()
    return (time.perf_counter() - start) / calls


def pause() -> None:
    time.sleep(_PAUSE_SECONDS)


def interleaved(runners: Mapping[str, Runner], rounds: int, per: int = 1) -> dict[str, Timing]:
    """Each runner gets one turn a round. Times are of one call, divided by `per`."""
    calls = {name: math.ceil(_TURN_SECONDS / max(seconds(runner), 1e-6)) for name, runner in runners.items()}
    samples: dict[str, list[float]] = {name: [] for name in runners}
    for _ in range(rounds):
        for name, runner in runners.items():
            pause()
            if calls[name] > 1:
                runner()  # wakes the threads and refills the caches
            samples[name].append(seconds(runner, calls[name]) / per)
    return {name: _summarise(times) for name, times in samples.items()}


def _summarise(times: list[float]) -> Timing:
    best, low, median, high = map(float, np.percentile(times, [0, 25, 50, 75]))
    return Timing(median, best, (high - low) / median)
