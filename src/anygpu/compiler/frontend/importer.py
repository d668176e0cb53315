"""The front end starts here, where the StableHLO of one device becomes a Program."""

from __future__ import annotations

from jaxlib.mlir import ir

from anygpu.compiler.frontend import rules  # noqa: F401 - fills the rule tables
from anygpu.compiler.frontend.boundary import Signature, give_result, take_argument, with_brief_stays
from anygpu.compiler.frontend.operation import BlockImporter, Context
from anygpu.compiler.frontend.parsing import functions_of
from anygpu.compiler.frontend.tensor import LogicalType, Tensor
from anygpu.compiler.options import Options
from anygpu.errors import UnsupportedError
from anygpu.ir.graph.builder import GraphBuilder
from anygpu.ir.graph.nodes import Program
from anygpu.ir.plan.steps import Partitioning
from anygpu.ir.target import Target


def import_module(
    module: ir.Module, signature: Signature, partitioning: Partitioning, target: Target, options: Options
) -> Program:
    name, donated, taken, given = signature
    context = Context(target, options, partitioning, functions_of(module))
    main = context.functions["main"].regions[0].blocks[0]
    g = GraphBuilder()
    types = _argument_types(context, main, name)
    arguments = [take_argument(g, each, taken[i]) for i, each in enumerate(types)]
    results = _without_tuples(BlockImporter(context, g).run(main, arguments))
    if partitioning.partitions > 1:  # a result on one device may be uncommitted, and JAX then overlooks its layout
        given = {i: given[i].for_result(x) for i, x in enumerate(results)}
    # An argument that comes back unchanged is already stored as it should be.
    stored = {(x, taken[i].spec(x.type)): g.parameters[i] for i, x in enumerate(arguments)}
    graph = g.finish(
        [stored.get((x, given[i].spec(x.type))) or give_result(g, x, given[i]) for i, x in enumerate(results)]
    )
    argument_specs = tuple(taken[i].spec(each) for i, each in enumerate(types))
    result_specs = tuple(given[i].spec(x.type) for i, x in enumerate(results))
    return Program(name, with_brief_stays(graph), argument_specs, result_specs, donated, partitioning)


def _argument_types(context: Context, main: ir.Block, name: str) -> list[LogicalType]:
    types = []
    for position, argument in enumerate(main.arguments):
        try:
            types.append(context.type_of(argument.type))
        except UnsupportedError as error:
            sources = (context.source_of(use.owner.location) for use in argument.uses)
            use = next((f", read by {name} at {location}" for name, location, *_ in sources if location), "")
            raise UnsupportedError(
                f"Cannot run {name} with argument {position}, a {argument.type}{use}: {error}."
            ) from None
    return types


def _without_tuples(results: list[Tensor]) -> list[Tensor]:
    return [member for each in results for member in ([each] if isinstance(each, Tensor) else each)]
