"""Composes a node from its broker and services, and runs it as a process."""
