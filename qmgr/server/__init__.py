"""Runs the broker: the event loop, listeners, peer connections, services, authentication and authorization."""
