"""`Plan.explain`."""

from __future__ import annotations

import difflib
import fnmatch

from partitioner.report.data import KINDS, Report, Tensor
from partitioner.runtime.spec.errors import format_bytes

SHOWN = 12


def explain(report: Report, name: str) -> str:
    if not isinstance(name, str):
        raise TypeError(f"explain takes the name of a parameter, a module or a value, not a {type(name).__name__}.")
    found = [tensor for tensor in report.tensors if tensor.name == name or _matches(tensor.label, name)]
    if not found:
        labels = {tensor.label.partition(" (")[0].partition(".")[2] for tensor in report.tensors} - {""}
        close = difflib.get_close_matches(name[:200], labels, n=3, cutoff=0.3) or sorted(labels)[:3]
        hint = f" It has {', '.join(map(repr, close))}." if close else ""
        raise ValueError(f"the plan has no parameter, module or value named {name[:100]!r}.{hint}")
    found.sort(key=lambda tensor: (tensor.next_best == "None.", -tensor.nbytes))
    more = [f"and {len(found) - SHOWN} more"] if len(found) > SHOWN else []
    return "\n".join([*map(_paragraph, found[:SHOWN]), *more])


def _matches(label: str, name: str) -> bool:
    """With or without the root's class, as `named_parameters` gives names without."""
    full = label.partition(" (")[0]
    names = filter(None, (label, full, full.partition(".")[2]))
    return any(each == name or each.startswith(f"{name}.") or fnmatch.fnmatchcase(each, name) for each in names)


def _paragraph(tensor: Tensor) -> str:
    facts = ", ".join(filter(None, (KINDS[tensor.kind], tensor.shape, format_bytes(tensor.nbytes), tensor.source)))
    return (
        f"{tensor.name} {tensor.label} [{facts}]\n  decision   {tensor.decision}\n"
        f"  reason     {tensor.reason.strip()}\n  next best  {tensor.next_best}"
    )
