"""Benchmarks of the interfaces other than the Python client."""
