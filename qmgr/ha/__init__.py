"""High availability: instances of one node share a lease and a log in PostgreSQL. See docs/concepts/ha.md."""
