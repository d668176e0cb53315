"""List the devices without trusting the drivers not to crash, and say what is wrong with those that fail."""

import functools
from collections.abc import Iterator
from dataclasses import dataclass

from anygpu.errors import AnygpuError
from anygpu.runtime.devices.driver_libraries import DriverLibrary, driver_libraries
from anygpu.runtime.devices.survey import DeviceInfo, Survey, survey_libraries
from anygpu.runtime.isolation import IsolatedError, ProcessLostError, isolated
from anygpu.tools.diagnosis.finding import Finding


@dataclass(frozen=True, slots=True)
class Inventory:
    devices: tuple[DeviceInfo, ...]
    findings: tuple[Finding, ...]  # one for each driver


def take_inventory(timeout_s: float = 60) -> Inventory:
    libraries = driver_libraries()
    try:
        return _inventory(libraries, _survey(libraries, timeout_s), lost={})
    except ProcessLostError:
        pass
    lost = dict(_lost_alone(libraries, timeout_s))
    try:
        survey = _survey(tuple(library for library in libraries if library not in lost), timeout_s)
    except ProcessLostError as error:
        paths = ", ".join(library.path for library in libraries)
        raise AnygpuError(f"Each of {paths} loads alone, but a process with all of them {error}.") from None
    return _inventory(libraries, survey, lost)


def _survey(libraries: tuple[DriverLibrary, ...], timeout_s: float) -> Survey:
    return isolated(functools.partial(survey_libraries, libraries), timeout_s)


def _lost_alone(libraries: tuple[DriverLibrary, ...], timeout_s: float) -> Iterator[tuple[DriverLibrary, str]]:
    for library in libraries:
        try:
            _survey((library,), timeout_s)
        except IsolatedError as error:
            yield library, str(error)


def _inventory(libraries: tuple[DriverLibrary, ...], survey: Survey, lost: dict[DriverLibrary, str]) -> Inventory:
    problems = {problem.library: problem.message for problem in survey.problems}

    def finding(library: DriverLibrary) -> Finding:
        name, source = f"The driver {library.path}", library.registered_in
        fix = f"Reinstall it, or remove its entry: {source}." if source else "Reinstall or update it."
        if library in lost:
            message = f"{name} {lost[library]}. It would do the same to JAX."
            return Finding("driver", "error", message, fix)
        if library.path in problems:
            return Finding("driver", "warning", f"{name} cannot be used: {problems[library.path]}", fix)
        offered = ", ".join(device.id for device in survey.devices if device.library == library.path)
        return Finding("driver", "ok", f"{name} offers {offered or 'no device'}.")

    return Inventory(survey.devices, tuple(map(finding, libraries)))
