"""The node's HTTP server: metrics, the health check, the API and the console. `routes` lists its endpoints."""
