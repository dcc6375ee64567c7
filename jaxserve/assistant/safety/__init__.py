"""Checks on what goes into a model and what comes out, and what a policy does about them."""
