"""The credentials and endpoints that Triton and TF-Serving read, and obstore does not.

Each function returns options for obstore's store and for its HTTP client.
"""

import configparser
import os
from pathlib import Path
from typing import Any

from tensorgate.storage.url import Url

_Options = tuple[dict[str, Any], dict[str, Any]]


def s3_options(url: Url) -> _Options:
    endpoint = _s3_endpoint(url)
    config, client = _aws_profile(), _client_for(endpoint)
    if endpoint:
        config |= {"endpoint": endpoint, "aws_endpoint_url_s3": endpoint}
    if bundle := _first_set("AWS_CA_BUNDLE"):
        client["root_certificate"] = Path(bundle).expanduser().read_bytes()
    return config, client


def azure_options(url: Url) -> _Options:
    config = {}
    if account := url.account or _first_set("AZURE_STORAGE_ACCOUNT_NAME", "AZURE_STORAGE_ACCOUNT"):
        config["account_name"] = account
    if key := _first_set("AZURE_STORAGE_ACCOUNT_KEY", "AZURE_STORAGE_KEY"):
        config["account_key"] = key
    return config, _client_for(_first_set("AZURE_STORAGE_ENDPOINT", "AZURE_ENDPOINT"))


def google_options(url: Url) -> _Options:
    return {}, _client_for(_first_set("GOOGLE_BASE_URL"))


def _client_for(endpoint: str) -> dict[str, Any]:
    """Whoever writes http:// means it, so there is no second switch."""
    return {"allow_http": True} if endpoint.startswith("http://") else {}


def _s3_endpoint(url: Url) -> str:
    if url.endpoint:
        return _with_scheme(url.endpoint, is_secure=False)  # As in Triton.
    endpoint = _first_set("AWS_ENDPOINT_URL_S3", "AWS_ENDPOINT_URL", "AWS_ENDPOINT", "S3_ENDPOINT")
    return endpoint and _with_scheme(endpoint, is_secure=_first_set("S3_USE_HTTPS") != "0")


def _with_scheme(endpoint: str, is_secure: bool) -> str:
    return endpoint if "://" in endpoint else f"{'https' if is_secure else 'http'}://{endpoint}"


def _aws_profile() -> dict[str, Any]:
    """What `aws configure` wrote, where the environment does not say otherwise."""
    name = _first_set("AWS_PROFILE") or "default"
    section = name if name == "default" else f"profile {name}"
    profile = _section(_first_set("AWS_CONFIG_FILE") or "~/.aws/config", section)
    profile |= _section(_first_set("AWS_SHARED_CREDENTIALS_FILE") or "~/.aws/credentials", name)
    wanted = [] if _first_set("AWS_REGION", "AWS_DEFAULT_REGION") else ["region"]
    if not _first_set("AWS_ACCESS_KEY_ID", "AWS_WEB_IDENTITY_TOKEN_FILE"):
        wanted += ["aws_access_key_id", "aws_secret_access_key", "aws_session_token"]
    return {key.removeprefix("aws_"): profile[key] for key in wanted if profile.get(key)}


def _section(file: str, name: str) -> dict[str, str]:
    parser = configparser.ConfigParser(
        interpolation=None, strict=False, inline_comment_prefixes=("#", ";")
    )
    try:
        parser.read(Path(file).expanduser(), "utf-8-sig")
    except (configparser.Error, UnicodeDecodeError):  # Their text would quote a secret.
        raise ValueError(f"{file} is not an INI file in UTF-8") from None
    values = parser[name].items() if name in parser else ()
    return {key: value.strip("\"'") for key, value in values}


def _first_set(*names: str) -> str:
    return next(filter(None, map(os.environ.get, names)), "")
