"""The whole compiler: StableHLO to Graph to Kernels to Plan."""

from collections.abc import Callable

from anygpu.compiler.draft import Draft
from anygpu.compiler.emit.c.renderer import DIALECTS
from anygpu.compiler.frontend.importer import import_program
from anygpu.compiler.frontend.parsing import parse_module
from anygpu.compiler.options import Options
from anygpu.compiler.passes.attention import fuse_attention
from anygpu.compiler.passes.layout import lay_out
from anygpu.compiler.passes.lower import lower
from anygpu.compiler.passes.simplify import simplify
from anygpu.compiler.planning.linking import Linker
from anygpu.compiler.planning.planner import Planner
from anygpu.compiler.schedules.choices import Chooser, Offer
from anygpu.ir.graph.text import format_graph
from anygpu.ir.graph.verify import verify_graph
from anygpu.ir.kernel.text import format_kernels
from anygpu.ir.kernel.verify import verify_kernel
from anygpu.ir.plan import Plan
from anygpu.ir.plan.text import format_plan
from anygpu.ir.target import Target


def compile_program(code: bytes, target: Target, options: Options, offered: dict[str, Offer] | None = None) -> Plan:
    """`offered` is filled with every tunable decision's key and its candidates, the default first."""

    def dump(name: str, text: Callable[[], str]) -> None:
        if options.dump_folder:
            (options.dump_folder / name).write_text(text(), encoding="utf-8")

    verifies = options.verify or options.dump_folder is not None
    dump("1-input.mlir", lambda: str(parse_module(code)))
    program = import_program(code, target, options)
    dump("2-imported.graph", lambda: format_graph(program.graph))
    graph = lower(lay_out(fuse_attention(simplify(program.graph), target), target), target)
    dump("3-lowered.graph", lambda: format_graph(graph))
    for stage in (program.graph, graph) if verifies else ():
        verify_graph(stage)

    draft = Draft(slots=list(graph.parameters))
    planner = Planner(draft, Chooser(target, dict(options.tuning), {} if offered is None else offered))
    main = planner.plan(graph, range(len(graph.parameters)), owned=program.donated)
    result_slots = main.results()

    linker = Linker(draft, target)
    plan = linker.link(program, main.steps, result_slots)
    dump("4-kernels.txt", lambda: format_kernels(linker.kernels))
    dump(f"5-kernels{DIALECTS[target.dialect].suffix}", lambda: linker.source.text(labelled=True))
    dump("6-plan.txt", lambda: format_plan(plan))
    for kernel in linker.kernels if verifies else ():
        verify_kernel(kernel, target)
    return plan
