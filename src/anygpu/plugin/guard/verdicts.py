"""What a device's self-test found. It is remembered in the disk cache, unless time ran out."""

import dataclasses
import json
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path

from anygpu.ir.target import Target
from anygpu.plugin import caching
from anygpu.plugin.guard import features, trial
from anygpu.runtime.cache.disk import DiskCache, cache_key
from anygpu.runtime.core.library import library_path
from anygpu.runtime.devices.quirks import quirks_of
from anygpu.runtime.devices.survey import DeviceInfo
from anygpu.runtime.isolation import TimedOutError

_FORMAT = "verdict 2"


@dataclass(frozen=True, slots=True)
class Verdict:
    """Each failure is a predicate, such as `crashed with SIGSEGV`."""

    failure: str = ""  # of what every program needs
    turned_off: Mapping[str, str] = field(default_factory=dict)  # by feature
    absent: tuple[str, ...] = ()  # features that nobody had promised

    def __str__(self) -> str:
        if self.failure:
            return f"its self-test {self.failure.rstrip('.')}"
        parts = (
            f"it runs without {name}, as that self-test {why.rstrip('.')}" for name, why in self.turned_off.items()
        )
        return "; ".join(parts) or "it passed its self-test"

    def trusted(self, target: Target) -> Target:
        return features.without(target, [*self.turned_off, *self.absent])


def needs_test(device: DeviceInfo) -> bool:
    """OpenCL drivers for CPUs are given nothing optional, and a simulator would take minutes."""
    is_simulator = quirks_of(device.library, device.platform).is_simulator
    return not (device.lacks or is_simulator or (device.api, device.kind) == ("opencl", "cpu"))


def remembered(device: DeviceInfo) -> Verdict | None:
    if data := caching.disk_cache().get(_key(device)):
        failure, turned_off, absent = json.loads(data)
        return Verdict(failure, turned_off, tuple(absent))
    return None


def examine(device: DeviceInfo) -> Verdict:
    """Run the checks, whatever is remembered."""
    errors = dict(trial.failures_of(device))
    has_timed_out = any(isinstance(error, TimedOutError) for error in errors.values())
    if has_timed_out and trial.BASICS in errors:  # nothing is known to be wrong, and nothing to be right
        errors = dict.fromkeys(features.features_of(device.target), errors[trial.BASICS])
    failure = str(errors.pop(trial.BASICS, ""))
    absent = tuple(name for name in errors if not features.is_promised(name, device.target))
    verdict = Verdict(failure, {name: str(error) for name, error in errors.items() if name not in absent}, absent)
    if not has_timed_out:
        _remember(verdict, device, caching.disk_cache())
    return verdict


def remembered_or_new(device: DeviceInfo) -> Verdict:
    return remembered(device) or examine(device)


def share(device: DeviceInfo, cache_dir: str) -> None:
    """With a process that is to have another cache, which then need not test the device again."""
    if verdict := remembered(device):
        _remember(verdict, device, dataclasses.replace(caching.disk_cache(), root=Path(cache_dir)))


def _remember(verdict: Verdict, device: DeviceInfo, cache: DiskCache) -> None:
    cache.put(_key(device), json.dumps(dataclasses.astuple(verdict)).encode())


def _key(device: DeviceInfo) -> str:
    return cache_key(_FORMAT, caching.compiler_key(), library_path().read_bytes(), device.target)
