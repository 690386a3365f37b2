"""TF-Serving's SSL config file. It gives settings, so it is read before NumPy may be imported."""

from pathlib import Path

from tensorgate.errors import ConfigError
from tensorgate.runtimes.pbtxt.reader import Schema, read_file

_SSL: Schema = {"server_key": str, "server_cert": str, "custom_ca": str, "client_verify": bool}
_SETTINGS = {
    "server_cert": "grpc_tls_cert",
    "server_key": "grpc_tls_key",
    "custom_ca": "grpc_tls_client_ca",
}


def read_tls_settings(file: Path) -> dict[str, str]:
    config = read_file(file, _SSL)
    needed = [name for name in _SETTINGS if name != "custom_ca" or config["client_verify"]]
    for name in needed:
        if "-----BEGIN" not in config[name]:
            raise ConfigError(f"{file}: {name} must hold PEM text")
    return {_SETTINGS[name]: config[name] for name in needed}
