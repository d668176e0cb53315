"""Find what stops JAX from running here. Drivers are only touched in subprocesses, as one may crash or hang."""
