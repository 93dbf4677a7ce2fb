"""Everything that we replace in PyTorch and in Python. `trace/hooks/patches.py` says when a row applies."""

from __future__ import annotations

import _thread
import concurrent.futures
import functools
import os
import queue
import signal
import threading
from collections.abc import Callable
from multiprocessing.reduction import ForkingPickler
from typing import Any

import torch
from torch.nn import functional
from torch.optim.optimizer import register_optimizer_step_pre_hook

from partitioner.driver import between_calls, compiled_functions, probes
from partitioner.driver.weights import savers
from partitioner.runtime import private, private_autograd, private_dynamo
from partitioner.trace import guard, sparse
from partitioner.trace.hooks import (
    checkpointing,
    foreign,
    higher_order,
    optimizers,
    readers,
    recurrent,
    replaying,
    states,
    threads,
    torchscript,
)
from partitioner.trace.hooks.modes import Gates
from partitioner.trace.hooks.patches import Kind, Patch, PatchTable
from partitioner.trace.tensors.entries import StateEntry
from partitioner.trace.tensors.tensor import Managed

LASTING, IN_CALL, FUNCTION = Kind
_MXFP4 = "transformers.quantizers.quantizer_mxfp4:Mxfp4HfQuantizer"
_CHECKPOINTS = "torch.distributed.checkpoint"


def _rows(kind: Kind, owner: Any, names: str, gate: Callable[..., Any]) -> list[Patch]:
    return [Patch(kind, owner, name, gate) for name in names.split()]


