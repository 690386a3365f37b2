"""The shape of the source tree, where import-linter's contracts do not reach."""

import ast
from collections import Counter

from tests.support import ROOT

PACKAGE = ROOT / "app/tensorgate"
MODULES = [path for path in PACKAGE.rglob("*.py") if "demo" not in path.parts]


def test_no_folder_has_more_than_16_modules():
    counts = Counter(path.parent for path in MODULES if path.name != "__init__.py")
    assert max(counts.values()) <= 16, counts.most_common(1)


def test_every_public_class_says_what_it_is():
    undocumented = [
        f"{path.relative_to(PACKAGE)}: {node.name}"
        for path in MODULES
        for node in ast.parse(path.read_text("utf-8")).body
        if isinstance(node, ast.ClassDef) and node.name[0] != "_" and not ast.get_docstring(node)
    ]
    assert undocumented == []
