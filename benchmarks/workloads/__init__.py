"""The workloads. Each has one implementation that all systems share."""
