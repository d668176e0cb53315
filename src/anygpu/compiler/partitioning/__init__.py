"""StableHLO over sharded arrays to the StableHLO of one device."""
