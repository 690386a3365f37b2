"""Takes one loaded version through its checks."""

import json
from dataclasses import replace
from importlib.util import find_spec

from tensorgate.cli.banner import curl, reachable
from tensorgate.cli.check import inputs
from tensorgate.cli.check.answers import compare_instances
from tensorgate.cli.check.batching import BatchTest
from tensorgate.cli.check.blame import is_the_models
from tensorgate.cli.check.curl import curl_with_body
from tensorgate.cli.check.host import Host, address_of
from tensorgate.cli.check.messages import Step
from tensorgate.cli.check.report import Check, Finding, Level, SignatureReport, VersionReport
from tensorgate.contract import DEFAULT_SIGNATURE, Request, Signature
from tensorgate.engine.version import Version
from tensorgate.errors import Fault
from tensorgate.protocols.base import Body, Decoder
from tensorgate.protocols.kserve import generate, infer
from tensorgate.protocols.samples import Example, examples
from tensorgate.protocols.tfserving import predict
from tensorgate.repository.wanted import VersionSpec
from tensorgate.runtimes.tensorflow.warmup import WARMUP_FILE
from tensorgate.tensors.comparison.tolerance import Tolerance
from tensorgate.util.text import counted

_DECODERS: dict[str, Decoder] = {
    "/infer": infer.decode,
    "/generate_stream": generate.decode,
    ":predict": predict.decode,
}
_LONGEST_COMMAND = 20_000
_WARMUP_ADVICE = "give it a [[warmup]] request in model.toml"


