"""Our rules for lowering JAX's primitives to StableHLO."""
