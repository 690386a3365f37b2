"""The version policy, which Triton's and TF-Serving's config files write alike."""

from typing import Any

from tensorgate.config.model_toml import Latest


def versions_of(policy: dict[str, Any]) -> Latest | list[int] | str:
    """A version policy as `ModelConfig` has it."""
    if "latest" in policy:
        return Latest(latest=max(1, policy["latest"]["num_versions"]))
    return list(policy["specific"]["versions"]) if "specific" in policy else "all"
