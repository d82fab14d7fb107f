"""The Python client. It loads nothing of the daemon."""
