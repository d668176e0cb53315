"""Types of argument that several commands take."""

import argparse


def positive(text: str) -> int:
    if not text.strip().isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"expected a whole number, 1 or more, and got {text!r}")
    return int(text)
