"""Runs `tensorgate check`, and the commands that it prints."""

import json
import os
import subprocess
import sys

from tests.support import PATIENCE_S


def tensorgate(*arguments, env=None, **options):
    inherited = {k: v for k, v in os.environ.items() if not k.startswith("TENSORGATE_")}
    options = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, **options}
    return subprocess.run(
        [sys.executable, "-m", "tensorgate", *map(str, arguments)],
        env=inherited | (env or {}),
        text=True,
        check=False,
        **options,
    )


class Checked:
    """The JSON report of one run."""

    def __init__(self, *arguments, **options):
        self.process = tensorgate("check", "--json", *arguments, **options)
        assert self.process.stdout, self.process.stderr
        self.report = json.loads(self.process.stdout)
        assert self.process.returncode == (0 if self.report["passed"] else 1)

    def versions(self, name):
        return [model for model in self.report["models"] if model["name"] == name]

    def findings(self, name):
        """As "level check: message", of all its versions and signatures."""
        parts = [x for model in self.versions(name) for x in (model, *model["signatures"])]
        found = [finding for part in parts for finding in part["findings"]]
        return [f"{x['level']} {x['check']}: {x['message']}" for x in found]

    def levels(self, name):
        return [finding.partition(":")[0] for finding in self.findings(name)]

    def commands(self, name):
        return [y for x in self.versions(name) for s in x["signatures"] for y in s["curl"].values()]


def run_curl(command, server, **options):
    """Return the body of the reply, which must be a success."""
    command = command.replace("http://127.0.0.1:8000", server.url)
    command += " --silent --fail-with-body --noproxy '*'"
    ended = subprocess.run(command, shell=True, capture_output=True, timeout=PATIENCE_S, **options)
    assert ended.returncode == 0, (command, ended.stdout, ended.stderr)
    return ended.stdout
