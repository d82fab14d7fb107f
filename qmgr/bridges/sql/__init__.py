"""SQL sources, which publish the rows of an outbox table, and SQL destinations, which fill an inbox table.

The daemon imports only `service` and `requests`. The other modules need SQLAlchemy, and run in a bridge's process.
"""
