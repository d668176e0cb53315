"""The interpreter runs a Kernel in NumPy, and reports what a device would let pass: bad accesses, races and undefined
arithmetic.

Groups run one after another. A group's work-items run in step, as the rows of every array, and a mask says which of
them a branch or a loop has left active.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, ClassVar

import numpy as np

from anygpu.ir.dtypes import DType
from anygpu.ir.evaluate_functions import Array, evaluate_function
from anygpu.ir.functions import Fn
from anygpu.ir.kernel import index as ix
from anygpu.ir.kernel import nodes as kn
from anygpu.ir.kernel.fragments import accumulator_layout
from anygpu.ir.kernel.memory import KernelFaultError, Memory
from anygpu.ir.kernel.nodes import Buffer, Kernel, Linear, Literal, Operand, Space, Var


def interpret(
    kernel: Kernel,
    arrays: Sequence[Array | None],
    scalars: Sequence[int] = (),
    *,
    groups: int | None = None,
    sizes: Sequence[int] | None = None,
    subgroup_size: int = 0,
    as_hardware: bool = False,
    arrange: Callable[[range], Iterable[int]] = iter,
) -> list[Array]:
    """Run a kernel, and return its buffers' contents. One that is given None starts uninitialised.

    `groups` and the buffers' `sizes` are for a launch that differs from the kernel's own.
    `as_hardware` is for a kernel that has been legalised: it reports arithmetic that hardware leaves undefined,
    and exchanges beyond a subgroup. `arrange` gives the order in which the work-groups run.
    """
    given = zip(kernel.buffers, sizes or [buffer.size for buffer in kernel.buffers], arrays, strict=True)
    memories = {buffer: Memory(Buffer(buffer.dtype, size), contents) for buffer, size, contents in given}
    for group in arrange(range(groups or kernel.groups)):
        try:
            _Group(kernel, group, memories, scalars, subgroup_size, as_hardware).run(kernel.body)
        except KernelFaultError as fault:
            raise KernelFaultError(f"In group {group} of the kernel {kernel.name}, {fault}") from None
    return [memory.contents for memory in memories.values()]


class _Group:
    """This runs one work-group.

    A value is an array of work-items by lanes, where either axis may have been left at 1.
    """

    def __init__(
        self,
        kernel: Kernel,
        number: int,
        memories: Mapping[Buffer, Memory],
        scalars: Sequence[int],
        subgroup_size: int,
        as_hardware: bool,
    ) -> None:
        self._size, self._subgroup_size, self._as_hardware = kernel.group_size, subgroup_size, as_hardware
        self._items = np.arange(kernel.group_size)[:, None]
        self._active = np.ones((kernel.group_size, 1), bool)
        self._has_left = ~self._active  # the innermost loop, by a Break
        self._shared = {**memories, **{array: Memory(array) for array in kernel.local_arrays}}
        self._places: dict[Buffer, tuple[Memory, Any]] = {buffer: (each, 0) for buffer, each in self._shared.items()}
        given = {kernel.group: number, **dict(zip(kernel.scalars, scalars, strict=True))}
        self._values: dict[Var, Array] = {var: np.full((1, 1), x, np.int32) for var, x in given.items()}
        self._values[kernel.item] = self._items.astype(np.int32)
        self._matrices: dict[kn.Fragment, Array] = {}
        for memory in memories.values():
            memory.start_group()

    def run(self, block: kn.Block) -> None:
        for statement in block:
            if not self._active.any():
                return
            self._STATEMENTS[type(statement)](self, statement)

    # Expressions, each with the variable that it is given to

    def _operand(self, x: Operand, _: object = None) -> Array:
        return np.frombuffer(x.data, x.dtype.numpy).reshape(1, 1) if isinstance(x, Literal) else self._values[x]

    def _whole(self, x: Operand) -> Array:
        return np.broadcast_to(self._operand(x), (self._size, x.lanes))

    def _linear(self, linear: Linear, _: object = None) -> Array:
        terms = (self._values[var].astype(np.int64) * factor for var, factor in linear.terms)
        total = sum(terms, np.full((1, 1), linear.constant, np.int64))
        self._report((total < linear.dtype.lowest) | (total > linear.dtype.highest), "an index overflows")
        return total

    def _index_op(self, op: kn.IndexOp, result: Var) -> Array:
        x = self._linear(op.operand)
        if op.fn in (Fn.DIV, Fn.REM):  # as unsigned, which is how it is emitted
            x = x.astype(op.operand.dtype.unsigned.numpy)
        return evaluate_function(op.fn, result.dtype, x, np.full((1, 1), op.constant, x.dtype))

    def _apply(self, apply: kn.Apply, result: Var) -> Array:
        operands, source = list(map(self._operand, apply.operands)), apply.operands[-1].dtype
        if apply.fn is Fn.BITCAST and source.bits != result.dtype.bits:
            data = result.dtype.unpacked(
                source.packed(self._whole(apply.operands[0]).tobytes()), self._size * result.lanes
            )
            return np.frombuffer(data, result.dtype.numpy).reshape(self._size, result.lanes)
        if self._as_hardware:
            self._report(_is_undefined(apply.fn, source, result.dtype, operands), f"{apply.fn} is undefined")
        return evaluate_function(apply.fn, result.dtype, *np.broadcast_arrays(*operands))

    def _call(self, call: kn.Call, result: Var) -> Array:
        self._values.update(zip(call.function.parameters, list(map(self._operand, call.operands)), strict=True))
        self.run(call.function.body)
        return self._operand(call.function.result)

    def _locate(self, buffer: Buffer, offset: Linear, count: int) -> tuple[Memory, Array, Array]:
        """Return the memory, each lane's offset in it, and the mask."""
        memory, start = self._places[buffer]
        offsets = self._linear(offset) + (np.arange(count) if offset.lanes == 1 else 0)
        if buffer not in self._shared:  # one that is a part of its memory
            self._report(
                (offsets < 0) | (offsets >= buffer.size), f"an access to {buffer.dtype}[{buffer.size}] is out of bounds"
            )
        return memory, np.broadcast_to(start + offsets, (self._size, count)), self._active[:, 0]

    def _load(self, buffer: Buffer, offset: Linear, count: int) -> Array:
        memory, offsets, active = self._locate(buffer, offset, count)
        return memory.read(offsets, active)

    def _write(self, buffer: Buffer, offset: Linear, values: Array, count: int) -> None:
        memory, offsets, active = self._locate(buffer, offset, count)
        memory.write(offsets, active, values)

    def _exchange(self, exchange: kn.SubgroupExchange, result: Var) -> Array:
        self._report_divergence("an exchange")
        if self._as_hardware and exchange.mask >= self._subgroup_size:
            raise KernelFaultError("a value comes from outside the subgroup")
        return np.take(self._whole(exchange.value), self._items[:, 0] ^ exchange.mask, 0)

    def _joined(self, operands: Sequence[Operand]) -> Array:
        return np.concatenate(list(map(self._whole, operands)), 1)

    def _held(self, matrix: kn.Fragment) -> tuple[Array, Array, Array]:
        """Return for each work-item's sums its subgroup's first work-item, their rows and their columns."""
        layout, lanes = accumulator_layout(matrix.unit), range(self._subgroup_size)
        places = np.array([[[x.constant for x in place] for place in layout.places(ix.of(lane))] for lane in lanes])
        rows, columns = np.moveaxis(places[self._items[:, 0] % self._subgroup_size], 2, 0)
        return self._items - self._items % self._subgroup_size, rows, columns

    def _zeros(self, matrix: kn.Fragment) -> Array:
        return np.zeros((self._size, *matrix.shape), matrix.unit.accumulator.numpy)

    _EXPRESSIONS: ClassVar[dict[type, Callable[[_Group, Any, Var], Array]]] = {
        Var: _operand,
        Literal: _operand,
        Linear: _linear,
        kn.IndexOp: _index_op,
        kn.Apply: _apply,
        kn.Call: _call,
        kn.Load: lambda self, x, result: self._load(x.buffer, x.offset, result.lanes),
        kn.LoadWords: lambda self, x, result: self._load(
            x.buffer, x.offset, 4 * result.lanes // x.buffer.dtype.nbytes
        ).view(np.uint32),
        kn.Shuffle: lambda self, x, result: self._joined(x.operands)[:, list(x.picks)],
        kn.Vector: lambda self, x, result: self._joined(x.elements),
        kn.SubgroupExchange: _exchange,
        kn.MatrixElement: lambda self, x, result: self._matrices[x.matrix][self._held(x.matrix)][:, [x.number]],
        kn.HiddenZero: lambda self, x, result: np.zeros((1, 1), np.uint64),
    }

    # Statements

    def _let(self, let: kn.Let) -> None:
        value = self._EXPRESSIONS[type(let.value)](self, let.value, let.var)
        self._values[let.var] = value.astype(let.var.dtype.numpy, copy=False)

    def _assign(self, assign: kn.Assign) -> None:
        self._values[assign.var] = np.where(self._active, self._operand(assign.value), self._values[assign.var])

    def _store_words(self, store: kn.StoreWords) -> None:
        elements = self._joined(store.words).view(store.buffer.dtype.numpy)
        self._write(store.buffer, store.offset, elements, elements.shape[1])

    def _atomic(self, atomic: kn.Atomic) -> None:
        memory, offsets, active = self._locate(atomic.buffer, atomic.offset, 1)
        places, values = offsets[active, 0], self._whole(atomic.value)[active, 0]
        if not atomic.earlier:
            memory.update(atomic.fn, places, values)
            return
        earlier = np.array(self._whole(atomic.earlier))
        for number, item in enumerate(np.flatnonzero(active)):
            earlier[item] = memory.contents[places[number]]
            memory.update(atomic.fn, places[number : number + 1], values[number : number + 1])
        self._values[atomic.earlier] = earlier

    def _declare(self, declare: kn.Declare) -> None:
        array = declare.buffer
        memory = Memory(Buffer(array.dtype, array.size * self._size, Space.PRIVATE))
        self._places[array] = memory, self._items * array.size

    def _bind(self, bind: kn.Bind) -> None:
        memory, start = self._places[bind.base]
        self._places[bind.buffer] = memory, start + self._linear(bind.offset)

    def _if(self, branch: kn.If) -> None:
        before, condition = self._active, self._operand(branch.condition)
        for block, takes in ((branch.body, condition), (branch.otherwise, ~condition)):
            self._active = before & takes
            self.run(block)
        self._active = before & ~self._has_left

    def _loop(self, loop: kn.For | kn.Loop) -> None:
        before, outer, self._has_left = self._active, self._has_left, ~self._active
        if isinstance(loop, kn.For):
            counter, stop = self._linear(loop.start), self._linear(loop.stop)
        while self._active.any():
            if isinstance(loop, kn.For):
                self._has_left = self._has_left | (counter >= stop)
                self._values[loop.var], counter = counter.astype(loop.var.dtype.numpy), counter + loop.step
            self._active = ~self._has_left
            self.run(loop.body)
        self._active, self._has_left = before, outer

    def _break(self, _: kn.Break) -> None:
        self._has_left, self._active = self._has_left | self._active, np.zeros_like(self._active)

    def _barrier(self, barrier: kn.Barrier) -> None:
        self._report_divergence("a barrier")
        for buffer, memory in self._shared.items():
            if barrier.orders_global_memory or buffer.space is Space.LOCAL:
                memory.pass_barrier()

    def _matrix_places(self, access: kn.MatrixAccess, lines: int, words: int) -> tuple[Memory, Array, Array]:
        """Return the memory, the offsets and the mask of a matrix, for which a subgroup's first work-item stands."""
        self._report_divergence("a matrix")
        memory, first, _ = self._locate(access.buffer, access.offset, 1)
        self._report(first != np.repeat(first[:: self._subgroup_size], self._subgroup_size, 0), "a subgroup disagrees")
        line, word = np.indices((lines, words)).reshape(2, -1)
        return memory, first + line * access.pitch + word, self._items[:, 0] % self._subgroup_size == 0

    def _matrix_load(self, load: kn.MatrixLoad) -> None:
        matrix, unit, is_left = load.matrix, load.matrix.unit, load.matrix.role is kn.Role.LEFT
        side, per_word = unit.m if is_left else unit.n, 4 // matrix.dtype.nbytes
        lines, words = {
            kn.Arrangement.ALONG_K: (side, unit.k // per_word),
            kn.Arrangement.ACROSS_K: (unit.k, side // per_word),
            kn.Arrangement.INTERLEAVED: (unit.k // per_word, side),
        }[load.arrangement]
        memory, offsets, leaders = self._matrix_places(load, lines, words)
        elements = memory.read(offsets, leaders).view(matrix.dtype.numpy).astype(unit.accumulator.numpy)
        if load.arrangement is kn.Arrangement.ALONG_K:
            by_side = elements.reshape(-1, side, unit.k)
        else:
            depth = per_word if load.arrangement is kn.Arrangement.INTERLEAVED else 1
            by_side = elements.reshape(-1, lines, side, depth).swapaxes(1, 2).reshape(-1, side, unit.k)
        self._matrices[matrix] = by_side if is_left else by_side.swapaxes(1, 2)

    def _matrix_store(self, store: kn.MatrixStore) -> None:
        memory, offsets, leaders = self._matrix_places(store, *store.matrix.shape)
        memory.write(offsets, leaders, self._matrices[store.matrix].reshape(self._size, -1).view(np.uint32))

    def _matrix_scale(self, scale: kn.MatrixScale) -> None:
        unit = scale.matrix.unit
        memory, offsets, leaders = self._matrix_places(scale, unit.m, unit.n if unit.is_opaque else 1)
        factors = memory.read(offsets, leaders).view(np.float32).reshape(self._size, unit.m, -1)
        with np.errstate(all="ignore"):
            self._matrices[scale.matrix] = self._matrices[scale.matrix] * factors

    def _matrix_of_elements(self, made: kn.MatrixOfElements) -> None:
        self._report_divergence("a matrix")
        (leaders, rows, columns), unit, whole = self._held(made.matrix), made.matrix.unit, self._zeros(made.matrix)
        rounded = evaluate_function(Fn.CONVERT, unit.operands, self._joined(made.elements))
        for number, part in enumerate(np.split(rounded, rounded.shape[1] // rows.shape[1], 1)):
            down, across = (0, number * unit.n) if made.matrix.role is kn.Role.LEFT else (number * unit.m, 0)
            whole[leaders, rows + down, columns + across] = part
        self._matrices[made.matrix] = whole

    def _matrix_multiply_elements(self, step: kn.MatrixMultiplyElements) -> None:
        with np.errstate(all="ignore"):
            self._matrices[step.matrix][self._held(step.matrix)] *= self._joined(step.factors)

    def _matrix_multiply_add(self, step: kn.MatrixMultiplyAdd) -> None:
        with np.errstate(all="ignore"):
            product = self._matrices[step.left] @ self._matrices[step.right]
            self._matrices[step.total] = self._matrices[step.total] + product

    _STATEMENTS: ClassVar[dict[type, Callable[[_Group, Any], object]]] = {
        kn.Let: _let,
        kn.Assign: _assign,
        kn.Store: lambda self, x: self._write(x.buffer, x.offset, self._operand(x.value), x.lanes),
        kn.StoreWords: _store_words,
        kn.Atomic: _atomic,
        kn.Declare: _declare,
        kn.Bind: _bind,
        kn.If: _if,
        kn.For: _loop,
        kn.Loop: _loop,
        kn.Break: _break,
        kn.Barrier: _barrier,
        kn.Prefetch: lambda self, x: None,
        kn.Pause: lambda self, x: None,
        kn.Fence: lambda self, x: None,
        kn.MatrixZero: lambda self, x: self._matrices.update({x.matrix: self._zeros(x.matrix)}),
        kn.MatrixLoad: _matrix_load,
        kn.MatrixMultiplyAdd: _matrix_multiply_add,
        kn.MatrixStore: _matrix_store,
        kn.MatrixScale: _matrix_scale,
        kn.MatrixOfElements: _matrix_of_elements,
        kn.MatrixMultiplyElements: _matrix_multiply_elements,
    }

    def _report(self, is_wrong: Any, fault: str) -> None:
        if (wrong := is_wrong & self._active).any():
            raise KernelFaultError(f"{fault} in work-item {np.argwhere(wrong)[0][0]}")

    def _report_divergence(self, what: str) -> None:
        if not self._active.all():
            raise KernelFaultError(f"only some work-items reach {what}")


def _is_undefined(fn: Fn, source: DType, result: DType, operands: Sequence[Array]) -> Any:
    if source.is_integer and fn in (Fn.DIV, Fn.REM):
        overflows = source.is_signed and (operands[0] == source.lowest) & (operands[1] == -1)
        return (operands[1] == 0) | overflows
    if fn in (Fn.SHIFT_LEFT, Fn.SHIFT_RIGHT):
        return (operands[1] < 0) | (operands[1] >= source.bits)
    if fn is Fn.CONVERT and source.is_float and result.is_integer:
        whole = np.trunc(operands[0])
        return ~((whole >= float(result.lowest)) & (whole < float(result.highest + 1)))
    return False
