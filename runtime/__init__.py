"""Buffers, back ends, CPU workers and kernels. This layer knows nothing of graphs."""
