"""Takes each model through its checks."""

import asyncio
import json
import logging
from collections.abc import Callable
from dataclasses import replace

from tensorgate.cli.check import inputs, layout
from tensorgate.cli.check.batching import BatchTest
from tensorgate.cli.check.bench import Bench
from tensorgate.cli.check.blame import is_the_models, trace_in
from tensorgate.cli.check.report import Finding, Level, Report, SignatureReport, VersionReport
from tensorgate.cli.curl import curl, curl_with_body, reachable
from tensorgate.cli.tolerance import Tolerance
from tensorgate.config.settings import Settings
from tensorgate.contract import DEFAULT_SIGNATURE, Address, Request, Response, Signature
from tensorgate.errors import Fault
from tensorgate.protocols.base import Body, Decoder
from tensorgate.protocols.kserve import generate, infer
from tensorgate.protocols.samples import Example, examples
from tensorgate.protocols.tfserving import predict
from tensorgate.repository.wanted import VersionSpec, Wanted
from tensorgate.runtimes.tensorflow.warmup import WARMUP_FILE
from tensorgate.util.host import available_cpus
from tensorgate.util.text import counted

_DECODERS: dict[str, Decoder] = {
    "/infer": infer.decode,
    "/generate_stream": generate.decode,
    ":predict": predict.decode,
}
# A hung model must not hold up the report, or Ctrl-C, for long.
_OWN_SETTINGS = {"log_level": "warning", "shutdown_timeout_s": 3}
_MOST_AT_ONCE = 4
_LONGEST_COMMAND = 20_000
_ADVICE = "give it a [[warmup]] request in model.toml"


def check(
    settings: Settings, tolerance: Tolerance, on_each: Callable[[VersionReport], None]
) -> Report:
    logging.getLogger("tensorgate").addHandler(logging.NullHandler())  # The report says it all.
    settings = settings.model_copy(update=_OWN_SETTINGS)
    found, findings = layout.scan(settings)
    report = Report(findings)

    async def one(name: str, turns: asyncio.Semaphore) -> list[VersionReport]:
        async with turns:
            return await _check_model(Bench(settings, found), name, found[name], tolerance)

    async def all_in_order() -> None:
        turns = asyncio.Semaphore(min(available_cpus(), _MOST_AT_ONCE))
        for task in [asyncio.create_task(one(name, turns)) for name in found]:
            for version in await task:
                report.models.append(version)
                on_each(version)

    asyncio.run(all_in_order())
    return report


async def _check_model(
    bench: Bench, name: str, wanted: Wanted, tolerance: Tolerance
) -> list[VersionReport]:
    if wanted.problem:
        return [VersionReport(name, None, findings=[Finding("fault", "load", wanted.problem)])]
    reports = []
    async with bench.holding(name):
        view = bench.table.views.get(name)
        for status in reversed(view.statuses if view else ()):
            reports.append(report := VersionReport(name, status.version))
            address = Address(name, status.version)
            if status.reason:
                trace = bench.traces.get(address, "")
                report.findings.append(Finding("fault", "load", status.reason, trace))
            elif view and status.version in view.serving:
                is_default = status.version == max(view.serving)
                await _VersionCheck(bench, address, is_default, tolerance).fill(report)
    if not reports:
        message = "it has no version to serve; put its file in a folder named 1"
        reports.append(VersionReport(name, None, findings=[Finding("fault", "layout", message)]))
    reports[0].findings[:0] = [Finding("fault", "layout", note) for note in wanted.notes]
    return reports


