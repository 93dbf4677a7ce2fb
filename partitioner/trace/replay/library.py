"""The scripts that a device has, and the settings under which each was written."""

from __future__ import annotations

from collections.abc import Hashable
from dataclasses import dataclass
from typing import Any

import torch

from partitioner.runtime import private, private_autograd
from partitioner.runtime.spec.errors import UnsupportedError
from partitioner.trace.origins import user_line
from partitioner.trace.recorder import Recorder
from partitioner.trace.replay.scripts import Script


@dataclass(frozen=True, eq=False, slots=True)
class Switches:
    """One state of PyTorch's modes and switches. Its identity is part of every key."""

    ordinary: bool  # nothing but the recorder would see an op
    in_backward: bool
    grad: bool
    cached_dtype: torch.dtype | None  # that autocast casts weights to, if it keeps those casts


_SETTINGS: dict[str, dict[Hashable, Switches]] = {}  # by the kind of device. A program has few.


class Library:
    """Finds and keeps scripts. They stand beside the signatures that they name, and are forgotten with those."""

    def __init__(self, recorder: Recorder, verifies: bool) -> None:
        self.verifies = verifies  # every call is recorded, and compared with its script
        self._scripts, self._kind = recorder.shapes.scripts, recorder.device.reported.type
        self._settings = _SETTINGS.setdefault(self._kind, {})
        self.find = (lambda _: None) if verifies else self._scripts.get

    def setting(self) -> Switches:
        key = private_autograd.settings(self._kind)
        if (known := self._settings.get(key)) is None:
            keeps = torch.is_autocast_enabled(self._kind) and torch.is_autocast_cache_enabled()
            dtype = torch.get_autocast_dtype(self._kind) if keeps else None
            ordinary = private_autograd.is_ordinary()
            known = self._settings[key] = Switches(ordinary, private.in_backward(), torch.is_grad_enabled(), dtype)
        return known

    def keep(self, key: Hashable, item: Any, script: Script) -> Any:
        """`item` is the script, or holds it. Returns the one that was there before, if they are to be compared."""
        if (known := self._scripts.get(key)) is not None:
            self.compare(getattr(known, "script", known), script)
            return known
        if script.reusable:
            self._scripts[key] = item
        return item

    def compare(self, known: Script, recorded: Script, alike: bool = True) -> None:
        if self.verifies and recorded.reusable and not (alike and known.agrees_with(recorded)):
            raise UnsupportedError(
                f"verify=True: the call at {user_line()} was recorded as other ops than would have been replayed. "
                "Pass replay=False, and please report this."
            )
