"""Layers."""

from partitioner.nn.moe import MoE
from partitioner.nn.stable import StableEmbedding

__all__ = ["MoE", "StableEmbedding"]
