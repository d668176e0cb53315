"""Checked benchmarks: programs in plain JAX, timed beside JAX's CPU and other runtimes."""
