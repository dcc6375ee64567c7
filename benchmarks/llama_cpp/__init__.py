"""jaxserve against llama.cpp's server, on the same weights and requests: `python -m benchmarks.llama_cpp --help`."""
