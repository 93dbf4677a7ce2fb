"""A Triton launch counts as one launch and does nothing. With values, the kernel's PyTorch twin then runs on the host.

With TRITON_INTERPRET=1 none of this applies, and Triton's own interpreter runs the kernels.
"""

import ctypes
import functools

import torch

import standin

_inside_twinned = False


def count_launches(jit):
    def run(kernel, *args, grid, warmup, **kwargs):
        options = kwargs.keys() - set(kernel.arg_names)
        given = kernel.signature.bind(*args, **{name: kwargs[name] for name in kwargs.keys() - options}).arguments
        assert all(t.is_cuda for t in given.values() if isinstance(t, torch.Tensor)), "a kernel was given host memory"
        assert 0 < (grid(given) if callable(grid) else grid)[0] < 2**31
        standin.driver.standin_launch_triton(ctypes.c_void_p(torch.cuda.current_stream().cuda_stream))
        if standin.HAS_VALUES and not _inside_twinned:
            raise NotImplementedError(f"the stand-in has no twin for {kernel.__name__}. Set TRITON_INTERPRET=1.")

    jit.JITFunction.run = run


def _on_host(item):
    """A CPU tensor over the bytes of a CUDA one."""
    if isinstance(item, list):
        return [type(row)._make(map(_on_host, row)) for row in item]
    if not (isinstance(item, torch.Tensor) and item.is_cuda):
        return item
    storage = item.untyped_storage()
    address = standin.driver.standin_bytes(ctypes.c_void_p(storage.data_ptr()))
    flat = torch.frombuffer((ctypes.c_ubyte * storage.nbytes()).from_address(address), dtype=torch.uint8)
    view = torch.empty(0, dtype=item.dtype, device="cpu")
    return view.set_(flat.untyped_storage(), item.storage_offset(), item.shape, item.stride())


def _twinned(launcher, twin):
    @functools.wraps(launcher)
    def launch(*args):
        global _inside_twinned
        _inside_twinned = True
        try:
            launcher(*args)
        finally:
            _inside_twinned = False
        with torch.device("cpu"):
            twin(*map(_on_host, args))

    return launch


def give_values(module):
    import triton

    if standin.HAS_VALUES and not triton.knobs.runtime.interpret:
        for name, twin in _twins()[module.__name__.rpartition(".")[2]].items():
            setattr(module, name, _twinned(getattr(module, name), twin))


def _twins():
    from partitioner.runtime.kernels import coded, int8, split, updates

    def quantize(values, scales, codes):
        for target, made in zip((scales, codes), int8.split(int8.quantize_twin(values), len(values)), strict=True):
            target.copy_(made)

    def dequantize(values, scales, codes):
        packed = torch.cat([scales.view(torch.uint8), codes.view(torch.uint8)])
        values.copy_(int8.dequantize_twin(packed, len(values), values.dtype))

    def decode(values, rows, book):
        values.copy_(coded.decode_twin(rows, book, len(values), values.dtype))

    def convert_bits(flags, bits, pack):
        weights = 1 << torch.arange(8)
        if pack:
            bits.copy_((torch.nn.functional.pad(flags, (0, -len(flags) % 8)).view(-1, 8) * weights).sum(1))
        else:
            flags.copy_((bits[:, None] & weights).flatten()[: len(flags)])

    return {
        "updates_triton": {"update": updates.twin, "update_many": lambda many: [updates.twin(*one) for one in many]},
        "int8_triton": {"quantize": quantize, "dequantize": dequantize},
        "coded_triton": {"decode": decode, "convert_bits": convert_bits},
        "split_triton": {"decode": lambda values, rows: values.copy_(split.from_rows(rows, len(values)))},
    }
