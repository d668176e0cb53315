"""Checks of what is installed and set, apart from the drivers."""

import difflib
import functools
import importlib
import importlib.util
import pkgutil
import re
import sys
import tempfile
from collections.abc import Iterator, Mapping
from importlib import metadata

from anygpu import settings
from anygpu.plugin import PLATFORM
from anygpu.runtime.cache.disk import DiskCache
from anygpu.runtime.isolation import IsolatedError, isolated
from anygpu.tools.diagnosis.finding import Finding
from anygpu.tools.diagnosis.hardware import System

OLDEST_JAX = "0.10.2"
NEWEST_TESTED_JAX = "0.12.2"

# What each variable keeps from us when it is set.
_FILTERS = {
    "OCL_ICD_VENDORS": "the OpenCL drivers that the system has registered",
    "CUDA_VISIBLE_DEVICES": "NVIDIA GPUs",
    "ROCR_VISIBLE_DEVICES": "AMD GPUs",
    "GPU_DEVICE_ORDINAL": "AMD GPUs",
}


def installed_version(package: str) -> str | None:
    try:
        return metadata.version(package)
    except metadata.PackageNotFoundError:
        return None


def _release(version: str) -> tuple[int, ...]:
    return tuple(map(int, re.findall(r"\d+", version)[:3]))


def check_versions(system: System, jax: str | None, jaxlib: str | None) -> Finding:
    python = ".".join(map(str, sys.version_info[:3]))
    found = f"Python {python}, jax {jax or 'missing'}, jaxlib {jaxlib or 'missing'}"
    found += f", jax-anygpu {installed_version('jax-anygpu')}, on {system.platform} {system.machine}."
    if not jax or not jaxlib or min(_release(jax), _release(jaxlib)) < _release(OLDEST_JAX):
        fix = f'Run `pip install --upgrade "jax>={OLDEST_JAX}"`.'
        if (system.platform, system.machine) == ("darwin", "x86_64"):
            fix = "Intel Macs have no current jaxlib. On Apple silicon, use an arm64 Python and not Rosetta."
        return Finding("versions", "error", f"{found} We need jax and jaxlib {OLDEST_JAX} or later.", fix)
    if _release(jaxlib) > _release(jax):
        return Finding("versions", "error", f"{found} jaxlib is newer than jax.", f"Run `pip install jax=={jaxlib}`.")
    if _release(jax) > _release(NEWEST_TESTED_JAX):
        fix = f"If something fails, upgrade jax-anygpu or run `pip install jax=={NEWEST_TESTED_JAX}`."
        return Finding("versions", "warning", f"{found} We have tested jax up to {NEWEST_TESTED_JAX}.", fix)
    return Finding("versions", "ok", found)


def check_variables(environment: Mapping[str, str]) -> Iterator[Finding]:
    for variable in ("JAX_PLATFORMS", "JAX_PLATFORM_NAME"):
        value = environment.get(variable, "")
        fix = f"Unset it, or set {variable}={PLATFORM}."
        if value and PLATFORM not in value.split(","):
            yield Finding("variables", "error", f"{variable}={value} hides anygpu from JAX.", fix)
        elif value and not value.startswith(PLATFORM):
            yield Finding("variables", "warning", f"{variable}={value} puts another platform before anygpu.", fix)
    for variable, hidden in _FILTERS.items():
        if variable in environment:
            message = f"{variable}={environment[variable]} may hide {hidden}."
            yield Finding("variables", "warning", message, "Unset it if a device is missing.")
    for variable in environment.keys() - set(settings.VARIABLES):
        for meant in difflib.get_close_matches(variable.upper(), settings.VARIABLES, n=1, cutoff=0.85):
            yield Finding("variables", "warning", f"{variable} is not a variable that we read.", f"Set {meant}.")


def check_plugins(timeout_s: float = 60) -> Iterator[Finding]:
    """JAX finds plug-ins by entry point, and as modules of the namespace `jax_plugins`."""
    entries = metadata.entry_points(group="jax_plugins")
    packages = {entry.value: entry.dist.name if entry.dist else entry.name for entry in entries}
    if namespace := importlib.util.find_spec("jax_plugins"):
        for module in pkgutil.iter_modules(namespace.submodule_search_locations or [], "jax_plugins."):
            packages.setdefault(module.name, f"the package of {module.name}")
    if packages.pop("anygpu.plugin", None) is None:
        message = "jax-anygpu is not installed in this environment, so JAX cannot find it."
        yield Finding("plug-ins", "error", message, "Install it with pip; being on PYTHONPATH is not enough.")
    for name, package in packages.items():
        try:
            isolated(functools.partial(_initialise_plugin, name), timeout_s)
            yield Finding("plug-ins", "ok", f"The JAX plug-in {name} loads.")
        except IsolatedError as error:
            yield Finding("plug-ins", "warning", f"The JAX plug-in {name} {error}", f"Mend or uninstall {package}.")


def _initialise_plugin(name: str) -> None:
    importlib.import_module(name).initialize()


def check_cache(cache: DiskCache) -> Finding:
    fix = "Set ANYGPU_CACHE_DIR to a folder that only you can write."
    try:
        cache.folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        with tempfile.TemporaryFile(dir=cache.folder) as file:
            file.write(b"probe")
        problem = "" if cache.is_private() else "can be written by other users, so it is not used"
    except OSError as error:
        problem = f"cannot be written ({error.strerror})"
    if problem:
        return Finding("cache", "warning", f"The cache {cache.folder} {problem}. Every run will compile anew.", fix)
    return Finding("cache", "ok", f"The cache {cache.folder} can be written.")
