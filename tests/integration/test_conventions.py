"""Rules for the code that no linter of ours checks."""

import ast
from collections import Counter

from support import TESTS

ROOT = TESTS.parent


def nodes(*folders):
    paths = (path for folder in folders for path in (ROOT / folder).rglob("*.py"))
    return [(path.relative_to(ROOT), node) for path in paths for node in ast.walk(ast.parse(path.read_text()))]


SOURCE = nodes("partitioner", "passes", "runtime")
CLASSES = [(path, node) for path, node in SOURCE if isinstance(node, ast.ClassDef)]


def of_others(attribute):
    return ast.unparse(attribute.value).partition(".")[0] in ("self", "torch", "aten")


def test_every_class_says_what_it_is():
    assert len(CLASSES) > 100
    assert [f"{path}: {node.name}" for path, node in CLASSES if not ast.get_docstring(node)] == []


def test_no_two_public_classes_have_one_name():
    counts = Counter(node.name for _, node in CLASSES if not node.name.startswith("_"))
    assert [name for name, count in counts.items() if count > 1] == []


def test_no_test_reaches_for_a_private_name_of_ours():
    defined = {node.name for _, node in SOURCE if isinstance(node, ast.FunctionDef | ast.ClassDef)}
    for _, node in SOURCE:
        if isinstance(node, ast.Name | ast.Attribute) and isinstance(node.ctx, ast.Store):
            defined.add(node.id if isinstance(node, ast.Name) else node.attr)
    private = {name for name in defined if name.startswith("_") and not name.endswith("_")}
    others = {"_replace", "_parameters", "_buffers", "_snapshot", "_clear"}  # Python's and PyTorch's have these too
    assert "_cell" in private
    used = [
        f"{path}:{node.lineno}: {node.attr}"
        for path, node in nodes("tests")
        if isinstance(node, ast.Attribute) and node.attr in private - others and not of_others(node)
    ]
    assert used == []
