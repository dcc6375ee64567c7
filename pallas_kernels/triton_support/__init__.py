"""What the Triton kernels share: the device they are built for, how they are launched, and their tile sizes."""
