"""Graph to Graph, and at last to fused groups."""
