"""The protocol of the local socket, which the Python client and the command line use."""
