"""Sends rows from outbox tables at shops to an inbox table at the head office, while everything is killed at random."""
