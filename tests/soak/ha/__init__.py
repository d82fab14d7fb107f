"""Sends millions of messages through a highly available node on a real PostgreSQL, while it keeps failing over."""
