"""Register tiles: operands staged in local memory, and sums that a work-group holds in its registers."""
