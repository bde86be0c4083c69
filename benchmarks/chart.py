"""Draws a saved run as an SVG chart: `python -m benchmarks.chart run.json > docs/benchmarks/speed.svg`."""

import json
import sys
from html import escape
from pathlib import Path

from benchmarks.table import Row, speedup

COLOURS = {"graphkiln": "#c2410c", "eager": "#64748b", "inductor": "#94a3b8", "jax": "#cbd5e1"}
FONT = 'font-family="sans-serif" font-size="12"'
LEFT, TOP, BAR, GAP, LONGEST = 100, 40, 15, 14, 480


def chart(rows: list[Row], machine: str) -> str:
    shown = [row for row in rows if row.engine in COLOURS or speedup(row, rows) == 1]  # A tuned peer shows if it wins.
    scale = round(LONGEST / max(speedup(row, rows) or 1 for row in shown))
    marks, y = [], TOP
    for number, row in enumerate(shown):
        if not number or row.workload != shown[number - 1].workload:
            y += GAP
            marks.append(f'<text x="{LEFT - 8}" y="{y + 11}" text-anchor="end">{escape(row.workload)}</text>')
        ratio = speedup(row, rows) or 0
        width, colour = round(ratio * scale), COLOURS[row.engine.removesuffix("-tuned")]
        marks.append(f'<rect x="{LEFT}" y="{y}" width="{width}" height="{BAR - 2}" fill="{colour}"/>')
        marks.append(f'<text x="{LEFT + max(width, scale) + 6}" y="{y + 11}">{row.engine} {ratio:.2f}x</text>')
        y += BAR
    return "\n".join(
        [
            f'<svg xmlns="http://www.w3.org/2000/svg" width="700" height="{y + GAP}" {FONT}>',
            '<rect width="100%" height="100%" fill="white"/>',
            '<text x="10" y="20" font-size="14">Training steps a second, relative to the best peer</text>',
            f'<text x="10" y="38" fill="#64748b">{escape(machine)}</text>',
            *marks,
            f'<path d="M{LEFT + scale} {TOP + GAP}V{y}" stroke="black" stroke-dasharray="2 3"/>',
            "</svg>",
        ]
    )


if __name__ == "__main__":
    run = json.loads(Path(sys.argv[1]).read_text())
    print(chart([Row(**row) for row in run["rows"]], run["machine"]))
