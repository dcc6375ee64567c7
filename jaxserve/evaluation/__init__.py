"""Scores a `Backend` on a suite of examples, and compares the scores with a baseline's. No JAX."""
