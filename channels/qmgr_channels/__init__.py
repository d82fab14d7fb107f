"""Channels: the state machine, wire protocol and initiator. The package has no I/O, clock or store of its own."""
