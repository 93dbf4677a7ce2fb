"""Every benchmark that needs a GPU, inside a time limit. With `--device virtual` it is a small rehearsal.

A rehearsal shows that the script works. Its figures say nothing of a GPU.
"""

import argparse
import importlib.util
import os
import signal
import statistics
import subprocess
import sys
import time

import peers
import rivals
import torch

import partitioner
from partitioner.runtime.kernels import books, coded, packing

# Each section's share of the time. What one leaves goes to the next.
SECTIONS = {"kernels": 0.1, "fine-tune": 0.4, "qlora": 0.15, "peers": 0.35}


def kernels(given):
    where, count = ("cuda", 1 << 27) if given.device == "cuda" else ("cpu", 1 << 16)
    values, target = torch.randn(count, device=where), torch.empty(count, device=where)
    half, book = values.bfloat16(), books.normal(4)
    packed, rows = packing.quantize(half), coded.encode_twin(values, book, 64)

    def update(kind):
        param = torch.nn.Parameter(values.clone())
        param.grad = values * 1e-3
        return kind([param]).step

    # Each with the bytes that it must move for one value.
    jobs = {
        "copy": [8, lambda: target.copy_(values)],
        "8-bit AdamW": [16, update(partitioner.optim.AdamW8bit)],
        "quantize to 8 bits": [3, lambda: packing.quantize(half)],
        "dequantize 8 bits": [3, lambda: packing.dequantize(packed, count, half.dtype)],
        "decode 4-bit weights": [2.5625, lambda: packing.decode(rows, book, half)],
    }
    if importlib.util.find_spec("bitsandbytes"):
        from bitsandbytes import functional, optim

        blocks, nibbles = functional.quantize_blockwise(half), functional.quantize_4bit(half, quant_type="nf4")
        jobs["8-bit AdamW"].append(update(optim.AdamW8bit))
        jobs["quantize to 8 bits"].append(lambda: functional.quantize_blockwise(half))
        jobs["dequantize 8 bits"].append(lambda: functional.dequantize_blockwise(*blocks))
        jobs["decode 4-bit weights"].append(lambda: functional.dequantize_4bit(*nibbles))
    else:
        print("Skipped bitsandbytes: it is not installed.")

    def timed(job):
        start = time.perf_counter()
        for _ in range(5):
            job()
        torch.cuda.synchronize() if where == "cuda" else None
        return (time.perf_counter() - start) / 5

    print("| kernel | ms | GB/s | bitsandbytes, ms |\n|---|---|---|---|")
    for name, (nbytes, *contenders) in jobs.items():
        ours, *theirs = map(statistics.median, zip(*([*map(timed, contenders)] for _ in range(7)), strict=True))
        peer = f"{theirs[0] * 1e3:.3g}" if theirs else ""
        print(f"| {name} | {ours * 1e3:.3g} | {nbytes * count / ours / 1e9:.3g} | {peer} |", flush=True)


def beside(given, model, names, **options):
    """Our step at each rival's peak."""
    scale, rounds = ("1", "7") if given.device == "cuda" else ("0.04", "1")
    settings = peers.arguments("--device", given.device, "--scale", scale, "--rounds", rounds)
    print(peers.HEADING)
    absent = {name: rivals.why_absent(name, given.device) for name in names if name in rivals.RIVALS}
    for name in filter(absent.get, absent):
        print(f"| {model} | {name} | skipped: {absent[name]} |")
    for result in peers.compare(settings, [(model, name, options) for name in names if not absent.get(name)]):
        given.failed |= isinstance(result, Exception)
        print(result if isinstance(result, Exception) else peers.row(result), flush=True)


def run_section(given):
    if given.section == "kernels":
        kernels(given)
    elif given.section == "fine-tune":
        beside(given, "fine_tune", ["DeepSpeed ZeRO-Offload", "FSDP2 offload", "Liger"])
    elif given.section == "qlora":
        beside(given, "lora", ["QLoRA", peers.FULL], keep=["weights4"])
    else:
        small = ["--scale", "0.1", "--rounds", "1", "--models", "unet", "--peers", peers.FULL]
        lists = (
            ["--scale", "2", "--peers", "eager", peers.FULL],
            ["--scale", "2", "--peers", *peers.PEERS[2:3], *peers.PEERS[4:]],
        )
        for more in lists if given.device == "cuda" else [small]:  # the quickest peers first
            given.failed |= peers.main(peers.arguments("--device", given.device, "--no-floor", *more))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="cuda", choices=["cuda", "virtual"])
    parser.add_argument("--seconds", type=float, default=580, help="the limit for all of it")
    parser.add_argument("--section", choices=list(SECTIONS), help="run only this, without a limit")
    given = parser.parse_args(namespace=argparse.Namespace(failed=False))
    if given.device == "cuda" and not torch.cuda.is_available():
        sys.exit("PyTorch sees no CUDA device. --device virtual rehearses without one.")
    if given.section:
        run_section(given)
        sys.exit(given.failed)
    print(f"{torch.cuda.get_device_name() if given.device == 'cuda' else 'A rehearsal'}, torch {torch.__version__}")
    deadline, failed = time.monotonic(), []
    for section, share in SECTIONS.items():
        print(f"\n## {section}", flush=True)
        deadline += share * given.seconds
        command = [sys.executable, __file__, "--device", given.device, "--section", section]
        process = subprocess.Popen(command, start_new_session=True)
        try:
            failed += [section] * bool(process.wait(deadline - time.monotonic()))
        except subprocess.TimeoutExpired:
            print(f"Out of time. `--section {section}` runs it to its end.")
        finally:
            if process.poll() is None:
                os.killpg(process.pid, signal.SIGKILL)
    sys.exit(f"Failed: {', '.join(failed)}" if failed else 0)


if __name__ == "__main__":
    main()
