"""Application handlers, and the worker process that runs them."""
