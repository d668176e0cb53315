"""Time a schedule's candidates on the user's own device, each fused group alone."""
