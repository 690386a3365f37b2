"""Strings that JSON holds as they are, so that a list of them can be split in one call."""

_QUOTE, _BACKSLASH = b'"\\'
_NEEDS_NO_ESCAPE = bytes(set(range(32, 256)) - {_QUOTE, _BACKSLASH})


def split_plain(text: bytes) -> list[bytes]:
    """The items of a JSON list, given without its `["` and `"]`; none unless all are plain."""
    if _BACKSLASH in text or not _is_utf8(text):
        return []
    is_spaced = text.startswith(b'", "', text.find(_QUOTE))
    items = text.split(b'", "' if is_spaced else b'","')
    quotes_between = 2 * (len(items) - 1)
    return items if len(text.translate(None, _NEEDS_NO_ESCAPE)) == quotes_between else []


def _is_utf8(text: bytes) -> bool:
    try:
        return text.isascii() or bool(text.decode())
    except UnicodeDecodeError:
        return False
