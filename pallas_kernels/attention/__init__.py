"""Ragged paged attention: prefill and decode in one call."""
