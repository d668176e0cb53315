"""StableHLO to Graph to Kernels to Plan. Start reading at `pipeline.py`."""
