"""A repository in a bucket or on the hub.

A scan downloads no model: it reads a skeleton of the store's listing. Each load then points at a
snapshot, a folder that is named by its files, is filled only if the plan wants that load, and never
changes. The thread that is scanning owns the state here.
"""

import logging
import os
from dataclasses import replace
from pathlib import Path, PurePosixPath

from tensorgate.config.settings import Settings
from tensorgate.errors import ConfigError, LoadFailure
from tensorgate.repository.fingerprint import SNAPSHOT_SUFFIX, is_companion
from tensorgate.repository.layout import file_to_load, is_number, model_folder
from tensorgate.repository.remote import hub_rules
from tensorgate.repository.remote.download import StoreDownload
from tensorgate.repository.remote.skeleton import ListingSkeleton
from tensorgate.repository.wanted import VersionSpec, Wanted
from tensorgate.runtimes.manifests import readers as manifests
from tensorgate.runtimes.registry import needs_its_folder
from tensorgate.runtimes.text import files as text_files
from tensorgate.storage.cache import Cache, digest
from tensorgate.storage.progress import Progress
from tensorgate.storage.store import RemoteFile, open_store
from tensorgate.storage.url import is_plain_key, parse_url
from tensorgate.util.text import listing

log = logging.getLogger("tensorgate")

_KEYS_PER_POLL = 500


