"""Builds the double of Metal, and runs a command with it as the device: `python tests/metal_double.py pytest ...`."""

import os
import platform
import subprocess
import sys
import tempfile
from pathlib import Path

SOURCES = Path(__file__).parent / "metal" / "double"
RUNS_HERE = (sys.platform, platform.machine()) == ("linux", "x86_64")


def build(folder):
    """The library's path. Like Metal, it keeps what it has compiled: in the same folder."""
    library = folder / "libmetal_double.so"
    places = {"PYTHON": sys.executable, "COMPILER": SOURCES / "compile.py", "FOLDER": folder}
    flags = ["-std=c++17", "-fPIC", "-fvisibility=hidden", "-Wall", "-Werror"]
    flags += [f'-D{name}="{place}"' for name, place in places.items()]
    # Only the scheduler is worth the optimiser's time.
    subprocess.run(["clang++", *flags, "-O2", "-c", SOURCES / "gpu.cpp", "-o", folder / "gpu.o"], check=True)
    rest = [SOURCES / "objc.cpp", SOURCES / "metal.cpp", folder / "gpu.o"]
    subprocess.run(["clang++", *flags, "-shared", *rest, "-o", library], check=True)
    return library


def variables(library):
    """For a process, and those that it starts, to run on the double."""
    paths = [str(SOURCES / "site"), str(Path(__file__).parent), *filter(None, [os.getenv("PYTHONPATH")])]
    return {"METAL_DOUBLE_LIBRARY": str(library), "PYTHONPATH": os.pathsep.join(paths), "ANYGPU_DEVICE": "metal"}


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        environment = os.environ | variables(build(Path(folder))) | {"ANYGPU_CACHE_DIR": f"{folder}/cache"}
        sys.exit(subprocess.run(sys.argv[1:], env=environment, check=False).returncode)
