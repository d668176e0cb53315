"""This table has the printer for each dialect. That of SPIR-V is slow to import, so it waits until it is needed."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

from anygpu.compiler.emit.c.metal import Metal
from anygpu.compiler.emit.c.opencl_vendors import opencl_of
from anygpu.compiler.emit.c.printer import print_kernel
from anygpu.ir.kernel.nodes import Kernel
from anygpu.ir.plan.spirv_interface import without_interface
from anygpu.ir.plan.steps import Code, joined_source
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


def _module(kernel: Kernel, name: str, target: Target) -> Code:
    from anygpu.compiler.emit.spirv.writer import write_kernel

    return write_kernel(kernel, name, target)


def _modules(kernels: Sequence[Code], labels: Sequence[str]) -> dict[str, bytes]:
    from anygpu.compiler.emit.spirv.listing import list_module

    modules = [without_interface(code.words) for code in kernels]
    listings = (
        "".join(f"; {line}\n" for line in (code.name, *label.splitlines())) + list_module(module)
        for code, label, module in zip(kernels, labels, modules, strict=True)
    )
    files = {f"-{number}-{code.name}.spv": modules[number] for number, code in enumerate(kernels)}
    return files | {".spvasm": "\n".join(listings).encode()}


LANGUAGES: dict[Dialect, Language] = {
    "opencl": Language(
        lambda kernel, name, target: print_kernel(kernel, name, opencl_of(target), target.subgroup_size),
        _source(".cl"),
    ),
    "metal": Language(
        lambda kernel, name, target: print_kernel(kernel, name, Metal, target.subgroup_size), _source(".metal")
    ),
    "vulkan": Language(_module, _modules),
}
