"""The sans-I/O part of a node: its loop iteration, client sessions and the handlers' context."""
