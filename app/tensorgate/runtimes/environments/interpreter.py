"""From `python = "PATH"` to the command that starts a model's process."""

import os
import shutil
import subprocess
import tarfile
import tempfile
import threading
import weakref
from pathlib import Path

from tensorgate.errors import LoadFailure
from tensorgate.util.text import shorten

_BOOTSTRAP = Path(__file__).with_name("bootstrap.py")
_SERVER_VARIABLES = ("PYTHONPATH", "PYTHONHOME", "VIRTUAL_ENV")
# Any Python can run this.
_PROBE = """
import sys
if sys.version_info < (3, 11):
    sys.exit("it is Python %d.%d, and 3.11 or newer is needed" % sys.version_info[:2])
try:
    import numpy
except ImportError:
    sys.exit("it has no NumPy; run: %s -m pip install numpy" % sys.executable)
print("usable")
"""


class _Unpacked:
    """An archive's files, in a temporary folder that is removed with this object."""

    def __init__(self, archive: Path) -> None:
        self.path = Path(tempfile.mkdtemp(prefix="tensorgate-environment-"))
        weakref.finalize(self, shutil.rmtree, self.path, ignore_errors=True)
        with tarfile.open(archive) as members:
            members.extractall(self.path, filter="tar")


_unpacked = weakref.WeakValueDictionary[object, _Unpacked]()
_unpacking = threading.Lock()


class Interpreter:
    """The Python of a model's own environment. An archive stays unpacked while one refers to it."""

    def __init__(self, path: str, model_folder: Path, timeout_s: float) -> None:
        given = python = (model_folder / Path(path).expanduser()).absolute()
        try:
            if given.is_file() and tarfile.is_tarfile(given):
                self._folder = _unpack(given)
                python = self._folder.path
            if python.is_dir():
                python /= "bin/python"
            self.variables = {x: y for x, y in os.environ.items() if x not in _SERVER_VARIABLES}
            self.variables["PATH"] = f"{python.parent}:{os.environ.get('PATH', os.defpath)}"
            problem = self._probe(python, timeout_s)
        except (FileNotFoundError, PermissionError) as error:
            problem = (
                f"{error.filename}: {error.strerror}; name an interpreter, an environment's "
                "folder or a conda-pack archive"
            )
        except (tarfile.TarError, EOFError, subprocess.TimeoutExpired) as error:
            problem = shorten(str(error), 200)
        if problem:
            raise LoadFailure(
                f"the environment {given} cannot run a model: {problem}; or, to use the server's "
                'own packages, write python = "" in model.toml'
            )
        # -s and -P keep the user's own packages and the script's folder off the module path.
        self.command = [str(python), "-s", "-P", str(_BOOTSTRAP)]

    def _probe(self, python: Path, timeout_s: float) -> str:
        result = subprocess.run(
            [python, "-s", "-c", _PROBE],
            cwd="/",
            env=self.variables,
            stdin=subprocess.DEVNULL,
            capture_output=True,
            timeout=timeout_s,
        )
        if result.stdout.split()[-1:] == [b"usable"]:
            return ""
        lines = result.stderr.decode(errors="replace").strip().splitlines()
        return shorten(lines[-1], 500) if lines else "it is not Python"


def _unpack(archive: Path) -> _Unpacked:
    stat = archive.stat()
    key = archive.resolve(), stat.st_size, stat.st_ctime_ns
    with _unpacking:
        if not (folder := _unpacked.get(key)):
            folder = _unpacked[key] = _Unpacked(archive)
    return folder
