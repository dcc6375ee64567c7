"""The engine: the loop that joins the scheduler and the runner. Importing this package does not load JAX."""
