"""Lowers `pallas_call` to the custom call `anygpu_grid`, which holds one work-group's program as StableHLO."""

from __future__ import annotations

import json
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.experimental import pallas as pl
from jax.extend import core

from anygpu import compat
from anygpu.errors import UnsupportedError
from anygpu.plugin import PLATFORM
from anygpu.plugin.lowerings import custom_calls
from anygpu.plugin.pallas.interpreter import RefusedError, Step, scratch
from anygpu.plugin.pallas.references import Memory, Position, Reference, as_index

Arrays = Sequence[jax.Array]


@dataclass(frozen=True, slots=True)
class _Call:
    """Arrays are numbered as the kernel's references are: inputs, outputs, then scratch."""

    jaxpr: Any
    grid_mapping: Any
    avals: Sequence[Any]
    input_count: int
    # The array behind each input and output: an aliased output is its input.
    homes: Sequence[int]

    @property
    def outputs(self) -> range:
        return range(self.input_count, len(self.homes))

    @property
    def shared(self) -> list[int]:
        """The arrays that the steps change: first those that start as inputs."""
        written = (number for number in compat.written_references(self.jaxpr) if number < len(self.homes))
        return sorted({self.homes[number] for number in (*written, *self.outputs)})

    @property
    def read_only(self) -> list[int]:
        return sorted(set(range(self.input_count)) - set(self.shared))

    @property
    def scratch_avals(self) -> list[Any]:
        return [each.aval for each in self.jaxpr.invars[len(self.homes) :]]

    def block_mapping(self, number: int) -> Any:
        """None for a prefetched scalar, which has no blocks."""
        skipped = self.grid_mapping.num_index_operands
        return self.grid_mapping.block_mappings[number - skipped] if number >= skipped else None


def lower(context: Any, *operands: Any, jaxpr: Any, grid_mapping: Any, **parameters: Any) -> list[Any]:
    homes = list(range(len(operands) + len(context.avals_out)))
    for input, output in parameters["input_output_aliases"]:
        homes[len(operands) + output] = input
    call = _Call(jaxpr, grid_mapping, [*context.avals_in, *context.avals_out], len(operands), homes)
    try:
        if grid_mapping.num_dynamic_grid_bounds:
            raise UnsupportedError("a grid whose size is not known while compiling")
        if parameters["mesh"] is not None:
            raise UnsupportedError("a mesh of cores")
        with grid_mapping.trace_env():
            grid, body = _work_group_program(call, parameters["compiler_params"])
    except RefusedError:
        raise
    except UnsupportedError as error:
        raise RefusedError(
            f"A Pallas kernel on anygpu cannot use {error}, in {jaxpr.debug_info.func_src_info}."
        ) from None
    if parameters["debug"]:
        print(body.as_text())

    shared = call.shared
    updated = [operands[number] for number in shared if number < len(operands)]
    config = json.dumps({"grid": grid, "updated": len(updated), "body": _generic_text(body)})
    inputs = [*updated, *(operands[number] for number in call.read_only)]
    avals = [call.avals[number] for number in shared]
    results = custom_calls.emit(context, "anygpu_grid", config, inputs, avals)
    return [results[shared.index(homes[number])] for number in call.outputs]


def _work_group_program(call: _Call, compiler_parameters: Any) -> tuple[list[int], Any]:
    """The grid of work-groups, and a lowered function from (position, shared, read-only arrays) to the shared ones."""
    grid = call.grid_mapping.grid
    index = jax.ShapeDtypeStruct((), np.int32)
    shared, read_only = (_shapes([call.avals[n] for n in numbers]) for numbers in (call.shared, call.read_only))
    own = _shapes([jax.eval_shape(lambda aval=aval: scratch(aval).value) for aval in call.scratch_avals])
    memories: dict[int, Memory] = {}

    def run_step(position: Arrays, contents: Arrays, inputs: Arrays) -> Arrays:
        changing = [Memory(value) for value in contents]
        memories.update(zip(call.shared, changing, strict=False))
        memories.update({number: Memory(x, False) for number, x in zip(call.read_only, inputs, strict=True)})
        _run_kernel(call, position, [memories[home] for home in call.homes], changing[len(shared) :])
        return [memory.value for memory in changing]

    step = core.jaxpr_as_fun(jax.make_jaxpr(run_step)([index] * len(grid), shared + own, read_only))
    ordered = _ordered_axes(call, memories, compiler_parameters)
    parallel = [axis for axis in range(len(grid)) if axis not in ordered]

    def work_group(group: Arrays, contents: Arrays, inputs: Arrays) -> Arrays:
        def run_at(position: dict[int, jax.Array], contents: Arrays) -> Arrays:
            return step(*(position[axis] for axis in range(len(grid))), *contents, *inputs)  # type: ignore[no-any-return]

        for axis in reversed(ordered):
            run_at = _in_order(axis, grid[axis], run_at)  # type: ignore[assignment]
        fresh = [scratch(aval).value for aval in call.scratch_avals]
        return run_at(dict(zip(parallel, group, strict=False)), [*contents, *fresh])[: len(shared)]

    groups = [int(grid[axis]) for axis in parallel] or [1]
    traced = jax.jit(work_group, keep_unused=True).trace([index] * len(groups), shared, read_only)
    return groups, traced.lower(lowering_platforms=(PLATFORM,))


