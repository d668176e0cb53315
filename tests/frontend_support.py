"""Runs a JAX function through the front end and the NumPy twin, without a device."""

import jax
import numpy as np

from anygpu.compiler.frontend.importer import import_program
from anygpu.compiler.options import Options
from anygpu.ir.evaluate import evaluate
from anygpu.ir.graph import regions
from anygpu.ir.graph_verify import verify_graph
from anygpu.ir.target import Target

TARGET = Target(has_f64=True)


def import_text(text, target=TARGET):
    program = import_program(text.encode(), target, Options())
    verify_graph(program.graph)
    return program


def import_function(function, *arguments, target=TARGET):
    lowered = jax.jit(function, keep_unused=True).trace(*arguments).lower(lowering_platforms=("anygpu",))
    return import_text(lowered.as_text(debug_info=True), target)


def run_program(program, arguments, outside=None):
    """Arguments and results are as JAX sees them; the graph has the same bytes."""
    inputs = [
        np.ascontiguousarray(x, spec.dtype).view(parameter.dtype.numpy).reshape(parameter.shape)
        for x, spec, parameter in zip(arguments, program.arguments, program.graph.parameters, strict=True)
    ]
    outputs = evaluate(program.graph, inputs, outside)
    return [
        np.ascontiguousarray(x).reshape(-1).view(spec.dtype).reshape(spec.shape)
        for x, spec in zip(outputs, program.results, strict=True)
    ]


def run_function(function, *arguments):
    """The flat list of the function's results."""
    return run_program(import_function(function, *arguments), jax.tree.leaves(arguments))


def nodes_of(graph, kind):
    """The nodes whose operation is a `kind`, in regions too."""
    found = [node for node in graph.nodes if isinstance(node.op, kind)]
    return found + [inner for node in graph.nodes for region in regions(node.op) for inner in nodes_of(region, kind)]
