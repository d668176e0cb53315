"""A histogram of bytes in raw source: each work-group counts in local memory, then adds its counts to the whole."""

import jax.numpy as jnp
import numpy as np

import anygpu

BINS = 256

OPENCL = """
    __local int own[BINS];
    size_t bin = get_local_id(0);
    own[bin] = 0;
    barrier(CLK_LOCAL_MEM_FENCE);
    for (size_t i = get_global_id(0); i < SIZE; i += get_global_size(0)) atomic_inc(&own[values[i]]);
    barrier(CLK_LOCAL_MEM_FENCE);
    atomic_add(&counts[bin], own[bin]);
"""

METAL = """
    threadgroup atomic_int own[BINS];
    uint bin = thread_position_in_threadgroup.x;
    atomic_store_explicit(&own[bin], 0, memory_order_relaxed);
    threadgroup_barrier(mem_flags::mem_threadgroup);
    for (size_t i = thread_position_in_grid.x; i < SIZE; i += threads_per_grid.x)
        atomic_fetch_add_explicit(&own[values[i]], 1, memory_order_relaxed);
    threadgroup_barrier(mem_flags::mem_threadgroup);
    int count = atomic_load_explicit(&own[bin], memory_order_relaxed);
    atomic_fetch_add_explicit((device atomic_int *)&counts[bin], count, memory_order_relaxed);
"""

GLSL = """
    uint bin = gl_LocalInvocationID.x;
    own[bin] = 0;
    barrier();
    for (uint i = gl_GlobalInvocationID.x; i < SIZE; i += gl_NumWorkGroups.x * BINS) atomicAdd(own[uint(values[i])], 1);
    barrier();
    atomicAdd(counts[bin], own[bin]);
"""

# `counts` is an input and an output, so the kernel updates it in place.
add_counts = anygpu.kernel(
    "histogram",
    source={"opencl": OPENCL, "metal": METAL, "glsl": GLSL},
    header={"glsl": "shared int own[BINS];"},
    inputs=["values", "counts"],
    outputs=lambda values, counts: {"counts": counts},
    grid=lambda values, counts: min(-(-values.size // 4096), 128),
    group_size=BINS,
    parameters=lambda values, counts: {"SIZE": values.size, "BINS": BINS},
    fallback=lambda values, counts: counts.at[values.astype(jnp.int32)].add(1),
)


def histogram(values):
    if values.dtype != jnp.uint8:
        raise TypeError(f"The values must be uint8, not {values.dtype}: the kernel does not check their range.")
    return add_counts(values, jnp.zeros(BINS, jnp.int32))


if __name__ == "__main__":
    values = np.random.default_rng(0).integers(0, BINS, 1_000_000, np.uint8)
    print("largest difference from plain JAX:", abs(histogram(values) - jnp.bincount(values, length=BINS)).max())
