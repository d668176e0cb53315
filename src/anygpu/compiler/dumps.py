"""Between stages, this module writes each one to a folder and verifies it."""

from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from anygpu.compiler.emit.languages import LANGUAGES
from anygpu.compiler.options import Options
from anygpu.ir.graph.nodes import Graph
from anygpu.ir.graph.text import format_graph
from anygpu.ir.graph.verify import verify_graph
from anygpu.ir.kernel.nodes import Kernel
from anygpu.ir.kernel.text import format_kernels
from anygpu.ir.kernel.verify import verify_kernel
from anygpu.ir.plan.steps import Launch, Plan
from anygpu.ir.plan.text import describe_origin, format_plan
from anygpu.ir.plan.walk import walk
from anygpu.ir.target import Target


@dataclass(frozen=True, slots=True)
class Dumps:
    target: Target
    options: Options

    def text(self, name: str, text: Callable[[], str]) -> None:
        if self.options.dump_folder:
            (self.options.dump_folder / name).write_text(text(), encoding="utf-8")

    def graph(self, name: str, graph: Graph) -> None:
        self.text(name, lambda: format_graph(graph))
        if self.verifies:
            verify_graph(graph)

    def change(self, name: str, before: Graph, after: Graph) -> None:
        """Verify what a pass has made, and write it if the pass has changed anything."""
        if after is before:
            return
        if self.options.dump_folder and (text := format_graph(after)) != format_graph(before):
            self.text(name, lambda: text)
        if self.verifies:
            verify_graph(after)

    def kernels(self, name: str, kernels: Sequence[object], *, are_legal: bool = False) -> None:
        own = [each for each in kernels if isinstance(each, Kernel)]
        self.text(name, lambda: format_kernels(own))
        for kernel in own if self.verifies else ():
            verify_kernel(kernel, self.target, is_legal=are_legal)

    def plan(self, code_stem: str, name: str, plan: Plan) -> None:
        if not self.options.dump_folder:
            return
        origins: dict[int, dict[str, None]] = defaultdict(dict)
        for step, _ in walk(plan.steps):
            if isinstance(step, Launch):
                origins[step.kernel][describe_origin(step.origin)] = None
        labels = ["\n".join(origins[number]) for number in range(len(plan.kernels))]
        for suffix, data in LANGUAGES[self.target.dialect].files(plan.kernels, labels).items():
            (self.options.dump_folder / f"{code_stem}{suffix}").write_bytes(data)
        self.text(name, lambda: format_plan(plan))

    @property
    def verifies(self) -> bool:
        return self.options.verify or self.options.dump_folder is not None
