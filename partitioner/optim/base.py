"""What the optimizers share: options, the step, and loading."""

from __future__ import annotations

import itertools
from collections import defaultdict
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, ClassVar

import torch
from torch.optim.optimizer import ParamsT

from partitioner.files import choices
from partitioner.optim import checkpoints, running
from partitioner.optim.state import CODED, CORRECTION, MASTER, conform, form_of
from partitioner.runtime import private
from partitioner.runtime.spec.coding import BLOCKS, MAX_BLOCK, STATE_BLOCK
from partitioner.runtime.spec.errors import UnsupportedError
from partitioner.runtime.spec.updates import Hyper, Update
from partitioner.runtime.workers import uninterrupted

# `foreach` and `fused` choose among PyTorch's kernels for the same arithmetic, and here there is only one.
_SHARED = {"maximize": False, "differentiable": False, "foreach": None, "fused": None, "master_weights": False}
# Options of torch.optim and of bitsandbytes that we lack, each with the value that turns it off.
_LACKING = {
    "amsgrad": False, "maximize": False, "capturable": False, "differentiable": False, "percentile_clipping": 100,
    "block_wise": True, "max_unorm": 0, "skip_zeros": False, "is_paged": False,
}  # fmt: skip


def require(holds: Any, group: dict[str, Any], name: str, wanted: str) -> None:
    if not holds:
        raise ValueError(f"{name}={group[name]!r} is not valid: it must be {wanted}.")


@dataclass
class _Sealed:
    """Carries state past PyTorch's loader, which would cast every tensor to its parameter's dtype."""

    entry: dict[str, Any]


