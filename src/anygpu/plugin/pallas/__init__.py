"""Pallas: a kernel on references becomes a pure function of one grid step, which the compiler makes one launch."""

from typing import Any

from anygpu import features


def lower(*arguments: Any, **parameters: Any) -> list[Any]:
    """The lowering rule. Only a program that uses Pallas waits for its import."""
    with features.required(features.Feature.PALLAS):
        from anygpu.plugin.pallas import lowering

        return lowering.lower(*arguments, **parameters)
