"""The PJRT plug-in. JAX imports this and calls `initialize` whatever platform is wanted, so it does very little."""

import logging
from collections.abc import Callable
from typing import Any

from anygpu import features
from anygpu.errors import AnygpuError

PLATFORM = "anygpu"

_VENDORS = ("cuda", "rocm", "oneapi")


def initialize() -> None:
    import jax

    wanted = getattr(jax.config, "jax_platforms", None)
    if not wanted:
        _register_by_default_rules()
        return
    platforms = wanted.split(",")
    if PLATFORM in platforms and "cpu" not in platforms:
        # JAX hands a callback its arguments on the CPU device. Coming last, the CPU takes over nothing.
        jax.config.update("jax_platforms", f"{wanted},cpu")
    _register(_start, priority=0, fail_quietly=False)


def _register(start: Callable[[], Any], priority: int, fail_quietly: bool) -> None:
    """JAX calls `start` when it starts its back ends, if our platform is wanted."""
    from jax.extend.backend import register_backend_factory

    register_backend_factory(PLATFORM, start, priority=priority, fail_quietly=fail_quietly)


def _register_by_default_rules() -> None:
    from anygpu import settings
    from anygpu.runtime.devices.choice import Priority

    try:
        is_chosen = bool(settings.load().device)
    except settings.SettingsError:
        is_chosen = True  # it may be: starting will report the error
    if is_chosen:
        _register(_start, Priority.FIRST, fail_quietly=False)
    else:
        _register(_or_warn(_start_on_gpu), Priority.BEHIND_VENDOR_PLUGINS, fail_quietly=True)


def _start(gpus_only: bool = False) -> Any:
    try:
        from anygpu.plugin import startup

        return startup.start(gpus_only)
    except features.MISFITS as error:
        raise AnygpuError(f"{features.describe_misfit('its devices', error)} JAX_PLATFORMS=cpu still works.") from error


def _start_on_gpu() -> Any:
    from anygpu.runtime.devices.driver_libraries import driver_libraries

    if driver_libraries(gpus_only=True):
        from anygpu.runtime.devices.survey import list_devices

        if any(device.kind != "cpu" for device in list_devices(gpus_only=True)):
            return _start(gpus_only=True)
    raise AnygpuError("no GPU was found (JAX_PLATFORMS=anygpu runs on a CPU driver)")


def _or_warn(start: Callable[[], Any]) -> Callable[[], Any]:
    def start_or_warn() -> Any:
        try:
            return start()
        except AnygpuError as error:
            if not _has_vendor_plugin():
                logging.getLogger("anygpu").warning("anygpu is not in use: %s. Run `anygpu doctor`.", error)
            raise

    return start_or_warn


def _has_vendor_plugin() -> bool:
    from importlib.metadata import entry_points

    return any(vendor in entry.value for entry in entry_points(group="jax_plugins") for vendor in _VENDORS)
