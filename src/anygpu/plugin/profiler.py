"""What `jax.profiler` gets of our devices: every launch and host step, as an XSpace message."""

import contextlib
import time
from collections import defaultdict
from collections.abc import Iterator, Sequence

from anygpu.plugin.protobuf import message
from anygpu.runtime import timing
from anygpu.runtime.core import bridge
from anygpu.runtime.timing import StepTime

# The profiler's own names for what it knows of a kernel, and then ours.
_STATISTICS = ("hlo_module", "hlo_op", "source", "flops", "bytes_accessed")


class Recorder:
    """The core calls its methods."""

    def __init__(self) -> None:
        self._recording = contextlib.ExitStack()
        self._records: list[timing.Record] = []

    def start_trace(self) -> None:
        self._records = self._recording.enter_context(timing.recording())

    def stop_trace(self) -> None:
        self._recording.close()

    def collect_trace(self) -> int:
        by_device = defaultdict(list)
        for record in self._records:
            if isinstance(record, StepTime):
                by_device[record.device].append(record)
        self._records = []
        return bridge.give_bytes(message(*((1, _plane(*each)) for each in sorted(by_device.items()))))


def _plane(device: int, steps: Sequence[StepTime]) -> bytes:
    """The field numbers are those of XPlane, XLine and XEvent. Viewers show only devices of a kind that they know."""
    start = min(step.ended_at - step.seconds for step in steps)
    start_ns = time.time_ns() - round((time.perf_counter() - start) * 1e9)
    names = {name: number for number, name in enumerate(dict.fromkeys(step.name for step in steps), 1)}

    def event(step: StepTime) -> bytes:
        offset, duration = (round(seconds * 1e12) for seconds in (step.ended_at - step.seconds - start, step.seconds))
        return message((1, names[step.name]), (2, offset), (3, duration), *((4, each) for each in _statistics(step)))

    line = message((1, 1), (2, "Stream #1(anygpu)"), (3, start_ns), *((4, event(step)) for step in steps))
    tables = (*_table(4, list(names)), *_table(5, _STATISTICS))
    return message((1, device), (2, f"/device:GPU:{device}"), (3, line), *tables)


def _statistics(record: StepTime) -> Iterator[bytes]:
    origin = record.step.origin
    values: list[str | int] = [record.plan.name, origin.operations, origin.location, origin.flops, origin.bytes_moved]
    for number, value in enumerate(values, 1):
        yield message((1, number), (5 if isinstance(value, str) else 3, value))


def _table(field: int, names: Sequence[str]) -> Iterator[tuple[int, bytes]]:
    """A map from numbers, which start at 1, to names."""
    for number, name in enumerate(names, 1):
        yield field, message((1, number), (2, message((1, number), (2, name))))
