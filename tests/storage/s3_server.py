"""SeaweedFS on loopback, as a real S3 server."""

import contextlib
import json
import socket
import subprocess
import uuid

import httpx

from tests.support import eventually

KEY, SECRET = "test-key", "test-secret"
_SERVICES = ("master", "volume", "filer", "s3")


def free_ports(count):
    with contextlib.ExitStack() as stack:
        sockets = [
            stack.enter_context(socket.create_server(("127.0.0.1", 0))) for _ in range(count)
        ]
        return [listener.getsockname()[1] for listener in sockets]


class S3Server:
    def __init__(self, folder):
        names = [f"{service}.{port}" for service in _SERVICES for port in ("port", "port.grpc")]
        ports = dict(zip(names, free_ports(len(names)), strict=True))
        self.port = ports["s3.port"]
        self._filer = f"http://127.0.0.1:{ports['filer.port']}"
        identity = {
            "name": "test",
            "credentials": [{"accessKey": KEY, "secretKey": SECRET}],
            "actions": ["Admin", "Read", "Write", "List"],
        }
        (folder / "s3.json").write_text(json.dumps({"identities": [identity]}))
        flags = {
            **ports,
            "dir": folder,
            "ip": "127.0.0.1",
            "ip.bind": "127.0.0.1",
            "master.telemetry": "false",
            "master.peers": "none",  # No election to wait for.
            "master.volumeSizeLimitMB": 256,
            "volume.max": 50,
            "volume.minFreeSpace": "10MiB",
            "s3": "true",
            "s3.config": "s3.json",
            "s3.port.iceberg": 0,
            "s3.localSocket": "s3.sock",
            "filer.localSocket": "filer.sock",
        }
        with (folder / "weed.log").open("wb") as log:
            self.process = subprocess.Popen(
                ["weed", "server", *(f"-{name}={value}" for name, value in flags.items())],
                cwd=folder,
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
            )

    def __enter__(self):
        try:
            eventually(self._takes_an_upload, "SeaweedFS to start")
        except BaseException:
            self.stop()
            raise
        return self

    def __exit__(self, *_):
        self.stop()

    def stop(self):
        self.process.kill()
        self.process.wait()

    def _takes_an_upload(self):
        from obstore.exceptions import BaseError

        assert self.process.poll() is None, "SeaweedFS ended; see weed.log"
        try:
            socket.create_connection(("127.0.0.1", self.port)).close()
            httpx.post(f"{self._filer}/buckets/models/", trust_env=False)
            return self.client().put("probe", b"x" * 10_000)
        except (OSError, httpx.TransportError, BaseError):
            return False

    def client(self, prefix=None):
        from obstore.store import S3Store

        endpoint = f"http://127.0.0.1:{self.port}"
        return S3Store(
            "models",
            prefix=prefix,
            endpoint=endpoint,
            aws_endpoint_url_s3=endpoint,
            access_key_id=KEY,
            secret_access_key=SECRET,
            client_options={"allow_http": True},
            retry_config={"max_retries": 0},
        )

    def new_folder(self):
        return Folder(self, uuid.uuid4().hex[:8])


class Folder:
    """One test's own prefix in the bucket."""

    def __init__(self, server, prefix):
        self.prefix = prefix
        self.url = f"s3://models/{prefix}"
        self.client = server.client(prefix)

    def put(self, files):
        for key, content in files.items():
            self.client.put(key, content.encode() if isinstance(content, str) else content)
