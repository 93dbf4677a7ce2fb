"""The stand-in's counters and settings, and the set-up that gives its kernels values."""

import atexit
import contextlib
import ctypes
import os
import sys
import warnings

_FOLDER = os.environ["STANDIN_LIBRARIES"]
driver = ctypes.CDLL(f"{_FOLDER}/libcuda.so.1")
driver.standin_bytes.restype = ctypes.c_void_p
HAS_VALUES = bool(ctypes.c_int64.in_dll(driver, "standin_values").value)
_NAMES = ctypes.c_char_p.in_dll(driver, "standin_counter_names").value.decode().split()
_counters = (ctypes.c_int64 * len(_NAMES)).in_dll(driver, "standin_counters")
# In bytes. Set `.value` to change the card's size, or how much may be pinned, while a process runs.
capacity, used, pin_limit, pinned = (
    ctypes.c_int64.in_dll(driver, f"standin_{name}") for name in ("capacity", "used", "pin_limit", "pinned")
)
# These move bytes, or none, by themselves.
_AS_WRITTEN = {"resize_", "set_", "_local_scalar_dense", "record_stream", "empty", "empty_strided", "_fused_sdp_choice"}
# These have one kernel for all devices, which launches without going through the dispatcher, or needs cuDNN.
_COMPOSITE = {"aten::copy_", "aten::convolution", "aten::convolution_backward"}


def touched_cards():
    """Those on which some thread has made a context."""
    bits = ctypes.c_int64.in_dll(driver, "standin_touched").value
    return [card for card in range(bits.bit_length()) if bits >> card & 1]


def counters():
    return dict(zip(_NAMES, _counters, strict=True))


@contextlib.contextmanager
def counting():
    """Gives a dict that, after the block, holds each counter that moved and by how much."""
    before, moved = counters(), {}
    try:
        yield moved
    finally:
        moved.update((name, now - before[name]) for name, now in counters().items() if now != before[name])


def last_launch_without_values():
    name = ctypes.c_char_p.in_dll(driver, "standin_last_without_values").value
    return name and name.decode()


def install(torch):
    torch.backends.cudnn.enabled = False
    torch.backends.cuda.enable_cudnn_sdp(False)
    if HAS_VALUES:
        _give_values(torch)
        atexit.register(_confess)


def skip_cpu_updates(module):
    """Without values there is nothing to update, and the state of a large model would fill the RAM."""
    if not HAS_VALUES:
        module.update_tile = module.coded_tile = lambda *operands: None


def _give_values(torch):
    import standin_twins as twins

    values = ctypes.CDLL(f"{_FOLDER}/values.so")
    values.standin_philox.restype = ctypes.c_uint64
    twins.define(lambda: (values.standin_philox(0), values.standin_philox(1)))
    has = torch._C._dispatch_has_kernel_for_dispatch_key
    with warnings.catch_warnings(), _no_stderr():  # PyTorch warns that kernels are being replaced
        for full in torch._C._dispatch_get_all_op_names():
            name, _, overload = full.partition(".")
            space, _, short = name.partition("::")
            on_cpu = short in twins.TWINS or has(full, "CPU") or has(full, "CompositeExplicitAutograd")
            if full in _COMPOSITE or (space == "aten" and short not in _AS_WRITTEN and on_cpu and has(full, "CUDA")):
                values.standin_give_values(name.encode(), overload.encode(), f"standin::{short}".encode())


@contextlib.contextmanager
def _no_stderr():
    kept, null = os.dup(2), os.open(os.devnull, os.O_WRONLY)
    os.dup2(null, 2)
    try:
        yield
    finally:
        os.dup2(kept, 2)
        os.close(kept)
        os.close(null)


def _confess():
    if count := counters()["launches_without_values"]:
        print(f"stand-in: {count} launches computed nothing. The last: {last_launch_without_values()}", file=sys.stderr)
