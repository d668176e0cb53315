"""The GPU family: work-groups, coalesced access, local memory and register tiles."""
