"""The records in the Trace Event format, which Perfetto opens."""

import json
from collections.abc import Iterator, Sequence
from typing import Any, TextIO

from anygpu.runtime.timing import CompileTime, Record
from anygpu.tools.profiling.summary import label_of

FORMAT_VERSION = 1
_COMPILER = "compiler"


def write_trace(records: Sequence[Record], started_at: float, file: TextIO) -> None:
    """`started_at` is a reading of `time.perf_counter`. Events are written one by one, as there may be millions."""
    file.write(f'{{"otherData": {{"anygpu_trace_version": {FORMAT_VERSION}}}, "traceEvents": [\n')
    file.write(json.dumps({"ph": "M", "pid": 1, "name": "process_name", "args": {"name": "anygpu"}}))
    for event in _events(records, started_at):
        file.write(f",\n{json.dumps(event)}")
    file.write("\n]}\n")


def _events(records: Sequence[Record], started_at: float) -> Iterator[dict[str, Any]]:
    tracks: dict[str, int] = {}
    for record in records:
        track, name, seconds, details = _describe(record)
        if track not in tracks:
            tracks[track] = len(tracks) + 1
            yield {"ph": "M", "pid": 1, "tid": tracks[track], "name": "thread_name", "args": {"name": track}}
        # The driver gives a duration, and the host's clock its end.
        start, duration = (round(1e6 * each, 3) for each in (record.ended_at - seconds - started_at, seconds))
        yield {"ph": "X", "pid": 1, "tid": tracks[track], "name": name, "ts": start, "dur": duration, "args": details}


def _describe(record: Record) -> tuple[str, str, float, dict[str, Any]]:
    if isinstance(record, CompileTime):
        details = {"cached": record.was_cached, "driver_seconds": record.building_seconds}
        return _COMPILER, record.plan.name, record.planning_seconds + record.building_seconds, details
    label, origin = label_of(record), record.step.origin
    where = {"program": label.program, "operations": label.operations, "source": label.location}
    where |= {"scope": label.scope, "callers": label.callers, "types": label.types}
    cost = {"flops": origin.flops, "bytes": origin.bytes_moved}
    return f"device {record.device}", label.name, record.seconds, where | cost
