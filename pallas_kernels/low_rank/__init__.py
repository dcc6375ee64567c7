"""LoRA: a pair of grouped matmuls, by which each token gets the low-rank term of its own adapter."""
