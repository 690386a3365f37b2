"""The credentials and endpoints that Triton and TF-Serving read, and obstore does not.

Each `*_options` function returns options for obstore's store and for its HTTP client.
"""

import configparser
import functools
import logging
import os
from collections.abc import Callable
from datetime import UTC, datetime, timedelta
from importlib import import_module
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from tensorgate.storage.url import Url

log = logging.getLogger("tensorgate")

_Options = tuple[dict[str, Any], dict[str, Any]]

_PATH_VARIABLES = (
    *("AWS_CONFIG_FILE", "AWS_SHARED_CREDENTIALS_FILE", "AWS_CA_BUNDLE"),
    *(
        "AWS_WEB_IDENTITY_TOKEN_FILE",
        "GOOGLE_APPLICATION_CREDENTIALS",
        "AZURE_FEDERATED_TOKEN_FILE",
    ),
)
# The keys of an AWS profile whose credentials must be fetched.
_NEEDS_BOTO3 = ("role_arn", "sso_session", "sso_start_url", "credential_process", "login_session")
# obstore asks again 5 minutes before the end, and boto3 renews keys 10 minutes before theirs.
_BOTO3_KEYS_LAST = timedelta(minutes=9)


def make_paths_absolute() -> None:
    """These files are read again later, when a model may have changed the working directory."""
    for name in _PATH_VARIABLES:
        if path := os.environ.get(name):
            os.environ[name] = str(Path(path).expanduser().absolute())


def s3_options(url: Url) -> _Options:
    endpoint = _s3_endpoint(url)
    config, client = _profile_options(), _client_for(endpoint)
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
    """An http:// endpoint is enough to allow plain HTTP."""
    return {"allow_http": True} if endpoint.startswith("http://") else {}


def _s3_endpoint(url: Url) -> str:
    if url.endpoint:
        return _with_scheme(url.endpoint, is_secure=False)  # As in Triton.
    endpoint = _first_set("AWS_ENDPOINT_URL_S3", "AWS_ENDPOINT_URL", "AWS_ENDPOINT", "S3_ENDPOINT")
    return endpoint and _with_scheme(endpoint, is_secure=_first_set("S3_USE_HTTPS") != "0")


def _with_scheme(endpoint: str, is_secure: bool) -> str:
    return endpoint if "://" in endpoint else f"{'https' if is_secure else 'http'}://{endpoint}"


def s3_credential_provider() -> Callable[[], dict[str, Any]] | None:
    """For a profile with SSO, a role or a credential process. obstore has none of those."""
    name, profile = _aws_profile()
    key = next((key for key in _NEEDS_BOTO3 if profile.get(key)), None)
    if key is None or _has_aws_identity() or _first_set("AWS_SKIP_SIGNATURE").lower() == "true":
        return None
    if find_spec("boto3") is None:
        problem = f"the AWS profile {name!r} has {key}, which needs boto3; run: pip install boto3"
        if not profile.get("aws_access_key_id"):
            raise ValueError(problem)
        _warn_once(f"{problem}. Until then its fixed keys are used")
        return None
    session = None

    def provide() -> dict[str, Any]:
        nonlocal session
        try:
            session = session or import_module("boto3").Session(profile_name=name)
            keys = session.get_credentials().get_frozen_credentials()
        except Exception as error:
            raise OSError(f"the AWS profile {name!r} gave no credentials: {error}") from None
        return {
            "access_key_id": keys.access_key,
            "secret_access_key": keys.secret_key,
            "token": keys.token,
            "expires_at": datetime.now(UTC) + _BOTO3_KEYS_LAST,
        }

    return provide


def _aws_profile() -> tuple[str, dict[str, str]]:
    """The chosen profile's name, and what `aws configure` wrote for it."""
    name = _first_set("AWS_PROFILE", "AWS_DEFAULT_PROFILE") or "default"
    config = _first_set("AWS_CONFIG_FILE") or "~/.aws/config"
    profile = _section(config, "default") if name == "default" else {}
    profile |= _section(config, f"profile {name}")
    profile |= _section(_first_set("AWS_SHARED_CREDENTIALS_FILE") or "~/.aws/credentials", name)
    return name, profile


def _has_aws_identity() -> bool:
    return bool(_first_set("AWS_ACCESS_KEY_ID", "AWS_WEB_IDENTITY_TOKEN_FILE"))


def _profile_options() -> dict[str, Any]:
    """The profile's region and fixed keys, where the environment does not give them."""
    name, profile = _aws_profile()
    wanted = [] if _first_set("AWS_REGION", "AWS_DEFAULT_REGION") else ["region"]
    if not _has_aws_identity():
        if not profile and name != "default":
            _warn_once(f"the AWS profile {name!r} is empty or does not exist")
        wanted += ["aws_access_key_id", "aws_secret_access_key", "aws_session_token"]
    return {key.removeprefix("aws_"): profile[key] for key in wanted if profile.get(key)}


@functools.cache
def _warn_once(message: str) -> None:
    """A bucket connects again after each error."""
    log.warning("%s", message)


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
