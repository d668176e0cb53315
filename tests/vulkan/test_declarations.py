"""Our own declarations of Vulkan and SPIR-V, beside the Khronos headers."""

import re
import subprocess
from pathlib import Path

from support import needs, vulkan_folder

CORE = Path(__file__).parents[2] / "core"


def printed(expressions, header, folder, tmp_path):
    lines = "".join(f'printf("%s %lld\\n", "{each}", (long long)({each}));' for each in expressions)
    source = f"#include <stddef.h>\n#include <stdio.h>\n#include <{header}>\nint main(void) {{ {lines} }}"
    subprocess.run(["gcc", f"-I{folder}", "-xc", "-", "-o", tmp_path / "print"], input=source, text=True, check=True)
    return subprocess.check_output([tmp_path / "print"], text=True).splitlines()


def test_every_constant_and_member(tmp_path):
    needs("gcc", "vulkan")
    header = (CORE / "drivers/vulkan/api.h").read_text()
    expressions = re.findall(r"(VK_\w+) = ", header)
    for members, name in re.findall(r"typedef struct \{([^#}]*)\} (Vk\w+);", header):
        used = re.findall(r"\b(?!unused|VK_HEAD)(\w+)(?:\[\d+\])?[,;]", members)
        expressions += [f"sizeof({name})", *(f"offsetof({name}, {member})" for member in used)]
        expressions += [f"sizeof((({name} *)0)->{member})" for member in used]
    assert len(expressions) > 400
    ours = printed(expressions, "drivers/vulkan/api.h", CORE, tmp_path)
    assert ours == printed(expressions, "vulkan/vulkan_core.h", vulkan_folder() / "include", tmp_path)
