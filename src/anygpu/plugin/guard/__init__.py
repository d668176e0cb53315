"""Trusts a device, and each of its optional features, only after another process has run checked kernels on it."""
