"""Rates as an SVG, in panels of bars."""

from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple
from xml.sax.saxutils import escape

from scripts.benchmark.report import machine

# An image cannot know the page's theme, so these are mid-tones that stand out on white and black.
_OURS, _THEIRS, _TEXT = "#2f7ded", "#9098a1", "#737c87"
_COLUMNS, _PANEL_WIDTH, _TOP, _HEADING = 2, 430, 56, 30
_LABEL_WIDTH, _LONGEST_BAR, _ROW = 184, 184, 20


class Bar(NamedTuple):
    """A server's rate."""

    label: str
    rate: float


Panels = Mapping[str, Sequence[Bar]]
"""By heading."""


def draw(title: str, panels: Panels) -> str:
    panel_height = _HEADING + _ROW * (max(map(len, panels.values())) + 1)
    width, height = _COLUMNS * _PANEL_WIDTH, _TOP + -(-len(panels) // _COLUMNS) * panel_height
    lines = [
        f'<svg xmlns="http://www.w3.org/2000/svg" width="{width}" height="{height}" role="img"'
        f' viewBox="0 0 {width} {height}" font-family="system-ui, sans-serif" font-size="13"'
        f' fill="{_TEXT}">',
        f"<title>{title}</title>",
        f'<text x="8" y="20" font-size="15">{title}, on {escape(machine())}</text>',
        '<text x="8" y="38">Longer is better. Each panel has its own scale.</text>',
    ]
    for index, (heading, bars) in enumerate(panels.items()):
        row, column = divmod(index, _COLUMNS)
        corner = f"{column * _PANEL_WIDTH} {_TOP + row * panel_height}"
        lines += [f'<g transform="translate({corner})">', *_panel(heading, bars), "</g>"]
    return "\n".join([*lines, "</svg>", ""])


def _panel(heading: str, bars: Sequence[Bar]) -> Iterator[str]:
    yield f'<text x="8" y="14" font-size="15" font-weight="bold">{heading}</text>'
    yield f'<path d="M8 21H{_PANEL_WIDTH - 16}" stroke="{_THEIRS}" stroke-opacity="0.4"/>'
    for index, (label, rate) in enumerate(bars):
        top, length = _HEADING + index * _ROW, rate / max(x.rate for x in bars) * _LONGEST_BAR
        ink, paint = (_OURS, _OURS) if label.startswith("Tensorgate") else (_TEXT, _THEIRS)
        text = f'<text y="{top + 12}" fill="{ink}"'
        yield f'{text} x="{_LABEL_WIDTH - 8}" text-anchor="end">{label}</text>'
        size = f'width="{length:.1f}" height="15"'
        yield f'<rect x="{_LABEL_WIDTH}" y="{top}" {size} fill="{paint}"/>'
        yield f'{text} x="{_LABEL_WIDTH + length + 6:.1f}">{rate:,.0f}</text>'