class _VersionCheck:
    def __init__(
        self, bench: Bench, address: Address, is_default: bool, tolerance: Tolerance
    ) -> None:
        self._bench, self._address, self._tolerance = bench, address, tolerance
        self._version_in_url = None if is_default else address.version
        self._version = version = bench.find(address)
        self._spec, self._description = version.spec, version.description
        self._has_unread_warmups = _has_saved_model_warmups(version.spec)

    async def fill(self, report: VersionReport) -> None:
        spec, description = self._spec, self._description
        report.platform = description.platform
        warnings = (*(spec.triton.warnings if spec.triton else ()), *description.unusable.values())
        report.findings += [Finding("warning", "load", text) for text in warnings]
        warmups = inputs.warmups(spec, description)
        # Loading ran them, and would have failed with them.
        if warmups:
            message = f"it answered {counted(len(warmups), 'warm-up request')} as it loaded"
            report.findings.append(Finding("ok", "warmup", message))
        if self._has_unread_warmups:
            message = f"it answered those in {WARMUP_FILE} as it loaded"
            report.findings.append(Finding("ok", "warmup", message))
        for name, signature in description.signatures.items():
            if signature.table and name != DEFAULT_SIGNATURE:
                continue  # It is one of the default signature's outputs, under another name.
            part = SignatureReport(
                name, [*signature.inputs.values()], [*signature.outputs.values()]
            )
            report.signatures.append(part)
            if not self._version.is_closed:  # It hung on an earlier signature.
                await self._try(signature, [x for x in warmups if x.signature == name], part)

    async def _try(self, signature: Signature, own: list[Request], report: SignatureReport) -> None:
        refusals: list[tuple[Fault, dict[str, Example]]] = []
        for sample in inputs.samples(signature, own):
            offered = examples(self._description, signature, sample.inputs, sample.parameters)
            kind = "a made-up request" if sample.is_made_up else "its warm-up request"
            try:
                requests = [await self._send(*_on_the_wire(x)) for x in offered.values()]
            except Fault as fault:
                if is_the_models(fault) or not sample.is_made_up:
                    message = f"on {kind}: {fault}"
                    report.findings.append(Finding("fault", "request", message, trace_in(fault)))
                    return
                refusals.append((fault, offered))
                continue
            where = "both dialects" if len(offered) > 1 else "v2"
            report.findings.append(Finding("ok", "request", f"it answered {kind} in {where}"))
            report.curl = self._commands(offered)
            if len(signature.inputs) == 1 and signature.inputs.keys() & self._spec.config.images:
                await self._try_a_photo(report)
            request = replace(requests[0], outputs=tuple(signature.outputs))
            test = BatchTest(
                self._bench, self._address, self._description, request, self._tolerance
            )
            if finding := await test.run(signature, inputs.rows(request.inputs, own)):
                report.findings.append(finding)
            return
        level: Level = "note" if self._has_unread_warmups else "warning"
        if not refusals:
            message = f"it is untried, as its inputs are too large to make up; {_ADVICE}"
            report.findings.append(Finding(level, "request", message))
            return
        refusal, offered = refusals[0]
        message = (
            f"it took no made-up inputs, so the requests below show only the form; {_ADVICE}. "
            f"It said: {refusal}"
        )
        report.findings.append(Finding(level, "request", message, trace_in(refusal)))
        report.curl = self._commands(offered)

    async def _try_a_photo(self, report: SignatureReport) -> None:
        if report.name != DEFAULT_SIGNATURE:  # A bare file cannot name another.
            return
        try:
            await self._send(infer.decode, Body(inputs.photo()))
        except Fault as fault:
            level: Level = "fault" if is_the_models(fault) else "warning"
            report.findings.append(
                Finding(level, "request", f"on a JPEG: {fault}", trace_in(fault))
            )
            return
        report.findings.append(Finding("ok", "request", "it answered a made-up JPEG"))
        report.curl["image"] = curl(
            self._bench.settings,
            self._url(Example("/v2/models/", "/infer", {})),
            *("--data-binary", "@photo.jpg"),
        )

    async def _send(self, decode: Decoder, body: Body) -> Request:
        """Through the dialect both ways, so that the printed command is what was tested."""
        call = decode(body, self._description)
        outcome = await self._bench.call(self._address, replace(call.request))
        if isinstance(outcome, Fault):
            raise outcome
        call.reply(Response(outcome, self._spec.name, self._spec.version))
        return call.request

    def _url(self, example: Example) -> str:
        settings = self._bench.settings
        host = f"[{settings.host.strip('[]')}]" if ":" in settings.host else settings.host
        scheme = "https" if settings.tls_cert_file else "http"
        path = example.path(self._spec.name, self._version_in_url)
        return reachable(f"{scheme}://{host}:{settings.http_port}") + path

    def _commands(self, offered: dict[str, Example]) -> dict[str, str]:
        commands = {
            dialect: curl_with_body(self._bench.settings, self._url(example), example.body)
            for dialect, example in offered.items()
        }
        return {key: line for key, line in commands.items() if len(line) <= _LONGEST_COMMAND}


def _on_the_wire(example: Example) -> tuple[Decoder, Body]:
    return _DECODERS[example.suffix], Body(json.dumps(example.body).encode())


def _has_saved_model_warmups(spec: VersionSpec) -> bool:
    are_run = spec.config.saved_model.warmup_passes > 0
    return are_run and (spec.location / WARMUP_FILE).is_file()
