"""Failures that a user can act on. Their messages are shown as they are, without a traceback."""


class AnygpuError(Exception):
    """The message names the cause and the way out."""


class UnsupportedError(AnygpuError):
    """The program needs an operation or a type that we, or this device, cannot run."""


class OutOfMemoryError(AnygpuError):
    """The program needs more memory than the device has."""
