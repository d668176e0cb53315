"""With this folder on PYTHONPATH, Python finds the double where a Mac has Metal. anygpu itself never looks for it."""

import os

from anygpu.runtime.devices import driver_libraries

_on_this_system = driver_libraries.system_libraries
_double = driver_libraries.DriverLibrary("metal", os.environ["METAL_DOUBLE_LIBRARY"])
driver_libraries.system_libraries = lambda *platform: [_double] * (not platform) + _on_this_system(*platform)
