"""Runs a device's checks in other processes, since a driver may crash or hang."""

import functools
import os
import tempfile
from collections.abc import Callable, Collection, Iterator, Sequence
from pathlib import Path
from typing import TYPE_CHECKING

from anygpu.ir.target import Target
from anygpu.plugin.guard import features
from anygpu.runtime.devices.survey import DeviceInfo, list_devices
from anygpu.runtime.isolation import IsolatedError, TimedOutError, isolated

if TYPE_CHECKING:
    from anygpu.plugin.guard.judging import Judge

BASICS, _SHIPPED = "basics", "shipped"
_TIMEOUT_S = 300


# `BASICS` or a feature, and how it failed.
Failure = tuple[str, IsolatedError]


def is_brief(device: DeviceInfo) -> bool:
    """Our own tests run on OpenCL drivers for CPUs, which leaves only what differs from one of them to the next."""
    return (device.api, device.kind) == ("opencl", "cpu")


def optional_features(device: DeviceInfo) -> list[str]:
    return [name for name in features.features_of(device.target) if name in features.OF_CPUS or not is_brief(device)]


def is_temporary(error: IsolatedError) -> bool:
    """Return whether the machine may only be busy, or another program may hold the memory."""
    return isinstance(error, TimedOutError) or "RESOURCE_EXHAUSTED" in str(error)


def failures_of(device: DeviceInfo) -> Iterator[Failure]:
    """Yield `BASICS`, or each feature that fails. A process stops at its first failure, which may have harmed it."""
    optional, off = optional_features(device), list[str]()
    left = [BASICS, *optional, *([] if is_brief(device) else [_SHIPPED])]
    while left and (failure := _first_failure(device, left, off)):
        stage, name, error = failure
        left = left[left.index(stage) :]
        if name != BASICS and name not in optional:
            yield from _blamed(device, error, off, [each for each in optional if each not in off])
            return
        yield name, error
        off.append(name)
        # A feature may also fail in the last stage, which is then run again without it.
        left = [] if name == BASICS else [each for each in left if each != name]


def _blamed(device: DeviceInfo, error: IsolatedError, off: Sequence[str], suspects: Sequence[str]) -> Iterator[Failure]:
    """Find what a failure of the last stage is due to: the device, one feature, or only several together."""
    if is_temporary(error) or _first_failure(device, [_SHIPPED], [*off, *suspects]):
        yield BASICS, error
        return
    culprit = next((each for each in suspects if not _first_failure(device, [_SHIPPED], [*off, each])), None)
    yield from ((each, error) for each in ([culprit] if culprit else suspects))


def _first_failure(
    device: DeviceInfo, stages: Sequence[str], off: Collection[str]
) -> tuple[str, str, IsolatedError] | None:
    """Return the stage, the check and the error."""
    # The verdict serves every later program, so this one's settings must have no say in it.
    variables: dict[str, str | None] = {
        name: None for name in os.environ if name.startswith(("JAX_", "XLA_", "ANYGPU_"))
    }
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder:
        variables |= {"JAX_PLATFORMS": "cpu", "ANYGPU_CACHE_DIR": folder}
        variables["ANYGPU_CONFIG"] = os.path.join(folder, "settings.toml")
        (progress := Path(folder, "progress")).write_text(f"{stages[0]}\n{stages[0]}", encoding="utf-8")
        try:
            return isolated(functools.partial(_run_checks, device, stages, off, progress), _TIMEOUT_S, variables)
        except IsolatedError as error:
            stage, name = progress.read_text(encoding="utf-8").splitlines()
            return stage, name, error


def _run_checks(device: DeviceInfo, stages: Sequence[str], off: Collection[str], progress: Path) -> None:
    from anygpu.plugin.guard.judging import Judge

    own = next(each for each in list_devices() if each.id == device.id)  # with this process's handle
    for stage in stages:
        others = off if stage == _SHIPPED else [each for each in optional_features(device) if each != stage]
        judge = Judge(own, features.without(device.target, others))
        for name, check in _checks_of(stage, device, judge.target):
            progress.write_text(f"{stage}\n{name}", encoding="utf-8")
            check(judge)


def _checks_of(stage: str, device: DeviceInfo, target: Target) -> Iterator[tuple[str, Callable[["Judge"], None]]]:
    from anygpu.plugin.guard import basics, checks, shipped

    if stage == _SHIPPED:
        yield from shipped.checks_for(target).items()
    elif stage != BASICS:
        yield stage, functools.partial(checks.check_feature, stage)
    else:
        yield stage, checks.check_long_loops
        if device.kind != "cpu":  # our own tests run on those drivers
            yield stage, basics.check_basics
