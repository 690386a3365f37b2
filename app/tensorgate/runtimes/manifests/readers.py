"""The readers of manifests, and the names of the files that they read.

To support another kind, write a function from `VersionFiles` to a `Manifest`, or to None for a
version that is not of its kind, and add it here. Readers run at every scan, on a thread, so they
import no framework and run none of the model's code. They may raise ConfigError or OSError.
"""

from collections.abc import Callable

from tensorgate.runtimes.format import Manifest, VersionFiles
from tensorgate.runtimes.manifests import check, follow, mlserver
from tensorgate.runtimes.manifests.execution_env import with_environment
from tensorgate.runtimes.triton import config as triton

# The first that applies decides.
_READERS: tuple[Callable[[VersionFiles], Manifest | None], ...] = (
    triton.read_manifest,
    follow.read_manifest,
    triton.default_manifest,
)

CONFIG_FILES = (triton.CONFIG_FILE,)
"""These lie beside the version folders, as model.toml does, and make their folder a model's."""

FILE_NAMES = check.FILE_NAMES
"""These lie beside a model's file or above it, where their reader looks for them."""

NAMING_FILE = mlserver.FILE_NAME
"""The one of them that `declared_name` reads."""

folders_above = check.folders_above
declared_name = follow.declared_name
is_one_model = follow.is_one_model


def read_manifest(files: VersionFiles) -> Manifest:
    manifest = next(filter(None, (read(files) for read in _READERS)), Manifest())
    return with_environment(manifest, files.model_folder)
