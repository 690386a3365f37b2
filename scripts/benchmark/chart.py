"""Throughput as an SVG: a panel of bars for each workload."""

from collections.abc import Iterator

from scripts.benchmark.rounds import Turns, typical
from scripts.benchmark.sections.comparisons import Results

# An image cannot know the page's theme, so these are mid-tones that stand out on white and black.
_OURS, _THEIRS, _TEXT = "#2f7ded", "#9098a1", "#737c87"
_GROUPS = (
    {
        "tensorgate": "Tensorgate",
        "tensorgate-triton": "Tensorgate, Triton mode",
        "triton": "Triton",
        "triton-tuned": "Triton, tuned",
        "mlserver": "MLServer",
        "kserve": "KServe",
    },
    {
        "tensorgate-2": "Tensorgate, 2 workers",
        "triton-2": "Triton, 2 instances",
        "triton-2-tuned": "Triton, tuned, 2 instances",
    },
)
_COLUMNS, _PANEL_WIDTH, _PANEL_HEIGHT, _TOP = 2, 430, 236, 40
_LABEL_WIDTH, _LONGEST_BAR, _ROW = 184, 184, 20
_TITLE = "Requests a second (longer is better; each panel has its own scale)"


def draw(results: Results) -> str:
    width = _COLUMNS * _PANEL_WIDTH
    height = _TOP + -(-len(results) // _COLUMNS) * _PANEL_HEIGHT
    lines = [
        f'<svg xmlns="http://www.w3.org/2000/svg" width="{width}" height="{height}" role="img"'
        f' viewBox="0 0 {width} {height}" font-family="system-ui, sans-serif" font-size="13"'
        f' fill="{_TEXT}">',
        f"<title>{_TITLE}</title>",
        f'<text x="8" y="20" font-size="15">{_TITLE}</text>',
    ]
    for index, (workload, turns) in enumerate(results.items()):
        row, column = divmod(index, _COLUMNS)
        corner = f"{column * _PANEL_WIDTH} {_TOP + row * _PANEL_HEIGHT}"
        lines += [f'<g transform="translate({corner})">', *_panel(workload, turns), "</g>"]
    return "\n".join([*lines, "</svg>", ""])


def _panel(workload: str, turns: Turns) -> Iterator[str]:
    rates = {name: typical(turns[name]) for group in _GROUPS for name in group if name in turns}
    yield f'<text x="8" y="14" font-size="15" font-weight="bold">{workload}</text>'
    yield f'<path d="M8 21H{_PANEL_WIDTH - 16}" stroke="{_THEIRS}" stroke-opacity="0.4"/>'
    top = 30
    for group in _GROUPS:
        for name, label in group.items():
            if name in rates:
                length = rates[name] / max(rates.values()) * _LONGEST_BAR
                yield from _bar(label, rates[name], length, top, name.startswith("tensorgate"))
                top += _ROW
        top += _ROW // 2


def _bar(label: str, rate: float, length: float, top: int, is_ours: bool) -> Iterator[str]:
    ink, paint = (_OURS, _OURS) if is_ours else (_TEXT, _THEIRS)
    text = f'<text y="{top + 12}" fill="{ink}"'
    yield f'{text} x="{_LABEL_WIDTH - 8}" text-anchor="end">{label}</text>'
    yield f'<rect x="{_LABEL_WIDTH}" y="{top}" width="{length:.1f}" height="15" fill="{paint}"/>'
    yield f'{text} x="{_LABEL_WIDTH + length + 6:.1f}">{rate:,.0f}</text>'
