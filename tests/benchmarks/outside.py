"""Measure a training run from outside: in a process of its own, by the kernel's high-water mark."""

import ctypes
import json
import subprocess
import sys
from pathlib import Path


def status(field):
    rows = dict(line.split(":", 1) for line in Path("/proc/self/status").read_text().splitlines())
    return int(rows[field].split()[0]) << 10


def size_now():
    ctypes.CDLL(None).malloc_trim(0)
    return status("VmRSS")


def reset_peak():
    size_now()
    Path("/proc/self/clear_refs").write_text("5")


def page_cache():
    rows = dict(line.split(":", 1) for line in Path("/proc/meminfo").read_text().splitlines())
    return int(rows["Cached"].split()[0]) << 10


def in_child(script, *args):
    """Run `script --child ARGS`, and return the JSON that it prints last."""
    done = subprocess.run([sys.executable, script, "--child", *map(str, args)], stdout=subprocess.PIPE, check=True)
    return json.loads(done.stdout.splitlines()[-1])
