"""Descriptions of devices that this machine does not have."""

from anygpu.ir.target import Target
from anygpu.runtime.devices.survey import DeviceInfo


def device(id, name, kind="discrete", gibibytes=8, platform="vendor's", location="", vendor=""):
    return DeviceInfo(
        id=id,
        api=id.partition(":")[0],
        name=name,
        vendor=vendor,
        kind=kind,
        memory_bytes=gibibytes << 30,
        driver_version="1.0",
        has_f64=False,
        has_f16=False,
        identity=f"{name} {location}",
        target=Target(),
        platform=platform,
        location=location,
    )
