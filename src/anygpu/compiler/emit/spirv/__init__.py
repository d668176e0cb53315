"""SPIR-V 1.5 for Vulkan, written word by word."""
