"""Scans the path as `serve` does, and tells which of that scan's warnings are faults."""

import logging
import os
from itertools import islice
from pathlib import Path

from tensorgate.cli.check.report import Finding, Level
from tensorgate.config.settings import Settings
from tensorgate.errors import ConfigError
from tensorgate.repository.layout import is_number
from tensorgate.repository.scan import Repository
from tensorgate.repository.wanted import Wanted
from tensorgate.runtimes.registry import FILE_NAMES
from tensorgate.util.text import quote

# Not .py, .json or .txt, which any folder of scripts or data has.
_MODEL_SUFFIXES = (
    *(".onnx", ".pb", ".pbtxt", ".joblib", ".skops", ".pkl", ".pickle", ".sav"),
    *(".ubj", ".bst", ".pt", ".pt2", ".pth", ".keras", ".h5", ".safetensors"),
)
_MOST_FOLDERS = 1000


class _Warnings(logging.Handler):
    """Turns the scan's warnings into findings."""

    def __init__(self) -> None:
        super().__init__(logging.WARNING)
        self.findings: list[Finding] = []

    def emit(self, record: logging.LogRecord) -> None:
        folder = getattr(record, "folder", None)
        hides_a_model = isinstance(folder, Path) and _has_model_files(folder)
        level: Level = "fault" if hides_a_model else "warning"
        self.findings.append(Finding(level, "layout", record.getMessage()))


def _has_model_files(folder: Path) -> bool:
    return any(
        name.lower() in FILE_NAMES or name.lower().endswith(_MODEL_SUFFIXES)
        for _, _, names in islice(os.walk(folder), _MOST_FOLDERS)
        for name in names
    )


def scan(settings: Settings) -> tuple[dict[str, Wanted], list[Finding]]:
    log = logging.getLogger("tensorgate")
    log.addHandler(warnings := _Warnings())
    try:
        found = Repository(settings).scan()
    except (OSError, ConfigError) as error:
        return {}, [Finding("fault", "layout", str(error))]
    finally:
        log.removeHandler(warnings)
    findings = warnings.findings
    if not found:
        findings.append(Finding("fault", "layout", "no models were found"))
    for name in found:
        if name[0] in "vV" and is_number(name[1:]):
            message = (
                f"{quote(name)} would be served as a model of that name; if it is a version, "
                f"name its folder {name[1:]}"
            )
            findings.append(Finding("warning", "layout", message))
    return found, findings
