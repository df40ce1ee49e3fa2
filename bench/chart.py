"""Draws wall times as bars, in SVG."""

from html import escape
from pathlib import Path

from measure import Figures

LABELS, BARS, ROW = 270, 380, 22


def draw(results: dict[str, Figures], file: Path) -> None:
    longest = max(figures.wall_seconds for figures in results.values())
    parts = ['<text x="10" y="20" font-weight="bold">Seconds to copy 2M rows</text>']
    for index, (name, figures) in enumerate(results.items()):
        top, width = 34 + index * ROW, round(BARS * figures.wall_seconds / longest)
        colour = "#1f6fb2" if "Millrace" in name else "#ccc" if "Floor" in name else "#888"
        parts += [
            f'<text x="{LABELS - 8}" y="{top + 13}" text-anchor="end">{escape(name)}</text>',
            f'<rect x="{LABELS}" y="{top}" width="{width}" height="16" fill="{colour}"/>',
            f'<text x="{LABELS + width + 6}" y="{top + 13}">{figures.wall_seconds:.1f}</text>',
        ]
    size = f'width="{LABELS + BARS + 50}" height="{42 + len(results) * ROW}"'
    head = (
        f'<svg xmlns="http://www.w3.org/2000/svg" {size} font-family="sans-serif" font-size="13">'
    )
    file.write_text("\n".join([head, f'<rect {size} fill="white"/>', *parts, "</svg>\n"]))
