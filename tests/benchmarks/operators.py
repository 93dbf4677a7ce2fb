"""Count how many of PyTorch's operator and module samples match eager under the tracer.

PYTHONPATH=tests python tests/benchmarks/operators.py [--samples N] [NAME ...]
"""

import argparse
import sys
from collections import Counter

import torch

from support.samples import CRASHED, MATCH, REFUSED, WRONG, judge, module_cases, operator_cases


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--samples", type=int, default=40, help="per operator or module")
    parser.add_argument("names", nargs="*")
    args = parser.parse_args()
    torch.set_num_threads(1)
    bad = 0
    print("| samples | entries | match eager | refused | wrong or crashed |\n|---|---|---|---|---|")
    for title, cases in (("OpInfo", operator_cases), ("ModuleInfo", module_cases)):
        counts = Counter()
        for name, samples in cases(args.samples):
            verdict = judge(name, samples) if name in args.names or not args.names else None
            if verdict:
                counts[verdict[0]] += 1
                if verdict[0] != MATCH:
                    print(f"{verdict[0]:8}{name}: {verdict[1][:230]}", file=sys.stderr)
        cells = counts.total(), counts[MATCH], counts[REFUSED], counts[WRONG] + counts[CRASHED]
        print(f"| `{title}` | {' | '.join(map(str, cells))} |", flush=True)
        bad += counts[WRONG] + counts[CRASHED]
    return bool(bad)


if __name__ == "__main__":
    sys.exit(main())
