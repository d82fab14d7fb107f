"""The contract between clients and nodes: requests, replies, segments, ids and limits."""
