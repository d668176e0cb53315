"""`anygpu tune`: run a script, then time the candidates for each kernel that it compiled and save the winners."""

import argparse
import os
from collections.abc import Mapping
from typing import TYPE_CHECKING

from tqdm import tqdm

from anygpu import settings
from anygpu.cli import backend, output, script
from anygpu.errors import AnygpuError
from anygpu.ir.target import Target
from anygpu.plugin import offers
from anygpu.runtime.cache.tuning_store import TuningStore

if TYPE_CHECKING:
    from anygpu.compiler.choices import Offer
    from anygpu.tools.tuning.search import Outcome


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--reset", action="store_true", help="forget what was tuned, on every device")
    script.add_arguments(parser, is_required=False)


def run(arguments: argparse.Namespace) -> int:
    if arguments.reset:
        store = TuningStore(settings.load().cache_dir)
        print(f"Forgot the tuning in {store.folder}." if store.clear() else "Nothing was tuned.")
    if not arguments.script:
        if not arguments.reset:
            raise AnygpuError("Name the script whose kernels to tune: `anygpu tune SCRIPT`.")
        return 0
    os.environ["JAX_ENABLE_COMPILATION_CACHE"] = "false"  # what JAX loads from there never reaches the compiler
    with offers.collecting() as by_target:
        status = script.run(arguments)
    if status not in (0, script.INTERRUPTED):
        raise AnygpuError(f"Nothing was tuned, as {arguments.script} ended with status {status}.")
    tunable = {
        target: choices
        for target, offered in by_target.items()
        if (choices := {key: offer for key, offer in offered.items() if len(offer.candidates) > 1})
    }
    if not tunable:
        print(f"{arguments.script} compiled no kernel that has a choice of schedules.")
    for target, choices in tunable.items():
        _tune(target, choices)
    return 0


def _tune(target: Target, choices: Mapping[str, "Offer"]) -> None:
    from anygpu.tools.tuning.search import search

    store, device = TuningStore(settings.load().cache_dir), backend.first_device(kind=target.name)
    before = store.read(target)
    store.write(target, before)  # fail now, if at all
    outcomes = {}
    with tqdm(total=sum(len(offer.candidates) for offer in choices.values()), unit=" candidates", leave=False) as bar:
        for key, offer in choices.items():
            bar.set_description(key)
            outcome = outcomes[key] = search(key, offer, target, device, bar.update)
            # Saved as it goes, so that Ctrl-C keeps what is done.
            winners = store.read(target) | {key: outcome.winner}
            if outcome.winner == outcome.default:
                del winners[key]
            store.write(target, winners)
    _print_outcomes(outcomes, before)
    improved = sum(outcome.winner != outcome.default for outcome in outcomes.values())
    print(f"\n{improved} of {len(outcomes)} beat the default on {target.name}. Saved in {store.path(target)}.")


def _print_outcomes(outcomes: Mapping[str, "Outcome"], before: Mapping[str, tuple[int, ...]]) -> None:
    rows = []
    for key, outcome in outcomes.items():
        default, now = outcome.seconds[outcome.default], outcome.seconds[outcome.winner]
        was = outcome.seconds.get(before.get(key, outcome.default), default)
        choice = "default" if outcome.winner == outcome.default else ",".join(map(str, outcome.winner))
        rows.append((key, *map(output.duration, (default, was, now)), choice))
    output.print_table(("kernel", "default", "before", "now", "choice"), rows, right=("default", "before", "now"))
    for key, outcome in outcomes.items():
        for candidate, reason in outcome.rejected.items():
            print(f"{key}: left out {','.join(map(str, candidate))}: {reason}")
