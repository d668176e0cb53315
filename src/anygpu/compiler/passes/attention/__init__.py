"""Attention and its gradients as Flash operations, however they are written."""
