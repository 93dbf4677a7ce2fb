"""Write `docs/api.md` from the docstrings: PYTHONPATH=tests python -m support.api_page"""

import inspect
import re
import textwrap

import partitioner
from partitioner.launcher.installation import Installation
from partitioner.plan import Stats
from partitioner.steps import CompiledStep
from partitioner.tuning.result import Tuning
from support import TESTS

PAGE = TESTS.parent / "docs" / "api.md"
TOP = """# API reference

These are all of the public names, and anything else may change in any release. [Usage](usage.md) introduces them, and
[Planning](planning.md) describes the command line. The examples assume `import torch, partitioner`.

<!-- Written from the docstrings by `PYTHONPATH=tests python -m support.api_page`. -->
"""
RETURNED = {kind.__name__: kind for kind in (CompiledStep, Installation, Stats, Tuning)}  # users never make these
COMPILERS_OWN = {"summary", "report", "start"}


def public():
    found = {}
    for module in (partitioner, partitioner.checkpoint, partitioner.optim, partitioner.nn):
        items = ((name, getattr(module, name)) for name in module.__all__)
        own = {f"{module.__name__}.{name}": item for name, item in items if not inspect.ismodule(item)}
        found |= dict(sorted(own.items(), key=lambda pair: (is_error(pair[1]), inspect.isclass(pair[1]))))
        found |= RETURNED if module is partitioner else {}
    return found


def is_error(item):
    return inspect.isclass(item) and issubclass(item, Exception)


def is_called(item):
    return callable(item) and not is_error(item) and item not in (*RETURNED.values(), partitioner.Plan)


def members(item):
    names = vars(item) if inspect.isclass(item) else ()
    own = ((name, getattr(item, name, None)) for name in names if name[0] != "_")
    kinds = (pair for pair in own if inspect.isroutine(pair[1]) or isinstance(pair[1], property))
    return {name: member for name, member in kinds if member.__doc__ and name not in COMPILERS_OWN}


def parameters(item):
    given = inspect.signature(item).parameters.values()
    return [one.replace(annotation=one.empty) for one in given if one.name != "self"]


def markdown(docstring):
    first, *sections = re.split(r"\n\n(Args|Attributes|Returns|Example):\n", inspect.cleandoc(docstring))
    yield first
    for title, text in zip(sections[::2], map(textwrap.dedent, sections[1::2]), strict=True):
        if title == "Example":
            yield f"```pycon\n{text.replace('  # doctest: +SKIP', '')}\n```"
        elif title == "Returns":
            yield f"**Returns:** {text}"
        else:
            rows = (line.split(": ", 1) for line in re.sub(r"\n +", " ", text).splitlines())
            heading = f"| {'argument' if title == 'Args' else 'attribute'} | meaning |\n|---|---|"
            yield "\n".join([heading, *(f"| `{name}` | {meaning} |" for name, meaning in rows)])


def entry(level, name, item):
    yield f"{level} `{name}`"
    if is_called(item):
        call = name.rpartition(".")[2] + str(inspect.Signature(parameters(item)))
        yield f"```text\n{textwrap.fill(call, 110, subsequent_indent='    ')}\n```"
    yield from markdown(item.__doc__)
    for member_name, member in members(item).items():
        yield from entry("###", f"{name.rpartition('.')[2]}.{member_name}", member)


def page():
    return "\n\n".join([TOP.strip(), *(part for pair in public().items() for part in entry("##", *pair))]) + "\n"


if __name__ == "__main__":
    PAGE.write_text(page())
