"""Sends millions of messages through real daemons over TLS, while killing them and closing their connections.

Run it with: python -m tests.soak --help
The soak of a highly available node is: python -m tests.soak.ha --help
"""
