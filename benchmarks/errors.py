"""The exception type of the benchmarks."""


class BenchmarkError(Exception):
    """A run produced an invalid result, or a system could not be run."""
