"""Where Triton can make a kernel."""

from __future__ import annotations

import functools
import importlib
import importlib.util
import os
import shutil
import sysconfig
from pathlib import Path

import torch

OLDEST_CARD = (8, 0)  # that Triton supports


@functools.cache
def triton_compiles(device: torch.device) -> bool:
    """It builds each kernel's launcher with the C compiler and Python's headers, which many containers lack."""
    if importlib.util.find_spec("triton") is None or torch.cuda.get_device_capability(device) < OLDEST_CARD:
        return False
    compiler = any(map(shutil.which, [os.environ["CC"]] if "CC" in os.environ else ["gcc", "clang"]))
    headers = (Path(sysconfig.get_path("include")) / "Python.h").exists()
    return compiler and headers and not importlib.import_module("triton").knobs.runtime.interpret
