"""Kernel to what a driver builds. Nothing is decided here."""
