"""The first half of a call: its bytes, its deadline, and the version that it is routed to."""

import math
from time import monotonic
from typing import Generic

from tensorgate.api.call.resources import Resources
from tensorgate.api.caller import GRPC, Caller, In
from tensorgate.api.codec_scheduler import LARGE_WORK
from tensorgate.api.in_flight import Interruptible
from tensorgate.contract import Address, Request
from tensorgate.engine.leases import Lease
from tensorgate.engine.version import Version
from tensorgate.errors import (
    DeadlineExceeded,
    Fault,
    Unavailable,
    UploadTimeout,
)
from tensorgate.util.text import quote


class TooMuchForTheLoop(Exception):
    """A small request is about to become a large one, so its decoding starts again on a thread."""


class Admission(Interruptible, Generic[In]):
    """A call up to where it has a version and a deadline. `Call` takes it from there."""

    _version: Version

    model = ""
    routing_key = b""
    accepted_at = 0.0
    _allowed_s = 0.0
    _reserved = 0
    _lease: Lease | None = None
    _awaits_model = False
    _own_deadline = math.inf
    _decodes_on_loop = False

    def __init__(self, api: Resources, caller: Caller | None) -> None:
        self.started_at = monotonic()
        self.caller = caller
        self._api = api
        api.in_flight.add(self)

    def hold(self, size: int) -> None:
        """Charge bytes that have arrived to the budget. A promised length takes no room."""
        self._api.in_flight.hold(self, size)

    def reserve(self, size: int) -> None:
        """Charge bytes that a decoder is about to make. Any thread may call this."""
        self._api.in_flight.check_room(self, self._reserved + size)
        self._reserved += size
        if self._decodes_on_loop and self._reserved >= LARGE_WORK:
            raise TooMuchForTheLoop

    def note_progress(self) -> None:
        """More of the request has come. An upload may neither stall nor trickle for ever."""
        settings = self._api.settings
        self.deadline = min(
            monotonic() + settings.client_timeout_s, self.started_at + settings.timeout_s
        )

    def accept(self, address: Address, message: In, may_load: bool = True) -> None:
        """The whole request is in. Under overload, refuse it before paying for the decoding.

        In on-demand mode the call loads its model and keeps it loaded, if it `may_load`.
        """
        if self.interruption:
            raise self.interruption
        self.model, self._address = address.name, address
        if (leases := self._api.engine.leases) and may_load:
            self._lease = lease = leases.take(address.name, is_nested=not self.caller)
            self.model, self._awaits_model = lease.name, lease.must_wait
        timeout_s = self._api.settings.timeout_s if self._awaits_model else self._find().timeout_s
        self._message = message
        self.accepted_at, self.transfer_began_at = monotonic(), math.inf
        if self.caller:
            self._allowed_s = timeout_s
            self.deadline = self.accepted_at + timeout_s

    def _find(self) -> Version:
        self._use(self._api.split.choose(self._address, self.routing_key))
        if not self._version.answers:  # A hit in the cache needs no room.
            self._version.check_room()
        return self._version

    async def _wait_for_model(self) -> None:
        """In on-demand mode. The wait uses up the server's timeout, but not a shorter model's."""
        assert self._lease
        await self._lease.wait()
        timeout_s, now = self._find().timeout_s, monotonic()
        if self.caller:
            longest_s = max(timeout_s, self._api.settings.timeout_s)
            self.deadline = min(self._own_deadline, self.accepted_at + longest_s, now + timeout_s)
            self._allowed_s = min(timeout_s, max(0, self._own_deadline - self.accepted_at))
        self.accepted_at, self._awaits_model = now, False

    def _use(self, version: Version) -> None:
        self._version = version
        self.model = version.spec.name  # The address may have an alias.
        if self.caller:
            self.caller.version = version.spec.version

    def end_by(self, deadline: float) -> None:
        """After `accept`: the caller has a deadline of its own."""
        self._allowed_s = min(self._allowed_s, max(0, deadline - self.accepted_at))
        self.deadline, self._own_deadline = min(self.deadline, deadline), deadline

    def _move_to_successor(self, request: Request) -> None:
        """For a request whose version was replaced before it could run."""
        version = self._api.split.choose(self._address, self.routing_key)
        if version.is_closed:
            raise Unavailable("the server is shutting down")
        self._move_to(version, request)

    def _move_to(self, version: Version, request: Request) -> None:
        if version is not self._version:
            self._use(version)
            version.description.signature(request.signature).check(request)

    def begin_sending(self, size: int) -> None:
        """Charge the reply's bytes until it has left. The transport times a slow reader."""
        self._api.in_flight.hold_reply(self, size)
        self.deadline, self.transfer_began_at = math.inf, monotonic()

    def timeout_fault(self) -> Fault:
        name = quote(self.model)
        if not self.caller:
            return DeadlineExceeded(f"time ran out in a call to model {name}")
        if self._awaits_model:
            return DeadlineExceeded(
                f"model {name} was not loaded within the timeout of {self._allowed_s:.3g} s: its "
                "load is slow, or the loaded models are too busy to make room (max_loaded_models)"
            )
        if self.accepted_at:
            return DeadlineExceeded(
                f"model {name} did not answer within the timeout of {self._allowed_s:.3g} s"
            )
        seconds = self.deadline - self.started_at
        if self.caller.scheme == GRPC:
            return UploadTimeout(f"the request did not arrive in {seconds:.3g} s")
        return UploadTimeout(f"only {self.held} bytes of the body came in {seconds:.3g} s")
