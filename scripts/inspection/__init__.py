"""The parts of inspect_kernels.py."""
