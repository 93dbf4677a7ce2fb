"""Kernels. Each fast one has a plain PyTorch twin that states what it computes."""
