"""Our own declarations of Vulkan and SPIR-V, beside the Khronos headers."""

import enum
import json
import re
import subprocess
from pathlib import Path

from support import needs, vulkan_folder

from anygpu.compiler.emit.spirv import grammar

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


def test_every_number_of_spirv():
    needs("vulkan")
    folder = vulkan_folder() / "include/spirv/unified1"
    core, library = (
        json.loads((folder / f"{name}.grammar.json").read_text()) for name in ("spirv.core", "extinst.glsl.std.450")
    )
    theirs = {
        kind["kind"]: {x["enumerant"]: int(str(x["value"]), 0) for x in kind.get("enumerants", [])}
        for kind in core["operand_kinds"]
    }
    theirs["Op"] = {each["opname"].removeprefix("Op"): each["opcode"] for each in core["instructions"]}
    theirs["GLSLstd450"] = {each["opname"]: each["opcode"] for each in library["instructions"]}
    kinds = [each for each in vars(grammar).values() if isinstance(each, enum.EnumType) and len(each)]
    assert len(kinds) > 15
    for kind in kinds:
        assert {each.name: each.value for each in kind}.items() <= theirs[kind.__name__].items()
