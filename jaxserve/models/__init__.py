"""Flax NNX models, their families, and the loading of Hugging Face checkpoints onto a mesh."""
