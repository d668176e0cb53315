"""`anygpu bench`: time checked programs beside JAX's CPU."""

import argparse
import dataclasses
import math
import statistics
from collections.abc import Mapping, Sequence
from importlib import metadata
from typing import TYPE_CHECKING, Any

from tqdm import tqdm

from anygpu.cli import backend, output
from anygpu.cli.arguments import positive
from anygpu.tools.bench import peers

if TYPE_CHECKING:
    from anygpu.tools.bench.suite import Result


def add_arguments(parser: argparse.ArgumentParser) -> None:
    benchmarks = parser.add_subparsers(dest="benchmark", metavar="BENCHMARK", required=True)
    mobilenet = benchmarks.add_parser("mobilenet", help="MobileNet v1 in plain JAX")
    keras = benchmarks.add_parser("keras", help="one of Keras's applications")
    kernels = benchmarks.add_parser("kernels", help="matmuls, a fused chain, a softmax and dispatch")
    suite = benchmarks.add_parser("suite", help="training, decoding, loops, algorithms and start-up")
    keras.add_argument("name", metavar="NAME", help="such as ResNet50")
    suite.add_argument("rows", nargs="*", metavar="ROW", help="run only these, such as resnet or matmul")
    for network in (mobilenet, keras):
        network.add_argument("--examples", type=positive, default=1024, help="images to classify (default 1024)")
        network.add_argument("--batch", type=positive, default=1, help="images in one call (default 1)")
    for table in (kernels, suite):
        table.add_argument("--rounds", type=positive, default=7, help="turns that each runtime gets (default 7)")
        table.add_argument(
            "--peers",
            nargs="*",
            choices=peers.PEERS,
            default=list(peers.PEERS),
            help="the peers besides JAX's CPU (default: all that are installed)",
        )
    for benchmark in (mobilenet, keras, kernels, suite):
        backend.add_device_argument(benchmark)
        output.add_json_argument(benchmark)


def run(arguments: argparse.Namespace) -> int:
    passed = _run_network(arguments) if arguments.benchmark in ("mobilenet", "keras") else _run_rows(arguments)
    return 0 if passed else 1


def _run_network(arguments: argparse.Namespace) -> bool:
    backend.select(arguments.device)
    device = backend.first_device()
    from anygpu.tools.bench import inference, keras_applications

    is_keras = arguments.benchmark == "keras"
    network = keras_applications.keras_network(arguments.name) if is_keras else inference.mobilenet_network()
    examples = math.ceil(arguments.examples / arguments.batch) * arguments.batch
    with tqdm(total=examples, desc=network.name, unit=" images", disable=None if arguments.json else False) as bar:
        report = inference.measure(network, device, examples, arguments.batch, bar.update)
    verdict = report.verdict
    if arguments.json:
        keys = "compile_s", "execution_s", "per_example_s", "cpu_per_example_s"
        times = {key: getattr(report, key) for key in keys}
        checked = {"correctness": verdict.correctness, **dataclasses.asdict(verdict)}
        output.print_json({"device": backend.describe(), **times, **checked})
    else:
        ratio = report.per_example_s / report.cpu_per_example_s
        print(f"Device       {backend.describe()}")
        print(f"Compile      {output.duration(report.compile_s)} (JAX's CPU: {output.duration(report.cpu_compile_s)})")
        print(f"Execution    {output.duration(report.execution_s)} for {examples} examples")
        print(
            f"Per example  {output.duration(report.per_example_s)} "
            f"(JAX's CPU: {output.duration(report.cpu_per_example_s)}; ratio {ratio:.3f})"
        )
        print(f"Correctness  {verdict.correctness} (largest relative error against JAX's CPU: {verdict.max_error:.1e})")
    return verdict.correctness == "PASS"


def _run_rows(arguments: argparse.Namespace) -> bool:
    backend.select(arguments.device, with_cuda="jax-cuda" in arguments.peers)
    device = backend.first_device()
    from anygpu.tools.bench import rows, suite

    names = rows.select(rows.KERNELS if arguments.benchmark == "kernels" else arguments.rows)
    rivals = peers.installed(arguments.peers)
    results = {}
    with tqdm(names, unit=" rows", leave=False, disable=None) as bar:
        for name in bar:
            bar.set_description(name)
            results[name] = suite.run_row(name, device, rivals, arguments.rounds)
    if arguments.json:
        entries = [_entry(name, rows.ROWS[name].description, result) for name, result in results.items()]
        versions = {package: metadata.version(package) for package in ("jax", *rivals.keys() - {"jax-cuda"})}
        report = {"version": suite.FORMAT_VERSION, "device": backend.describe(), "packages": versions, "rows": entries}
        output.print_json(report)
    else:
        print(f"Device: {backend.describe()}\nRatio: our median time over the peer's. Spread: interquartile range.\n")
        _print_results(results)
    return all(result.verdict.correctness == "PASS" for result in results.values())


def _entry(name: str, description: str, result: "Result") -> dict[str, Any]:
    fields = dataclasses.asdict(result)
    checked = {"correctness": result.verdict.correctness, "max_error": fields.pop("verdict")["max_error"]}
    return {"name": name, "description": description, **checked, "ratios": result.ratios, **fields}


def _print_results(results: Mapping[str, "Result"]) -> None:
    from anygpu.tools.bench.suite import JAX_CPU, US

    lines: list[Sequence[str]] = []
    notes = []
    for name, result in results.items():
        times = {who: (output.duration(t.median_s), f"{t.spread:.0%}") for who, t in result.timings.items()}
        first = (name, result.verdict.correctness, *times.get(US, ("", "")))
        compared = [(peer, *times[peer], f"{ratio:.3f}") for peer, ratio in result.ratios.items()] or [("",) * 4]
        lines += [(*(("",) * 4 if index else first), *cells) for index, cells in enumerate(compared)]
        if result.peak_bytes:
            ours, theirs = result.peak_bytes[US], result.peak_bytes[JAX_CPU]
            sizes = f"{output.size(ours)} (XLA plans {output.size(theirs)} for its CPU; ratio {ours / theirs:.2f})"
            notes.append(f"{name}: peak memory {sizes}")
        notes += [f"{name}: {who} failed: {problem}" for who, problem in result.problems.items()]
    matmuls = [result.ratios[JAX_CPU] for name, result in results.items() if "matmul" in name and result.ratios]
    if len(matmuls) > 1:
        notes.append(
            f"matmul: the geometric mean of the ratios to {JAX_CPU} is {statistics.geometric_mean(matmuls):.3f}"
        )
    header = "row", "check", "ours", "spread", "peer", "theirs", "spread", "ratio"
    output.print_table(header, lines, right=("ours", "spread", "theirs", "ratio"))
    if notes:
        print("", *notes, sep="\n")
