"""Offline jobs over any `Backend`: from files, on Ray, behind /v1/batches, or from Kafka. No JAX."""
