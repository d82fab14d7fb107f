"""Measures the longest loop iteration of each long operation, on nodes that hold many unbatched messages."""
