"""Trust a Metal device only after another process has run checked kernels on it, and remember the verdict."""

import dataclasses
import functools
import json
import logging
import os
import tempfile
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from anygpu import settings
from anygpu.plugin import caching
from anygpu.runtime.cache.disk import cache_key
from anygpu.runtime.core.library import library_path
from anygpu.runtime.devices import choice
from anygpu.runtime.devices.survey import DeviceInfo
from anygpu.runtime.isolation import IsolatedError, isolated

_FORMAT = "Metal verdict 1"
_TIMEOUT_S = 300


@dataclass(frozen=True, slots=True)
class Verdict:
    """Each failure is a predicate, such as `crashed with SIGSEGV`, or empty."""

    failure: str = ""
    matrix_failure: str = ""  # with matrix units, where all is well without them

    def __str__(self) -> str:
        if self.failure:
            return f"its self-test {self.failure.rstrip('.')}"
        if self.matrix_failure:
            return f"its matrix units are not used, as a self-test with them {self.matrix_failure.rstrip('.')}"
        return "it passed its self-test"


# Set only in the process that runs the checks, which must not start another.
_on_trial: Verdict | None = None


def choose(
    devices: Sequence[DeviceInfo],
    current: settings.Settings,
    verdict_of: Callable[[DeviceInfo], Verdict | None] | None = None,
) -> choice.Choice:
    """`choice.choose`, less what fails. Without `verdict_of`, it tests what is untested and warns of a substitute."""
    made = choice.choose(devices, current)
    verdicts = {each: (verdict_of or _verdict)(each) for each in dict.fromkeys(made.devices) if each.api == "metal"}
    for device, verdict in verdicts.items():
        if verdict and verdict.failure:
            others = [other for other in devices if other.api != "metal"]
            problem = f"Metal cannot be used on {device.name}: {verdict}."
            if current.device or not others:
                asked = f"{current.device_source} asks for {device.id}. " if current.device else ""
                raise choice.NoDeviceError(f"{asked}{problem} Run `anygpu doctor`.")
            made = choice.choose(others, current)
            if not verdict_of:
                summary = problem.splitlines()[0]  # a compiler's log may follow
                message = "anygpu: %s Using %s through OpenCL. Run `anygpu doctor`."
                logging.getLogger("anygpu").warning(message, summary, made.devices[0].name)
            return dataclasses.replace(made, reason="Metal failed its self-test")
    return dataclasses.replace(made, devices=tuple(_trusted(each, verdicts.get(each)) for each in made.devices))


def remembered(device: DeviceInfo) -> Verdict | None:
    data = caching.disk_cache().get(_key(device))
    return Verdict(*json.loads(data)) if data else None


def examine(device: DeviceInfo) -> Verdict:
    """Run the checks, whatever is remembered. Matrix units may crash the process, so a second goes without them."""
    verdict = Verdict(_failure_under(Verdict(), device))
    if verdict.failure and device.target.has_matrix_units:
        plain = Verdict(matrix_failure=verdict.failure)
        verdict = Verdict(failure) if (failure := _failure_under(plain, device)) else plain
    caching.disk_cache().put(_key(device), json.dumps(dataclasses.astuple(verdict)).encode())
    return verdict


def _verdict(device: DeviceInfo) -> Verdict:
    return _on_trial or remembered(device) or examine(device)


def _trusted(device: DeviceInfo, verdict: Verdict | None) -> DeviceInfo:
    if verdict and verdict.matrix_failure:
        return dataclasses.replace(device, target=dataclasses.replace(device.target, has_matrix_units=False))
    return device


def _key(device: DeviceInfo) -> str:
    """The target has the card's name and the system's version."""
    return cache_key(_FORMAT, caching.compiler_key(), library_path().read_bytes(), device.target)


def _failure_under(assumed: Verdict, device: DeviceInfo) -> str:
    # The verdict serves every later program, so this one's settings must have no say in it.
    variables: dict[str, str | None] = {
        name: None for name in os.environ if name.startswith(("JAX_", "XLA_", "ANYGPU_"))
    }
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder:
        variables |= {"JAX_PLATFORMS": "anygpu,cpu", "ANYGPU_DEVICE": device.id, "ANYGPU_CACHE_DIR": folder}
        variables["ANYGPU_CONFIG"] = os.path.join(folder, "settings.toml")
        try:
            isolated(functools.partial(_run_checks, assumed), _TIMEOUT_S, variables)
        except IsolatedError as error:
            return str(error)
    return ""


def _run_checks(assumed: Verdict) -> None:
    from anygpu.plugin import metal_checks

    global _on_trial
    _on_trial = assumed
    metal_checks.run_checks()
