"""`describe_op`: what the planner may assume of a custom op."""

from __future__ import annotations

import numbers
from collections.abc import Callable, Collection
from typing import Any, Literal

import torch

from partitioner.files import choices
from partitioner.passes.ir import op_info
from partitioner.passes.ir.op_table import Scratch, Shards, Tiles
from partitioner.runtime.spec import schemas

Amount = float | Callable[..., float]
_SPLITS: dict[str, dict[str, Any]] = {
    "elements": {"elementwise": True},
    "rows": {"tiles": Tiles.SAMPLES, "shards": Shards.SAMPLES},
}


def describe_op(
    op: Any,
    *,
    flops: Amount | None = None,
    scratch: Amount | None = None,
    pure: bool = False,
    split: Literal["elements", "rows"] | None = None,
    shared: Collection[str] = (),
) -> None:
    """Tell the planner about a custom op, before the first step that uses it.

    Args:
        op: What `torch.library.custom_op` returned, or an op from `torch.ops`.
        flops: The op's arithmetic. It is a number, or a function that takes the op's arguments with their tensors on
            `meta`. The default is PyTorch's own formula, if one is registered.
        scratch: The bytes that it allocates while it runs, beside its results. It takes the same forms.
        pure: It draws no random numbers, keeps no state and writes no argument. It may then be recomputed, and is run
            once on small tensors to learn its results' strides.
        split: How a pure op may be run in pieces. "elements" says that it is elementwise. "rows" says that each index
            of the first dimension of its results depends only on that index of its tensors.
        shared: With `split="rows"`, the names of the tensor arguments that every row uses whole, such as a weight.

    Example:
        >>> @torch.library.custom_op("example::cube", mutates_args=())
        ... def cube(x: torch.Tensor) -> torch.Tensor:
        ...     return x**3
        >>> partitioner.describe_op(cube, flops=lambda x: 2 * x.numel(), pure=True, split="elements")
    """
    overloads = schemas.overloads_of(op)
    if not overloads:
        raise TypeError(f"describe_op takes a custom op, such as torch.ops.mine.gelu, not a {type(op).__name__}.")
    if not isinstance(pure, bool):
        raise TypeError(f"pure is True or False, not {pure!r}.")
    if split is not None and split not in _SPLITS:
        raise ValueError(f"split={split!r} is unknown. {choices(str(split), _SPLITS)}")
    if split is not None and not pure:
        raise ValueError("only a pure op can be split. Pass pure=True if that is true of it.")
    if isinstance(shared, str) or (shared and split != "rows"):
        raise ValueError('shared is a list of argument names, and goes with split="rows".')
    row: dict[str, Any] = {"replayable": pure, "shared": tuple(shared), **_SPLITS.get(split or "", {})}
    for name, amount in (("flops", flops), ("scratch", scratch)):
        if amount is not None:
            row[name] = _formula(name, amount, overloads[0])
    if scratch == 0:
        row["scratch"] = Scratch.NONE
    for known in map(op_info.facts, overloads):
        if not known.foreign:
            raise ValueError(f"{known.name} is PyTorch's own op, and describe_op is for custom ones.")
        if pure and (known.written or torch.Tag.nondeterministic_seeded in known.target.tags):
            raise ValueError(f"{known.name} is declared to write an argument or draw numbers, so it is not pure.")
        for name in set(shared).difference(known.arguments):
            raise ValueError(f"{known.name} has no argument {name!r}. {choices(name, known.arguments)}")
    for overload in overloads:
        op_info.add_row(overload, row)


def _formula(name: str, amount: Amount, op: Any) -> Callable[..., float]:
    def checked(value: object) -> float:
        if isinstance(value, bool) or not isinstance(value, numbers.Real) or not 0 <= float(value) < float("inf"):
            raise ValueError(f"the {name} of {op.name()} must be a number, 0 or more, not {value!r}.")
        return float(value)

    if callable(amount):

        def computed(*args: Any, **kwargs: Any) -> float:
            try:
                return checked(amount(*args, **kwargs))
            except Exception as error:
                error.add_note(f"partitioner: raised by the {name} that describe_op was given for {op.name()}")
                raise

        return computed
    fixed = checked(amount)
    return lambda *args, **kwargs: fixed
