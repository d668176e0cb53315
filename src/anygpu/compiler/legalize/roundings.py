"""This module keeps a Vulkan driver from dropping a conversion together with the one that undoes it.

Mesa takes `float(half(x))` and `int(float(n))` for what they were made of, and NVIDIA's driver is reported to.
`NoContraction` is defined only for arithmetic. So the second conversion gets its operand xor a hidden zero.
"""

from collections.abc import Iterable

from anygpu.ir.dtypes import DType
from anygpu.ir.functions import Fn
from anygpu.ir.kernel import nodes as kn
from anygpu.ir.kernel.nodes import Buffer, Kernel, Operand, Var
from anygpu.ir.kernel.rewriter import LocalRewriter, Uses
from anygpu.ir.kernel.terms import Term

# These are marked `NoContraction`, so a driver cannot look through them.
_OPAQUE = frozenset({Fn.ADD, Fn.SUB, Fn.MUL, Fn.DIV, Fn.FMA, Fn.MULTIPLY_ADD})


def with_roundings_kept(kernel: Kernel) -> Kernel:
    return _KeptRoundings(kernel).rewrite(kernel)


def _converts_floats(value: kn.Apply, dtype: DType) -> bool:
    ends = value.operands[0].dtype, dtype
    is_of_floats = any(end.is_float for end in ends) and DType.BOOL not in ends
    return is_of_floats and value.fn in (Fn.CONVERT, Fn.FLOAT_TO_HALF, Fn.HALF_TO_FLOAT)


def _holders_of_roundings(block: kn.Block, parameters: Iterable[Var] = ()) -> set[Var | Buffer]:
    """Return the variables and arrays in which a driver might trace a value back to a conversion that rounds."""
    holders: set[Var | Buffer] = set(parameters)
    sources: list[tuple[Var | Buffer, set[Var | Buffer]]] = []
    for each in kn.walk(block):
        if isinstance(each, kn.Store | kn.StoreWords | kn.Assign):
            sources.append((each.var if isinstance(each, kn.Assign) else each.buffer, {*Uses(each).variables}))
        elif isinstance(each, kn.Let):
            value, dtype = each.value, each.var.dtype
            if isinstance(value, kn.Apply) and _converts_floats(value, dtype):
                if not dtype.is_float or value.operands[0].dtype.bits >= dtype.bits:
                    holders.add(each.var)
            elif isinstance(value, kn.Call):
                holders.add(each.var)
            elif not (isinstance(value, kn.Apply) and dtype.is_float and value.fn in _OPAQUE):
                uses = Uses(each)
                is_load = isinstance(value, kn.Load | kn.LoadWords)
                sources.append((each.var, {*uses.buffers} if is_load else {*uses.variables}))
    count = 0
    while count != len(holders):  # again, for what goes round a loop
        count = len(holders)
        holders.update(holder for holder, read in sources if not holders.isdisjoint(read))
    return holders


class _KeptRoundings(LocalRewriter):
    def __init__(self, kernel: Kernel) -> None:
        super().__init__()
        self._holders = _holders_of_roundings(kernel.body)

    def callee(self, function: kn.Function) -> kn.Function:
        if function not in self._callees:
            self._holders |= _holders_of_roundings(function.body, function.parameters)
        return super().callee(function)

    def replacement(self, value: kn.Expression, var: Var) -> Operand | None:
        if not (isinstance(value, kn.Apply) and _converts_floats(value, var.dtype)):
            return None
        (x,) = value.operands
        if x not in self._holders:
            return None
        zero = Term(self, self.let(kn.HiddenZero(), DType.U64, share=True)).convert(x.dtype.unsigned)
        hidden = (Term(self, x).bits ^ zero).bitcast(x.dtype)
        return self.let(kn.Apply(value.fn, (hidden.operand,)), var.dtype, var.lanes)
