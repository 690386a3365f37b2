"""What a source says about a model: its versions, and how to serve them."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Protocol

from tensorgate.config.model_toml import Latest, ModelConfig
from tensorgate.config.rollout import Rollout
from tensorgate.errors import LoadFailure
from tensorgate.runtimes.format import Manifest


class Download(Protocol):
    """Brings a version's files from a store before its load, and frees them after its unload."""

    async def fetch(self) -> None:
        """Raises LoadFailure, or OSError if it may work later. Call `release` whatever happens."""

    async def release(self) -> None: ...

    def shown(self, failure: LoadFailure) -> LoadFailure:
        """The failure, with URLs in place of the cache's paths."""


@dataclass(frozen=True, slots=True)
class VersionSpec:
    """One version's files as they were at one moment, and the settings to run them with."""

    name: str
    version: int
    location: Path
    fingerprint: str
    config: ModelConfig = field(compare=False)
    manifest: Manifest = field(default_factory=Manifest, compare=False)
    shared_fingerprint: str = ""
    """Of the files beside the version folders, if the manifest makes them part of the version."""

    download: Download | None = field(default=None, compare=False, repr=False)
    """What brings its files to `location`, if they are in a store. Only the reconciler has it."""

    _config_text: str = field(init=False, repr=False)

    def __post_init__(self) -> None:
        # Compared as text, because in Python nan differs from itself, and 1 equals true.
        object.__setattr__(self, "_config_text", repr((self.config, self.manifest)))


@dataclass(frozen=True, slots=True)
class Wanted:
    """One model as its files describe it. With a `problem`, they could not be understood."""

    specs: tuple[VersionSpec, ...] = ()
    policy: Latest | str | list[int] = field(default_factory=lambda: Latest(latest=1))
    labels: Mapping[str, int] = field(default_factory=dict)
    problem: str = ""
    is_awaited: bool = False
    """The problem is only that its files have not come yet, which is no reason to end a start."""

    notes: tuple[str, ...] = ()
    """Warnings about its files."""

    aliases: frozenset[str] = frozenset()
    """Other names that it answers to. They are not listed, and a model's own name comes first."""

    rollout: Rollout = field(default_factory=Rollout)

    @property
    def named_versions(self) -> set[int]:
        """Those that a label, the split or the shadow names. They are served under any policy."""
        named = {*self.labels.values(), *self.rollout.shares(self.labels)}
        shadow = self.rollout.shadow_version(self.labels)
        return named if shadow is None else named | {shadow}

    @property
    def steps(self) -> set[str]:
        """The models that this one is made of, if it is an ensemble."""
        return {name for spec in self.specs for name in spec.manifest.steps}
