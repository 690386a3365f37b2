"""The shape of the source tree, where import-linter's contracts do not reach."""

import ast
import pkgutil
import re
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


def test_the_architecture_page_names_real_functions():
    page = (ROOT / "docs/architecture.md").read_text("utf-8")
    steps = re.findall(r"^\| \d+[^|]*\| `([\w.]+)` \| `([\w/.]+)` \|", page, re.MULTILINE)
    assert len(steps) > 10
    for function, file in steps:
        module = "tensorgate." + file.removesuffix(".py").replace("/", ".")
        assert callable(pkgutil.resolve_name(f"{module}:{function}"))
    for path in re.findall(r"`((?!app/|tests/|scripts/|schemas/)\w+/[\w/]*(?:\.py)?)`", page):
        assert (PACKAGE / path).exists(), path
