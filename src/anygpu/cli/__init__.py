"""The `anygpu` command: thin over the rest."""
