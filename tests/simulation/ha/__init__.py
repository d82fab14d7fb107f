"""Simulates the instances of a highly available node, and the PostgreSQL that they share."""
