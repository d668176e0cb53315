"""The front end's entry: what PJRT hands over becomes a Program."""

from __future__ import annotations

from jaxlib.mlir import ir

from anygpu.compiler.frontend import rules  # noqa: F401 - fills the rule tables
from anygpu.compiler.frontend.boundary import give_result, storages_of, take_argument, with_brief_stays
from anygpu.compiler.frontend.operation import Context, Scope
from anygpu.compiler.frontend.parsing import functions_of, parse_module
from anygpu.compiler.frontend.tensor import LogicalType, Tensor
from anygpu.compiler.options import Options
from anygpu.compiler.partitioning.partitioner import partition
from anygpu.errors import UnsupportedError
from anygpu.ir.graph import Program
from anygpu.ir.graph.builder import GraphBuilder
from anygpu.ir.target import Target

_DONATION_MARKS = ("tf.aliasing_output", "jax.buffer_donor")


def import_program(code: bytes, target: Target, options: Options) -> Program:
    module = parse_module(code)
    name = _module_name(module)
    # First, since partitioning loses the marks.
    marked = functions_of(module)["main"]
    donated, taken, given = (
        _donated_arguments(marked),
        storages_of(marked, "arg_attrs"),
        storages_of(marked, "res_attrs"),
    )
    module, partitioning = partition(module, options)
    context = Context(target, options, partitioning, functions_of(module))
    main = context.functions["main"].regions[0].blocks[0]
    g = GraphBuilder()
    types = _argument_types(context, main, name)
    arguments = [take_argument(g, each, taken[i]) for i, each in enumerate(types)]
    results = _without_tuples(Scope(context, g).run(main, arguments))
    # An argument that comes back unchanged is already stored as it should be.
    stored = {(x, taken[i]): g.parameters[i] for i, x in enumerate(arguments)}
    graph = g.finish([stored.get((x, given[i])) or give_result(g, x, given[i]) for i, x in enumerate(results)])
    argument_specs = tuple(taken[i].spec(each) for i, each in enumerate(types))
    result_specs = tuple(given[i].spec(x.type) for i, x in enumerate(results))
    return Program(name, with_brief_stays(graph), argument_specs, result_specs, donated, partitioning)


def _module_name(module: ir.Module) -> str:
    attributes = module.operation.attributes
    return str(attributes["sym_name"].value) if "sym_name" in attributes else "main"


def _donated_arguments(main: ir.Operation) -> tuple[int, ...]:
    marks = main.attributes["arg_attrs"] if "arg_attrs" in main.attributes else ()  # noqa: SIM401
    return tuple(i for i, each in enumerate(marks) if any(mark in each for mark in _DONATION_MARKS))


def _argument_types(context: Context, main: ir.Block, name: str) -> list[LogicalType]:
    types = []
    for position, argument in enumerate(main.arguments):
        try:
            types.append(context.type_of(argument.type))
        except UnsupportedError as error:
            sources = (context.source_of(use.owner.location) for use in argument.uses)
            use = next((f", read by {name} at {location}" for name, location in sources if location), "")
            raise UnsupportedError(
                f"Cannot run {name} with argument {position}, a {argument.type}{use}: {error}."
            ) from None
    return types


def _without_tuples(results: list[Tensor]) -> list[Tensor]:
    return [member for each in results for member in ([each] if isinstance(each, Tensor) else each)]
