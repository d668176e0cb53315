"""`anygpu check`: every schedule in every type against NumPy, and then the device's speed."""
