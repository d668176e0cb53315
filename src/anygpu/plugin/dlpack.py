"""DLPack, by copy: no other library could use our buffers, so they are offered as host memory."""

from typing import Any

import jax

from anygpu import compat
from anygpu.plugin import PLATFORM

_HOST = (1, 0)  # DLPack's CPU, and its first device


def export_by_copy() -> None:
    array_class = compat.array_class()
    export, locate = array_class.__dlpack__, array_class.__dlpack_device__

    def __dlpack__(array: Any, **keywords: Any) -> Any:
        if not _is_ours(array):
            return export(array, **keywords)
        if keywords.get("copy") is False:
            raise BufferError("An array on anygpu can be exported only by copy.")
        return export(jax.device_put(array, jax.local_devices(backend="cpu")[0]), **keywords)

    def __dlpack_device__(array: Any) -> Any:
        return _HOST if _is_ours(array) else locate(array)

    array_class.__dlpack__, array_class.__dlpack_device__ = __dlpack__, __dlpack_device__


def _is_ours(array: Any) -> bool:
    return [device.platform for device in array.sharding.device_set] == [PLATFORM]
