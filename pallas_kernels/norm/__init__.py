"""Residual addition fused with RMSNorm."""
