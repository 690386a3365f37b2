"""The soak's traffic. Every request carries a token of its own, which its reply must match."""

import contextlib
import itertools
import json
import random
import threading
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from http.client import HTTPConnection, HTTPException
from typing import Any

from scripts.soak_test.model import ANSWER, RAISE, REFUSE
from scripts.soak_test.rollouts import MODELS, Rollouts
from scripts.soak_test.server import Server

_PAUSE_S = 0.004  # Leaves a small machine some CPU for loading versions.
_MOST_ROWS = 10  # Past the batch limit, so that some requests run alone.
_WEIGHTS = {"good": 80, "refused": 4, "raising": 2, "malformed": 6, "abandoned": 5, "cut off": 3}
_ORDERS = {"refused": REFUSE, "raising": RAISE}
_ERRORS = {
    "refused": (400, "told to refuse"),
    "raising": (500, "told to raise"),
    "malformed": (400, "error"),
}


@dataclass(frozen=True)
class Call:
    kind: str
    model: str
    is_v2: bool
    token: int
    rows: int = 1
    order: int = ANSWER

    @property
    def tokens(self) -> range:
        return range(self.token, self.token + self.rows)

    @property
    def path(self) -> str:
        return (
            f"/v2/models/{self.model}/infer" if self.is_v2 else f"/v1/models/{self.model}:predict"
        )

    def body(self) -> bytes:
        rows = [[token, self.order] for token in self.tokens]
        if self.kind == "malformed":
            rows[-1].append(0)
        tensor = {"name": "x", "datatype": "INT64", "shape": [self.rows, 2], "data": rows}
        document = {"id": str(self.token), "inputs": [tensor]} if self.is_v2 else {"inputs": rows}
        return json.dumps(document).encode()


class Callers:
    """Callers run on threads of their own, and write their findings under one lock."""

    def __init__(self, server: Server, rollouts: Rollouts, count: int) -> None:
        self.counts: Counter[str] = Counter()
        self.problems: list[str] = []
        self.died: set[int] = set()
        """Tokens of the requests that were told that their model's process had died."""
        self._server, self._rollouts, self._count = server, rollouts, count
        self._tokens = itertools.count(_MOST_ROWS, _MOST_ROWS)
        self._lock = threading.Lock()

    @contextlib.contextmanager
    def calling(self) -> Iterator[None]:
        done = threading.Event()
        threads = [
            threading.Thread(target=self._keep_calling, args=[random.Random(seed), done])
            for seed in range(self._count)
        ]
        for thread in threads:
            thread.start()
        try:
            yield
        finally:
            done.set()
            for thread in threads:
                thread.join()

    def order(self, order: int) -> None:
        """Send the `process` model an order that ends its process."""
        with contextlib.closing(self._server.connect()) as connection:
            self._make(connection, Call("fatal", "process", True, next(self._tokens), 1, order))

    def _keep_calling(self, chance: random.Random, done: threading.Event) -> None:
        with contextlib.closing(self._server.connect()) as connection:
            while not done.wait(_PAUSE_S):
                (kind,) = chance.choices(list(_WEIGHTS), list(_WEIGHTS.values()))
                model, is_v2 = chance.choice(MODELS), chance.random() < 0.5
                rows = chance.choice([1, 1, 2, 3, _MOST_ROWS])
                order = _ORDERS.get(kind, ANSWER)
                self._make(connection, Call(kind, model, is_v2, next(self._tokens), rows, order))

    def _make(self, connection: HTTPConnection, call: Call) -> None:
        try:
            problem = self._exchange(connection, call)
        except (OSError, HTTPException) as error:
            problem = f"lost: {error!r}"
            connection.close()
        except Exception as error:  # A caller must not end in silence.
            problem = f"wrong: the reply cannot be read: {error!r}"
        with self._lock:
            self.counts[call.kind] += 1
            if problem:
                self.problems.append(f"{problem}; {call}")

    def _exchange(self, connection: HTTPConnection, call: Call) -> str:
        """Return what is wrong with the reply, if anything is."""
        body, oldest_allowed = call.body(), self._rollouts.oldest_allowed[call.model]
        sent = body[: len(body) // 2] if call.kind == "cut off" else body
        connection.request("POST", call.path, sent, {"Content-Length": str(len(body))})
        if call.kind in ("abandoned", "cut off"):
            connection.close()
            return ""
        reply = connection.getresponse()
        text = reply.read().decode()
        if reply.status == 500 and "was killed by signal" in text:
            with self._lock:
                self.died.add(call.token)
            return ""
        if call.kind in _ERRORS:
            status, words = _ERRORS[call.kind]
            is_right = reply.status == status and words in text
        elif reply.status != 200:
            return f"failed: {reply.status} {text}"
        else:
            is_right = self._is_right(call, json.loads(text), oldest_allowed)
        return "" if is_right else f"wrong: {reply.status} {text}"

    def _is_right(self, call: Call, reply: dict[str, Any], oldest_allowed: int) -> bool:
        outputs = reply["outputs"]
        if call.is_v2:
            outputs = {output["name"]: output["data"] for output in outputs}
        version = outputs["version"][0]
        if call.is_v2 and (reply["id"], reply["model_version"]) != (str(call.token), str(version)):
            return False
        expected = {"y": [3 * x + version for x in call.tokens], "version": [version] * call.rows}
        is_current = version >= oldest_allowed and version in self._rollouts.sound[call.model]
        return call.order == ANSWER and is_current and outputs == expected
