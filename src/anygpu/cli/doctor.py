"""`anygpu doctor`: find what stops JAX from running here."""

import argparse
import dataclasses

from anygpu.cli import output
from anygpu.tools.diagnosis.examination import examine


def add_arguments(parser: argparse.ArgumentParser) -> None:
    output.add_json_argument(parser)


def run(arguments: argparse.Namespace) -> int:
    findings = []
    for finding in examine():
        findings.append(finding)
        if not arguments.json:
            print(f"{finding.status:<8}{finding.message}", flush=True)
            if finding.fix:
                print(f"{'':<8}Fix: {finding.fix}", flush=True)
    works = all(finding.status != "error" for finding in findings)
    if arguments.json:
        output.print_json({"ok": works, "findings": list(map(dataclasses.asdict, findings))})
    else:
        print("\nJAX can run on anygpu." if works else "\nJAX cannot run on anygpu until the errors are mended.")
    return 0 if works else 1