def rows() -> list[Patch]:
    tensor, generator = torch.Tensor, torch.Generator
    newer_readers = "philox_state" * hasattr(generator, "philox_state")
    built_in_apply = "__getattribute__" * private_autograd.APPLY_IS_BUILT_IN
    return [
        # Our tensors outside a compiled call
        Patch(LASTING, *private.backward_entry(), between_calls.backward),
        Patch(LASTING, *private.state_dict_entry(), between_calls.save_to_state_dict),
        Patch(LASTING, torch.nn.Module, "state_dict", between_calls.state_dict),
        Patch(LASTING, *private.conversion_entry(), between_calls.convert_module),
        Patch(LASTING, torch.optim.Optimizer, "state_dict", between_calls.save_optimizer),
        Patch(LASTING, torch.optim.Optimizer, "load_state_dict", between_calls.load_optimizer),
        Patch(LASTING, torch.nn.RNNBase, "flatten_parameters", recurrent.flatten_parameters),
        Patch(LASTING, torch, "clear_autocast_cache", between_calls.clear_casts),
        Patch(LASTING, tensor, "data", between_calls.set_data),
        Patch(LASTING, tensor, "set_", between_calls.set_view),
        Patch(LASTING, torch.nn.Parameter, "__new__", between_calls.new_parameter),
        Patch(LASTING, *private.SUBCLASS_ENTRY, between_calls.make_subclass),
        *(Patch(LASTING, *saver, torchscript.save) for saver in private.script_module_savers()),
        Patch(LASTING, torch.ScriptModule, "__deepcopy__", torchscript.copy),
        Patch(LASTING, *private.FREEZE_ENTRY, torchscript.freeze),
        Patch(LASTING, torch.amp.GradScaler, "step", probes.scaler_step),
        Patch(LASTING, torch.optim.Optimizer, "add_param_group", probes.add_group),
        # PyTorch's savers and loaders
        Patch(LASTING, torch.nn.Module, "load_state_dict", savers.load_module),
        Patch(LASTING, f"{_CHECKPOINTS}.default_planner:DefaultSavePlanner", "resolve_data", savers.resolve_data),
        Patch(LASTING, f"{_CHECKPOINTS}.staging:BlockingAsyncStager", "stage", savers.stage_state_dict),
        Patch(LASTING, f"{_CHECKPOINTS}.default_planner:DefaultLoadPlanner", "create_local_plan", savers.plan_load),
        Patch(LASTING, *private.STAGER_ENTRY, savers.stage_tensor),
        Patch(LASTING, _MXFP4, "get_state_dict_and_metadata", savers.unwrap_codes),
        # Memory that is used without an op
        *_rows(IN_CALL, tensor, "numpy tolist __repr__ __deepcopy__ __reduce_ex__ __dlpack__", readers.plain_reader),
        *_rows(IN_CALL, tensor, "data_ptr untyped_storage apply_ map_", readers.plain_reader),
        *_rows(IN_CALL, torch.quasirandom.SobolEngine, "__init__ draw fast_forward reset", readers.unrecorded_call),
        *_rows(FUNCTION, torch, "tensor as_tensor asarray", readers.from_data),
        *_rows(FUNCTION, tensor, "new_tensor", readers.from_data),
        *_rows(FUNCTION, torch, f"tensor_split ctc_loss {private.PACKING}", readers.real_sizes),
        *_rows(FUNCTION, tensor, "tensor_split", readers.real_sizes),
        *_rows(FUNCTION, functional, "ctc_loss", readers.real_sizes),
        *_rows(FUNCTION, torch, "lstm gru rnn_tanh rnn_relu", readers.recurrent),
        # Where PyTorch takes another path for a subclass or a mode
        Patch(FUNCTION, functional, "one_hot", readers.one_hot),
        Patch(IN_CALL, torch.nn.TransformerEncoder, "forward", readers.encoder),
        # State outside tensors
        *_rows(IN_CALL, generator, "get_state initial_seed get_offset clone_state", states.generator_reader),
        *_rows(IN_CALL, generator, f"graphsafe_get_state __reduce__ {newer_readers}", states.generator_reader),
        *_rows(IN_CALL, generator, "set_state manual_seed seed set_offset", states.generator_writer),
        Patch(IN_CALL, torch.optim.lr_scheduler.LRScheduler, "step", states.scheduler_step, subclasses=True),
        *_rows(IN_CALL, torch.amp.GradScaler, "scale unscale_ step update", states.scaler_method),
        Patch(FUNCTION, tensor.grad, "__set__", states.set_gradient),
        Patch(IN_CALL, torch.nn.Module, "__setattr__", states.set_module_attribute),
        *_rows(IN_CALL, torch.cuda.Event, "record wait", states.cuda_event),
        # Work that we do in another way
        Patch(IN_CALL, "torch.optim.adam", "adam", optimizers.adam, optimizers.ADAM_KNOWS),
        Patch(IN_CALL, "torch.optim.sgd", "sgd", optimizers.sgd, optimizers.SGD_KNOWS),
        Patch(IN_CALL, *private.checkpoint_generator(), checkpointing.checkpoint, checkpointing.KNOWS),
        Patch(FUNCTION, functional, "embedding_bag", sparse.embedding_bag, sparse.BAG_KNOWS),
        Patch(IN_CALL, *private_autograd.APPLY_ENTRY, replaying.apply_function),
        *_rows(IN_CALL, type(torch.autograd.Function), built_in_apply, replaying.function_attribute),
        Patch(IN_CALL, torch.ScriptFunction, "__call__", replaying.call_script),
        Patch(IN_CALL, torch.ScriptMethod, "__call__", replaying.call_script),
        # Other people's kernels and compilers
        Patch(IN_CALL, "triton.runtime.jit:KernelInterface", "__getitem__", foreign.triton_launcher),
        Patch(IN_CALL, "triton.tools.tensor_descriptor:TensorDescriptor", "__post_init__", foreign.check_descriptor),
        Patch(IN_CALL, "bitsandbytes.optim.optimizer:Optimizer8bit", "get_state_buffer", foreign.unpaged_state),
        Patch(LASTING, torch, "compile", compiled_functions.compile_function),
        Patch(LASTING, torch.nn.Module, "compile", compiled_functions.compile_module),
        Patch(LASTING, *private_dynamo.COMPILER_ENTRY, compiled_functions.choose_compiler),
        Patch(IN_CALL, private_dynamo.COND, "__call__", higher_order.cond),
        Patch(IN_CALL, private_dynamo.WHILE_LOOP, "__call__", higher_order.while_loop),
        Patch(IN_CALL, private_dynamo.FLEX_ATTENTION, "__call__", higher_order.flex_attention),
        Patch(IN_CALL, *private_dynamo.FLEX_OPTIONS_ENTRY, higher_order.flex_options),
        # Other threads, and signals. Events, queues, semaphores and futures all wake a thread through a condition.
        Patch(IN_CALL, threading.Thread, "start", threads.wake),
        Patch(IN_CALL, threading.Condition, "notify", threads.wake),
        Patch(IN_CALL, concurrent.futures.ThreadPoolExecutor, "submit", threads.wake),
        *_rows(IN_CALL, queue.SimpleQueue, "put put_nowait", threads.wake),
        Patch(IN_CALL, _thread.LockType, "release", threads.wake),
        Patch(IN_CALL, signal, "signal", guard.set_handler),
        Patch(IN_CALL, signal, "getsignal", guard.get_handler),
    ]


@functools.cache
def install() -> None:
    """When the first device is opened."""
    Gates.table = PatchTable(rows())
    Gates.table.install_lasting()
    register_optimizer_step_pre_hook(between_calls.before_step)
    for kind in (Managed, StateEntry):
        ForkingPickler.register(kind, between_calls.reduce_for_process)
    if hasattr(os, "register_at_fork"):
        os.register_at_fork(before=between_calls.before_fork)


def install_late() -> None:
    """The rows for a saver that has been imported since."""
    Gates.table.install_lasting()
