"""Make a table and a trace of what `runtime.timing` has recorded."""
