"""Run JAX on any GPU that has an OpenCL, Metal or Vulkan driver."""

from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from anygpu.plugin.lowerings.raw_kernel import kernel

__all__ = ["kernel"]


def __getattr__(name: str) -> Any:
    """JAX and the command import this package, and must not wait for what they do not use."""
    if name == "kernel":
        from anygpu.plugin.lowerings.raw_kernel import kernel

        return kernel
    raise AttributeError(f"module 'anygpu' has no attribute {name!r}")
