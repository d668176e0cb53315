"""Traces a kernel's jaxpr again with no references left in it: arrays are threaded through its loops and branches.

JAX's own discharge does not serve: it pads whole arrays, and writes back elements that the kernel never stored.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.extend import core, source_info_util

from anygpu import compat
from anygpu.errors import UnsupportedError
from anygpu.plugin import PLATFORM
from anygpu.plugin.pallas.references import Memory, Reference

Values = Sequence[Any]
# `rule(step, *operands, **parameters)` gives what the primitive does. It refuses by naming what it cannot do.
Rule = Callable[..., Any]

_RULES: dict[str, Rule] = {}


class RefusedError(UnsupportedError):
    """A refusal that already names the user's line."""


@dataclass(frozen=True, slots=True)
class Step:
    """One grid step, with its position by the numbers and the names of the axes that the kernel knows."""

    position: Mapping[Hashable, jax.Array]

    def run(self, jaxpr: Any, arguments: Values, constants: Values = ()) -> list[Any]:
        """Arguments and constants are arrays and References."""
        constants = constants or getattr(jaxpr, "consts", ())
        jaxpr = getattr(jaxpr, "jaxpr", jaxpr)
        known = dict(zip([*jaxpr.constvars, *jaxpr.invars], [*constants, *arguments], strict=True))

        def read(atoms: Values) -> list[Any]:
            return [atom.val if isinstance(atom, core.Literal) else known[atom] for atom in atoms]

        for equation in jaxpr.eqns:
            with source_info_util.user_context(equation.source_info.traceback):
                results = self._apply(equation, read(equation.invars))
            known.update(zip(equation.outvars, results, strict=True))
        return read(jaxpr.outvars)

    def _apply(self, equation: Any, operands: Values) -> Values:
        primitive = equation.primitive
        try:
            if primitive.name in _RULES:
                results = _RULES[primitive.name](self, *operands, **equation.params)
            elif equation.effects or any(isinstance(x, Reference) for x in operands) or not _has_lowering(primitive):
                raise UnsupportedError(primitive.name)
            else:
                with equation.ctx.manager:
                    results = primitive.bind(*operands, **primitive.get_bind_params(equation.params))
        except RefusedError:
            raise
        except UnsupportedError as error:
            line = source_info_util.summarize(equation.source_info)
            raise RefusedError(f"A Pallas kernel on anygpu cannot use {error}, at {line}.") from None
        return results if primitive.multiple_results else [results]


def _has_lowering(primitive: Any) -> bool:
    return primitive.name != "pallas_call" and compat.has_lowering(primitive, PLATFORM)


def _rule(*names: str) -> Callable[[Rule], Rule]:
    def register(rule: Rule) -> Rule:
        _RULES.update(dict.fromkeys(names, rule))
        return rule

    return register


# The grid, and hints


@_rule("program_id")
def _program_id(step: Step, *, axis: int) -> jax.Array:
    return step.position[axis]


@_rule("axis_index")
def _axis_index(step: Step, *, axis_name: Hashable) -> jax.Array:
    if axis_name not in step.position:
        raise UnsupportedError(f"axis_index of {axis_name!r}, which is not an axis of its grid")
    return step.position[axis_name]


@_rule("multiple_of", "max_contiguous")
def _hint(step: Step, x: jax.Array, **_: Any) -> jax.Array:
    return x


@_rule("debug_barrier", "debug_barrier_p", "free_ref")
def _nothing(step: Step, *_: Any) -> Values:
    return []


# Loads and stores


def _load(reference: Reference, transforms: Values, mask: Any = None, other: Any = None) -> jax.Array:
    reference.memory.is_read = True
    value = reference.transformed(transforms).load(mask)
    return value if mask is None or other is None else jnp.where(mask, value, jnp.asarray(other, value.dtype))


def _store(reference: Reference, transforms: Values, value: Any, mask: Any = None, adds: bool = False) -> jax.Array:
    """Gives the earlier contents."""
    memory, places = reference.memory, reference.transformed(transforms)
    memory.is_read |= adds
    memory.is_written_at_computed_places |= any(isinstance(x, jax.core.Tracer) for x in jax.tree.leaves(transforms))
    earlier = places.load(mask)
    places.store(jnp.asarray(value, memory.value.dtype), None if mask is None else jnp.asarray(mask), adds=adds)
    return earlier


@_rule("get")
def _get(step: Step, reference: Reference, *indices: Any, tree: Any) -> jax.Array:
    return _load(reference, tree.unflatten(indices))


@_rule("masked_load")
def _masked_load(step: Step, *operands: Any, args_tree: Any, **_: Any) -> jax.Array:
    return _load(*args_tree.unflatten(operands))


@_rule("swap")
def _swap(step: Step, reference: Reference, value: Any, *indices: Any, tree: Any) -> jax.Array:
    return _store(reference, tree.unflatten(indices), value)


