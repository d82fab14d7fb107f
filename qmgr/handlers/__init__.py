"""One function for each request. Every protocol reaches the broker through these."""
