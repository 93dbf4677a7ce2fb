"""Choices that come before any weight is placed: the layout itself, and stages for layers that are still to come."""

from __future__ import annotations

import logging
import os
import re
from collections.abc import Collection
from dataclasses import replace

import torch

from partitioner.passes.cost.hardware import Hardware
from partitioner.passes.cost.model import Costs
from partitioner.passes.parallel.balance import stages_by_size
from partitioner.passes.parallel.estimate import Surveys
from partitioner.runtime.spec.mesh import Mesh
from partitioner.trace.origins import Origins
from partitioner.trace.tensors.storage import Cell
from partitioner.trace.tensors.tensor import Managed

_LOG = logging.getLogger(__name__)
_AS_FAST = 1.05  # a judgement: whole replicas ask the least of a script, and an estimate is no finer than this
_INSIDE_A_LAYER = re.compile(r"((?:^|\.)\d+)\..*")  # what follows the first index in a module's name


def costs_in_this_job(hardware: Hardware) -> Costs:
    per_node = int(os.environ.get("LOCAL_WORLD_SIZE", hardware.links.per_node))
    return Costs(replace(hardware, links=hardware.links._replace(per_node=per_node)))


def best_mesh(surveys: Surveys, world: int, micro_batches: int, replicas: int | None = None) -> Mesh:
    """For so many micro-batches in all, and so many parts of the data if that is given.

    A model that cannot be divided among that many processes is replicated in each.
    """
    ranked = sorted(surveys.best_of_each(world, micro_batches, replicas), key=lambda each: each.seconds)
    for each in ranked:
        _LOG.info("estimated %.3g s a step under (%s)", each.seconds, each.mesh)
    plain = Mesh(data=world)
    if not ranked or (replicas != 1 and surveys.estimate(plain, micro_batches).seconds <= ranked[0].seconds * _AS_FAST):
        return plain
    return ranked[0].mesh


def stages_in_advance(origins: Origins, reached: Collection[Cell], count: int) -> dict[Cell, int]:
    """At a sync inside a model's forward pass the graph may lack its later layers. It is then cut by their sizes."""
    layers: dict[str, list[tuple[Cell, int]]] = {}
    for root in (module for module, name in origins.modules.items() if [name] == origins.stack[:1]):
        for name, module in root.named_modules():
            for param in (param for param in module.parameters(recurse=False) if isinstance(param, Managed)):
                work = 0 if isinstance(module, torch.nn.Embedding) else param.numel()
                layers.setdefault(_INSIDE_A_LAYER.sub(r"\1", name), []).append((param._cell, work))
    complete = all(cell in reached for layer in layers.values() for cell, _ in layer)
    return {} if complete else stages_by_size(list(layers.values()), count)
