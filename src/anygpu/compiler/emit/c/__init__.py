"""Kernels to source text: one C-like renderer and thin dialects."""
