"""Run JAX on any GPU that has an OpenCL or Metal driver."""
