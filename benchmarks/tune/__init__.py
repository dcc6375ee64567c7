"""Training on a real model: what it learns, and how fast."""
