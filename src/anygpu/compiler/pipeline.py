"""This is the whole compiler, from StableHLO through a Graph and Kernels to a Plan."""

import functools
from collections.abc import Mapping
from dataclasses import replace
from typing import cast

from anygpu.compiler.cost.families import costs_for
from anygpu.compiler.cost.launches import MOST_KEPT_KERNELS, is_worth_replaying
from anygpu.compiler.cost.model import CostModel
from anygpu.compiler.draft import Draft
from anygpu.compiler.dumps import Dumps
from anygpu.compiler.emit.languages import LANGUAGES
from anygpu.compiler.frontend.boundary import read_signature
from anygpu.compiler.frontend.importer import import_module
from anygpu.compiler.frontend.parsing import parse_module
from anygpu.compiler.fusion.regions import fuse
from anygpu.compiler.fusion.text import format_groups
from anygpu.compiler.legalize.passes import legalize
from anygpu.compiler.options import Options
from anygpu.compiler.partitioning.partitioner import partition
from anygpu.compiler.passes.order import PASSES
from anygpu.compiler.planning.ahead import run_ahead
from anygpu.compiler.planning.launches import fit_launches
from anygpu.compiler.planning.linking import link
from anygpu.compiler.planning.planner import plan_steps
from anygpu.compiler.planning.sends import send_early
from anygpu.compiler.schedules.building import build
from anygpu.compiler.schedules.choosing import choose
from anygpu.compiler.schedules.compose.joining import compose
from anygpu.compiler.schedules.policy import Decision, Policy, format_decisions
from anygpu.ir.graph.nodes import Program
from anygpu.ir.kernel.nodes import Kernel
from anygpu.ir.plan.steps import Code, Plan, Settings
from anygpu.ir.target import Target


def compile_program(
    code: bytes, target: Target, options: Options, decisions: dict[str, Decision] | None = None
) -> Plan:
    """Return the Plan of a StableHLO program. `decisions` receives every tunable one, for the tuner."""
    costs, policy, dumps = costs_for(target), Policy(options.winners), Dumps(target, options)
    dumps.text("1-input.mlir", lambda: str(parse_module(code)))
    program = read_program(code, target, options)
    graph = program.graph
    dumps.graph("2-imported.graph", graph)

    for number, run in enumerate(PASSES, 1):
        before, graph = graph, run(graph, costs)
        dumps.change(f"2.{number:02}-{run.__name__}.graph", before, graph)
    dumps.graph("3-lowered.graph", graph)

    groups = fuse(graph, costs)
    dumps.text("3-fusion.txt", lambda: format_groups(groups))
    configured = choose(groups, costs, policy)
    dumps.text("3-choices.txt", lambda: format_decisions(policy.decisions))
    tasks = build(configured, costs)

    is_copy = not program.graph.nodes  # JAX writes a copy as a program that does nothing
    draft = plan_steps(tasks, program.donated, costs, is_copy=is_copy)
    draft = compose(draft, costs)
    draft = run_ahead(draft, costs)
    draft = send_early(draft)
    if decisions is not None:
        policy.add_to(decisions)
    return write_plan(program, draft, costs, dumps, policy.winners_used)


def decisions_of(code: bytes, target: Target, options: Options) -> dict[str, Decision]:
    """Return a program's tunable decisions, without building its kernels."""
    costs, policy, graph = costs_for(target), Policy(options.winners), read_program(code, target, options).graph
    for run in PASSES:
        graph = run(graph, costs)
    choose(fuse(graph, costs), costs, policy)
    return policy.decisions


def read_program(code: bytes, target: Target, options: Options) -> Program:
    module = parse_module(code)
    signature = read_signature(module)  # first, since partitioning loses it
    module, partitioning = partition(module, options)
    return import_module(module, signature, partitioning, target, options)


def write_plan(program: Program, draft: Draft, costs: CostModel, dumps: Dumps, winners: Mapping[str, Settings]) -> Plan:
    if is_worth_replaying(draft.steps, costs):
        costs = costs_for(replace(costs.target, max_bound_bytes=0))  # no descriptor ties a launch to its blocks
    draft = fit_launches(draft, program.graph, costs)
    dumps.kernels("4-kernels.txt", draft.kernels)
    plan = link(program, draft, _code_of(draft, costs.target, dumps), winners, costs)
    dumps.plan("5-kernels", "6-plan.txt", plan)
    return plan


def _code_of(draft: Draft, target: Target, dumps: Dumps) -> list[Code]:
    """Return every kernel's code. That of a recent program serves again, unless the stages are to be looked at."""
    own = [each for each in draft.kernels if isinstance(each, Kernel)]
    kept = {each.name: [] if dumps.verifies else _kept_code(each.name, target) for each in own}
    legal = [legalize(each, target) for each in own if not kept[each.name]]
    dumps.kernels("4-legalized.txt", legal, are_legal=True)
    for kernel in legal:
        kept[kernel.name].append(LANGUAGES[target.dialect].emit(kernel, kernel.name, target))
    return [each if isinstance(each, Code) else kept[cast(Kernel, each).name][0] for each in draft.kernels]


@functools.lru_cache(maxsize=MOST_KEPT_KERNELS)
def _kept_code(name: str, target: Target) -> list[Code]:
    """Return the place for a kernel's code. Its name is a hash of its structure."""
    return []
