"""A whole program's launches, bytes and time, beside the least that its mathematics needs."""

import math
import time
from collections import Counter
from dataclasses import dataclass
from unittest import mock

import jax
import jax.extend

from anygpu import compat
from anygpu.compiler import pipeline
from anygpu.compiler.options import Options
from anygpu.ir.plan import steps as ir
from anygpu.plugin.platform_rules import register_lowerings
from estimation import launches, structure
from estimation.cards import DRAM_EFFICIENCY, LAUNCH_SECONDS, READ_SECONDS

# A loop that ends on data is taken to have so many steps, unless the program's `steps` says otherwise.
EXPECTED_STEPS = 16


@dataclass
class Row:
    """All the launches of one kernel on arrays of the same sizes."""

    kernel: str
    origin: ir.Origin
    estimate: launches.Estimate
    count: float = 0

    @property
    def seconds(self):
        return self.count * (self.estimate.seconds + LAUNCH_SECONDS)


class Program:
    """It compiles `function` for the card. The function's attributes are described in scripts/estimate_programs.py."""

    def __init__(self, function, arguments, card, dump=None):
        self._function, self._card = function, card
        self._expected_steps = getattr(function, "steps", EXPECTED_STEPS)
        self._compile(arguments, dump)
        self._rows, self._samples, self.reads, self.host_steps = {}, {}, 0, 0
        self._visit(self.plan.steps, 1, is_cached=False)
        self.rows = sorted(self._rows.values(), key=lambda row: -row.seconds)
        self.launches = sum(row.count for row in self.rows)
        self.moved_bytes = sum(row.count * (row.estimate.read + row.estimate.written) for row in self.rows)
        self.seconds = sum(row.seconds for row in self.rows) + self.reads * READ_SECONDS

    def _compile(self, arguments, dump):
        jax.devices()  # by which JAX learns of our platform
        register_lowerings()
        compat.allow_donation("anygpu")
        with jax.enable_x64(getattr(self._function, "x64", False)):
            traced = jax.jit(self._function, donate_argnums=getattr(self._function, "donate", ())).trace(*arguments)
            code = traced.lower(lowering_platforms=("anygpu",)).as_text(debug_info=True).encode()
        self._jaxpr, self._kernels, legalize = traced.jaxpr, {}, pipeline.legalize

        def keep(kernel, target):
            return self._kernels.setdefault(kernel.name, legalize(kernel, target))

        with (
            mock.patch.object(pipeline, "legalize", keep),
            mock.patch.object(pipeline, "_kept_code", lambda *_: []),  # or an earlier program's kernels are not seen
            mock.patch.object(pipeline, "link", wraps=pipeline.link) as link,
        ):
            began = time.process_time()
            self.plan = pipeline.compile_program(code, self._card.target, Options(dump_folder=dump))
            self.compile_seconds = time.process_time() - began
        self._slot_bytes = [x.nbytes for x in link.call_args.args[1].slots]

    def _footprint(self, steps):
        def slots(steps):
            return {slot for step in steps for slot in (*step.reads, *(x for body in step.bodies for x in slots(body)))}

        def moved(step):
            if step.bodies:
                return sum(moved(inner) for body in step.bodies for inner in body)
            return getattr(step, "origin", ir.Origin()).bytes_moved

        return min(sum(self._slot_bytes[slot] for slot in slots(steps)), sum(map(moved, steps)) or math.inf)

    def _visit(self, steps, times, is_cached):
        is_cached = is_cached or self._footprint(steps) < 0.75 * self._card.l2_bytes
        for step in steps:
            if isinstance(step, ir.Launch):
                self._launch(step, is_cached).count += times
            elif isinstance(step, ir.Copy):
                self._copy(step, is_cached).count += times
            elif isinstance(step, ir.HostCall):
                self.host_steps += times
            elif isinstance(step, ir.While | ir.Branch):
                self.reads += times * self._turns(step)
            for body in step.bodies:
                self._visit(body, times * self._turns(step), is_cached)

    def _turns(self, step):
        """Return how often a step's bodies run. A loop that is inside its kernel is taken to end in one launch."""
        if isinstance(step, ir.Repeat):
            return step.count
        if not isinstance(step, ir.While) or step.test:
            return 1
        is_enqueued_ahead = len(step.body) == 1 and isinstance(step.body[0], ir.Repeat)
        return math.ceil(self._expected_steps / (step.body[0].count if is_enqueued_ahead else 1))

    def _launch(self, step, is_cached):
        kernel = self._kernels[self.plan.kernels[step.kernel].name]
        key, sizes = (kernel.name, step.groups, is_cached), tuple(self._slot_bytes[slot] for slot in step.buffers)
        if key not in self._samples:
            self._samples[key] = launches.sample(kernel, step, self._card, is_cached, self._expected_steps)
        if (key, sizes) not in self._rows:
            estimate = launches.estimate(kernel, step, sizes, self._card, is_cached, self._samples[key])
            if structure.skips_tiles(kernel):
                estimate = estimate._replace(seconds=estimate.seconds * getattr(self._function, "attended", 1))
            self._rows[key, sizes] = Row(kernel.name, step.origin, estimate)
        return self._rows[key, sizes]

    def _copy(self, step, is_cached):
        seconds = 2 * step.nbytes / (self._card.l2 if is_cached else DRAM_EFFICIENCY * self._card.dram)
        estimate = launches.Estimate(seconds, "dram", step.nbytes, step.nbytes)
        return self._rows.setdefault((step.nbytes, is_cached), Row("copy", step.origin, estimate))

    def agreement(self):
        """Return for each kernel how many launches it has, and the compiler's own time for one over our estimate."""
        rows = (row for row in self.rows if row.kernel != "copy")
        return [(row, (row.origin.seconds + LAUNCH_SECONDS) / (row.estimate.seconds + LAUNCH_SECONDS)) for row in rows]

    @property
    def floor_seconds(self):
        """The larger of the necessary arithmetic over the peak, and the arguments and results over the bandwidth."""
        function, card = self._function, self._card
        flops = _flops_of_products(self._jaxpr.jaxpr) + Counter(float32=getattr(function, "flops", 0))
        arrays = (*self._jaxpr.in_avals, *self._jaxpr.out_avals)
        nbytes = sum(x.size * (0.5 if x.dtype.name == "int4" else x.dtype.itemsize) for x in arrays)
        nbytes = nbytes * getattr(function, "passes", 1) - getattr(function, "untouched", 0)
        arithmetic = sum(count / card.peak_flops(dtype) for dtype, count in flops.items())
        return max(arithmetic, nbytes / (DRAM_EFFICIENCY * card.dram))


def _flops_of_products(jaxpr, times=1):
    """Return the operations of dots and convolutions, by type. Attention is counted whole, even if causal."""
    flops = Counter()
    for equation in jaxpr.eqns:
        name, parameters = equation.primitive.name, equation.params
        if name in ("dot_general", "conv_general_dilated"):
            (a, b), result = (x.aval for x in equation.invars[:2]), equation.outvars[0].aval
            numbers = parameters["dimension_numbers"]
            if name == "dot_general":
                terms = math.prod(a.shape[axis] for axis in numbers[0][0])
            else:
                terms = b.size / b.shape[numbers.rhs_spec[0]] / math.prod(parameters["lhs_dilation"])
            flops[a.dtype.name] += (8 if a.dtype.kind == "c" else 2) * terms * result.size * times
        for inner in jax.extend.core.jaxprs_in_params(parameters):
            flops += _flops_of_products(inner, times * parameters.get("length", 1))
    return flops
