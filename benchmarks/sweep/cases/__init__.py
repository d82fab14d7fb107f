"""The sweep cases, with one module per interface."""
