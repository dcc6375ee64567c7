"""Training on the modules that serve. `run.train` is the way in, and `methods` lists what it can do."""
