"""What `check` found, and its two printed forms."""

import json
from collections.abc import Iterator
from dataclasses import asdict, dataclass, field
from typing import Literal, TypeAlias

import click

from tensorgate.cli.compare.reporting import echo
from tensorgate.tensors.spec import TensorSpec
from tensorgate.util.text import counted

Level: TypeAlias = Literal["ok", "note", "warning", "fault"]
Check: TypeAlias = Literal["layout", "load", "warmup", "request", "batching"]

_COLOURS = {"ok": "green", "note": None, "warning": "yellow", "fault": "red"}


@dataclass(frozen=True, slots=True)
class Finding:
    """One line of the report: the result of one check."""

    level: Level
    check: Check
    message: str
    trace: str = ""


@dataclass(slots=True)
class SignatureReport:
    """One signature's tensors, findings and example commands."""

    name: str
    inputs: list[TensorSpec]
    outputs: list[TensorSpec]
    findings: list[Finding] = field(default_factory=list)
    curl: dict[str, str] = field(default_factory=dict)
    grpcurl: str | None = None


@dataclass(slots=True)
class VersionReport:
    """What was found for one version of a model."""

    name: str
    version: int | None
    """None if the model's files do not say."""

    platform: str | None = None
    findings: list[Finding] = field(default_factory=list)
    signatures: list[SignatureReport] = field(default_factory=list)


@dataclass(slots=True)
class Report:
    """The whole report. Its own findings are about the repository."""

    findings: list[Finding] = field(default_factory=list)
    models: list[VersionReport] = field(default_factory=list)

    def count(self, level: Level) -> int:
        return sum(finding.level == level for finding in self._all_findings())

    def _all_findings(self) -> Iterator[Finding]:
        yield from self.findings
        for model in self.models:
            yield from model.findings
            for signature in model.signatures:
                yield from signature.findings


def show(model: VersionReport) -> None:
    version = "" if model.version is None else f" version {model.version}"
    echo(f"{model.name}{version}{f' ({model.platform})' if model.platform else ''}", "cyan")
    _show_findings(model.findings)
    for signature in model.signatures:
        if len(model.signatures) > 1:
            echo(f"  signature {signature.name}", "cyan")
        for side, specs in (("input", signature.inputs), ("output", signature.outputs)):
            for spec in specs:
                shape = "of any shape" if spec.shape is None else list(spec.shape)
                optional = ", optional" if spec.optional else ""
                echo(f"  {side:8} {spec.name} {spec.datatype} {shape}{optional}")
        _show_findings(signature.findings)
        for line in filter(None, [*signature.curl.values(), signature.grpcurl]):
            echo(f"  {line}")
    echo()


def _show_findings(findings: list[Finding]) -> None:
    for finding in findings:
        first, *rest = finding.message.splitlines() or [""]
        echo(f"  {finding.level:8} {first}", _COLOURS[finding.level])
        for line in rest + (finding.trace.splitlines() if finding.level == "fault" else []):
            echo(" " * 11 + line)


def show_ending(report: Report, passed: bool) -> None:
    if report.findings:
        echo("Layout", "cyan")
        _show_findings(report.findings)
        echo()
    counts = (
        counted(len({model.name for model in report.models}), "model"),
        counted(report.count("fault"), "fault"),
        counted(report.count("warning"), "warning"),
    )
    echo(f"{'Passed' if passed else 'Failed'}: {', '.join(counts)}", "green" if passed else "red")


def show_json(report: Report, passed: bool) -> None:
    counts = {"faults": report.count("fault"), "warnings": report.count("warning")}
    click.echo(json.dumps({"passed": passed, **counts, **asdict(report)}, indent=2))
