"""Benchmarks that compare qmgr with other brokers in one run. See `python -m benchmarks --help`."""
