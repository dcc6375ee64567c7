"""Batch-invariant matrix products over packed weights."""
