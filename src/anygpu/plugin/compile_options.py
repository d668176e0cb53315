"""What we read of XLA's CompileOptions: which devices a program is for, and the user's `compiler_options`."""

import functools
from dataclasses import dataclass

from anygpu import compat, features
from anygpu.errors import AnygpuError
from anygpu.plugin.protobuf import fields_of, message, packed, unpacked

# Fields of CompileOptionsProto, of ExecutableBuildOptionsProto and of DeviceAssignmentProto.
_BUILD_OPTIONS, _OVERRIDES = 3, 7
_REPLICAS, _PARTITIONS, _ASSIGNMENT = 4, 5, 9
_REPLICA_COUNT, _PARTITION_COUNT, _DEVICES_OF_PARTITION, _DEVICE_IDS = 1, 2, 3, 1


@dataclass(frozen=True, slots=True)
class Assignment:
    replicas: int
    partitions: int
    device_ids: tuple[int, ...]  # by `replica * partitions + partition`, a device's number within the executable

    @property
    def serialized(self) -> bytes:
        columns = (self.device_ids[partition :: self.partitions] for partition in range(self.partitions))
        devices = ((_DEVICES_OF_PARTITION, message((_DEVICE_IDS, packed(*ids)))) for ids in columns)
        return message((_REPLICA_COUNT, self.replicas), (_PARTITION_COUNT, self.partitions), *devices)


@functools.lru_cache(maxsize=64)
def read_assignment(compile_options: bytes) -> Assignment:
    build = fields_of(b"".join(fields_of(compile_options)[_BUILD_OPTIONS]))
    columns = fields_of(b"".join(build[_ASSIGNMENT]))[_DEVICES_OF_PARTITION]
    if not columns:
        replicas, partitions = (max(build[field], default=1) for field in (_REPLICAS, _PARTITIONS))
        return Assignment(replicas, partitions, tuple(range(replicas * partitions)))
    by_replica = list(zip(*(unpacked(b"".join(fields_of(column)[_DEVICE_IDS])) for column in columns), strict=True))
    return Assignment(len(by_replica), len(columns), tuple(id for ids in by_replica for id in ids))


@functools.lru_cache(maxsize=64)
def check_overrides(compile_options: bytes) -> None:
    """`compiler_options` steer XLA and not us. A misspelt one is still an error, and only XLA has the list."""
    if not fields_of(compile_options)[_OVERRIDES]:
        return
    with features.optional(features.Feature.OPTION_CHECK):
        options = compat.compile_options()
        options.env_option_overrides = compat.compile_options(compile_options).env_option_overrides
        try:
            compat.compile_on_all_devices(compat.private_cpu_client(1), "func.func @main() { return }", options)
        except RuntimeError as error:
            raise AnygpuError(str(error).removeprefix("INVALID_ARGUMENT: ")) from None
