"""Reads a compiler's assembly: finds the main loop, and sorts its instructions into kinds."""

import re
from collections import Counter
from typing import NamedTuple


class Language(NamedTuple):
    """Patterns. The first group of each is what is taken: an instruction's text, a label's name, or a width."""

    instruction: str
    label: str
    branch: str
    matrix: str
    multiply_add: str
    global_load: str
    local_access: str


LANGUAGES = {
    "sass": Language(
        r"^\s+/\*[0-9a-f]+\*/\s+(?:@!?U?P\d\s+)?(.*?)\s*;", r"^(\.L_x_\d+):", r"^BRA.*\((\S+)\)",
        r"^[HI]MMA", r"^FFMA", r"^LDG\S*?(?:\.[US]?(8|16|64|128))?(?:\.CONSTANT)?(?:\.SYS)? ", r"^(LDS|STS)",
    ),
    "rdna": Language(
        r"^\s+((?:[vs]|ds|global|buffer|flat|scratch)_[^;]*)", r"^(\.?L?BB[\d_]+):", r"^s_c?branch\S* (\S+)",
        r"^v_wmma", r"^v_(dual_)?(fma|mad_mix)(c|ak|mk|_mix)?_f32",
        r"^(?:global|buffer)_load_(?:d16_)?(?:hi_)?(?:[bui](\d+)|(dwordx\d|dword|\w*short|\w*byte))",
        r"^ds_(load|store|read|write)",
    ),
    "xe": Language(
        r"^(?:\(\S+\))?\s+([a-z].*)", r"^(L\d+):", r"^(?:jmpi|goto\.b|while).*\b(L\d+)\s*(?:\{.*)?$",
        r"^dpas", r"^mad .*:f\b", r"^send.ugm \((?:8|16|32)\|.*load\.ugm\.(d\w+)", r"^send.slm.*(load|store)\.slm",
    ),
    "nak": Language(
        r"^\s+(?:@\S+ )?(?:[^=/]*= )?([a-z].*?) *//", r"^block\S* \d+ (L\d+)", r"^bra .*(L\d+)",
        r"^[hi]mma", r"^ffma", r"^ld\.global\S*?\.[bui](\d+) ", r"^(ld|st)\.shared|^ldsm",
    ),
}  # fmt: skip
_NAMED_WIDTHS = {"": 32, "dword": 32, "dwordx2": 64, "dwordx3": 96, "dwordx4": 128}


class Compiled(NamedTuple):
    name: str
    language: str
    text: str
    registers: int
    spilt_bytes: int
    local_bytes: int

    def main_loop(self):
        """The kinds of instruction in the shortest loop that has most products. Without one, in the whole kernel."""
        language, instructions, labels, loops = LANGUAGES[self.language], [], {}, []
        for line in self.text.splitlines():
            if label := re.match(language.label, line):
                labels[label[1]] = len(instructions)
            elif found := re.match(language.instruction, line):
                instructions += found[1].split(" :: ")  # a dual issue is two
                if (branch := re.search(language.branch, found[1])) and branch[1] in labels:
                    loops.append(instructions[labels[branch[1]] :])
        mixes = [mix for loop in loops if (mix := _mix(loop, language))["matrix"] or mix["multiply-add"]]
        best = max(mixes, key=lambda mix: (mix["matrix"], mix["multiply-add"], -mix.total()), default=None)
        return best or _mix(instructions, language)


def _mix(instructions, language):
    return Counter(_kind(each, language) for each in instructions)


def _kind(instruction, language):
    if load := re.search(language.global_load, instruction):
        return f"load {_bits(next(filter(None, load.groups()), ''))}"
    kinds = {"matrix": language.matrix, "multiply-add": language.multiply_add, "local": language.local_access}
    return next((kind for kind, pattern in kinds.items() if re.search(pattern, instruction)), "other")


def _bits(width):
    if intel := re.match(r"d(\d+)(?:x(\d+))?", width):
        return int(intel[1]) * int(intel[2] or 1)
    return int(width) if width.isdecimal() else _NAMED_WIDTHS.get(width, 16 if "short" in width else 8)