class RemoteLocation:
    """The `Location` of a URL."""

    def __init__(self, location: str, settings: Settings) -> None:
        url = parse_url(location)
        if needs_its_folder(Path(url.path)):
            url = replace(url, path=url.path.rpartition("/")[0])
        self._url, self._settings = url, settings
        self._is_hub = url.scheme == "hf"
        self._store = open_store(url)
        self._cache = Cache(_cache_folder(settings), settings.cache_size)
        self._skeleton = ListingSkeleton(self._snapshot(), url.path, [])
        self._has_listing = self._is_down = False
        self._polls_left = 0

    def refresh(self, is_poll: bool = False) -> Path:
        """In on-demand mode, the larger a store is, the more polls pass between its listings."""
        self._polls_left -= 1
        if not (is_poll and self._polls_left >= 0 and self._skeleton.root.exists()):
            self._list_again()
            if self._settings.is_on_demand:
                self._polls_left = len(self._skeleton.listed) // _KEYS_PER_POLL
        path = self._skeleton.root / self._url.path
        return hub_rules.where_the_model_is(path) if self._is_hub else path

    def prepare(self, folder: Path) -> None:
        """Give content to the model's files that the skeleton left empty."""
        skeleton = self._skeleton
        if not (files := skeleton.put_off_below(folder)):
            return
        self._cache.hold(fetched := self._snapshot(skeleton.root, folder))
        try:
            self._cache.fill(fetched, self._store, files, self._config_progress())
            for file in files:
                (fetched / file.key).replace(skeleton.root / file.key)
                del skeleton.put_off[file.key]
        except OSError as error:
            raise OSError(f"{self._url}: {error}") from None
        finally:
            self._cache.release(fetched)

    def _config_progress(self) -> Progress:
        return Progress(f"the configs in {self._url}", logging.DEBUG)

    def _list_again(self) -> None:
        try:
            self._follow(self._list())
        except OSError as error:
            self._use_last_listing(OSError(f"{self._url}: {error}"))
        else:
            if self._is_down:
                log.info("%s can be read again", self._url)
            self._is_down = False

    def _list(self) -> list[RemoteFile]:
        listed = self._store.list()
        for folder in manifests.folders_above(self._url.path):
            above = self._store.list_folder(folder)
            listed = listed + [
                x for x in above if PurePosixPath(x.key).name.lower() in manifests.FILE_NAMES
            ]
        return list(dict.fromkeys(listed))

    def _use_last_listing(self, problem: OSError) -> None:
        """The last listing stands, so that loads under way and other locations are untouched."""
        if not self._has_listing:
            if not (recalled := self._cache.recall(self._store)):
                raise problem from None
            self._follow(recalled)
        elif self._settings.model_control_mode == "explicit":
            raise problem from None  # Whoever asks for a load must not get old files for new.
        if not self._is_down:
            log.error("cannot read %s; going on with what it last held", problem)
        self._is_down = True

    def _follow(self, listed: list[RemoteFile]) -> None:
        old = self._skeleton
        if self._has_listing and listed == old.listed and old.root.exists() == bool(old.files):
            return
        new = ListingSkeleton(self._snapshot(listed), self._url.path, listed)
        files, blanks = new.contents(is_lazy=self._settings.is_on_demand and not self._is_hub)
        self._cache.hold(new.root)
        try:
            if new.files:  # Otherwise even the root must not exist, as for a mistyped path.
                self._cache.fill(new.root, self._store, files, self._config_progress(), blanks)
            self._cache.remember(self._store, listed)
        except BaseException:
            self._cache.release(new.root)
            raise
        self._skeleton, self._has_listing = new, True
        self._cache.release(old.root)
        if unfit := sorted(new.unfit_keys - old.unfit_keys):
            log.warning(
                "%s: ignoring %s, as no file can have such a name", self._url, listing(unfit)
            )

    def shown(self, text: object) -> str:
        return str(text).replace(str(self._skeleton.root), self._url.origin)

    def model_name(self, usual: str) -> str:
        if self._is_hub or usual == self._skeleton.root.name:
            return self._url.container.rpartition("/")[2]
        return usual

    def resolve(self, wanted: Wanted) -> Wanted:
        return replace(
            wanted,
            specs=tuple(map(self._resolve, wanted.specs)),
            problem=self.shown(wanted.problem),
            notes=tuple(map(self.shown, wanted.notes)),
        )

    def _resolve(self, spec: VersionSpec) -> VersionSpec:
        location, refusal = spec.location, None
        try:
            main = file_to_load(spec)
            if self._is_hub and hub_rules.stands_alone(spec, main):
                location = main
            is_code = spec.manifest.shares_files or main.suffix.lower() == ".py"
            files = self._needed_with(main, location, is_code)
            if self._is_hub and not self._settings.trust_hub_code:
                hub_rules.refuse_danger(spec, main, [file.key for file in files])
            files = list(dict.fromkeys(files + self._label_files(spec)))
        except LoadFailure as failure:  # It is known without a download.
            files, refusal = [], LoadFailure(self.shown(failure), code=failure.code)
        relative = location.relative_to(self._skeleton.root)
        root = self._snapshot(relative, [(x.key, x.identity, x.size) for x in files], str(refusal))
        folders = [f"{relative}/"] if location.is_dir() else []
        download = StoreDownload(
            self._cache,
            self._store,
            files,
            folders,
            root,
            self._url.origin,
            self.shown(location),
            refusal,
        )
        manifest = replace(
            spec.manifest,
            warnings=tuple(map(self.shown, spec.manifest.warnings)),
            refusal=self.shown(spec.manifest.refusal),
        )
        return replace(
            spec,
            location=root / relative,
            fingerprint=root.name,
            manifest=manifest,
            shared_fingerprint="",
            download=download,
        )

    def _needed_with(self, main: Path, location: Path, is_code: bool) -> list[RemoteFile]:
        """A Hugging Face folder has more than its model needs, and a graph needs its tokenizer."""
        if text_files.is_weights(main):
            beside, trusts = self._skeleton.below(main.parent), self._settings.trust_hub_code
            return [beside[name] for name in text_files.used_among(beside, main.name, trusts)]
        files = self._needed(location, is_code)
        if self._is_hub and main.suffix.lower() == ".onnx":
            listed = {x.key: x for x in self._skeleton.listed if is_plain_key(x.key)}
            graph = str(main.relative_to(self._skeleton.root))
            files += [listed[key] for key in text_files.settings_for_graph(graph, listed)]
        return files

    def _needed(self, location: Path, is_code: bool) -> list[RemoteFile]:
        if not location.is_dir():
            takes_all = location.suffix.lower() == ".py"
            beside = self._skeleton.below(location.parent).items()
            return [x for name, x in beside if takes_all or is_companion(name, location)]
        files = list(self._skeleton.below(location).values())
        if is_code and is_number(location.name):
            # The labels, modules and packages that a model's versions share.
            for name, file in self._skeleton.below(location.parent).items():
                top, slash, _ = name.partition("/")
                if top.isidentifier() if slash else not is_number(top):
                    files.append(file)
        return files

    def _label_files(self, spec: VersionSpec) -> list[RemoteFile]:
        names = [classes.labels for classes in spec.config.classes.values()]
        beside_the_file = spec.location if spec.location.is_dir() else spec.location.parent
        folders = (beside_the_file, model_folder(spec.location)) if names else ()
        found = (self._skeleton.below(folder).get(name) for folder in folders for name in names)
        return list(filter(None, found))

    def _snapshot(self, *facts: object) -> Path:
        return self._cache.folder / f"{digest(*facts)}{SNAPSHOT_SUFFIX}"


def _cache_folder(settings: Settings) -> Path:
    usual = Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache", "tensorgate")
    try:
        return (settings.cache_dir or usual).expanduser().resolve()
    except RuntimeError:
        raise ConfigError("this user has no home folder to download to; give --cache-dir") from None
