"""`compile.py LIBRARY [FLAG...]` compiles the Metal source in LIBRARY.metal with clang, or prints why it cannot.

The kernels' text stays as it is, but that threadgroup variables become static. Each kernel gains an entry point
that reads its attributes. This runs for every build, so it imports little.
"""

import os
import re
import sys

KERNEL = re.compile(r"(?:\[\[kernel\b[^\]]*\]\]|(?:\[\[[^\]]*\]\]\s*)?\bkernel)\s+void\s+(\w+)\(([^{]*)\)\s*\{")
PARAMETER = re.compile(r"\s*(.*?)\w+\s*\[\[(\w+)(?:\((\d+)\))?\]\]\s*", re.DOTALL)
THREADGROUP_VARIABLE = re.compile(r"\bthreadgroup(?=\s[\w\s]+[\[;,])")
POSITIONS = {
    "thread_position_in_threadgroup": "vector(t.position)",
    "threadgroup_position_in_grid": "vector(t.group)",
    "threads_per_threadgroup": "vector(t.group_size)",
    "threadgroups_per_grid": "vector(t.groups)",
    "threads_per_grid": "vector(t.groups) * vector(t.group_size)",
    "thread_position_in_grid": "vector(t.group) * vector(t.group_size) + vector(t.position)",
}
INDICES = {
    "thread_index_in_threadgroup": "t.index",
    "thread_index_in_simdgroup": "t.index % SIMD_WIDTH",
    "simdgroup_index_in_threadgroup": "t.index / SIMD_WIDTH",
}
FLAGS = (
    "-x c++ -std=c++14 -O1 -mavx2 -mfma -mf16c -fPIC -shared -nostdlib -nostdinc -fno-exceptions -fno-math-errno"
    " -fsanitize=array-bounds,integer-divide-by-zero -fsanitize-trap=all -w -Wl,--no-undefined"
)


def argument(parameter, slots):
    found = PARAMETER.fullmatch(parameter)
    if not found:
        sys.exit(f"error: the parameter `{parameter.strip()}` has no attribute")
    declared, attribute, slot = found.groups()
    if attribute == "buffer":
        if int(slot) > 30 or int(slot) in slots or not re.search(r"\b(device|constant)\b", declared):
            sys.exit(f"error: `{parameter.strip()}` needs an address space, and an index of its own from 0 to 30")
        slots.add(int(slot))
        return f"Argument<{declared}>::of(t.arguments[{slot}])"
    if attribute not in POSITIONS | INDICES:
        sys.exit(f"error: unknown attribute {attribute}")
    return INDICES.get(attribute) or f"Position{{{POSITIONS[attribute]}}}"


def entry_point(head, meets):
    name, slots = head[1], set()
    arguments = ", ".join(argument(parameter, slots) for parameter in head[2].split(",") if parameter.strip())
    limit = re.search(r"max_total_threads_per_threadgroup\((\d+)\)", head[0])
    return f"""
extern "C" __attribute__((weak, visibility("hidden"))) char __start_in_{name}[], __stop_in_{name}[];
extern "C" const Kernel entry_{name} = {{
    [](const Thread &t) {{ ::{name}({arguments}); }}, {sum(1 << slot for slot in slots)}u,
    {limit[1] if limit else 1024}, {int(meets)}, __start_in_{name}, __stop_in_{name}}};"""


def translate(source):
    heads = list(KERNEL.finditer(source))
    starts = [*(head.start() for head in heads), len(source)]
    parts, entries = [source[: starts[0]]], []
    for head, end in zip(heads, starts[1:], strict=True):
        body = source[head.end() : end]
        static = f'static __attribute__((used, aligned(16), section("in_{head[1]}"))) threadgroup'
        signature = re.sub(r"\[\[[^\]]*\]\]", "", head[0])
        parts.append(f"static {signature}{THREADGROUP_VARIABLE.sub(static, body)}")
        entries.append(entry_point(head, bool(re.search(r"_barrier|\bsimd", parts[0] + body))))
    return "\n".join(["".join(parts), "#include <metal_stdlib>", "namespace stand_in {", *entries, "}"])


if __name__ == "__main__":
    library, *flags = sys.argv[1:]
    with open(f"{library}.metal") as source, open(f"{library}.cpp", "w") as translated:
        translated.write(f'#line 1 "program_source"\n{translate(source.read())}')
    command = ["clang++", *FLAGS.split(), *flags, f"-I{os.path.dirname(__file__)}", translated.name, "-o", library]
    os.execvp("clang++", [*command, "-lm", "-lc"])
