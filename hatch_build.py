"""Build the C core into the package: as hatchling's hook, or by `python hatch_build.py` in a checkout.

ANYGPU_BUILD_TARGET names one of TARGETS, to build a wheel for that system with zig.
"""

import os
import shlex
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from hatchling.builders.hooks.plugin.interface import BuildHookInterface
from packaging import tags

ROOT = Path(__file__).parent
ZIG = (sys.executable, "-m", "ziglang", "cc")
# By name: zig's target, and the wheel's platform tag.
TARGETS = {
    "linux-x86_64": ("x86_64-linux-gnu.2.17", "manylinux_2_17_x86_64"),
    "linux-arm64": ("aarch64-linux-gnu.2.17", "manylinux_2_17_aarch64"),
    "macos-arm64": ("aarch64-macos.11.0", "macosx_11_0_arm64"),
    "windows-x64": ("x86_64-windows-gnu", "win_amd64"),
}
FLAGS = ("-std=c11", "-O2", "-Wall", "-Wextra", "-shared", "-fvisibility=hidden")


def library_name(system: str) -> str:
    """`system` is a key of TARGETS or `sys.platform`."""
    suffix = ".dll" if system.startswith("win") else ".dylib" if system.startswith(("macos", "darwin")) else ".so"
    return f"libanygpu{suffix}"


def system_compiler() -> list[str] | None:
    """One that takes GCC's flags and can link: macOS has a `cc` even where Xcode's tools are missing."""
    named = shlex.split(os.environ.get("CC", ""))
    for command in [named] if named else [] if os.name == "nt" else [["cc"], ["gcc"], ["clang"]]:
        if shutil.which(command[0]) and _links(command):
            return command
    return None


def _links(compiler: Sequence[str]) -> bool:
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "probe.c").write_text("#include <stdatomic.h>\n#include <stdio.h>\nint main(void) { return 0; }\n")
        return subprocess.run([*compiler, "probe.c"], cwd=folder, capture_output=True, check=False).returncode == 0


def build_library(output: Path, target: str = "", extra_flags: Sequence[str] = ()) -> None:
    compiler = [*ZIG, "-s", "-target", TARGETS[target][0]] if target else system_compiler() or [*ZIG, "-s"]
    system = target or sys.platform
    libraries = [] if system.startswith("win") else ["-fPIC", "-pthread", "-ldl"]
    sources = sorted(str(path) for path in ROOT.glob("core/**/*.c"))
    # A running program may have the old library loaded, so the new one takes its place in one step.
    with tempfile.TemporaryDirectory(dir=output.parent) as folder:
        built = Path(folder, output.name)
        command = [*compiler, *FLAGS, *extra_flags, f"-I{ROOT / 'core'}", *sources, "-o", str(built), *libraries]
        subprocess.run(command, check=True)
        built.replace(output)


def build_in_place(extra_flags: Sequence[str] = ()) -> None:
    build_library(ROOT / "src/anygpu/runtime/core" / library_name(sys.platform), extra_flags=extra_flags)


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
        return ["ziglang"] if _wheel_target() or not system_compiler() else []

    def initialize(self, version: str, build_data: dict[str, Any]) -> None:
        self._folder = tempfile.TemporaryDirectory()
        if version == "editable":
            build_in_place()
            return
        target = _wheel_target()
        library = Path(self._folder.name, library_name(target or sys.platform))
        build_library(library, target)
        build_data["force_include"][str(library)] = f"anygpu/runtime/core/{library.name}"
        build_data["pure_python"] = False
        build_data["tag"] = f"py3-none-{TARGETS[target][1] if target else _native_tag()}"

    def finalize(self, version: str, build_data: dict[str, Any], artifact_path: str) -> None:
        self._folder.cleanup()


if __name__ == "__main__":
    build_in_place(["-Werror", *sys.argv[1:]])
