"""The soak of the file bridges: `python -m tests.soak.files`."""
