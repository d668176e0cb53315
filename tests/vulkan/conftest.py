import functools
import subprocess
from pathlib import Path

import pytest
from support import needs, run_script, vulkan_folder


@pytest.fixture(scope="session")
def on_vulkan():
    """`run_script` on lavapipe, under the validation layers."""
    needs("vulkan")
    return functools.partial(run_script, driver="vulkan")


@pytest.fixture(scope="session")
def on_altered_vulkan(on_vulkan, tmp_path_factory):
    """The same, behind altered_loader.c."""
    needs("gcc")
    folder, real = tmp_path_factory.mktemp("loader"), vulkan_folder()
    flags = ["-shared", "-fPIC", f"-I{real / 'include'}", f'-DREAL_LOADER="{real / "lib/libvulkan.so.1"}"']
    subprocess.run(
        ["gcc", *flags, Path(__file__).with_name("altered_loader.c"), "-o", folder / "libvulkan.so.1"], check=True
    )
    return functools.partial(on_vulkan, LD_LIBRARY_PATH=f"{folder}:{real / 'lib'}")
