"""Vector stores, and the semantic cache."""
