"""A backward pass that begins in the user's own graph, and crosses joins into replayed calls.

It stays one pass of autograd's engine. The far side of each join is one more root, which is numbered so that the engine
takes it only when nothing on the near side is left to run.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch.autograd.graph import get_gradient_edge

from partitioner.runtime import private, private_autograd
from partitioner.trace.replay.backward import BackwardPass, root_that_runs
from partitioner.trace.replay.calls import Replay
from partitioner.trace.replay.joins import Join, join_of
from partitioner.trace.replay.redo import anchor, check_not_spent
from partitioner.trace.replicas import nodes_behind


def backward(
    engine: Callable[..., Any],
    replay: Replay | None,
    roots: Sequence[Any],
    grads: Sequence[Any],
    retain: bool,
    create_graph: bool,
    inputs: Sequence[Any],
    *flags: bool,
    **options: bool,
) -> Any:
    """It takes the engine's own arguments. `replay` is that of the compiled call in progress, if there is one."""
    with private.no_function_modes():
        joins = _joins_behind(roots)
        deferred = [join for join in joins if join.edge is not None]
        replayed = _replayed(replay, deferred, retain) if deferred and not (inputs or create_graph) else None
        for join in () if replayed else deferred:
            if join.edge is not None:
                join.edge[0].graph.catch_up("a backward pass that replay cannot run")
        check_not_spent([*roots, *(join.outlet for join in joins if join.outlet is not None)], inputs)
        if inputs and joins:
            wanted = {(get_gradient_edge(one) if isinstance(one, torch.Tensor) else one).node for one in inputs}
            joins = [join for join in joins if _leads_to(join, wanted)]
        further = [join.outlet for join in joins if join.outlet is not None]
        if replayed is not None:
            further.insert(0, root_that_runs(functools.partial(_go_on, replayed, deferred, retain)))
        for number, root in enumerate(further):
            private_autograd.renumber(root.grad_fn, number)
        with private.unrecorded():
            ones = [anchor().detach() for _ in further]
    if not joins:
        return engine(roots, grads, retain, create_graph, inputs, *flags, **options)
    leaves = [join.leaf for join in joins] if inputs else []
    try:
        for join in joins:
            join.mailbox.awaited, join.mailbox.answers = True, not options["accumulate_grad"]
        with torch.autograd.set_multithreading_enabled(False):  # each device's thread would keep an order of its own
            arguments = (*roots, *further), (*grads, *ones), retain, create_graph, (*inputs, *leaves)
            found = engine(*arguments, *flags, **options)
    finally:
        for join in joins:
            join.mailbox.awaited, join.mailbox.gradients = False, []
    return found and found[: len(inputs)]


def _joins_behind(roots: Sequence[Any]) -> list[Join]:
    """In the order in which they were made."""
    found: set[Join] = set()
    while new := set(filter(None, map(join_of, nodes_behind(roots)))) - found:
        found |= new
        roots = [join.outlet for join in new if join.outlet is not None]
    return sorted(found, key=lambda join: join.number)


def _leads_to(join: Join, wanted: set[Any]) -> bool:
    outlets = [one.outlet for one in (join, *_joins_behind([join.outlet]))]
    return not wanted.isdisjoint(nodes_behind(outlets))


def _replayed(replay: Replay | None, joins: list[Join], retain: bool) -> BackwardPass | None:
    if replay is None or not replay.may_run_backward() or any(one.edge[0].graph is not replay.graph for one in joins):
        return None
    found = BackwardPass(replay.graph, replay.library, [join.edge for join in joins], retain)
    if obstacle := found.obstacle():
        replay.graph.catch_up(obstacle)
    return None if obstacle else found


def _go_on(replayed: BackwardPass, joins: list[Join], retain: bool) -> None:
    """The user's own part of the pass has run, and may have made the graph catch up."""
    if outlets := [join.outlet for join in joins if join.outlet is not None]:
        private_autograd.run_backward(outlets, [anchor().detach() for _ in outlets], retain)
    else:
        replayed.run_here([join.mailbox.take() for join in joins])
