"""Checkpoints that each process writes its own part of, and that any layout can resume from."""

from partitioner.checkpoint.items import export, load, save

__all__ = ["export", "load", "save"]
