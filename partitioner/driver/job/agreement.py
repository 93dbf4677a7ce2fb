"""Checks that the processes of a job are doing the same thing, made before a collective could hang or mix them up."""

from __future__ import annotations

import itertools
import zlib
from collections.abc import Container, Sequence
from typing import TypeVar

import torch

from partitioner.driver.job.retaping import Marks, Template, Whole, digest_of
from partitioner.passes.ir.graph import Phase
from partitioner.passes.ir.op_info import facts
from partitioner.runtime.backends.device import Device
from partitioner.runtime.distributed.network import Network
from partitioner.runtime.machine import staging
from partitioner.runtime.spec.errors import BudgetError, PeerError
from partitioner.runtime.spec.updates import AdamStep, SgdStep
from partitioner.trace.tape import Staged
from partitioner.trace.tensors.storage import Version

T = TypeVar("T")
_NUMBERS = (int, float, bool, complex, AdamStep, SgdStep)
_SAME_CALLS = "Every process must run the same ops on the same shapes, and read the same tensors in the same places."


def _checksum(device: Device, version: Version, nbytes: int) -> int:
    checksum = 0
    for part in staging.read_parts(device, version, 0, nbytes) if nbytes else ():
        checksum = zlib.crc32(part.numpy().data, checksum)
    return checksum


def start_alike(device: Device, network: Network, weights: Sequence[Version], decision: T) -> T:
    """Give every process rank 0's values for new weights, as DDP does, and return rank 0's `decision`."""
    what = "the first step"
    own = [(version.value.label, version.nbytes) for version in weights]
    if not network.agree("all", digest_of(own), what):
        rank, first, other = _difference(network.everyone("all", own, what))
        raise PeerError(f"process 0 and process {rank} use different weights: {first} and {other}. {_SAME_CALLS}")
    sums = [_checksum(device, version, version.nbytes) for version in weights]
    if not network.agree("all", digest_of(sums), what):
        for version, theirs in zip(weights, zip(*network.everyone("all", sums, what), strict=True), strict=True):
            if len(set(theirs)) > 1:
                data = torch.empty(version.nbytes, dtype=torch.uint8, device="cpu")
                staging.read_into(device, version, 0, data)
                network.broadcast(data, what)
                version.device = version.host = version.disk = None
                staging.stage(device, version, data)
    first_decision: T = network.everyone("all", decision, what)[0]
    return first_decision


def marks_of(device: Device, whole: Whole, template: Template, compared: Container[Version]) -> Marks:
    """An input that was `compared` at an earlier sync is left out, since only some stages may have used it."""
    updates = _updates(whole)
    update = digest_of(sorted({text for op in updates for text in _numbers(op)})) if updates else 0
    return Marks(*_given(device, whole, updates, compared), update) if template.model else Marks(update=update)


def feed_of(device: Device, whole: Whole) -> int:
    """It is the same in processes that could share one model: they have the same ops, inputs and random numbers."""
    ops = ((facts(op.signature.target).name, op.signature.layouts, op.origin) for op in whole.ops)
    return digest_of([*ops, *_given(device, whole, _updates(whole), ())])


def _given(device: Device, whole: Whole, updates: set[Staged], compared: Container[Version]) -> tuple[int, int]:
    """Checksums of the inputs, and of the generator."""
    draw = next((op.draw for op in whole.ops if op.draw is not None), None)
    generator = zlib.crc32(draw.start().numpy().data) if draw else 0
    sums: list[object] = [text for op in whole.ops if op not in updates for text in _numbers(op)]
    for version in whole.inputs.values():
        kept = version.value.weight or ((cell := version.cell()) and cell.lasting)
        if version.value.lent and version.device is not None:
            sums.append(_checksum(device, version, version.device.nbytes))
        elif version.present and version.unit < 0 and version not in compared and not kept:
            sums.append(_checksum(device, version, version.nbytes))
    return digest_of(sums), generator


def _updates(whole: Whole) -> set[Staged]:
    """The ops after backward that write weights, and those that lead up to them."""
    found, wanted = set(), set[Version]()
    for op in reversed(whole.ops):
        writes = any(old.value.weight for old, _ in op.writes)
        if op.phase is Phase.UPDATE and (writes or not wanted.isdisjoint(op.makes)):
            found.add(op)
            wanted.update(op.reads)
    return found


def _numbers(op: Staged) -> list[str]:
    """What an op is given at run time, such as a learning rate."""
    given = (item.tolist() if isinstance(item, torch.Tensor) else item for item in op.inputs)
    return [repr(item) for item in given if isinstance(item, (*_NUMBERS, list))]


def shake_hands(network: Network, template: Template, marks: Marks, refusal: BudgetError | None, what: str) -> None:
    """Raises in all the processes if it does in one."""
    error: Exception | None = refusal
    for company, lines, digest in zip(
        ("model", "replicas"), (template.model, template.replicas), template.digests, strict=True
    ):
        own = marks if company == "model" else Marks(update=marks.update)
        number = digest ^ digest_of(own) ^ (network.mesh.rank + 1) * bool(error)
        if (lines or marks.update) and not network.agree(company, number, what):
            told = network.everyone(company, (network.mesh.rank, error, lines, own), what)
            error = error or _explain(company, *zip(*told, strict=True))
    if error is not None:
        raise error


def _explain(
    company: str,
    ranks: Sequence[int],
    errors: Sequence[Exception | None],
    lines: Sequence[list[str]],
    marks: Sequence[Marks],
) -> Exception:
    for rank, error in zip(ranks, errors, strict=True):
        if error is not None:
            error.add_note(f"partitioner: raised by process {rank}")
            return error
    if any(other != lines[0] for other in lines):
        index, first, other = _difference(lines)
        kind = "recorded different graphs" if company == "model" else "would average different gradients"
        return PeerError(
            f"process {ranks[0]} and process {ranks[index]} {kind}. One has {first}, where the other has {other}. "
            + (_SAME_CALLS if company == "model" else "Every process must train the same weights in each step.")
        )
    if len({mark.update for mark in marks}) > 1:
        return PeerError(
            f"processes {list(ranks)} would update the same weights with different learning rates or other numbers. "
            "If those follow the loss or the batch, take its mean over the processes first, with all_reduce."
        )
    if len({mark.inputs for mark in marks}) > 1:
        return PeerError(
            f"processes {list(ranks)} share one model, and were given different inputs. "
            'Feed each process part layout.data_rank of layout.data_ranks. If layout="auto" has taken them for one '
            "because their first inputs were the same, give a layout such as Layout(data=2) instead."
        )
    return PeerError(
        f"processes {list(ranks)} share one model, and would draw different random numbers. "
        "Seed each process with the same number, or with that plus layout.data_rank."
    )


def _difference(lists: Sequence[Sequence[object]]) -> tuple[int, object, object]:
    index = next(i for i, items in enumerate(lists) if items != lists[0])
    pairs = itertools.zip_longest(lists[0], lists[index], fillvalue="nothing more")
    return index, *next((str(first)[:300], str(other)[:300]) for first, other in pairs if first != other)
