"""Models in plain JAX. Weights are arguments, so no compiler can fold them."""
