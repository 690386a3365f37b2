"""Where every inference call begins, whichever way it came in."""

from tensorgate.api.auth import Keys
from tensorgate.api.call.call import Call
from tensorgate.api.call.resources import Resources
from tensorgate.api.caller import ROUTING_KEY_HEADER, Caller, Endpoint, In, Out
from tensorgate.api.capture.capture import Capture
from tensorgate.engine.engine import Engine
from tensorgate.errors import (
    Unauthorized,
)


class InferenceApi(Resources):
    """Begins calls. The event loop owns it and its calls."""

    def __init__(self, engine: Engine, keys: Keys) -> None:
        super().__init__(engine)
        settings = engine.settings
        self._keys = keys if settings.has_api_keys else None
        captures = settings.record_requests or settings.log_predictions
        self._capture = Capture(engine) if captures else None
        self._first_timeout_s = min(settings.client_timeout_s, settings.timeout_s)

    def begin(self, endpoint: Endpoint[In, Out], caller: Caller, model: str = "") -> Call[In, Out]:
        """Begin a call from outside, to `model` if that is known before the body.

        This never raises: a refusal comes at the call's next step.
        """
        if endpoint.variant_for:
            header = caller.headers.get
            endpoint = endpoint.variant_for(header(b"content-type", b""), header(b"accept", b""))
        call = Call(self, endpoint, caller)
        call.transfer_began_at = call.started_at
        call.deadline = call.started_at + self._first_timeout_s
        if self._keys:
            try:
                self._keys.check_caller(caller.headers)
            except Unauthorized as fault:
                call.interrupt(fault)
                return call
        call.model, call.routing_key = model, caller.headers.get(ROUTING_KEY_HEADER, b"")
        if self._capture:
            call.sample, call.prediction = self._capture.samples(endpoint, caller)
        return call

    def begin_local(
        self, endpoint: Endpoint[In, Out], model: str, deadline: float
    ) -> Call[In, Out]:
        """Begin a call from a model, or from the program that holds the server.

        It needs no key, has only its own deadline, and is neither counted nor logged as a request.
        """
        call = Call(self, endpoint, None)
        call.model, call.deadline = model, deadline
        return call

    async def close(self) -> None:
        """The event loop is about to end. Later calls may come on another."""
        self.in_flight.close()
        self.codec.close()
        if self._capture:
            await self._capture.flush()
