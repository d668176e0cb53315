"""Turn the suite's results into a chart and Markdown tables for the docs.

anygpu bench suite --json > suite.json
python scripts/draw_suite.py suite.json docs/suite.svg
"""

import argparse
import json
import math
from html import escape
from pathlib import Path

from anygpu.cli.output import duration, size
from anygpu.tools.bench.suite import A_TENTH, FORMAT_VERSION, JAX_CPU, PLAIN, US

LABEL_WIDTH, PLOT_WIDTH, MARGIN, ROW_HEIGHT, TOP = 330, 420, 50, 20, 56


def chart(report):
    """A bar for each row, from 1 to our time over that of JAX's CPU, on a logarithmic axis."""
    bars = [(row["description"], row["ratios"][JAX_CPU]) for row in report["rows"] if JAX_CPU in row["ratios"]]
    exponents = [-1, 1, *(math.log2(ratio) for _, ratio in bars)]
    low, high = math.floor(min(exponents)), math.ceil(max(exponents))
    width, height = LABEL_WIDTH + PLOT_WIDTH + 2 * MARGIN, TOP + ROW_HEIGHT * len(bars) + 10

    def x(ratio):
        return round(LABEL_WIDTH + MARGIN + PLOT_WIDTH * (math.log2(ratio) - low) / (high - low), 1)

    def text(content, at, y, anchor):
        return f'<text x="{at:g}" y="{y}" text-anchor="{anchor}">{escape(content)}</text>'

    parts = [
        f'<svg xmlns="http://www.w3.org/2000/svg" width="{width}" height="{height}" '
        'font-family="sans-serif" font-size="12">',
        '<rect width="100%" height="100%" fill="white"/>',
        text(f"Our time over JAX's CPU (left of 1 is faster) on {report['device']}", width / 2, 20, "middle"),
    ]
    for exponent in range(low, high + 1):
        at, colour = x(2.0**exponent), "#ddd" if exponent else "#333"
        parts.append(f'<path d="M{at} {TOP - 6}V{height - 8}" stroke="{colour}"/>')
        parts.append(text(f"1/{2**-exponent}" if exponent < 0 else str(2**exponent), at, TOP - 12, "middle"))
    for index, (description, ratio) in enumerate(bars):
        y = TOP + index * ROW_HEIGHT
        colour, gap, anchor = ("#2a7ab0", -4, "end") if ratio <= 1 else ("#d9822b", 4, "start")
        parts.append(f'<path d="M{x(1)} {y + 7}H{x(ratio)}" stroke="{colour}" stroke-width="14"/>')
        parts.append(text(description, LABEL_WIDTH, y + 11, "end"))
        parts.append(text(f"{ratio:.2f}", x(ratio) + gap, y + 11, anchor))
    return "\n".join([*parts, "</svg>\n"])


def markdown(header, lines):
    rule = ["---"] + ["---:"] * (len(header) - 1)
    return "".join(f"| {' | '.join(cells)} |\n" for cells in (header, rule, *lines)) if lines else ""


def timed(row, who):
    timing = row["timings"].get(who)
    return f"{duration(timing['median_s'])} ±{timing['spread'] / 2:.0%}" if timing else ""


def tables(report):
    for row in report["rows"]:
        if row["correctness"] != "PASS":
            raise SystemExit(f"The row {row['name']} failed its check, so its time means nothing.")
    races = [row for row in report["rows"] if JAX_CPU in row["ratios"]]
    peers = [peer for peer in dict.fromkeys(peer for row in races for peer in row["ratios"]) if peer != JAX_CPU]
    times, memory, against_ourselves = [], [], []
    for row in report["rows"]:
        name, ratios, peaks = row["description"], row["ratios"], row["peak_bytes"]
        if own := next((who for who in (A_TENTH, PLAIN) if who in ratios), None):
            against_ourselves.append([name, timed(row, US), timed(row, own), f"{ratios[own]:.2f}"])
        else:
            others = [timed(row, peer) for peer in peers]
            times.append([name, timed(row, US), timed(row, JAX_CPU), f"{ratios[JAX_CPU]:.2f}", *others])
        if peaks:
            memory.append([name, size(peaks[US]), size(peaks[JAX_CPU]), f"{peaks[US] / peaks[JAX_CPU]:.2f}"])
    parts = (
        markdown(["Work", "Ours", "JAX's CPU", "Ratio", *peers], times),
        markdown(["Peak memory", "Ours, measured", "XLA's plan for its CPU", "Ratio"], memory),
        markdown(["Against ourselves", "Time", "Base", "Ratio"], against_ourselves),
    )
    return "\n".join(filter(None, parts))


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("results", type=Path, help="the output of `anygpu bench suite --json`")
    parser.add_argument("chart", type=Path, help="the SVG file to write")
    arguments = parser.parse_args()
    report = json.loads(arguments.results.read_bytes())
    if report.get("version") != FORMAT_VERSION:
        parser.error(f"{arguments.results} is not version {FORMAT_VERSION} of the suite's results")
    print(tables(report), end="")
    arguments.chart.write_text(chart(report), encoding="utf-8")


if __name__ == "__main__":
    main()
