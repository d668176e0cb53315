"""The wheel that `pod install` sends."""

import subprocess
import sys
import zipfile

import pytest
from support import needs

from anygpu.pod import archives
from anygpu.runtime.core import building


def test_a_host_that_cannot_load_our_library_builds_its_own(tmp_path):
    needs("cc")
    wheel = archives.write_own_wheel(tmp_path)
    assert wheel.name.endswith("-py3-none-any.whl")
    with zipfile.ZipFile(wheel) as opened:
        opened.extractall(tmp_path)
    library = tmp_path / "anygpu/runtime/core" / building.library_name(sys.platform)
    library.write_bytes(b"for another system")
    for says_so in (True, False):
        done = subprocess.run([sys.executable, "-m", building.__name__], cwd=tmp_path, capture_output=True, check=True)
        assert (b"Building" in done.stdout) == says_so


@pytest.mark.parametrize(("system", "flag"), [(["cc"], "-march=x86-64"), (None, "-mcpu=baseline")])
def test_the_library_is_for_the_oldest_processor(monkeypatch, system, flag):
    monkeypatch.setattr(building, "system_compiler", lambda: system)
    monkeypatch.setattr(building.platform, "machine", lambda: "x86_64")
    assert flag in building.compiler_for("")
