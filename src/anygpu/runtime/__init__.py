"""The Python face of the core: devices as Targets, loading a Plan, and the cache."""
