"""Mixture-of-experts dispatch: route, sort by expert, multiply, combine."""
