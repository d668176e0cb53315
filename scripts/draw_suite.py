"""Turn the suite's results into a chart and Markdown tables for the docs.

anygpu bench suite --json > suite.json
python scripts/draw_suite.py suite.json docs/suite.svg
"""

import argparse
import json
from fractions import Fraction
from pathlib import Path

import matplotlib.pyplot as plt

from anygpu.cli.output import duration, size
from anygpu.tools.bench.suite import A_TENTH, FORMAT_VERSION, JAX_CPU, PLAIN, US


def draw_chart(report, path):
    """A bar for each row, from 1 to our time over that of JAX's CPU, on a logarithmic axis."""
    rows = [row for row in report["rows"] if JAX_CPU in row["ratios"]]
    ratios = [row["ratios"][JAX_CPU] for row in rows]
    # Text stays text, and equal results give an equal file.
    with plt.rc_context({"svg.fonttype": "none", "svg.hashsalt": "suite", "font.size": 9}):
        figure, axes = plt.subplots(figsize=(8.5, 0.8 + 0.22 * len(rows)), layout="constrained")
        colours = ["#2a7ab0" if ratio <= 1 else "#d9822b" for ratio in ratios]
        bars = axes.barh([row["description"] for row in rows], [ratio - 1 for ratio in ratios], left=1, color=colours)
        axes.bar_label(bars, [f"{ratio:.2f}" for ratio in ratios], padding=3)
        axes.set_xscale("log", base=2)
        axes.set(xlim=(min(*ratios, 0.5) / 1.5, max(*ratios, 2) * 1.3), ylim=(len(rows) - 0.4, -0.6))
        axes.xaxis.set_major_formatter(lambda ratio, _: str(Fraction(ratio)))
        axes.axvline(1, color="#333", linewidth=0.8)
        figure.suptitle(f"Our time over JAX's CPU (left of 1 is faster) on {report['device']}")
        figure.savefig(path, metadata={"Date": None})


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
    draw_chart(report, arguments.chart)


if __name__ == "__main__":
    main()
