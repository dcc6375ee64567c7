"""What stands between a model and a product: conversations, safety, retrieval, tools and speech. No JAX."""
