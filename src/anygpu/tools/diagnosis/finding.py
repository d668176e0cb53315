"""The outcome of one check."""

from dataclasses import dataclass
from typing import Literal


@dataclass(frozen=True, slots=True)
class Finding:
    check: str
    # `error` is for what stops JAX from running on us, and `warning` for any other fault.
    status: Literal["ok", "warning", "error"]
    message: str
    fix: str = ""