class Optimizer(torch.optim.Optimizer):
    """The base of our optimizers, whose state may be coded and whose update is one op for each parameter."""

    _MOMENTS: ClassVar[tuple[str, ...]]
    _CODED: ClassVar[bool] = False
    _OWN: ClassVar[tuple[str, ...]] = ("master_weights", "block_size")  # a checkpoint does not change these

    def __init__(self, params: ParamsT, defaults: dict[str, Any], options: dict[str, Any]) -> None:
        defaults = defaults | _SHARED | ({"block_size": STATE_BLOCK} if self._CODED else {})
        for name in options.keys() - defaults.keys() - _LACKING.keys():
            raise TypeError(f"{type(self).__name__} has no option {name!r}. {choices(name, defaults)}")
        self._check(defaults | options)
        super().__init__(params, defaults | options)

    def _check_numbers(self, group: dict[str, Any]) -> None:
        raise NotImplementedError

    def _advance(self, group: dict[str, Any], state: dict[str, Any], new: bool) -> Hyper:
        """Count a step, and return its numbers. `new` says that the moments have only just been made."""
        raise NotImplementedError

    def _moments_of(self, group: dict[str, Any]) -> tuple[str, ...]:
        return self._MOMENTS

    def _check(self, group: dict[str, Any]) -> None:
        for name, off in _LACKING.items():
            if group.get(name, off) != off:
                raise UnsupportedError(
                    f"{type(self).__name__} lacks {name}={group[name]!r}. Drop it, or use an optimizer that has it: "
                    "any of torch.optim's works under partitioner.compile."
                )
        for name in ("lr", "weight_decay"):
            require(group[name] >= 0, group, name, "0 or more")
        asked = group["master_weights"]
        require(asked in (True, False, None, "8bit"), group, "master_weights", 'True, False or "8bit"')
        if self._CODED:
            fits = type(group["block_size"]) is int and group["block_size"] in BLOCKS
            require(fits, group, "block_size", f"a power of two up to {MAX_BLOCK}")
        elif "block_size" in group:
            raise TypeError(f"{type(self).__name__} has no block_size: its state is not quantized.")
        self._check_numbers(group)

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        if isinstance(param_group, dict):
            self._check(self.defaults | param_group)
        super().add_param_group(param_group)
        params = param_group["params"]
        if len(set(params)) < len(params):
            self.param_groups.pop()
            raise ValueError("a parameter appears twice in one group. List it once.")

    @private.takes_loss_scale
    def _unscales(self) -> bool:
        """A GradScaler refuses to unscale float16 gradients, so the kernel does that, in float32."""
        return any(param.dtype == torch.float16 for group in self.param_groups for param in group["params"])

    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        with torch.enable_grad():
            loss = None if closure is None else closure()
        work = [(group, param) for group in self.param_groups for param in group["params"] if param.grad is not None]
        for group in self.param_groups:
            self._check(group)
        for _, param in work:
            if param.grad.layout is not torch.strided or not param.is_floating_point():
                raise UnsupportedError(
                    f"{type(self).__name__} takes no sparse or complex gradient. Use torch.optim for that parameter."
                )
        if getattr(self, "found_inf", None):
            return loss
        divisor, scale = float(getattr(self, "grad_scale", None) or 1), None
        if divisor != 1:
            with private.unrecorded():
                scale = torch.tensor(1 / divisor, dtype=torch.float32, device="cpu")
        with uninterrupted(), torch.no_grad():
            updates = [self._prepare(group, param, scale) for group, param in work]
            running.run(updates)
            for (_, param), update in zip(work, updates, strict=True):
                if update.weight is not param:
                    param.copy_(update.weight)
        return loss

    def _prepare(self, group: dict[str, Any], param: torch.Tensor, scale: torch.Tensor | None) -> Update:
        form = form_of(param, group, self._CODED, running.has_master8(param))
        state, names = self.state[param], self._moments_of(group)
        new = not any(name in state or name + CODED in state for name in names)
        conform(state, param, form, names)
        first, second, *_ = [*(state[name + CODED if form.block else name] for name in names), None, None]
        grad, h = param.grad, self._advance(group, state, new)
        assert grad is not None
        weight, grad = (param.contiguous(), grad.contiguous()) if form.block else (param, grad)
        updated = state[CORRECTION] if form.split else state.get(MASTER, weight)
        return Update(updated, grad, first, second, scale, h, weight if form.master else None)

    def state_dict(self) -> dict[str, Any]:
        saved = super().state_dict()
        return saved | {checkpoints.FORMAT_KEY: checkpoints.format_of(saved)}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Load this class's state, or that of its 8-bit or 32-bit twin here, in torch.optim or in bitsandbytes."""
        if not isinstance(state_dict, Mapping):
            checkpoints.check_format(state_dict)
        with self.register_load_state_dict_pre_hook(Optimizer._seal):  # after the user's hooks, which see plain dicts
            super().load_state_dict(state_dict)

    def _seal(self: Any, saved: dict[str, Any]) -> dict[str, Any]:
        checkpoints.check_format(saved)
        state, groups = saved["state"], saved["param_groups"]
        if checkpoints.is_bitsandbytes(state):
            groups = [checkpoints.group_from_bitsandbytes(group, self._MOMENTS) for group in groups]
        return {**saved, "state": {index: _Sealed(entry) for index, entry in state.items()}, "param_groups": groups}

    def __setstate__(self, state: dict[str, Any]) -> None:
        if "defaults" not in state:  # it is being loaded, not unpickled. Nothing changes until all has been read.
            groups = [self._loaded_group(*pair) for pair in zip(state["param_groups"], self.param_groups, strict=True)]
            entries: defaultdict[torch.Tensor, dict[str, Any]] = defaultdict(dict)
            for group, param in itertools.chain.from_iterable(((g, p) for p in g["params"]) for g in groups):
                if param in state["state"]:
                    entries[param] = self._loaded_entry(state["state"][param], group, param)
            state = {"state": entries, "param_groups": groups}
        super().__setstate__(state)

    def _loaded_group(self, saved: dict[str, Any], present: dict[str, Any]) -> dict[str, Any]:
        kept = {name: present[name] for name in self._OWN if name in present}
        group = self.defaults | {name: item for name, item in saved.items() if name not in self._OWN} | kept
        group["capturable"] = False  # it only said where the step count was kept
        self._check(group)
        return group

    def _loaded_entry(self, saved: Any, group: dict[str, Any], param: torch.Tensor) -> dict[str, Any]:
        entry = checkpoints.read_entry(saved.entry if isinstance(saved, _Sealed) else saved, param, self._MOMENTS)
        if "step" in entry:
            step = float(entry["step"])
            with private.unrecorded():
                entry["step"] = torch.tensor(step, device="cpu")
        if entry:
            with torch.no_grad():
                present = [name for name in self._MOMENTS if name in entry or name + CODED in entry]
                conform(entry, param, form_of(param, group, self._CODED), present, loading=True)
        return entry
