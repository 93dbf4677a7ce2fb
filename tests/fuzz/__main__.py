"""Run random scripts eagerly and at three budgets: `PYTHONPATH=tests python -m fuzz 0:2000`.

Results must equal eager's up to rounding, inside the budget, or be refused. The status is 1 if any seed fails that.
"""

import argparse
import collections
import faulthandler
import gc
import sys
import warnings
from pathlib import Path

import torch

from fuzz.trials import check, shrink


def seeds(text):
    start, _, stop = text.partition(":")
    return range(int(start), int(stop) if stop else int(start) + 1)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("seeds", type=seeds, nargs="+", help="a seed, or A:B for those from A up to B")
    parser.add_argument("--out", type=Path, help="a folder for the scripts that fail")
    parser.add_argument("--shrink", type=float, default=30, metavar="SECONDS", help="the time to shorten each of those")
    args = parser.parse_args()
    warnings.simplefilter("ignore")
    faulthandler.enable()  # a segmentation fault ends the run, at the seed after the last one printed
    torch.set_num_threads(1)
    counts, failed = collections.Counter(), False
    for seed in (seed for some in args.seeds for seed in some):
        program, verdict = check(seed)
        counts[verdict.kind] += 1
        setting = f"{program.device}, {program.entry}, budget={verdict.budget}, host_budget={program.host_budget}"
        print(f"{seed}: {verdict.kind} [{setting}] {verdict.details[:300]}", flush=True)
        if verdict.fault:
            failed, program = True, shrink(program, verdict, args.shrink)
            print(program, flush=True)
            if args.out:
                args.out.mkdir(parents=True, exist_ok=True)
                (args.out / f"seed_{seed}.py").write_text(f"# {verdict.kind}: {setting}\n{program.source()}")
        gc.collect()
        gc.freeze()  # what the libraries have imported, which every later collection would walk
    gc.unfreeze()
    print(dict(counts))
    return failed


if __name__ == "__main__":
    sys.exit(main())
