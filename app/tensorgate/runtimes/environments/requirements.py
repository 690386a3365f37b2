"""Warns of what a model's files require and this process's environment does not have.

A model's own environment may lack `packaging`, so releases are compared by their numbers alone.
"""

import contextlib
import logging
import operator
import os
import re
import sys
import zlib
from collections.abc import Iterator
from importlib import metadata
from pathlib import Path

from tensorgate.util.text import shorten

log = logging.getLogger("tensorgate")

_REQUIREMENT = re.compile(
    r"([A-Za-z0-9][\w.-]*)\s*(?:\[.*\])?\s*((?:[<>=!~]=?=?\s*[\w.*+]+[\s,]*)*)"
)
_CLAUSE = re.compile(r"([<>=!~]=?)=?\s*([\w.*+]+)")
_COMPARISONS = {"<": operator.lt, "<=": operator.le, ">": operator.gt, ">=": operator.ge}
_OTHER_BUILDS = ("", "-cpu", "-gpu", "-skinny", "-headless")
_PICKLE_ENDINGS = (".joblib", ".pkl", ".pickle", ".sav")
_RECORDED_RELEASE = re.compile(rb"_sklearn_version.{1,12}?(\d+\.\d+(?:\.\d+)?)", re.DOTALL)
_MOST_BYTES = 16 << 20


def warn_of_unmet(file: Path, model_folder: Path) -> None:
    for folder in dict.fromkeys((file.parent, model_folder)):
        listed = folder / "requirements.txt"
        if unmet := [x for line in _lines(listed) if (x := _unmet(line))]:
            _warn(f"{listed} asks for {shorten(', '.join(unmet), 600)}")
    if (saved := _saved_by(file)) and (unmet_release := _unmet(f"scikit-learn=={saved}")):
        _warn(f"{file} was saved with {unmet_release}")


def _warn(problem: str) -> None:
    fix = 'name an environment that has that in model.toml, as python = "PATH"'
    log.warning("%s; answers may differ under %s, so %s", problem, sys.executable, fix)


def _head(file: Path) -> bytes:
    with contextlib.suppress(OSError):
        if os.path.isfile(file):  # noqa: PTH113 (Path.is_file raises for some broken links)
            with file.open("rb") as stream:
                return stream.read(_MOST_BYTES)
    return b""


def _lines(file: Path) -> Iterator[str]:
    for line in _head(file).decode("utf-8-sig", "replace").splitlines():
        yield re.split(r"#|\\|\s--", line)[0].strip()


def _saved_by(file: Path) -> str:
    data = _head(file) if file.suffix.lower() in _PICKLE_ENDINGS else b""
    with contextlib.suppress(zlib.error):  # It may be compressed, with a zlib or gzip header.
        data = zlib.decompressobj(32 + zlib.MAX_WBITS).decompress(data, _MOST_BYTES)
    found = _RECORDED_RELEASE.search(data)
    return found[1].decode() if found else ""


def _unmet(line: str) -> str:
    """Options, URLs and lines with a marker are passed over."""
    if not (requirement := _REQUIREMENT.fullmatch(line)) or requirement[1] == "tensorgate":
        return ""
    installed = _installed(requirement[1])
    if not installed:
        return f"{line} (not installed)"
    is_met = all(_meets(installed, *clause) for clause in _CLAUSE.findall(requirement[2]))
    return "" if is_met else f"{line} ({installed} is installed)"


def _installed(name: str) -> str:
    for build in _OTHER_BUILDS:
        with contextlib.suppress(metadata.PackageNotFoundError):
            return metadata.version(name + build)
    return ""


def _meets(installed: str, comparison: str, release: str) -> bool:
    wanted = _numbers(release)
    ours, theirs = ([*x, *[0] * (8 - len(x))] for x in (_numbers(installed), wanted))
    if comparison in _COMPARISONS:
        return bool(_COMPARISONS[comparison](ours, theirs))
    if comparison == "~=":
        return ours >= theirs and ours[: len(wanted) - 1] == wanted[:-1]
    is_equal = ours[: len(wanted)] == wanted if release.endswith("*") else ours == theirs
    return is_equal != (comparison == "!=")


def _numbers(release: str) -> list[int]:
    return [int(x) for x in re.split(r"[^0-9.]", release)[0].split(".") if x]
