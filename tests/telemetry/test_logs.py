import json
import re
import subprocess
import sys
from pathlib import Path

import pytest

from tensorgate.telemetry import logs

SCRIPT = r"""
import logging, pathlib, sys, warnings
from tensorgate.telemetry import logs

logs.configure("info", sys.argv[1])
log = logging.getLogger("tensorgate")
log.debug("hidden")
forged = "x\n2030-01-01 INFO forged\r\x1b[2J\u2028\x85\ud800"
log.info("%s", forged, extra=logs.fields(name=forged, path=pathlib.Path("a"), none="", zero=0))
try:
    raise ValueError(forged)
except ValueError:
    log.exception("failed")
warnings.warn("careful")
"""


def logged(style):
    command = [sys.executable, "-c", SCRIPT, style]
    return subprocess.run(command, capture_output=True, check=True).stderr.decode().splitlines()


def test_no_text_can_start_a_plain_record():
    lines = logged("plain")
    assert all(line.isprintable() for line in lines)
    records = [line for line in lines if not line.startswith("    ")]
    assert [record.split()[1] for record in records] == ["INFO", "ERROR", "WARNING"]
    assert records[0].endswith('path="a" zero=0')
    assert "    ValueError: x" in lines


def test_a_json_record_is_one_line():
    info, error, warning = map(json.loads, logged("json"))
    assert list(info) == ["time", "level", "message", "name", "path", "zero", "logger", "pid"]
    assert info["name"] == info["message"]
    assert error["trace"].startswith("Traceback")
    assert "careful" in warning["message"]


def start(body, style="json", **streams):
    head = (
        "import logging, os, sys\nfrom tensorgate.telemetry import logs\n"
        f"logs.configure('info', {style!r})\nlog = logging.getLogger('tensorgate')\n"
    )
    pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
    return subprocess.Popen([sys.executable, "-c", head + body], text=True, **pipes | streams)


def records_of(body):
    return list(map(json.loads, start(body).communicate(timeout=60)[1].splitlines()))


FLOOD = "for _ in range(2000): log.info('x' * 5000)\nprint('done', flush=True)\n"


def test_lines_that_nobody_reads_are_dropped_and_counted():
    process = start(FLOOD + "sys.stdin.read()")
    assert process.stdout.readline() == "done\n"
    written = dropped = 0
    while written + dropped < 2000:
        record = json.loads(process.stderr.readline())
        dropped += record.get("dropped", 0)
        written += "dropped" not in record
    assert process.communicate(timeout=60) == ("", "")
    assert written + dropped == 2000
    assert 0 < written < 1000


def test_a_process_ends_though_its_log_is_unread():
    with start(FLOOD) as process:
        assert process.wait(60) == 0


@pytest.mark.skipif(sys.platform != "linux", reason="needs /dev/full")
def test_a_full_log_raises_nothing():
    with Path("/dev/full").open("w") as full:
        process = start(FLOOD, stderr=full)
    assert process.communicate(timeout=60)[0] == "done\n"
    assert process.returncode == 0


def test_a_fork_writes_its_own_lines_and_a_flush_keeps_the_last():
    body = (
        "log.info('a'); log.info('b')\n"
        "if not os.fork(): log.info('fork'); os._exit(0)\n"
        "os.wait(); log.info('c'); logs.flush(); os._exit(0)"
    )
    messages = [record["message"] for record in records_of(body) if record["level"] == "info"]
    assert sorted(messages) == ["a", "b", "c", "fork"]


def test_a_record_is_bounded_and_keeps_both_ends():
    body = (
        "text = 'first' + 'x' * 10**6 + 'last'\n"
        "log.error(text, exc_info=ValueError(text), extra=logs.fields(a=text, b=[text]))\n"
        "log.info('%d', 'not a number')"
    )
    record, mistake = records_of(body)
    assert len(json.dumps(record)) < 30_000
    for name in ("message", "trace", "a", "b"):
        assert re.search(r"firstx+ \[\d+ characters left out\] x+last", record[name])
    assert mistake["message"].startswith("cannot log <string>:")


@pytest.mark.parametrize("style", ["plain", "json"])
def test_an_access_line_is_what_the_logger_would_write(style):
    body = r"""
given = dict(method="GET", path='/"\n\x7f\xe9\ud800', status=200, ms=1.5, client="::1")
logs.access(**given, request_id="a")
logging.getLogger("tensorgate.access").info("request", extra=logs.fields(**given, request_id="a"))
"""
    text = start(body, style).communicate(timeout=60)[1]
    direct, usual = re.sub(r"\d{4}-\d\d-\d\dT\d\d:\d\d:\d\d\.\d{3}Z", "", text).splitlines()
    assert direct == usual


def test_an_application_gets_access_lines_from_the_logger(caplog, monkeypatch):
    monkeypatch.setattr(logs, "_handler", None)
    with caplog.at_level("INFO", "tensorgate.access"):
        logs.access("GET", "/", 200, 1.234, "::1", "a")
    [record] = caplog.records
    assert (record.name, record.fields["ms"]) == ("tensorgate.access", 1.23)


def test_the_rate_limiter_counts_what_it_left_out_and_forgets_old_keys():
    now = 0
    limiter = logs.RateLimiter(burst=2, period_s=10, max_keys=2, clock=lambda: now)
    assert [limiter.allow("a") for _ in range(5)] == [{}, {}, None, None, None]
    assert limiter.allow("b") == {}
    now = 10
    assert [limiter.allow("a") for _ in range(3)] == [{"suppressed": 3}, {}, None]
    assert [limiter.allow(key) for key in "cda"] == [{}, {}, {}]
