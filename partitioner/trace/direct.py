"""Run ops that need no gradient as they are called, while the device has room to spare.

Each is first priced on `meta` tensors, and that price is kept for the same call on the same layouts. An op that is
too large, or that this cannot serve, ends the stretch and goes to the recorder, as do those after it.
"""

from __future__ import annotations

import contextlib
import logging
from collections.abc import Callable, Hashable, Iterable, Iterator
from typing import Any

import torch

from partitioner.passes.ir.op_info import CAST, TRAINING, Facts, aten
from partitioner.runtime import private, private_autograd
from partitioner.runtime.spec.queues import Queue
from partitioner.runtime.spec.tensor_layout import TensorLayout, rounded
from partitioner.trace.guard import Guard
from partitioner.trace.origins import user_line
from partitioner.trace.recorder import Recorder
from partitioner.trace.replay import safe
from partitioner.trace.shapes import flatten, map_leaves, meta_tensor
from partitioner.trace.tensors.tensor import Managed, written_tensors

_LOG = logging.getLogger(__name__)

# No one call may take more than this fraction of the room. So a batch that is too large is handed to the planner early,
# while few of its values are plain tensors, which no plan can move. A judgement.
CALL_SHARE = 16

_CONSTANTS = frozenset(
    [int, float, bool, str, type(None), type(...), torch.dtype, torch.device, torch.layout, torch.memory_format]
)
_SEQUENCES = frozenset([tuple, list, torch.Size])
_PLAIN = frozenset([torch.Tensor, torch.nn.Parameter])
_ANSWERS = frozenset([aten._local_scalar_dense.default, aten.equal.default, aten.allclose.default])  # with no tensor
# On a plain tensor, and given only numbers, these take no memory and read no value.
_VIEWS = frozenset(getattr(torch.Tensor, name) for name in ("view", "transpose", "permute", "unsqueeze", "expand"))
_NUMBERS = frozenset([int])
_OP_BY_OP = -1  # the price of a function that must be followed through the dispatcher each time
_META = torch.device("meta")


class _Unsuited(Exception):
    """An argument is not a constant, a plain dense tensor, or one of ours that is whole on the device."""


