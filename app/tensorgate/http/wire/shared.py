"""What the connections of one worker have in common. The event loop owns it."""

import ssl
from dataclasses import dataclass, field


@dataclass(slots=True)
class SharedState:
    """The settings and the state that each connection reads."""

    client_timeout_s: float
    keep_alive_s: float
    tls: ssl.SSLContext | None
    reply_headers: bytes = b""
    """The header lines of every reply, such as the date."""
    has_room: bool = True
    """False while callers wait at the limit on connections. New requests then close theirs."""
    read_buffer: memoryview = field(default_factory=lambda: memoryview(bytearray(64 << 10)))
    """Takes each read that goes to a parser, which is done with it before the next."""
