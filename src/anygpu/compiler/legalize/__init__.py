"""Kernel to a Kernel that the target can take."""
