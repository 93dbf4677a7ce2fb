"""The output that `docs/walkthrough.md` shows is what its step gives."""

import re

from partitioner.driver.plans import history
from partitioner.passes.ir.op_info import facts
from support import TESTS, latest_graph

PAGE = TESTS.parent / "docs" / "walkthrough.md"


def outputs(script, monkeypatch):
    recordings, to_fx = [], history.to_fx
    monkeypatch.setattr(history, "to_fx", lambda recording: recordings.append(recording) or to_fx(recording))
    exec(compile(script, "train.py", "exec"), scope := {})
    step, recording = scope["step"], max(recordings, key=lambda recording: len(recording.records))
    return {
        "tape": "\n".join(f"{facts(r.signature.target).name} {r.names} {r.origin[1]}" for r in recording.records),
        "fx": str(to_fx(recording)),
        "graph": str(latest_graph(step.plan)),
        "decision": step.plan.explain("Sequential.1"),
        "plan": str(step.plan),
        "code": step.plan.source,
    }


def test_each_line_that_it_shows_is_real(monkeypatch):
    page = PAGE.read_text()
    real = outputs(re.search(r"```python\n(.*?)```", page, re.DOTALL)[1], monkeypatch)
    shown = dict(re.findall(r"<!-- output: (\w+) -->\n```\w*\n(.*?)```", page, re.DOTALL))
    assert shown.keys() == real.keys()
    for name, text in shown.items():
        lines = iter(line.strip() for line in real[name].splitlines())
        for line in (line.strip() for line in text.splitlines() if line.strip() not in ("", "...")):
            assert line in lines, f"{name} has no line {line!r} there:\n{real[name]}"
