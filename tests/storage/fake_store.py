"""A store on loopback that can stall, lie and fail: what a real one will not do on request.

It answers as a bucket called models on S3, Google or Azure, and as owner/name on the hub.
"""

import hashlib
import json
import re
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import parse_qsl, unquote, urlsplit
from xml.sax.saxutils import escape

from tests.support import PATIENCE_S

_DATE = "Mon, 01 Jan 2024 00:00:00 GMT"


def _tag(content):
    return hashlib.sha1(content).hexdigest()


class FakeStore(ThreadingHTTPServer):
    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.files = {}
        self.revisions = {}
        """The hub's files by branch or tag; any other name gives `files`."""
        self.downloads = []
        self.listings = 0
        self.last_headers = None
        self.is_down = False
        self.refused_keys = set()
        self.refusals = 0
        self.busy = []
        """Statuses with which to answer the next requests."""
        self.allowed_prefix = ""
        """A bucket's listings outside it are forbidden."""
        self._gates = {}
        self._commits = {}
        threading.Thread(target=self.serve_forever, args=[0.01], daemon=True).start()

    def put(self, files):
        encoded = {key: x.encode() if isinstance(x, str) else x for key, x in files.items()}
        self.files = self.files | encoded

    def gate(self, key):
        """Hold a key's downloads half way, or with "" the listings, until the event is set.

        "<tree>" holds the hub's list of files alone.
        """
        return self._gates.setdefault(key, threading.Event())

    def pass_gate(self, key):
        if gate := self._gates.get(key):
            gate.wait(2 * PATIENCE_S)

    def commit_of(self, revision):
        files = self._commits.get(revision) or self.revisions.get(revision, self.files)
        commit = _tag(repr(files).encode())
        self._commits[commit] = files
        return commit, files

    def handle_error(self, *_):
        pass  # Clients that give up a download hang up.

    def __exit__(self, *_):
        for gate in self._gates.values():
            gate.set()
        self.shutdown()
        self.server_close()


class _Handler(BaseHTTPRequestHandler):
    def log_message(self, *_):
        pass

    def do_GET(self):
        store, url = self.server, urlsplit(self.path)
        path, query = unquote(url.path), dict(parse_qsl(url.query))
        store.last_headers = self.headers
        if store.busy:
            return self._reply(store.busy.pop(0), b"", {"Retry-After": "1"})
        if found := re.fullmatch("/owner/name/resolve/([^/]+)/(.*)", path):
            return self._download(found[2], store.commit_of(found[1])[1])
        if found := re.fullmatch("/models/(.+)", path):
            return self._download(found[1], store.files)
        store.listings += 1
        store.pass_gate("")
        if store.is_down:
            return self._reply(400, f"failure {store.listings}".encode())
        if found := re.fullmatch("/api/models/owner/name(?:/(revision|tree)/(.*))?", path):
            store.pass_gate(f"<{found[1]}>")
            return self._reply(200, json.dumps(self._hub_facts(found[1], found[2])).encode())
        if path.rstrip("/") != "/models":
            return self._reply(404, b"")
        prefix = query.get("prefix", "")
        if not prefix.startswith(store.allowed_prefix):
            return self._reply(403, b"")
        files = {k: x for k, x in store.files.items() if k.startswith(prefix)}
        if "delimiter" in query:
            files = {k: x for k, x in files.items() if "/" not in k.removeprefix(prefix)}
        return self._reply(200, (_azure_list if "comp" in query else _s3_list)(files).encode())

    def _hub_facts(self, kind, revision):
        commit, files = self.server.commit_of(revision)
        if kind != "tree":
            return {"id": "owner/name", "sha": commit}
        return [
            {"type": "file", "path": k, "size": len(x), "oid": _tag(x)} for k, x in files.items()
        ]

    def _download(self, key, files):
        store = self.server
        if store.is_down or key in store.refused_keys or key not in files:
            store.refusals += 1
            return self._reply(403, b"")
        content = files[key]
        headers = {"ETag": _tag(content), "Last-Modified": _DATE}
        if part := re.fullmatch("bytes=0-([0-9]+)", self.headers.get("Range", "")):
            headers["Content-Range"] = f"bytes 0-{part[1]}/{len(content)}"
            return self._reply(206, content[: int(part[1]) + 1], headers)
        store.downloads.append(key)
        return self._reply(200, content, headers, gate=key)

    def _reply(self, status, body, headers=None, gate=None):
        self.send_response(status)
        for name, value in {"Content-Length": len(body), **(headers or {})}.items():
            self.send_header(name, value)
        self.end_headers()
        self.wfile.write(body[: len(body) // 2])
        self.server.pass_gate(gate)
        self.wfile.write(body[len(body) // 2 :])


def _s3_list(files):
    rows = (
        f"<Contents><Key>{escape(key)}</Key><Size>{len(x)}</Size><ETag>{_tag(x)}</ETag>"
        "<LastModified>2024-01-01T00:00:00Z</LastModified></Contents>"
        for key, x in files.items()
    )
    return f"<ListBucketResult>{''.join(rows)}</ListBucketResult>"


def _azure_list(files):
    rows = (
        f"<Blob><Name>{escape(key)}</Name><Properties><Last-Modified>{_DATE}</Last-Modified>"
        f"<Etag>{_tag(x)}</Etag><Content-Length>{len(x)}</Content-Length>"
        "<Content-Type>text/plain</Content-Type></Properties></Blob>"
        for key, x in files.items()
    )
    return f"<EnumerationResults><Blobs>{''.join(rows)}</Blobs></EnumerationResults>"
