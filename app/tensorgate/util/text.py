"""Reading operators' text files, and pieces of messages that stay short and printable."""

import difflib
import sys
import threading
from collections.abc import Collection, Iterable
from importlib.util import find_spec
from itertools import islice
from pathlib import Path

from tensorgate.errors import ConfigError

_LONGEST_QUOTE = 80
_MOST_NAMES = 8
_MOST_COMPARED = 200  # Comparing a name with thousands would stall the event loop.

in_own_environment = threading.Event()
"""Set in a process that runs in a model's own environment, where our extras do not apply."""


def shorten(text: str, limit: int = _LONGEST_QUOTE) -> str:
    return text if len(text) <= limit else text[: limit - 3] + "..."


def quote(text: str) -> str:
    limit = _LONGEST_QUOTE
    while len(quoted := repr(shorten(text, limit))) > _LONGEST_QUOTE + 2:
        limit = limit * 3 // 4  # An escape takes up to ten characters.
    return quoted


def listing(names: Collection[str]) -> str:
    shown = ", ".join(quote(name) for name in islice(names, _MOST_NAMES))
    hidden = len(names) - _MOST_NAMES
    return f"{shown} and {hidden} more" if hidden > 0 else shown or "none"


def counted(number: int, noun: str) -> str:
    return f"{number} {noun}" if number == 1 else f"{number} {noun}s"


def as_version(text: str) -> int | None:
    """The version number that `text` spells, if it is one."""
    return int(text) if text.isascii() and text.isdigit() and len(text) <= 40 else None


def suggestion(name: str, known: Iterable[str]) -> str:
    """Return " (did you mean 'x'?)" if a known name is close to `name`, and "" otherwise."""
    by_folded = {candidate.casefold(): candidate for candidate in known}
    close = difflib.get_close_matches(shorten(name).casefold(), by_folded, n=1, cutoff=0.65)
    return f" (did you mean {quote(by_folded[close[0]])}?)" if close else ""


def how_to_install(extra: str) -> str:
    return f"in Tensorgate's source folder, run: pip install '.[{extra}]'"


def if_missing(library: str, extra: str, title: str = "") -> str:
    """Return "needs X, which is not installed" and how to install it; or "" if it is installed."""
    fix = (
        f"install it for {sys.executable}" if in_own_environment.is_set() else how_to_install(extra)
    )
    advice = f"needs {title or library}, which is not installed; {fix}"
    return "" if find_spec(library) else advice


def unknown(noun: str, name: str, known: Collection[str], owner: str = "the model") -> str:
    hint = suggestion(name, known) if len(known) <= _MOST_COMPARED else ""
    return f"unknown {noun} {quote(name)}{hint}; {owner} has {listing(known)}"


def read_utf8(file: Path) -> str:
    try:
        return file.read_text("utf-8-sig")
    except UnicodeDecodeError as error:
        raise ConfigError(f"{file}: not UTF-8 (at byte {error.start}); save it as UTF-8") from None
    except OSError as error:
        raise ConfigError(f"cannot read {file}: {error.strerror}") from None
