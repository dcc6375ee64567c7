"""Offline jobs: their speed, their memory, and what they cost a live server."""
