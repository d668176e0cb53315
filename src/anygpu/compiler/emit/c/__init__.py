"""The languages that are like C: OpenCL C and Metal."""
