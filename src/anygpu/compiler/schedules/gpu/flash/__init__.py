"""Flash attention on tiles."""
