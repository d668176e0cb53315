"""Fused groups to Kernels, in a GPU and a CPU family that differ only in their tiling."""
