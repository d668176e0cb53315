"""The printer for each dialect."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

from anygpu.compiler.emit.c.metal import Metal
from anygpu.compiler.emit.c.opencl import OpenCL
from anygpu.compiler.emit.c.printer import print_kernel
from anygpu.ir.kernel import Kernel
from anygpu.ir.plan import Code, joined_source
from anygpu.ir.target import Dialect, Target


class Language(NamedTuple):
    emit: Callable[[Kernel, str, Target], Code]
    # The files of a dump, by their suffixes. Each kernel comes with the lines that it is for.
    files: Callable[[Sequence[Code], Sequence[str]], dict[str, bytes]]


def _source(suffix: str) -> Callable[[Sequence[Code], Sequence[str]], dict[str, bytes]]:
    def files(kernels: Sequence[Code], labels: Sequence[str]) -> dict[str, bytes]:
        labelled = (
            Code(code.name, (*code.parts[:-1], "".join(f"// {line}\n" for line in label.splitlines()) + code.parts[-1]))
            for code, label in zip(kernels, labels, strict=True)
        )
        return {suffix: joined_source(labelled).encode()}

    return files


LANGUAGES: dict[Dialect, Language] = {
    "opencl": Language(lambda kernel, name, _: print_kernel(kernel, name, OpenCL), _source(".cl")),
    "metal": Language(lambda kernel, name, _: print_kernel(kernel, name, Metal), _source(".metal")),
}
