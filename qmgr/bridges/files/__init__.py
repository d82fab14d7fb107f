"""The file bridges. A source turns the files of a directory into messages, and a destination does the reverse."""
