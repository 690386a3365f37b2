"""Runs the commands in an example's README."""

import os
import re
import subprocess
import sys
from pathlib import Path

from tests.support import ROOT


class Readme:
    def __init__(self, example):
        text = (ROOT / "examples" / example / "README.md").read_text("utf-8")
        self._commands = "".join(re.findall(r"```sh\n(.*?)```", text, re.DOTALL)).splitlines()

    def commands(self, start):
        found = [command for command in self._commands if command.startswith(start)]
        assert found, f"the README has no {start} command"
        return found


def shell(command):
    path = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
    env = {**os.environ, "PATH": path, "no_proxy": "localhost,127.0.0.1"}
    return subprocess.check_output(command, shell=True, cwd=ROOT, env=env, text=True, timeout=100)


def serve_arguments(command):
    """What a shell would pass to `tensorgate serve`, or to another of its commands."""
    return shell(re.sub(r"tensorgate \w+", lambda _: r"printf '%s\n'", command)).splitlines()
