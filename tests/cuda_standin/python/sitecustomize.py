"""Installs the stand-in's Python side in every process under `run`, as the modules that it changes are imported."""

import importlib
import importlib.machinery
import sys

KERNELS = "partitioner.runtime.kernels"
# The module that was imported, and the module and function to give it to.
HOOKS = {
    "torch": ("standin", "install"),
    "triton.runtime.jit": ("standin_triton", "count_launches"),
    f"{KERNELS}.updates_cpu": ("standin", "skip_cpu_updates"),
    **{f"{KERNELS}.{name}_triton": ("standin_triton", "give_values") for name in ("updates", "int8", "coded", "split")},
}


class AfterImport:
    def find_spec(self, name, path=None, target=None):
        spec = importlib.machinery.PathFinder.find_spec(name, path) if name in HOOKS else None
        if spec is not None:
            execute = spec.loader.exec_module

            def exec_module(module):
                execute(module)
                owner, function = HOOKS[name]
                getattr(importlib.import_module(owner), function)(module)

            spec.loader.exec_module = exec_module
        return spec


sys.meta_path.insert(0, AfterImport())
