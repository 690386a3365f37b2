"""The soak's traffic. Every request carries a token of its own, which its reply must match."""

import contextlib
import itertools
import random
import threading
from collections import Counter
from collections.abc import Callable, Iterator
from http.client import HTTPException

import grpc

from scripts.soak_test.model import ANSWER, RAISE, REFUSE
from scripts.soak_test.scenario import Scenario
from scripts.soak_test.server import Server
from scripts.soak_test.transports import Call, Connection, Http, Reply, Stream, Unary

_PAUSE_S = 0.004  # Leaves a small machine some CPU for loading versions.
_MOST_ROWS = 10  # Past the batch limit, so that some requests run alone.
_KEYS = 20
_WEIGHTS = {"good": 80, "refused": 4, "raising": 2, "malformed": 6, "abandoned": 5, "cut off": 3}
_CONNECTIONS: tuple[Callable[[Server], Connection], ...] = (Http, Unary, Http, Stream)  # By turns.
_ORDERS = {"refused": REFUSE, "raising": RAISE}
_ERRORS = {
    "refused": (400, "told to refuse"),
    "raising": (500, "told to raise"),
    "malformed": (400, "input"),
}


class Callers:
    """Callers run on threads of their own, and write their findings under one lock."""

    def __init__(self, server: Server, scenario: Scenario, count: int) -> None:
        self.counts: Counter[str] = Counter()
        self.transports: Counter[str] = Counter()
        self.problems: list[str] = []
        self.died: set[int] = set()
        """Tokens of the requests that were told that their model's process had died."""
        self._server, self._scenario, self._count = server, scenario, count
        self._tokens = itertools.count(_MOST_ROWS, _MOST_ROWS)
        self._lock = threading.Lock()

    @contextlib.contextmanager
    def calling(self) -> Iterator[None]:
        done = threading.Event()
        threads = [
            threading.Thread(target=self._keep_calling, args=[seed, done])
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
        with contextlib.closing(Http(self._server)) as connection:
            self._make(connection, Call("fatal", "process", True, next(self._tokens), 1, order))

    def _keep_calling(self, seed: int, done: threading.Event) -> None:
        chance, connect = random.Random(seed), _CONNECTIONS[seed % len(_CONNECTIONS)]
        with contextlib.closing(connect(self._server)) as connection:
            while not done.wait(_PAUSE_S):
                (kind,) = chance.choices(list(_WEIGHTS), list(_WEIGHTS.values()))
                model, is_v2 = self._scenario.pick_model(chance), chance.random() < 0.5
                rows = chance.choice([1, 1, 2, 3, _MOST_ROWS])
                order = _ORDERS.get(kind, ANSWER)
                has_key = connect is not Stream and chance.random() < 0.5
                key = f"user-{chance.randrange(_KEYS)}" if has_key else ""
                call = Call(kind, model, is_v2, next(self._tokens), rows, order, key)
                self._make(connection, call)

    def _make(self, connection: Connection, call: Call) -> None:
        since, transport = self._scenario.last_change(call.model), type(connection)
        try:
            reply = connection.exchange(call)
            problem = self._judge(call, reply, since) if reply else ""
        except (OSError, HTTPException, grpc.RpcError, StopIteration) as error:
            problem = f"lost: {error!r}"
        except Exception as error:  # A caller must not end in silence.
            problem = f"wrong: the reply cannot be read: {error!r}"
        with self._lock:
            self.counts[call.kind] += 1
            self.transports[transport.__name__] += 1
            if problem:
                self.problems.append(f"{problem}; {transport.__name__} {call}")

    def _judge(self, call: Call, reply: Reply, since: int) -> str:
        """Return what is wrong with the reply, if anything is."""
        if reply.status in (500, None) and "was killed by signal" in reply.error:
            with self._lock:
                self.died.add(call.token)
            return ""
        if call.kind in _ERRORS:
            status, words = _ERRORS[call.kind]
            is_right = reply.status in (status, None) and words in reply.error
        elif reply.status != 200:
            return f"failed: {reply}"
        else:
            is_right = self._is_right(call, reply, since)
        return "" if is_right else f"wrong: {reply}"

    def _is_right(self, call: Call, reply: Reply, since: int) -> bool:
        version = reply.outputs["version"][0]
        if reply.id_and_version not in (None, (str(call.token), str(version))):
            return False
        if reply.version_header not in (None, str(version)):
            return False
        expected = {"y": [3 * x + version for x in call.tokens], "version": [version] * call.rows}
        is_current = self._scenario.may_answer(call, version, since)
        return call.order == ANSWER and is_current and reply.outputs == expected