def _generic_text(lowered: Any) -> str:
    """StableHLO's short form of a slice of a scalar cannot be read back."""
    return str(lowered.compiler_ir().operation.get_asm(enable_debug_info=True, print_generic_op_form=True))


def _shapes(avals: Sequence[Any]) -> list[jax.ShapeDtypeStruct]:
    return [jax.ShapeDtypeStruct(aval.shape, aval.dtype) for aval in avals]


_RunAt = Callable[[dict[int, jax.Array], Arrays], Arrays]


def _in_order(axis: int, count: int, run_at: _RunAt) -> _RunAt:
    return lambda position, contents: lax.scan(
        lambda carry, _: ((carry[0] + 1, run_at(position | {axis: carry[0]}, carry[1])), None),
        (jnp.int32(0), contents),
        length=count,
    )[0][1]


def _run_kernel(call: _Call, position: Arrays, arrays: Sequence[Memory], own: Sequence[Memory]) -> None:
    mapping = call.grid_mapping
    known: dict[Hashable, jax.Array] = dict(enumerate(position[axis] for axis in _own_axes(mapping)))
    step = Step(known | dict(zip(mapping.grid_names or (), position, strict=False)))
    references = [Reference.to(memory) for memory in (*arrays, *own)]
    prefetched = references[: mapping.num_index_operands]
    for number in range(len(prefetched), len(arrays)):
        blocks = call.block_mapping(number)
        indices = step.run(blocks.index_map_jaxpr, [*position, *prefetched])
        references[number] = _block(arrays[number], blocks.block_shape, indices)
    step.run(call.jaxpr, references)


def _own_axes(grid_mapping: Any) -> list[int]:
    """The axes that the user wrote, without those that `vmap` added."""
    return [axis for axis in range(len(grid_mapping.grid)) if axis not in grid_mapping.vmapped_dims]


def _block(memory: Memory, block_shape: Sequence[Any], indices: Sequence[Any]) -> Reference:
    if others := [each for each in block_shape if not isinstance(each, pl.Blocked | pl.Element | pl.Squeezed)]:
        raise UnsupportedError(f"the block dimension pl.{type(others[0]).__name__}")
    shape: list[int] = []
    positions = []
    for dimension, index, length in zip(block_shape, map(as_index, indices), memory.value.shape, strict=True):
        if isinstance(dimension, pl.Squeezed):
            positions.append(Position(index))
            continue
        size = int(dimension.block_size)
        if isinstance(dimension, pl.Element):
            positions.append(Position(index - dimension.padding[0], len(shape), may_overhang=True))
        else:
            positions.append(Position(index * size, len(shape), may_overhang=size > 0 and length % size > 0))
        shape.append(size)
    return Reference(memory, tuple(shape), tuple(positions))


def _ordered_axes(call: _Call, memories: dict[int, Memory], compiler_parameters: Any) -> list[int]:
    """The axes whose steps one work-group takes in order, since at once they are sure to race.

    Kernels written for a TPU add to one output block along an axis, or keep the sum in scratch and store it last.
    """
    grid = call.grid_mapping.grid
    declared = dict(
        zip(_own_axes(call.grid_mapping), getattr(compiler_parameters, "dimension_semantics", None) or (), strict=False)
    )

    def is_ordered(axis: int) -> bool:
        outputs = [(memories[call.homes[number]], call.block_mapping(number)) for number in call.outputs]
        revisited = [
            memory
            for memory, blocks in outputs
            if not memory.is_written_at_computed_places and not _depends_on(blocks.index_map_jaxpr.jaxpr, axis)
        ]
        is_declared = str(declared.get(axis)).lower().endswith("arbitrary")
        return is_declared or len(revisited) == len(outputs) or any(memory.is_read for memory in revisited)

    return [axis for axis, count in enumerate(grid) if count > 1 and is_ordered(axis)]


def _depends_on(jaxpr: Any, argument: int) -> bool:
    reached = {id(jaxpr.invars[argument])}
    for equation in jaxpr.eqns:
        if not reached.isdisjoint(map(id, equation.invars)):
            reached.update(map(id, equation.outvars))
    return not reached.isdisjoint(map(id, jaxpr.outvars))
