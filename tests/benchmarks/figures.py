"""Run the benchmarks that `docs/performance.md` names, and write what they print into it.

The page has `<!-- GROUP: COMMAND -->` before each table, and `<!-- end -->` after it. Of a command's output, only
Markdown's tables and lists are kept. A command that fails leaves its table as it was.
"""

import argparse
import importlib.metadata
import itertools
import os
import re
import shlex
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import psutil

HERE = Path(__file__).parent
ROOT = HERE.parents[1]
PAGE = ROOT / "docs" / "performance.md"
BLOCK = re.compile(r"<!-- (?P<group>bench[\w-]*): (?P<command>.*?) -->\n(?s:.*?)<!-- end -->")


def machine():
    model = re.search(r"^model name\s*: (.*)", Path("/proc/cpuinfo").read_text(), re.MULTILINE)
    cores, gib = len(os.sched_getaffinity(0)), psutil.virtual_memory().total >> 30
    version = importlib.metadata.version("torch")
    return f"{model[1] if model else os.uname().machine}, {cores} cores, {gib} GiB of RAM, PyTorch {version}"


def tables(output):
    """The runs of rows and of items in a command's output, a paragraph each."""
    runs = itertools.groupby(output.splitlines(), lambda line: (m := re.match(r"\|| *(-) ", line)) and (m[1] or "|"))
    return ["\n".join(lines) for kind, lines in runs if kind]


def renewed(page, group, command, output):
    def replace(block):
        if (block["group"], block["command"]) != (group, command):
            return block[0]
        source = f"From `{command}` in `make {group}`, on {machine()}."
        return "\n\n".join([f"<!-- {group}: {command} -->", *tables(output), source, "<!-- end -->"])

    return BLOCK.sub(replace, page)


def run(group, command):
    """Whether it succeeded."""
    script, *arguments = shlex.split(command)
    paths = [str(HERE.parent), *filter(None, [os.environ.get("PYTHONPATH")])]
    environment, start = os.environ | {"PYTHONPATH": os.pathsep.join(paths)}, time.monotonic()
    print(f"\n== {command}", flush=True)
    with tempfile.TemporaryDirectory() as cache:  # an earlier run's plans would hide the solver's time and memory
        environment["PARTITIONER_CACHE"] = cache
        done = subprocess.run(
            [sys.executable, HERE / script, *arguments], cwd=ROOT, env=environment, stdout=subprocess.PIPE, text=True
        )
    succeeded = done.returncode == 0 and bool(tables(done.stdout))
    print(f"{done.stdout}== {'took' if succeeded else 'FAILED after'} {time.monotonic() - start:.0f} s", flush=True)
    if succeeded:
        PAGE.write_text(renewed(PAGE.read_text(), group, command, done.stdout))
    return succeeded


def main():
    blocks = [(block["group"], block["command"]) for block in BLOCK.finditer(PAGE.read_text())]
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("group", choices=sorted({group for group, _ in blocks}))
    parser.add_argument("starts", nargs="*", help="run only the commands that start with one of these")
    given = parser.parse_args()
    starts = tuple(given.starts or [""])
    commands = [command for group, command in blocks if group == given.group and command.startswith(starts)]
    if not commands:
        parser.error(f"no command of {given.group} starts with {' or '.join(starts)}")
    failed = [command for command in commands if not run(given.group, command)]
    sys.exit(f"Failed: {'; '.join(failed)}" if failed else 0)


if __name__ == "__main__":
    main()
