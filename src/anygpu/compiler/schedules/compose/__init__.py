"""Several kernels as one."""
