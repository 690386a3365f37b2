"""The `traffic` and `shadow` of a model.toml, which name versions by label or by number."""

import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import Self

from tensorgate.config.model_toml import ModelConfig
from tensorgate.errors import ConfigError
from tensorgate.util.text import as_version, quote, unknown


@dataclass(frozen=True, slots=True)
class Rollout:
    """Who gets the requests that name no version. Each name is a label or a number."""

    traffic: Mapping[str, float] = field(default_factory=dict)
    shadow: str | None = None

    @classmethod
    def of(cls, config: ModelConfig, present: list[int]) -> Self:
        """`present` are the versions that have folders. Raises ConfigError, which names no file."""
        rollout = cls(config.traffic, None if config.shadow is None else str(config.shadow))
        if problem := config.unlisted_label():  # Another file may have given the versions.
            raise ConfigError(problem)
        for name in config.traffic:
            _check_name("traffic", name, config)
        if "traffic" in config.model_fields_set:
            _check_total(config.traffic)
        if rollout.shadow == "":
            raise ConfigError("shadow is empty; remove it, or give a label or a version's number")
        if rollout.shadow is not None:
            _check_name("shadow", rollout.shadow, config)
            rollout._check_shadow(config, present)
        return rollout

    def shares(self, labels: Mapping[str, int]) -> dict[int, float]:
        """Percent by version. Two labels of one version add up."""
        shares: dict[int, float] = {}
        for name, share in self.traffic.items():
            version = _version_named(name, labels)
            shares[version] = shares.get(version, 0) + share
        return shares

    def shadow_version(self, labels: Mapping[str, int]) -> int | None:
        return None if self.shadow is None else _version_named(self.shadow, labels)

    def _check_shadow(self, config: ModelConfig, present: list[int]) -> None:
        shadow = self.shadow_version(config.labels)
        if shadow is not None and self.shares(config.labels).get(shadow):
            raise ConfigError(
                f"version {shadow} is the shadow and also has a share of traffic; remove shadow, "
                "or give that share to another version"
            )
        if present == [shadow]:
            raise ConfigError(
                f"the shadow, version {shadow}, is the only version, so none would answer; remove "
                "shadow, or keep both versions in numbered folders, such as 1/ and 2/"
            )
        if config.versions == [shadow]:
            raise ConfigError(
                f"versions has only the shadow, {shadow}; add the version that is to answer"
            )


def rollout_notes(config: ModelConfig) -> Iterator[str]:
    """Warnings about what is allowed, and is likely a mistake."""
    for key in ("traffic", "shadow"):
        if key in config.parameters:
            yield f"{key} is under [parameters], where it routes nothing; move it above that table"
    if config.shadow is not None and config.execution == "inline":
        yield "its shadow runs on the event loop, and delays callers; remove execution"


def _version_named(name: str, labels: Mapping[str, int]) -> int:
    number = as_version(name)
    return labels[name] if number is None else number


def _check_name(key: str, name: str, config: ModelConfig) -> None:
    number = as_version(name)
    if number is None and name not in config.labels:
        if key == "traffic" and name in ModelConfig.model_fields:
            raise ConfigError(f"{name} is under [{key}]; move it above the first table")
        raise ConfigError(
            f"{key}: {unknown('label', name, config.labels)}; give a version's number, or add "
            f"{quote(name)} to labels"
        )
    if number is not None and isinstance(config.versions, list) and number not in config.versions:
        raise ConfigError(f"{key} names version {number}; add it to versions")


def _check_total(traffic: Mapping[str, float]) -> None:
    if not traffic:
        raise ConfigError("traffic is empty; remove it, or write shares that add up to 100")
    total = math.fsum(traffic.values())
    if math.isclose(total, 100):
        return
    largest = max(traffic, key=traffic.__getitem__)
    rest = total - traffic[largest]
    if math.isclose(total, 1):
        fix = f"write percentages, such as {100 * traffic[largest]:.10g} for {quote(largest)}"
    elif len(traffic) == 1 and total < 100:
        fix = f"add the version that gets the other {100 - total:.10g}"
    elif rest <= 100:
        fix = f"for example, set {quote(largest)} to {100 - rest:.10g}"
    else:
        fix = "lower them"
    raise ConfigError(f"traffic: the shares add up to {total:.10g}, not 100; {fix}")
