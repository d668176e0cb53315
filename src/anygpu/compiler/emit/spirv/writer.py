"""This module writes a legalised Kernel as SPIR-V: its arguments, expressions and structured control flow."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, ClassVar

from anygpu.compiler.emit.spirv import arithmetic
from anygpu.compiler.emit.spirv.arrays import Addressed, Array, Bound, Declared, cell_widths
from anygpu.compiler.emit.spirv.grammar import (
    BuiltIn,
    Capability,
    Decoration,
    ExecutionMode,
    LoopControl,
    MemorySemantics,
    Op,
    Scope,
    StorageClass,
)
from anygpu.compiler.emit.spirv.matrices import MatrixWriter
from anygpu.compiler.emit.spirv.module import Id, Module
from anygpu.ir.dtypes import DType
from anygpu.ir.functions import Fn
from anygpu.ir.kernel import nodes as kn
from anygpu.ir.kernel.nodes import Buffer, Kernel, Linear, Literal, Operand, Var
from anygpu.ir.plan.spirv_interface import with_interface
from anygpu.ir.plan.steps import Code
from anygpu.ir.target import Target

# By function: the instruction for unsigned integers, and that for signed ones.
_ATOMICS = {
    **{
        Fn.ADD: (Op.AtomicIAdd,) * 2,
        Fn.AND: (Op.AtomicAnd,) * 2,
        Fn.OR: (Op.AtomicOr,) * 2,
        Fn.XOR: (Op.AtomicXor,) * 2,
    },
    **{Fn.MIN: (Op.AtomicUMin, Op.AtomicSMin), Fn.MAX: (Op.AtomicUMax, Op.AtomicSMax)},
}
_PUBLISHING = MemorySemantics.AcquireRelease | MemorySemantics.MakeAvailable | MemorySemantics.MakeVisible


def write_kernel(kernel: Kernel, name: str, target: Target) -> Code:
    m = Module()
    is_addressed = any(buffer.nbytes > target.max_bound_bytes for buffer in kernel.buffers)
    subgroup_size = target.subgroup_size if kernel.uses_subgroups else 0
    with m.function(m.type(Op.TypeVoid), ()) as (main, _):
        _Writer(m).kernel(kernel, is_addressed, subgroup_size)
    m.name(main, name)
    m.capabilities.update(Capability[mode] for mode, _ in target.float_modes)
    modes = [(ExecutionMode[mode], width) for mode, width in target.float_modes]
    spirv = m.finish(main, [(ExecutionMode.LocalSize, kernel.group_size, 1, 1), *modes])
    written = [buffer in kernel.written for buffer in kernel.buffers]
    return Code(name, words=with_interface(spirv, written, is_addressed, len(kernel.scalars), subgroup_size))


class _Writer:
    def __init__(self, m: Module) -> None:
        self._m, self._matrices = m, MatrixWriter(m)
        self._ids: dict[Var, Id] = {}  # a mutable one's is a pointer
        self._arrays: dict[Buffer, Array] = {}
        self._functions: dict[kn.Function, Id] = {}
        self._built_ins: dict[BuiltIn, Id] = {}
        self._exits: list[Id] = []  # of the loops that are open

    def kernel(self, kernel: Kernel, is_addressed: bool, subgroup_size: int) -> None:
        m, widths = self._m, cell_widths(kernel.body)
        pushed = self._members(StorageClass.PushConstant, DType.I32, len(kernel.scalars))
        addresses = self._members(StorageClass.Uniform, DType.U64, len(kernel.buffers) if is_addressed else 0)
        shares = any(isinstance(each, kn.Barrier) and each.orders_global_memory for each in kn.walk(kernel.body))
        for number, buffer in enumerate(kernel.buffers):
            common = m, buffer, self._linear, shares and buffer in kernel.written
            if is_addressed:
                self._arrays[buffer] = Addressed(*common, addresses[number], buffer in kernel.written)
            else:
                self._arrays[buffer] = Bound(*common, number)
        self._arrays |= {x: Declared(m, x, self._linear, widths.get(x, 1)) for x in kernel.local_arrays}
        self._ids |= dict(zip(kernel.scalars, pushed, strict=True))
        self._ids |= {kernel.group: self._group(), kernel.item: self._item(subgroup_size)}
        self._block(kernel.body)
        m.emit(Op.Return)
        for buffer, array in self._arrays.items():
            if isinstance(array, Bound):
                array.finish(buffer in kernel.written)

    def _members(self, storage: StorageClass, dtype: DType, count: int) -> list[Id]:
        """Return the values in the push constants, or in the table of addresses."""
        if not count:
            return []
        m, type = self._m, self._m.type_of(dtype)
        block = m.variable(storage, m.block([(type, number * dtype.nbytes) for number in range(count)]))
        if storage is StorageClass.Uniform:
            m.decorate(block, Decoration.DescriptorSet, 0)
            m.decorate(block, Decoration.Binding, 0)
        return [
            m.value(Op.Load, type, m.value(Op.AccessChain, m.pointer(storage, type), block, m.number(number)))
            for number in range(count)
        ]

    def _built_in(self, which: BuiltIn, lanes: int = 1) -> Id:
        m, type = self._m, self._m.type_of(DType.U32, lanes)
        if which not in self._built_ins:
            self._built_ins[which] = m.variable(StorageClass.Input, type)
            m.decorate(self._built_ins[which], Decoration.BuiltIn, which)
        return m.value(Op.Load, type, self._built_ins[which])

    def _group(self) -> Id:
        m, word = self._m, self._m.type_of(DType.U32)
        place, counts = self._built_in(BuiltIn.WorkgroupId, 3), self._built_in(BuiltIn.NumWorkgroups, 3)
        x, y, width = (m.value(Op.CompositeExtract, word, *each) for each in ((place, 0), (place, 1), (counts, 0)))
        return m.value(Op.IAdd, word, m.value(Op.IMul, word, y, width), x)

    def _item(self, subgroup_size: int) -> Id:
        """Return the work-item's number.

        Vulkan does not promise that a subgroup is neighbours, so where it matters, we number them so.
        """
        if not subgroup_size:
            return self._built_in(BuiltIn.LocalInvocationIndex)
        m, word = self._m, self._m.type_of(DType.U32)
        m.capabilities.add(Capability.GroupNonUniform)
        first = m.value(Op.IMul, word, self._built_in(BuiltIn.SubgroupId), m.number(subgroup_size))
        return m.value(Op.IAdd, word, first, self._built_in(BuiltIn.SubgroupLocalInvocationId))

    # Expressions, each with the variable that it is given to

    def _operand(self, x: Operand, _: object = None) -> Id:
        if isinstance(x, Literal):
            return self._m.literal(x.dtype, x.data)
        return self._m.value(Op.Load, self._m.type_of(x.dtype), self._ids[x]) if x.mutable else self._ids[x]

    def _linear(self, linear: Linear, dtype: DType) -> Id:
        m, type, total = self._m, self._m.type_of(linear.dtype), None
        for var, factor in linear.terms:
            term = arithmetic.convert(m, self._operand(var), var.dtype, linear.dtype)
            term = term if factor == 1 else m.value(Op.IMul, type, term, m.number(factor, linear.dtype))
            total = m.value(Op.IAdd, type, total, term) if total else term
        if linear.constant or not total:
            constant = m.number(linear.constant, linear.dtype)
            total = m.value(Op.IAdd, type, total, constant) if total else constant
        return arithmetic.convert(m, total, linear.dtype, dtype)

    def _index_op(self, op: kn.IndexOp, result: Var) -> Id:
        dtype = op.operand.dtype
        operands = self._linear(op.operand, dtype), self._m.number(op.constant, dtype)
        return arithmetic.apply(
            self._m, op.fn, operands, dtype.unsigned if op.fn in (Fn.DIV, Fn.REM) else dtype, result.dtype
        )

    def _apply(self, apply: kn.Apply, result: Var) -> Id:
        operands = list(map(self._operand, apply.operands))
        return arithmetic.apply(self._m, apply.fn, operands, apply.operands[-1].dtype, result.dtype)

    def _call(self, call: kn.Call, result: Var) -> Id:
        m, function, type = self._m, call.function, self._m.type_of(result.dtype)
        if function not in self._functions:
            with m.function(type, [m.type_of(x.dtype) for x in function.parameters]) as (number, parameters):
                outer, self._ids = self._ids, dict(zip(function.parameters, parameters, strict=True))
                self._block(function.body)
                m.emit(Op.ReturnValue, self._operand(function.result))
            self._ids, self._functions[function] = outer, number
            m.name(number, function.name)
        return m.value(Op.FunctionCall, type, self._functions[function], *map(self._operand, call.operands))

    def _load(self, load: kn.Load, result: Var) -> Id:
        array = self._arrays[load.buffer]
        return arithmetic.convert(self._m, array.load(load.offset, array.dtype), array.dtype, result.dtype)

    def _lane(self, shuffle: kn.Shuffle, result: Var) -> Id:
        return self._m.value(
            Op.CompositeExtract, self._m.type_of(result.dtype), self._ids[shuffle.operands[0]], *shuffle.picks
        )

    def _exchange(self, exchange: kn.SubgroupExchange, result: Var) -> Id:
        m = self._m
        m.capabilities.add(Capability.GroupNonUniformShuffle)
        operands = m.number(Scope.Subgroup), self._operand(exchange.value), m.number(exchange.mask)
        return m.value(Op.GroupNonUniformShuffleXor, m.type_of(result.dtype), *operands)

    def _hidden_zero(self, zero: kn.HiddenZero, result: Var) -> Id:
        """Return the work-group's place in the third dimension, which no launch uses."""
        m = self._m
        depth = m.value(Op.CompositeExtract, m.type_of(DType.U32), self._built_in(BuiltIn.WorkgroupId, 3), 2)
        if zero.seems_to_vary:
            depth = m.value(Op.IMul, m.type_of(DType.U32), depth, self._built_in(BuiltIn.LocalInvocationIndex))
        return arithmetic.convert(m, depth, DType.U32, result.dtype)

    _EXPRESSIONS: ClassVar[dict[type, Callable[[_Writer, Any, Var], Id]]] = {
        Var: _operand,
        Literal: _operand,
        Linear: lambda self, x, result: self._linear(x, result.dtype),
        kn.IndexOp: _index_op,
        kn.Apply: _apply,
        kn.Call: _call,
        kn.Load: _load,
        kn.LoadWords: lambda self, x, result: self._arrays[x.buffer].load(x.offset, DType.U32, result.lanes),
        kn.Shuffle: _lane,
        kn.SubgroupExchange: _exchange,
        kn.HiddenZero: _hidden_zero,
    }

    # Statements

    def _block(self, block: kn.Block) -> None:
        for statement in block:
            self._STATEMENTS[type(statement)](self, statement)

    def _let(self, let: kn.Let) -> None:
        value = self._EXPRESSIONS[type(let.value)](self, let.value, let.var)
        self._ids[let.var] = self._variable(let.var.dtype, value) if let.var.mutable else value

    def _variable(self, dtype: DType, value: Id) -> Id:
        variable = self._m.variable(StorageClass.Function, self._m.type_of(dtype))
        self._m.emit(Op.Store, variable, value)
        return variable

    def _store(self, store: kn.Store) -> None:
        array = self._arrays[store.buffer]
        value = arithmetic.convert(self._m, self._operand(store.value), store.value.dtype, array.dtype)
        array.store(store.offset, array.dtype, [value])

    def _atomic(self, atomic: kn.Atomic) -> None:
        m, dtype = self._m, atomic.buffer.dtype
        scope = Scope.QueueFamily if atomic.buffer.space is kn.Space.GLOBAL else Scope.Workgroup
        pointer, value = self._arrays[atomic.buffer].pointer(atomic.offset, dtype, 1), self._operand(atomic.value)
        unsigned, signed = _ATOMICS[atomic.fn]
        op = signed if dtype.is_signed else unsigned
        earlier = m.value(op, m.type_of(dtype), pointer, m.number(scope), m.number(0), value)
        if atomic.earlier:
            m.emit(Op.Store, self._ids[atomic.earlier], earlier)

    def _barrier(self, barrier: kn.Barrier) -> None:
        semantics = _PUBLISHING | MemorySemantics.WorkgroupMemory
        semantics |= MemorySemantics.UniformMemory if barrier.orders_global_memory else 0
        self._m.emit(Op.ControlBarrier, *[self._m.number(Scope.Workgroup)] * 2, self._m.number(semantics))

    def _go_on_at(self, label: Id, after: Id | None = None) -> None:
        """End the block with a branch to `after`, or to the next."""
        self._m.emit(Op.Branch, after or label)
        self._m.emit(Op.Label, label)

    def _if(self, branch: kn.If) -> None:
        if isinstance(branch.condition, Literal):
            self._block(branch.body if branch.condition.value else branch.otherwise)
            return
        m, condition = self._m, self._operand(branch.condition)
        then, end = m.new_id(), m.new_id()
        otherwise = m.new_id() if branch.otherwise else end
        m.emit(Op.SelectionMerge, end, 0)
        m.emit(Op.BranchConditional, condition, then, otherwise)
        m.emit(Op.Label, then)
        self._block(branch.body)
        self._go_on_at(otherwise, after=end)
        if branch.otherwise:
            self._block(branch.otherwise)
            self._go_on_at(end)

    def _loop(self, loop: kn.For | kn.Loop) -> None:
        m = self._m
        head, test, body, step, end = (m.new_id() for _ in range(5))
        if isinstance(loop, kn.For):
            dtype, type = loop.var.dtype, m.type_of(loop.var.dtype)
            counter = self._variable(dtype, self._linear(loop.start, dtype))
        self._go_on_at(head)
        m.emit(Op.LoopMerge, end, step, *_loop_control(loop))
        self._go_on_at(test)
        if isinstance(loop, kn.For):
            now = self._ids[loop.var] = m.value(Op.Load, type, counter)
            goes_on = m.value(Op.SLessThan, m.type_of(DType.BOOL), now, self._linear(loop.stop, dtype))
            m.emit(Op.BranchConditional, goes_on, body, end)
            m.emit(Op.Label, body)
        self._exits.append(end)
        self._block(loop.body)
        self._exits.pop()
        self._go_on_at(step)
        if isinstance(loop, kn.For):
            m.emit(Op.Store, counter, m.value(Op.IAdd, type, now, m.number(loop.step, dtype)))
        self._go_on_at(end, after=head)

    _STATEMENTS: ClassVar[dict[type, Callable[[_Writer, Any], object]]] = {
        kn.Let: _let,
        kn.Assign: lambda self, x: self._m.emit(Op.Store, self._ids[x.var], self._operand(x.value)),
        kn.Store: _store,
        kn.StoreWords: lambda self, x: self._arrays[x.buffer].store(
            x.offset, DType.U32, list(map(self._operand, x.words))
        ),
        kn.Atomic: _atomic,
        kn.Declare: lambda self, x: self._arrays.update({x.buffer: Declared(self._m, x.buffer, self._linear)}),
        kn.If: _if,
        kn.For: _loop,
        kn.Loop: _loop,
        kn.Break: lambda self, x: self._go_on_at(self._m.new_id(), after=self._exits[-1]),
        kn.Barrier: _barrier,
        kn.Prefetch: lambda self, x: None,
        kn.Pause: lambda self, x: None,
        kn.MatrixZero: lambda self, x: self._matrices.zero(x),
        kn.MatrixLoad: lambda self, x: self._matrices.load(x, self._arrays[x.buffer]),
        kn.MatrixStore: lambda self, x: self._matrices.store(x, self._arrays[x.buffer]),
        kn.MatrixScale: lambda self, x: self._matrices.scale(x, self._arrays[x.buffer]),
        kn.MatrixMultiplyAdd: lambda self, x: self._matrices.multiply_add(x),
    }


def _loop_control(loop: kn.For | kn.Loop) -> tuple[int, ...]:
    if loop.unroll <= 1:
        return (LoopControl.DontUnroll if loop.unroll else 0,)
    is_whole = isinstance(loop, kn.For) and loop.steps is not None and loop.steps <= loop.unroll
    return (LoopControl.Unroll,) if is_whole else (LoopControl.PartialCount, loop.unroll)