class Trial:
    """Tries each signature of a version, and fills in its report."""

    def __init__(
        self, host: Host, version: Version, tolerance: Tolerance, report: VersionReport
    ) -> None:
        self._host, self._version, self._tolerance, self._report = host, version, tolerance, report
        self._spec, self._description = version.spec, version.description
        self._version_in_url = None if host.is_default(version) else version.spec.version
        self._has_unread_warmups = _has_saved_model_warmups(version.spec)

    async def run(self) -> None:
        spec, description, report = self._spec, self._description, self._report
        report.platform = description.platform
        report.findings += [Finding("warning", "load", text) for text in self._load_warnings()]
        warmups = inputs.warmups(spec, description)
        # Loading ran them, and would have failed with them.
        if warmups:
            message = f"it answered {counted(len(warmups), 'warm-up request')} as it loaded"
            report.findings.append(Finding("ok", "warmup", message))
        if self._has_unread_warmups:
            message = f"it answered those in {WARMUP_FILE} as it loaded"
            report.findings.append(Finding("ok", "warmup", message))
        report.signatures = [
            SignatureReport(name, [*signature.inputs.values()], [*signature.outputs.values()])
            for name, signature in description.signatures.items()
            # A table's other signatures are the default one's outputs, under other names.
            if name == DEFAULT_SIGNATURE or not signature.table
        ]
        for part in report.signatures:
            if not self._host.has_hung(self._version):
                own = [request for request in warmups if request.signature == part.name]
                await self._try(description.signatures[part.name], own, part)

    def _load_warnings(self) -> list[str]:
        known = (*self._spec.manifest.warnings, *self._description.unusable.values())
        logged = dict.fromkeys(self._host.loader.warnings[address_of(self._version)])
        return [*known, *(text for text in logged if not text.endswith(known))]

    def _announce(self, check: Check, when: str, part: SignatureReport) -> None:
        """Tell the command what to report if the calls that follow kill or block this process."""
        address, timeout_s = address_of(self._version), self._version.timeout_s
        has_own_process = self._spec.config.execution == "process"
        step = Step(address, timeout_s, has_own_process, check, when, self._report, part.name)
        self._host.announce(step)

    async def _try(self, signature: Signature, own: list[Request], report: SignatureReport) -> None:
        refusals: list[tuple[Fault, dict[str, Example]]] = []
        for sample in inputs.samples(signature, own):
            offered = examples(self._description, signature, sample.inputs, sample.parameters)
            kind = "a made-up request" if sample.is_made_up else "its warm-up request"
            self._announce("request", f"on {kind}", report)
            try:
                requests = [await self._send(x) for x in offered.values()]
            except Fault as fault:
                if is_the_models(fault) or not sample.is_made_up:
                    message = f"on {kind}: {fault}"
                    report.findings.append(Finding("fault", "request", message, fault.trace))
                    return
                refusals.append((fault, offered))
                continue
            where = "both dialects" if len(offered) > 1 else "v2"
            report.findings.append(Finding("ok", "request", f"it answered {kind} in {where}"))
            report.curl = self._commands(offered)
            await self._try_grpc(signature, sample, kind, report)
            if self._host.has_hung(self._version):
                return
            if len(signature.inputs) == 1 and signature.inputs.keys() & self._spec.config.images:
                await self._try_a_photo(report)
            request = replace(requests[0], outputs=tuple(signature.outputs))
            if await self._instances_agree(request, report):
                self._announce("batching", "in the batching test", report)
                test = BatchTest(self._host, self._version, request, self._tolerance)
                if finding := await test.run(signature, inputs.rows(request.inputs, own)):
                    report.findings.append(finding)
            return
        level: Level = "note" if self._has_unread_warmups else "warning"
        if not refusals:
            message = f"it is untried, as its inputs are too large to make up; {_WARMUP_ADVICE}"
            report.findings.append(Finding(level, "request", message))
            return
        refusal, offered = refusals[0]
        message = (
            f"it took no made-up inputs, so the requests below show only the form; "
            f"{_WARMUP_ADVICE}. It said: {refusal}"
        )
        report.findings.append(Finding(level, "request", message, refusal.trace))
        report.curl = self._commands(offered)

    async def _instances_agree(self, request: Request, report: SignatureReport) -> bool:
        """If they do not, the batching test would blame the differences on batching."""
        description = self._description
        if self._spec.config.instances == 1 or description.streams or description.sequences:
            return True
        self._announce("request", when := "in comparing its instances", report)
        try:
            finding = await compare_instances(self._host, self._version, request, self._tolerance)
        except Fault as fault:
            level: Level = "fault" if is_the_models(fault) else "warning"
            finding = Finding(level, "request", f"{when}: {fault}", fault.trace)
        report.findings.append(finding)
        return finding.level in ("ok", "note")

    async def _try_grpc(
        self, signature: Signature, sample: inputs.Sample, kind: str, report: SignatureReport
    ) -> None:
        if not find_spec("grpc") or not find_spec("google") or not find_spec("google.protobuf"):
            return
        from tensorgate.cli.check import grpcurl
        from tensorgate.cli.compare.grpc_request import infer_request

        # A model that streams takes the same message as any other.
        unary = replace(self._description, streams=False)
        body = examples(unary, signature, sample.inputs, sample.parameters)["v2"].body
        version = "" if self._version_in_url is None else str(self._version_in_url)
        try:
            message = infer_request(self._spec.name, version, body)
        except Fault as fault:
            report.findings.append(Finding("note", "request", f"gRPC cannot carry {kind}: {fault}"))
            return
        grpcurl.make_typed(message)
        self._announce("request", when := f"on {kind} over gRPC", report)
        try:
            await self._host.send(self._version, grpcurl.decode, message.SerializeToString())
        except Fault as fault:
            level: Level = "fault" if is_the_models(fault) else "warning"
            report.findings.append(Finding(level, "request", f"{when}: {fault}", fault.trace))
            return
        line = grpcurl.command(self._host.settings, message, self._description.streams)
        report.grpcurl = line if len(line) <= _LONGEST_COMMAND else None

    async def _try_a_photo(self, report: SignatureReport) -> None:
        if report.name != DEFAULT_SIGNATURE:  # A bare file cannot name another.
            return
        self._announce("request", "on a JPEG", report)
        try:
            await self._host.send(self._version, infer.decode, Body(inputs.photo()))
        except Fault as fault:
            level: Level = "fault" if is_the_models(fault) else "warning"
            report.findings.append(Finding(level, "request", f"on a JPEG: {fault}", fault.trace))
            return
        report.findings.append(Finding("ok", "request", "it answered a made-up JPEG"))
        report.curl["image"] = curl(
            self._host.settings,
            self._url(Example("/v2/models/", "/infer", {})),
            *("--data-binary", "@photo.jpg"),
        )

    async def _send(self, example: Example) -> Request:
        """As JSON, so that the printed command is what was tested."""
        body = Body(json.dumps(example.body).encode())
        return await self._host.send(self._version, _DECODERS[example.suffix], body)

    def _url(self, example: Example) -> str:
        settings = self._host.settings
        host = f"[{settings.host.strip('[]')}]" if ":" in settings.host else settings.host
        scheme = "https" if settings.tls_cert_file else "http"
        path = example.path(self._spec.name, self._version_in_url)
        return reachable(f"{scheme}://{host}:{settings.http_port}") + path

    def _commands(self, offered: dict[str, Example]) -> dict[str, str]:
        commands = {
            dialect: curl_with_body(self._host.settings, self._url(example), example.body)
            for dialect, example in offered.items()
        }
        return {key: line for key, line in commands.items() if len(line) <= _LONGEST_COMMAND}


def _has_saved_model_warmups(spec: VersionSpec) -> bool:
    are_run = spec.config.saved_model.warmup_passes > 0
    return are_run and (spec.location / WARMUP_FILE).is_file()
