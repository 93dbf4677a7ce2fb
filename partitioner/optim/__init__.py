"""Drop-in `torch.optim` optimizers on partitioner's kernels. They work with or without `compile`."""

from partitioner.optim.adam import Adam, Adam8bit, AdamW, AdamW8bit
from partitioner.optim.sgd import SGD, SGD8bit

__all__ = ["SGD", "Adam", "Adam8bit", "AdamW", "AdamW8bit", "SGD8bit"]
