"""A Plan's host steps: callbacks and LAPACK."""
