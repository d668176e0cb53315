"""What both families share: hooks, views, and each algorithm apart from its tiling."""
