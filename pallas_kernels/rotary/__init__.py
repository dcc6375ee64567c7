"""Rotary embedding fused with the write to the paged cache."""
