import json
import subprocess
import sys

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
