"""Keyed sampling and the softmax normalizer, without a sort."""
