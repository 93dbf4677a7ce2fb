"""Layers."""

from partitioner.nn.moe import MoE
from partitioner.nn.stable import StableEmbedding
from partitioner.nn.tiered import TieredEmbeddingBag, serve

__all__ = ["MoE", "StableEmbedding", "TieredEmbeddingBag", "serve"]
