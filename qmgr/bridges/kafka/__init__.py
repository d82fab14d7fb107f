"""The Kafka bridge."""
