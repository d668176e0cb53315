"""Differential testing: random JAX programs, run on us and on JAX's CPU."""
