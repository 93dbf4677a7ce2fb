"""Train a PyTorch model inside a device memory budget, with the same results."""

from pathlib import Path

if not Path(__file__).with_name("runtime").is_dir():  # a checkout without symlinks
    __path__.append(str(Path(__file__).parents[1]))

from partitioner import checkpoint, nn, optim
from partitioner.api import attach, compile, install, place, release
from partitioner.custom_ops import describe_op
from partitioner.layouts import Layout
from partitioner.plan import Plan
from partitioner.runtime.spec.errors import BudgetError, PeerError, UnsupportedError
from partitioner.tuning.search import tune

__all__ = [
    "BudgetError",
    "Layout",
    "PeerError",
    "Plan",
    "UnsupportedError",
    "attach",
    "checkpoint",
    "compile",
    "describe_op",
    "install",
    "nn",
    "optim",
    "place",
    "release",
    "tune",
]
