"""Logs a failed call, and decides how much of the cause its caller may read."""

import logging

from tensorgate import errors
from tensorgate.errors import Fault, InternalError, ModelFailure, Origin
from tensorgate.telemetry.logs import RateLimiter, fields
from tensorgate.util.text import quote

log = logging.getLogger("tensorgate")

_STATUSES: dict[type, int] = {
    errors.InvalidInput: 400,
    errors.Unauthorized: 401,
    errors.Forbidden: 403,
    errors.NotFound: 404,
    errors.UploadTimeout: 408,
    errors.TooLarge: 413,
    errors.UnsupportedEncoding: 415,
    errors.ResourceExhausted: 429,
    errors.HungUp: 499,
    errors.Unsupported: 501,
    errors.Unavailable: 503,
    errors.DeadlineExceeded: 504,
    Fault: 500,
}


def status_of(fault: Fault) -> int:
    """Its HTTP status. The metrics and the log use that for every transport."""
    return next(_STATUSES[kind] for kind in type(fault).__mro__ if kind in _STATUSES)


class FaultReporter:
    """Applies `hide_model_errors`. Whatever it hides, it has logged."""

    def __init__(self, hides: bool) -> None:
        self._hides = hides
        self._limiter = RateLimiter(burst=5)

    def report(
        self, error: Exception, model: str, request_id: str = "", version: int | None = None
    ) -> Fault:
        """Return the fault to show to the caller."""
        if not isinstance(error, Fault):
            log.error("a request failed", exc_info=error, extra=fields(request_id=request_id))
            return InternalError()
        if isinstance(error, ModelFailure):
            log.error(
                "%s",
                str(error),
                extra=fields(request_id=request_id, version=version, trace=error.trace),
            )
            hidden = f"model {quote(model)} failed; see request {request_id} in the log"
        elif error.origin is Origin.FRAMEWORK:
            # Callers can cause these at will, so only a few a minute are logged.
            if (note := self._limiter.allow(model)) is not None:
                extra = fields(request_id=request_id, version=version, trace=error.trace, **note)
                log.warning("model %r refused a request: %s", model, str(error), extra=extra)
            hidden = f"model {quote(model)} refused the request; see the server's log"
        else:
            return error
        return error.reworded(hidden) if self._hides else error

    def report_local(self, error: Exception, model: str) -> Fault:
        """For a call from inside the process, whose caller reports what it does not handle."""
        # A Triton model passes its callee's error on as text, so it must be hidden before that.
        if isinstance(error, Fault) and not (self._hides and error.origin is Origin.FRAMEWORK):
            return error
        return self.report(error, model)
