"""Builds the sdist and a wheel for every system into dist/, from any one of them. Needs `pip install build`."""

import os
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).parents[1]
TARGETS = ("linux-x86_64", "linux-arm64", "macos-arm64", "windows-x64")


def main():
    command = [sys.executable, "-m", "build", str(ROOT), *sys.argv[1:]]
    subprocess.run([*command, "--sdist"], check=True)
    for target in TARGETS:
        subprocess.run([*command, "--wheel"], env=os.environ | {"ANYGPU_BUILD_TARGET": target}, check=True)


if __name__ == "__main__":
    main()
