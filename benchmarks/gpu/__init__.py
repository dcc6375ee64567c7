"""Kernel benchmarks for NVIDIA GPUs. A section is a module here with `run(record)`; see `__main__`."""
