"""The two dialects: bytes to a request, and a reply to bytes. No I/O and no web framework."""
