"""What the C++ kernels share: the SIMD layer, the thread pool, the FFI handlers and the library that holds them."""
