"""Graph to groups of operations that run as one."""
