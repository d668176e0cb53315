"""Build the C core into the package: as hatchling's hook, or by `python hatch_build.py` in a checkout.

ANYGPU_BUILD_TARGET names one of TARGETS, to build a wheel for that system with zig.
"""

import os
import runpy
import sys
import tempfile
from collections.abc import Sequence
from pathlib import Path
from types import SimpleNamespace
from typing import Any

from hatchling.builders.hooks.plugin.interface import BuildHookInterface
from packaging import tags

ROOT = Path(__file__).parent
# By name: zig's target, and the wheel's platform tag.
TARGETS = {
    "linux-x86_64": ("x86_64-linux-gnu.2.17", "manylinux_2_17_x86_64"),
    "linux-arm64": ("aarch64-linux-gnu.2.17", "manylinux_2_17_aarch64"),
    "macos-arm64": ("aarch64-macos.11.0", "macosx_11_0_arm64"),
    "windows-x64": ("x86_64-windows-gnu", "win_amd64"),
}

# By its path, since the package is not installed yet.
building = SimpleNamespace(**runpy.run_path(str(ROOT / "src/anygpu/runtime/core/building.py")))


def build_in_place(extra_flags: Sequence[str] = ()) -> None:
    building.build_library(building.HERE / building.library_name(sys.platform), extra_flags=extra_flags)


def _wheel_target() -> str:
    target = os.environ.get("ANYGPU_BUILD_TARGET", "")
    if target and target not in TARGETS:
        raise SystemExit(f"ANYGPU_BUILD_TARGET is {target!r}; expected one of {', '.join(TARGETS)}.")
    return target


def _native_tag() -> str:
    if sys.platform == "darwin":  # a universal Python would claim an architecture that we did not build
        return f"macosx_11_0_{os.uname().machine}"
    return next(tag for tag in tags.platform_tags() if "manylinux" not in tag and "musllinux" not in tag)


class CoreBuildHook(BuildHookInterface):  # type: ignore[type-arg]
    def dependencies(self) -> list[str]:
        # zig is a large download, so ask for it only when it is needed.
        return ["ziglang"] if _wheel_target() or not building.system_compiler() else []

    def initialize(self, version: str, build_data: dict[str, Any]) -> None:
        self._folder = tempfile.TemporaryDirectory()
        if version == "editable":
            build_in_place()
            return
        target = _wheel_target()
        system = TARGETS[target][0] if target else ""
        library = Path(self._folder.name, building.library_name(system or sys.platform))
        building.build_library(library, system)
        build_data["force_include"][str(ROOT / "core")] = "anygpu/runtime/core/sources"
        build_data["force_include"][str(library)] = f"anygpu/runtime/core/{library.name}"
        build_data["pure_python"] = False
        build_data["tag"] = f"py3-none-{TARGETS[target][1] if target else _native_tag()}"

    def finalize(self, version: str, build_data: dict[str, Any], artifact_path: str) -> None:
        self._folder.cleanup()


if __name__ == "__main__":
    build_in_place(["-Werror", *sys.argv[1:]])
