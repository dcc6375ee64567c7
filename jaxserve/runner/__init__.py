"""The jitted step: it packs a plan, runs the model and the sampler on the mesh, and unpacks the tokens."""
