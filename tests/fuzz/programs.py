"""A seed gives a script, made of lines that can each be deleted, and a way to use partitioner on it."""

import random
import signal
import textwrap
from dataclasses import dataclass, replace
from pathlib import Path

import torch

from fuzz import lines

SCRIPT = Path(__file__).with_name("script.txt").read_text()
INDENTS = {"forward": 12, "setup": 4, "before_update": 8, "after_update": 8, "between": 12}
# Width, classes and rows, with their odds. The last has a loss that is cut in pieces, and takes ten times as long.
SIZES = {(16, 10, 8): 40, (64, 10, 64): 40, (160, 50, 128): 19, (128, 2200, 128): 1}
LATE = ("forward", "before_update")
PLAIN = {
    "optimizers": "optim.SGD(params, 0.02)",
    "loss": lines.LOSS[0],
    "backward": lines.BACKWARD[0],
    "update": lines.UPDATE[0],
    "zero": lines.ZERO[0],
}


@dataclass(frozen=True)
class Program:
    fields: dict
    lines: tuple  # of (section, line)
    device: str
    entry: str  # "step", "placed" or "model"
    host_budget: int | None

    def source(self):
        sections = {
            section: textwrap.indent("\n".join(line for s, line in self.lines if s == section), " " * indent)
            for section, indent in INDENTS.items()
        }
        return SCRIPT.format(**self.fields, **sections)

    def run(self, *args):
        scope = {"__name__": "script"}
        exec(compile(self.source(), "script.py", "exec"), scope)
        handlers = {number: signal.getsignal(number) for number in (signal.SIGUSR1, signal.SIGUSR2)}
        try:
            result = scope["run"](*args)
        finally:
            for number, handler in handlers.items():
                signal.signal(number, handler)
        named = {"losses": result["losses"], **result["state"]}
        return {name: torch.as_tensor(value).detach().cpu().clone().double() for name, value in named.items()}

    def without(self, start, count=1):
        return replace(self, lines=self.lines[:start] + self.lines[start + count :])

    def __str__(self):
        return "\n".join([*(f"    {section}: {line}" for section, line in self.lines), f"    {self.fields}"])


def _late(rng, line, odds=0.6):
    return f"if i in {rng.choice([(2, 3, 4, 5), (3,), (2, 4, 5)])}:\n    {line}" if rng.random() < odds else line


def generate(seed):
    rng = random.Random(seed)

    def some(section, pool, low, high, rng=rng):
        for line in rng.choices(pool, k=rng.randint(low, high)):
            (a, b), (k, j) = rng.choices(["h0", "h1", "h2"], k=2), rng.sample(range(4), 2)
            yield section, line.format(a=a, b=b, k=k, j=j, n=rng.randrange(4))

    [(width, classes, rows)] = rng.choices(list(SIZES), SIZES.values())
    parts = ["params"] if rng.random() < 0.6 else ["params[::2]", "params[1::2]"]
    fields = {
        "width": width,
        "classes": classes,
        "rows": [rows - rng.choice([0, 1, 2, 3]) * varies for varies in [rng.random() < 0.5] * 6],
        "optimizers": ", ".join("optim." + rng.choice(lines.OPTIMIZERS).format(part) for part in parts),
        "loss": rng.choice(lines.LOSS),
        "backward": rng.choice(lines.BACKWARD),
        "update": rng.choice(lines.UPDATE),
        "zero": rng.choice(lines.ZERO),
    }
    chosen = (
        *some("setup", lines.SETUP, 0, 3),
        *some("forward", lines.FORWARD, 3, 10),
        *some("before_update", lines.BEFORE_UPDATE, 0, 2),
        *some("after_update", lines.EDITS, 0, 2),
        *some("between", lines.BETWEEN, 0, 3),
    )
    if any("share_memory" in line for _, line in chosen):
        # Eager itself then frees the memory under a numpy array, and crashes when an observer resizes its buffers.
        chosen = tuple(item for item in chosen if not (item[1].endswith(".numpy())") or "observer" in item[1]))
    # Eager's fused AdamW walks memory as if a weight had no gaps, and its state's strides. It is no reference there.
    fields["gap"] = 0 if "fused" in fields["optimizers"] else 1
    if not fields["gap"]:
        chosen = tuple(item for item in chosen if not (".data.t()" in item[1] or "conv.to(" in item[1]))
    if (odds := random.Random(~seed)).random() < 0.5:  # most of it begins once replay has, and some of it ends again
        at = odds.choice([i for i, (part, _) in enumerate(chosen) if part == "forward"])
        chosen = (*chosen[:at], *some("forward", lines.REPLAY, 0, 3, odds), *chosen[at:])
        chosen = tuple((part, _late(odds, line) if part in LATE else line) for part, line in chosen)
        backward = _late(odds, fields["backward"], 1) + "\nelse: loss.backward()"
        fields["backward"] = backward.replace("\n", "\n" + " " * INDENTS["before_update"])
    device, entry = "virtual" if seed % 3 else "cpu", rng.choice(["step", "step", "placed", "model"])
    return Program(fields, chosen, device, entry, rng.choice([None, 1 << 16, 1 << 20]) if seed % 3 else None)
