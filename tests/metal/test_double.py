"""The double catches the mistakes that it is there for, and agrees with the driver on every method's type."""

import subprocess
from pathlib import Path

import metal_double
import pytest
from support import run_script

from anygpu.runtime.devices.survey import list_devices

CORE = Path(__file__).parents[2] / "core"
COMPARISON = """
#include <stdio.h>
#include "drivers/metal/api.h"
#include "signature.h"
extern "C" const char *double_signature(const char *);
#define PRINT(name, selector, Result, ...) \\
  printf("%s %s %s\\n", selector, signature((Result(*)(__VA_ARGS__))0).c_str(), double_signature(selector) ?: "none");
int main() { METAL_MESSAGES(PRINT) }
"""
MESSAGES = """
import ctypes, os
from ctypes import c_uint64, c_void_p
objc = ctypes.CDLL(os.environ["LIBRARY"])
for name in "objc_msgSend objc_getClass sel_registerName objc_autoreleasePoolPush MTLCreateSystemDefaultDevice".split():
    getattr(objc, name).restype = c_void_p
def send(receiver, selector, *words):
    return objc.objc_msgSend(*map(c_void_p, (receiver, objc.sel_registerName(selector.encode()), *words)))
objc.objc_autoreleasePoolPush()
device, options = objc.MTLCreateSystemDefaultDevice(), send(objc.objc_getClass(b"MTLCompileOptions"), "new")
"""


def test_every_message_has_the_type_of_the_doubles_method(double, tmp_path):
    command = ["clang++", "-std=c++17", f"-I{CORE}", f"-I{metal_double.SOURCES}", "-xc++", "-", "-xnone", double]
    subprocess.run([*command, "-o", tmp_path / "compare"], input=COMPARISON, text=True, check=True)
    rows = [line.split() for line in subprocess.check_output([tmp_path / "compare"], text=True).splitlines()]
    assert len(rows) > 40
    assert [row for row in rows if row[1] != row[2]] == []


def test_the_driver_sends_messages_only_through_the_table():
    driver = (CORE / "drivers" / "metal" / "driver.c").read_text()
    assert (driver.count("runtime.objc_msgSend"), driver.count("sel_registerName")) == (1, 1)


@pytest.mark.parametrize(
    ("mistake", "complaint"),
    [
        ("send(device, 'newQueue')", "unknown selector newQueue"),
        ("send(options, 'release'); send(options, 'retain')", "used after its last release"),
        ("", "1 of MTLCompileOptions leaked"),
        ("send(device, 'newBufferWithLength:options:', 1 << 40, 0)", "beyond the limit"),
    ],
)
def test_a_mistake_is_rejected(double, mistake, complaint):
    process = run_script(MESSAGES + mistake, check=False, LIBRARY=double)
    assert process.returncode == 70
    assert complaint in process.stderr


def test_users_never_see_it(double):
    assert "Test double" not in [device.name for device in list_devices()]
