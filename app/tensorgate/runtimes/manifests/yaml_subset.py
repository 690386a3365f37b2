"""Reads the YAML that MLflow writes, nested block mappings of scalars, with no YAML library.

A value is parsed only when it is asked for, so the parts that nobody reads may hold any YAML.
Whatever is asked for and is outside this subset raises ValueError; it is never guessed at.
"""

import json
import re
from dataclasses import dataclass, field

from tensorgate.util.text import quote

_KEY = re.compile(r"""(['"]?)([\w./-][\w./ -]*?)\1 *:(?:\s+(.*))?""")
_SINGLE_QUOTED = re.compile(r"'((?:[^']|'')*+)'(?:\s+#.*)?")
_DOUBLE_QUOTED = re.compile(r'("(?:[^"\\]|\\.)*+")(?:\s+#.*)?')
_EMPTY = ("", "~", "null", "Null", "NULL", "{}", "[]")


@dataclass(frozen=True, slots=True)
class Node:
    """One value: the text after its key, and the lines below the key that belong to it."""

    inline: str = ""
    lines: list[str] = field(default_factory=list)

    def mapping(self) -> dict[str, "Node"]:
        if _without_comment(self.inline) not in _EMPTY:
            raise ValueError(f"expected one key a line, got {quote(self.inline)}")
        children: dict[str, Node] = {}
        last: Node | None = None
        indent = 0
        for line in self.lines:
            text, depth = line.strip(), len(line) - len(line.lstrip(" "))
            if last and (depth > indent or (depth == indent and text.partition(" ")[0] == "-")):
                last.lines.append(line)
            elif not text or text.startswith("#") or (text == "---" and not last):
                continue
            elif (key := _KEY.fullmatch(text)) and (depth == indent or not last):
                indent, last = depth, Node(key[3] or "")
                children[key[2]] = last
            else:
                raise ValueError(f"expected a key and a colon, got {quote(text)}")
        return children

    def text(self) -> str:
        """A scalar. Null is the empty string."""
        lines = [line.strip() for line in (self.inline, *self.lines)]
        text = " ".join(filter(None, lines))
        if quoted := _SINGLE_QUOTED.fullmatch(text):
            return quoted[1].replace("''", "'")
        if quoted := _DOUBLE_QUOTED.fullmatch(text):
            return str(json.loads(quoted[1]))
        text = " ".join(filter(None, map(_without_comment, lines)))
        if text in _EMPTY:
            return ""
        if text.startswith((*"'\"&*!|>[{", "- ")) or ": " in f"{text} ":
            raise ValueError(f"expected plain text, got {quote(text)}")
        return text


def _without_comment(text: str) -> str:
    return f" {text}".partition(" #")[0].strip()


def parse(text: str) -> dict[str, Node]:
    return Node(lines=text.splitlines()).mapping()