@_rule("masked_swap")
def _masked_swap(step: Step, *operands: Any, args_tree: Any, **_: Any) -> jax.Array:
    return _store(*args_tree.unflatten(operands))


@_rule("addupdate")
def _add_update(step: Step, reference: Reference, value: Any, *indices: Any, tree: Any) -> Values:
    _store(reference, tree.unflatten(indices), value, adds=True)
    return []


# Memory of a step's own


def scratch(aval: Any) -> Memory:
    if not isinstance(aval.dtype, jnp.dtype):
        raise UnsupportedError(f"scratch memory of type {aval.dtype}")
    return Memory(jnp.zeros(aval.shape, aval.dtype))


@_rule("run_scoped")
def _run_scoped(step: Step, *constants: Any, jaxpr: Any, **_: Any) -> Values:
    return step.run(jaxpr, [Reference.to(scratch(each.aval)) for each in jaxpr.invars], constants)


@_rule("empty_ref")
def _empty_ref(step: Step, *, ty: Any, **_: Any) -> Reference:
    return Reference.to(scratch(ty))


@_rule("new_ref")
def _new_ref(step: Step, value: Any, **_: Any) -> Reference:
    return Reference.to(Memory(jnp.asarray(value)))


@_rule("freeze")
def _freeze(step: Step, reference: Reference) -> jax.Array:
    return reference.load()


@_rule("run_state")
def _run_state(step: Step, *operands: Any, jaxpr: Any, **_: Any) -> Values:
    references = [x if isinstance(x, Reference) else _new_ref(step, x) for x in operands]
    step.run(jaxpr, references)
    return [x if isinstance(x, Reference) else each.load() for x, each in zip(operands, references, strict=True)]


# Calls, branches and loops


@_rule("jit", "closed_call", "custom_jvp_call", "custom_vjp_call", "remat2", "eval_jaxpr")
def _call(step: Step, *operands: Any, **parameters: Any) -> Values:
    return step.run(parameters.get("call_jaxpr") or parameters["jaxpr"], operands)


class Threaded:
    """The memories that a region may change, as values that go in and come out."""

    def __init__(self, memories: Iterable[Memory]) -> None:
        self._memories = [memory for memory in dict.fromkeys(memories) if memory.is_writable]

    @staticmethod
    def among(operands: Values) -> Threaded:
        return Threaded(x.memory for x in operands if isinstance(x, Reference))

    def get(self) -> list[jax.Array]:
        return [memory.value for memory in self._memories]

    def set(self, contents: Values) -> None:
        for memory, value in zip(self._memories, contents, strict=True):
            memory.value = value


@_rule("cond")
def _branch(step: Step, index: Any, *operands: Any, branches: Values, **_: Any) -> Any:
    state = Threaded.among(operands)

    def run(branch: Any, contents: Values) -> tuple[Values, Values]:
        state.set(contents)
        return step.run(branch, operands), state.get()

    results, contents = lax.switch(index, [functools.partial(run, branch) for branch in branches], state.get())
    state.set(contents)
    return results


@_rule("while")
def _while(step: Step, *operands: Any, cond_jaxpr: Any, body_jaxpr: Any, cond_nconsts: int, body_nconsts: int) -> Any:
    state, first_carried = Threaded.among(operands), cond_nconsts + body_nconsts
    if compat.written_references(cond_jaxpr):
        raise UnsupportedError("a store in the condition of a loop")

    def goes_on(carry: tuple[Values, Values]) -> Any:
        state.set(carry[1])
        return step.run(cond_jaxpr, [*operands[:cond_nconsts], *carry[0]])[0]

    def turn(carry: tuple[Values, Values]) -> tuple[Values, Values]:
        state.set(carry[1])
        return step.run(body_jaxpr, [*operands[cond_nconsts:first_carried], *carry[0]]), state.get()

    if cond_jaxpr.out_avals[0].shape:
        raise UnsupportedError("vmap of a loop whose length varies")
    initial: tuple[Values, Values] = list(operands[first_carried:]), state.get()
    results, contents = lax.while_loop(goes_on, turn, initial)
    state.set(contents)
    return results


@_rule("scan")
def _scan(step: Step, *operands: Any, jaxpr: Any, length: int, reverse: bool, unroll: int, **others: Any) -> Values:
    state = Threaded.among(operands)
    constants, carried, sliced = compat.scan_operands(operands, others)
    if any(isinstance(x, Reference) for x in sliced):
        raise UnsupportedError("a scan over the rows of a reference")

    def turn(carry: tuple[Values, Values], slices: Values) -> tuple[tuple[Values, Values], Values]:
        state.set(carry[1])
        results = step.run(jaxpr, [*constants, *carry[0], *slices])
        return (results[: len(carried)], state.get()), results[len(carried) :]

    initial: tuple[Values, Values] = carried, state.get()
    (results, contents), stacked = lax.scan(turn, initial, sliced, length, reverse, unroll)
    state.set(contents)
    return [*results, *stacked]
