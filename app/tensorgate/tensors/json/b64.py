"""The `{"b64": "..."}` element, which carries any bytes in JSON."""

try:
    from pybase64 import b64decode, b64encode
except ImportError:  # In a model's own environment.
    from base64 import b64decode, b64encode  # type: ignore[assignment]

_URL_SAFE_TO_STANDARD = bytes.maketrans(b"-_", b"+/")
_WHITESPACE = b" \t\n\r\v\f"


def decode(text: str) -> bytes:
    """Read either alphabet, with or without padding, skipping whitespace. Raises ValueError."""
    if len(text) % 4 == 0 and not text.endswith("==="):
        try:
            return b64decode(text, validate=True)
        except ValueError:
            pass
    compact = text.encode("ascii").translate(_URL_SAFE_TO_STANDARD, _WHITESPACE)
    digits = compact.rstrip(b"=")
    padded = digits + b"=" * (-len(digits) % 4)
    if compact not in (digits, padded):
        raise ValueError("wrong padding")
    return b64decode(padded, validate=True)


def element(data: bytes) -> dict[str, str]:
    return {"b64": b64encode(data).decode()}


def is_element(value: object) -> bool:
    return type(value) is dict and len(value) == 1 and "b64" in value
