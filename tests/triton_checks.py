"""Run by test_kernels.py: `interpret` the Triton kernels against their twins, or `compile` them for two GPUs."""

import itertools
import re
import subprocess
import sys
import tempfile

import triton
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource

from int8_cases import CASES, check_against_twins
from partitioner.runtime.kernels import int8, int8_triton


def interpret():
    for case in CASES:
        check_against_twins(int8_triton, *case)
        yield


def compile_ahead():
    kernels = int8_triton.quantize_kernel, int8_triton.dequantize_kernel
    constants = {"BLOCK": int8.BLOCK, "ROWS": int8_triton.ROWS}
    for kernel, dtype, capability in itertools.product(kernels, ("fp32", "bf16", "fp16"), (80, 90)):
        signature = {"values": f"*{dtype}", "scales": "*fp32", "codes": "*i8", "numel": "i64"}
        source = ASTSource(kernel, signature | dict.fromkeys(constants, "constexpr"), constants)
        binary = triton.compile(source, target=GPUTarget("cuda", capability, 32), options=int8_triton.OPTIONS)
        with tempfile.NamedTemporaryFile(suffix=".cubin") as file:
            file.write(binary.asm["cubin"])
            file.flush()
            usage = subprocess.check_output([triton.knobs.nvidia.cuobjdump.path, "-res-usage", file.name], text=True)
        assert re.search(r"STACK:(\d+)", usage)[1] == "0", usage  # registers spill to the stack
        yield


if __name__ == "__main__":
    print(len(list({"interpret": interpret, "compile": compile_ahead}[sys.argv[1]]())), "checked")
