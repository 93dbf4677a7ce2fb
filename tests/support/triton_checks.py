"""Run by test_kernels.py: hold the Triton kernels to their twins (`interpret`, `cuda`), or `compile` them."""

import itertools
import re
import subprocess
import sys
import tempfile

import torch
import triton
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource

from partitioner.runtime.kernels import coded_triton, int8_triton, split_triton, updates_triton
from partitioner.runtime.spec import coding
from support import coded_cases, split_cases
from support.int8_cases import CASES, check_against_twins


def against_twins(device):
    def one_by_one(updates):
        for one in updates:
            updates_triton.update(*one)

    # The interpreter copies a kernel's arguments to the host, so it cannot follow a table of a GPU's addresses.
    many = one_by_one if device == "cuda" and triton.knobs.runtime.interpret else updates_triton.update_many
    for case in CASES:
        yield check_against_twins(int8_triton, *case, device=device)
    for case in coded_cases.UPDATES:
        yield coded_cases.check_update(updates_triton.update, *case, device=device)
    for case in coded_cases.PLAIN_UPDATES:
        yield coded_cases.check_plain_updates(many, *case, device=device)
    for case in coded_cases.DECODES:
        yield coded_cases.check_decode(coded_triton, *case, device=device)
    for case in split_cases.UPDATES:
        yield split_cases.check_updates(many, *case, device=device)
    yield split_cases.check_decode(split_triton, device=device)
    yield coded_cases.check_bits(coded_triton, 5003, device=device)


def interpret():
    yield from against_twins("cpu")
    yield coded_cases.check_the_end_of_a_huge_tensor(
        lambda block, *operands: updates_triton.update(*operands, first_block=block),
        lambda block, *operands: coded_triton.decode(*operands, first_block=block),
    )
    flags, bits = coded_cases.sparse((1 << 31) + 11, torch.bool), coded_cases.sparse((1 << 28) + 2, torch.uint8)
    flags[-1] = True
    coded_triton.convert_bits(flags, bits, True, first_byte=1 << 28)
    assert bits[-2:].tolist() == [0, 4]
    yield


def variants():
    """Each is a kernel, the types of its arguments, its constants and its options."""
    for kernel in (int8_triton.quantize_kernel, int8_triton.dequantize_kernel):
        for dtype in ("fp32", "bf16", "fp16"):
            types = {"values": f"*{dtype}", "scales": "*fp32", "codes": "*i8", "numel": "i64"}
            yield kernel, types, {"BLOCK": coding.ACTIVATION_BLOCK, "ROWS": int8_triton.ROWS}, int8_triton.OPTIONS
    for bits, block in ((8, 256), (4, 64)):
        types = {"values": "*bf16", "rows": "*u8", "book": "*fp32", "numel": "i64", "first_block": "i64"}
        constants = {"BITS": bits, "BLOCK": block, "ROWS": coded_triton.TILE // block}
        yield coded_triton.decode_kernel, types, constants, coded_triton.OPTIONS
    for pack in (True, False):
        types = {"flags": "*u8", "bits": "*u8", "numel": "i64", "first_byte": "i64"}
        yield coded_triton.bits_kernel, types, {"PACK": pack, "ROWS": coded_triton.TILE // 8}, coded_triton.OPTIONS
    types = {"values": "*fp32", "rows": "*u8", "numel": "i64"}
    yield split_triton.decode_kernel, types, {"TILE": coded_triton.TILE}, coded_triton.OPTIONS
    numbers = {"numel": "i64", "first_block": "i64"} | dict.fromkeys(
        ["sign", "penalty", "rate", *(f"k{i}" for i in range(6))], "fp32"
    )
    for block, param, state, absent in (
        (256, "*fp32", "*u8", "scale shown third table"), (2048, "*fp32", "*u8", "third table"),
        (256, "*fp32", "*u8", "second shown third"), (1024, "*fp32", "*fp32", "table"),
        (1024, "*fp32", "*fp32", "shown"), (1024, "*bf16", "*bf16", "shown third"), (256, "*fp32", "*u8", "shown"),
        (256, "*i8", "*u8", "third table"), (256, "*u8", "*u8", "shown third"),
    ):  # fmt: skip
        types = {"param": param, "grad": "*bf16", "first": state, "second": state, "scale": "*fp32", "shown": "*bf16"}
        types |= {"third": param, "table": "*i64"}
        constants = updates_triton.shape(block, "third" not in absent, param == "*u8") | dict.fromkeys(absent.split())
        constants |= {"CODED": state == "*u8", "ROUNDS": state == "*bf16"}
        options = {name: constants.pop(name) for name in ("num_warps", "maxnreg")} | {"enable_fp_fusion": True}
        yield updates_triton.update_kernel, types | numbers, constants, options


def compile_ahead():
    for (kernel, types, constants, options), capability in itertools.product(variants(), (80, 90)):
        types = types | dict.fromkeys(constants, "constexpr")
        source = ASTSource(kernel, {name: types[name] for name in kernel.arg_names}, constants)
        binary = triton.compile(source, target=GPUTarget("cuda", capability, 32), options=options)
        with tempfile.NamedTemporaryFile(suffix=".cubin") as file:
            file.write(binary.asm["cubin"])
            file.flush()
            usage = subprocess.check_output([triton.knobs.nvidia.cuobjdump.path, "-res-usage", file.name], text=True)
        assert re.search(r"STACK:(\d+)", usage)[1] == "0", usage  # registers spill to the stack
        yield


if __name__ == "__main__":
    checks = {"interpret": interpret(), "compile": compile_ahead(), "cuda": against_twins("cuda")}
    print(len(list(checks[sys.argv[1]])), "checked")
