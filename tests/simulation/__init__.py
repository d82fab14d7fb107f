"""Runs real brokers and stores in one process, with a virtual clock, in-memory connections and seeded faults."""
