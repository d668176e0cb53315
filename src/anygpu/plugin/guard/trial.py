"""Runs a device's checks in other processes, since a driver may crash or hang."""

import functools
import os
import tempfile
from collections.abc import Iterator, Sequence
from pathlib import Path

from anygpu.ir.target import Target
from anygpu.plugin.guard import features
from anygpu.runtime.devices.survey import DeviceInfo
from anygpu.runtime.isolation import IsolatedError, isolated

BASICS = "basics"
_TIMEOUT_S = 300

# Set only in the process that runs the checks: what it compiles for.
target_on_trial: Target | None = None


def failures_of(device: DeviceInfo) -> Iterator[tuple[str, IsolatedError]]:
    """`BASICS`, or each feature that fails. A process stops at its first failure, which may have harmed it."""
    left = [BASICS, *features.features_of(device.target)]
    # The verdict serves every later program, so this one's settings must have no say in it.
    variables: dict[str, str | None] = {
        name: None for name in os.environ if name.startswith(("JAX_", "XLA_", "ANYGPU_"))
    }
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder:
        variables |= {"JAX_PLATFORMS": "anygpu,cpu", "ANYGPU_DEVICE": device.id, "ANYGPU_CACHE_DIR": folder}
        variables["ANYGPU_CONFIG"] = os.path.join(folder, "settings.toml")
        progress = Path(folder, "progress")
        while left:
            progress.write_text(left[0], encoding="utf-8")
            try:
                return isolated(functools.partial(_run_checks, device, left, progress), _TIMEOUT_S, variables)
            except IsolatedError as error:
                failed = progress.read_text(encoding="utf-8")
                yield failed, error
                left = [] if failed == BASICS else left[left.index(failed) + 1 :]


def _run_checks(device: DeviceInfo, names: Sequence[str], progress: Path) -> None:
    import jax

    from anygpu.plugin.guard import basics, checks

    global target_on_trial
    for name in names:
        progress.write_text(name, encoding="utf-8")
        others = [each for each in features.features_of(device.target) if each != name]
        target_on_trial = features.without(device.target, others)
        jax.clear_caches()
        if name != BASICS:
            checks.check_feature(name, target_on_trial)
            continue
        checks.check_long_loops(target_on_trial)
        if device.kind != "cpu":  # our own tests run on those drivers
            basics.check_basics()
