"""The compiler: StableHLO to Graph to Kernel to Plan."""
