"""These are legalisation's passes, in order. Each runs only on a kernel that has what it rewrites."""

from dataclasses import dataclass

from anygpu.compiler.legalize.arithmetic import with_full_meaning
from anygpu.compiler.legalize.doubles import as_integers
from anygpu.compiler.legalize.matrices import by_lanes
from anygpu.compiler.legalize.narrow import as_bits
from anygpu.compiler.legalize.neighbours import with_wide_loads
from anygpu.compiler.legalize.roundings import with_roundings_kept
from anygpu.compiler.legalize.subgroups import with_exchanges_of_words
from anygpu.compiler.legalize.vectors import as_scalars
from anygpu.compiler.legalize.workarounds import around_faults
from anygpu.ir.dtypes import DType
from anygpu.ir.kernel import nodes as kn
from anygpu.ir.kernel.names import without_binds
from anygpu.ir.kernel.nodes import Kernel
from anygpu.ir.target import Target


def legalize(kernel: Kernel, target: Target) -> Kernel:
    dtypes = {x.dtype for x in (*kernel.buffers, *kernel.local_arrays)}
    has = _Contents(narrow_types=any(dtype.is_narrow for dtype in dtypes), doubles=DType.F64 in dtypes)
    has.note(kernel.body)
    if has.binds:
        kernel = without_binds(kernel)
    if has.lane_matrices:
        kernel = by_lanes(kernel, target)
        has.note(kernel.body)
    if has.narrow_types:
        kernel = as_bits(kernel, target)
    widened = with_wide_loads(kernel, target.widest_access_bytes) if target.vector_lanes == 1 else kernel
    if has.lanes > target.vector_lanes or has.lane_matrices or widened is not kernel:
        kernel = as_scalars(widened, target)
    if has.exchanges:
        kernel = with_exchanges_of_words(kernel, target)
    kernel = with_full_meaning(kernel, target)
    if has.doubles and not target.has_f64:
        kernel = as_integers(kernel)
    if target.dialect == "vulkan":
        kernel = with_roundings_kept(kernel)
    if target.faults:
        kernel = around_faults(kernel, target.faults, has.barriers or has.exchanges)
    return kernel


@dataclass(slots=True)
class _Contents:
    narrow_types: bool
    doubles: bool
    binds: bool = False
    exchanges: bool = False
    barriers: bool = False
    lane_matrices: bool = False
    lanes: int = 1

    def note(self, block: kn.Block) -> None:
        for statement in block:
            if isinstance(statement, kn.Let):
                self._note_value(statement.var, statement.value)
            elif isinstance(statement, kn.Store):
                self.lanes = max(self.lanes, statement.lanes)
                self.narrow_types |= statement.buffer.dtype.is_narrow
            else:
                self.binds |= isinstance(statement, kn.Bind)
                self.lane_matrices |= isinstance(statement, kn.MatrixZero) and not statement.matrix.unit.is_opaque
                self.barriers |= isinstance(statement, kn.Barrier)
                self.doubles |= isinstance(statement, kn.Declare) and statement.buffer.dtype is DType.F64
                self.narrow_types |= isinstance(statement, kn.Declare) and statement.buffer.dtype.is_narrow
                for inner in statement.blocks:
                    self.note(inner)

    def _note_value(self, var: kn.Var, value: kn.Expression) -> None:
        self.lanes = max(self.lanes, var.lanes)
        self.narrow_types |= var.dtype.is_narrow or (isinstance(value, kn.Apply) and value.operands[-1].dtype.is_narrow)
        self.doubles |= var.dtype is DType.F64 or (
            isinstance(value, kn.Apply) and value.operands[-1].dtype is DType.F64
        )
        self.exchanges |= isinstance(value, kn.SubgroupExchange)
        if isinstance(value, kn.Call):
            self.note(value.function.body)