class DirectRun:
    """Serves one compiled call. Its methods give NotImplemented for what they have not run."""

    def __init__(self, recorder: Recorder, lock: Guard) -> None:
        self.on = False
        self._recorder, self._lock, self._device, self._tape = recorder, lock, recorder.device, recorder.tape
        self._prices, self._keep = recorder.shapes.prices, recorder.shapes.keep_price
        self._kind = recorder.device.reported.type
        self._scope = contextlib.ExitStack()
        self._views: dict[int, tuple[Any, ...]] = {}  # by the id of a lasting tensor: its buffer, its layout, the view
        self._room = self._left = 0  # for plain tensors in all, and until we look at the device again
        self._time = 0  # of the tape, when it was last seen to be idle
        self._lesson: list[tuple[Facts, int]] | None = None  # the ops of the function that is being priced
        self._held_off = 0

    def begin(self, weights: Iterable[torch.Tensor]) -> None:
        """A model is about to be called without gradients."""
        if self.on or self._held_off or self._recorder.call.regions:
            return
        absent = [t._cell.version.nbytes for t in weights if type(t) is Managed and t._cell.version.device is None]
        if room := self._recorder.keeper.room_to_run_directly(sum(absent)):
            self._scope.enter_context(self._device.running_directly(room))
            self.on, self._room, self._left, self._time = True, room, 0, self._tape.time

    def end(self, cause: str = "") -> None:
        if self.on:
            self.on, self._tape.last_sync = False, self._tape.tick()
            self._views.clear()
            self._scope.close()
            if cause and _LOG.isEnabledFor(logging.DEBUG):
                _LOG.debug("recording again at %s, because of %s", user_line(), cause)

    @contextlib.contextmanager
    def held_off(self) -> Iterator[None]:
        """For code that runs without gradients as a part of training, where what it saves must stay movable."""
        with self._lock:
            self.end()
        self._held_off += 1
        try:
            yield
        finally:
            self._held_off -= 1

    def call(self, function: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """A function that replay knows, whose ops therefore follow from its key. They pass the dispatcher unseen."""
        if not private_autograd.only_recorded():
            return NotImplemented
        if function in _VIEWS and type(args[0]) is torch.Tensor and not kwargs and not torch.is_grad_enabled():
            numbers = args[1] if len(args) == 2 and type(args[1]) in _SEQUENCES else args[1:]
            if _NUMBERS.issuperset(map(type, numbers)):
                self._recorder.call.direct += 1
                return private_autograd.as_the_mode(function, *args)
        with self._lock:
            if not self._may_go_on():
                return NotImplemented
            casts = torch.is_autocast_enabled(self._kind) and torch.get_autocast_dtype(self._kind)
            parts = [function, casts, function in safe.ATTENTION and private_autograd.attention_settings()]
            try:
                real = self._take(parts, args, casts)
                options = (
                    dict(zip(kwargs, self._take(parts, kwargs.values(), casts), strict=True)) if kwargs else kwargs
                )
            except _Unsuited:
                return NotImplemented
            price = self._prices.get(key := (*parts, *kwargs))
            if price is None:
                return self._learn(key, function, args, kwargs)
            if price == _OP_BY_OP:
                return NotImplemented
            return self._run(price, private_autograd.as_the_mode, (function, *real), options)

    def op(self, op: Any, known: Facts, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """One aten op that is no view. The caller holds the lock."""
        # Autocast turns gradients on for a weight's cast, which it keeps.
        if not self._may_go_on(op is CAST and isinstance(args[0], Managed) and args[0]._cell.version.value.weight):
            return NotImplemented
        parts: list[Any] = [id(op), *kwargs]
        try:
            _check(op, known, args, kwargs)
            real, values = self._take(parts, args, False), self._take(parts, kwargs.values(), False)
            options = dict(zip(kwargs, values, strict=True))
            if (price := self._prices.get(key := tuple(parts))) is None:
                price = self._keep(key, 0 if op in _ANSWERS else _price(op, real, options))
        except _Unsuited:
            self.end(known.name)
            return NotImplemented
        if self._lesson is not None:
            self._lesson.append((known, price))
        return self._run(price, op, real, options)

    def _may_go_on(self, with_gradients: bool = False) -> bool:
        if torch.is_grad_enabled() and not with_gradients:
            self.end()
        elif self._tape.time != self._time:
            self._time = self._tape.time
            if any(self._tape.waiting()) or self._recorder.ownership.awaited(only_writes=False):
                self.end("an op that is waiting to run")
        return self.on

    def _run(self, price: int, function: Callable[..., Any], args: Any, kwargs: dict[str, Any]) -> Any:
        if price > self._left:
            self._left = self._room - self._device.outside_bytes()
        if price > self._left or price * CALL_SHARE > self._room:
            self.end("the memory that it needs")
            return NotImplemented
        try:
            result = function(*args, **kwargs)
        except torch.OutOfMemoryError:  # a kernel's scratch has met the allocator's limit
            self.end("the memory that it needs")
            return NotImplemented
        self._left -= price
        if price:
            for tensor in (result,) if type(result) is torch.Tensor else flatten(result):
                if type(tensor) is torch.Tensor:
                    self._device.count_plain(tensor)
        self._recorder.call.direct += 1
        return result

    def _learn(self, key: Hashable, function: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        self._lesson = ops = list[tuple[Facts, int]]()
        try:
            with private.no_function_modes():
                result = function(*args, **kwargs)
        finally:
            self._lesson = None
        if self.on:
            # A view of a tensor of ours must be one of ours, and a call that runs out of memory is made again.
            views = any(isinstance(leaf, Managed) for leaf in flatten(result))
            once = any(op.target in _ANSWERS or ((op.random or op.written) and len(ops) > 1) for op, _ in ops)
            self._keep(key, _OP_BY_OP if views or once else sum([price for _, price in ops]))
        return result

    def _take(self, key: list[Any], items: Iterable[Any], casts: Any) -> list[Any]:
        """The arguments with real tensors for ours. What their ops' sizes depend on is added to `key`."""
        real = []
        for item in items:
            kind = type(item)
            if kind in _CONSTANTS:
                key += kind, item
            elif kind in _PLAIN:
                if item.layout is not torch.strided or item.is_nested or (casts and item.requires_grad):
                    raise _Unsuited
                key += item.dtype, item.shape, item.stride()
                self._left -= self._device.count_plain(item)
            elif kind is Managed:
                layout, item = item._layout, self._view(item)
                if casts and item.requires_grad and item.dtype is torch.float32:
                    raise _Unsuited  # autocast keeps its cast under the weight's own name
                key += layout, item.requires_grad
            elif kind in _SEQUENCES:
                key += kind, len(item)
                item = kind(self._take(key, item, casts))
            elif kind is slice:
                item = slice(*self._take(key, (item.start, item.stop, item.step), casts))
            elif kind is not torch.Generator:
                raise _Unsuited
            real.append(item)
        return real

    def _is_here(self, tensor: Managed) -> bool:
        cell = tensor._cell
        usual = cell.keeper is self._recorder.keeper and not cell.mirrored and cell.version.value.coding is None
        return usual and cell.version.device is not None

    def _view(self, tensor: Managed) -> torch.Tensor:
        buffer, layout = tensor._cell.version.device, tensor._layout
        known = self._views.get(id(tensor))
        if known is not None and known[0] is buffer and known[1] is layout and not tensor._cell.mirrored:
            return known[2]  # type: ignore[no-any-return]
        if buffer is None or not self._is_here(tensor):
            raise _Unsuited
        self._device.access(Queue.COMPUTE, (buffer,), ())
        with private.unrecorded():  # some functions choose their kernels by whether an operand wants a gradient
            view = buffer.view(layout).requires_grad_(tensor.requires_grad)
        if tensor._cell.lasting:
            self._views[id(tensor)] = buffer, layout, view
        return view


def _check(op: Any, known: Facts, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
    """Only the recorder can write a tensor of ours, or bound what someone else's kernel takes."""
    written = written_tensors(known, args, kwargs) if known.written else []
    if known.batch_norm and args[TRAINING]:
        written = [arg for arg in args if isinstance(arg, torch.Tensor)]
    if known.foreign or known.collective or known.reshapes_in_place or any(isinstance(t, Managed) for t in written):
        raise _Unsuited


def _price(op: Any, args: list[Any], kwargs: dict[str, Any]) -> int:
    """The bytes of an op's results. If `meta` tensors cannot tell, as when they depend on data, it is unsuited."""

    def on_meta(leaf: Any) -> Any:
        if isinstance(leaf, torch.Tensor):
            return meta_tensor(TensorLayout.of(leaf)._replace(offset=0))
        return None if type(leaf) is torch.Generator else leaf

    options = {name: map_leaves(on_meta, arg) for name, arg in kwargs.items() if name != "pin_memory"}
    with private.unrecorded():
        try:
            results = flatten(
                op(*map_leaves(on_meta, args), **options | ({"device": _META} if "device" in options else {}))
            )
        except Exception as error:
            raise _Unsuited from error
    tensors = [result for result in results if isinstance(result, torch.Tensor)]
    if not all(tensor.is_meta and tensor.layout is torch.strided for tensor in tensors):
        raise _Unsuited
    return sum([rounded(TensorLayout.of(tensor).end_bytes) for tensor in tensors])
