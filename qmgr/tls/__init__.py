"""Mutual TLS between nodes: each node's credentials, and the certificate authority that issues them."""
