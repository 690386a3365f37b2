"""Sends each request to both servers, in the file's order, and keeps what came of it."""

from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Literal, TypeAlias

from tensorgate.cli.compare.answers import Unreadable, error_text, read_answer
from tensorgate.cli.compare.client import Client, NoReply, Reply, Unreachable
from tensorgate.cli.compare.request_file import SavedRequest
from tensorgate.tensors.comparison.tolerance import Tolerance
from tensorgate.tensors.comparison.values import Comparison, Difference, Distance, Failure

Verdict: TypeAlias = Literal["same", "different", "refused", "failed"]
"""Both refused it with one 4xx; or both failed, in a way that says nothing about the request."""

_MOST_SILENCES_IN_A_ROW = 3
_NOT_ABOUT_THE_REQUEST = (401, 403, 408, 429)


@dataclass(frozen=True, slots=True)
class Result:
    """How the two servers' answers to one request compare."""

    request: SavedRequest
    verdict: Verdict
    differences: list[Difference]
    """If neither server answered, what each said."""

    worst: Distance | None = None
    seconds: tuple[float, float] | None = None
    """Only if both answered, so that both latencies are of the same work."""


@dataclass(slots=True)
class Run:
    """One replay of saved requests against both servers."""

    clients: tuple[Client, Client]
    total: int
    tolerance: Tolerance
    left_out: int = 0
    """Logged requests that gRPC cannot carry. They are not in the total."""

    results: list[Result] = field(default_factory=list)
    stopped: str = ""
    """Why it ended before the last request."""

    def replay(self, requests: Iterable[SavedRequest]) -> None:
        silences = dict.fromkeys(self.clients, 0)
        try:
            for request in requests:
                # In turns, as going first or second may be what makes one faster.
                order = -1 if len(self.results) % 2 else 1
                old, new = replies = [_send(x, request) for x in self.clients[::order]][::order]
                self.results.append(self._judge(request, old, new))
                for client, reply in zip(self.clients, replies, strict=True):
                    silences[client] = silences[client] + 1 if isinstance(reply, NoReply) else 0
                    if silences[client] == _MOST_SILENCES_IN_A_ROW:
                        raise Unreachable(
                            f"the {client.side} server, {client.url}, left "
                            f"{_MOST_SILENCES_IN_A_ROW} requests in a row unanswered"
                        )
        except Unreachable as error:
            self.stopped = str(error)
        except KeyboardInterrupt:
            self.stopped = "interrupted"
        finally:
            for client in self.clients:
                client.close()

    def _judge(self, request: SavedRequest, old: Reply | NoReply, new: Reply | NoReply) -> Result:
        if isinstance(old, Reply) and isinstance(new, Reply) and old.status == new.status < 300:
            return self._compare(request, old, new)
        statuses = {x.status if isinstance(x, Reply) else 0 for x in (old, new)}
        verdict: Verdict = "different"
        if len(statuses) == 1:
            (status,) = statuses
            is_refusal = 400 <= status < 500 and status not in _NOT_ABOUT_THE_REQUEST
            verdict = "refused" if is_refusal else "failed"
        said = _status(old, self.clients[0]), _status(new, self.clients[1])
        return Result(request, verdict, [Difference("status", "status", *said)])

    def _compare(self, request: SavedRequest, *replies: Reply) -> Result:
        answers = [_answer(request.path, reply) for reply in replies]
        if any(isinstance(answer, Unreadable) for answer in answers):
            old, new = (x if isinstance(x, Unreadable) else None for x in answers)
            said = [str(x or "an answer") for x in (old, new)]
            unread = [Difference("reply", "body", said[0], said[1])]
            return Result(request, "failed" if old and new else "different", unread)
        comparison = Comparison(self.tolerance)
        comparison.compare(answers[0], answers[1])
        return Result(
            request,
            "different" if comparison.differences else "same",
            comparison.differences,
            comparison.worst,
            (replies[0].seconds, replies[1].seconds),
        )


def _send(client: Client, request: SavedRequest) -> Reply | NoReply:
    try:
        return client.send(request)
    except Unreachable:
        raise
    except NoReply as error:
        return error


def _answer(path: str, reply: Reply) -> object:
    try:
        answer = read_answer(path, reply)
    except Unreadable as error:
        return Unreadable(f"an unreadable reply: {error}")
    events = answer.get("events") if isinstance(answer, dict) else None
    if isinstance(events, list) and events and all(isinstance(x, Failure) for x in events):
        return Unreadable(f"a stream of errors: {events[0].text}")  # Its status is 200 regardless.
    return answer


def _status(reply: Reply | NoReply, client: Client) -> str:
    if isinstance(reply, NoReply):
        return str(reply)
    if reply.status in (401, 403):
        return f"{reply.status} (its key goes in {client.key_variable})"
    text = error_text(reply) if reply.status >= 300 else ""
    return f"{reply.status} ({text})" if text else str(reply.status)
