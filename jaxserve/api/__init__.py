"""The network APIs. They serve any `Backend` and load no JAX."""
