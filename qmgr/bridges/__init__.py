"""Bridges, which connect a node to other systems.

Each source and destination runs in its own process, as an ordinary client of its node. Therefore neither a user's code
nor a library can block or crash the daemon, which only supervises the processes.
"""
