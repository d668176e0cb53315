"""What is kept on disk: plans, binaries and tuning."""
