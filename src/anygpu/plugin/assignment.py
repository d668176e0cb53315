"""Which devices a program is compiled for."""

import functools
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from anygpu import compat

_COMPUTATION_DEVICES = 3  # DeviceAssignmentProto's field: one message for each partition
_LENGTH_DELIMITED = 2


@dataclass(frozen=True, slots=True)
class Assignment:
    replicas: int
    partitions: int
    device_ids: tuple[int, ...]  # by `replica * partitions + partition`, a device's number within the executable
    serialized: bytes


@functools.lru_cache(maxsize=64)
def read_assignment(compile_options: bytes) -> Assignment:
    options = compat.compile_options(compile_options)
    assignment = options.device_assignment
    if assignment is None:
        count = options.num_replicas * options.num_partitions
        assignment = compat.device_assignment(np.arange(count).reshape(options.num_replicas, -1))
    serialized = assignment.serialize()
    # jaxlib shows the ids only as a protocol buffer.
    by_partition = [
        [id for _, packed in _messages(devices) for id in _numbers(iter(packed))]
        for field, devices in _messages(serialized)
        if field == _COMPUTATION_DEVICES
    ]
    ids = tuple(id for replica in zip(*by_partition, strict=True) for id in replica)
    return Assignment(assignment.replica_count(), assignment.computation_count(), ids, serialized)


def _numbers(stream: Iterator[int]) -> Iterator[int]:
    number = shift = 0
    for byte in stream:
        number, shift = number | (byte & 0x7F) << shift, shift + 7
        if byte < 0x80:
            yield number
            number = shift = 0


def _messages(message: bytes) -> Iterator[tuple[int, bytes]]:
    """The length-delimited fields of a message whose others are all integers."""
    stream = iter(message)
    numbers = _numbers(stream)
    for tag in numbers:
        value = next(numbers)
        if tag & 7 == _LENGTH_DELIMITED:
            yield tag >> 3, bytes(next(stream) for _ in range(value))
