"""The CPU family: one work-item for each cache tile, explicit vectors, no barriers."""
