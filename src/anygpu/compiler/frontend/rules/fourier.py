"""Fourier transforms over the last one to three axes."""

from anygpu.compiler.frontend.operation import Operation
from anygpu.compiler.frontend.registry import rule
from anygpu.compiler.frontend.tensor import Tensor, decode, encode, full
from anygpu.compiler.library.fourier import half_spectrum, transform, whole_spectrum


@rule("fft")
def fft(op: Operation, operand: Tensor) -> Tensor:
    g, kind, (element, shape) = op.g, op.case("fft_type"), op.result
    if not operand.size or 0 in shape:
        return full(g, shape, 0, element)
    x, inverse = decode(g, operand), kind.startswith("I")
    *leading, last = range(operand.rank - len(op.integers("fft_length")), operand.rank)
    choices = op.context.choices
    if kind != "IRFFT":
        x = half_spectrum(x.re, choices) if kind == "RFFT" else transform(x, last, choices, inverse=inverse)
    for axis in leading:
        x = transform(x, axis, choices, inverse=inverse)
    if kind == "IRFFT":
        x = transform(whole_spectrum(x, shape[last]), last, choices, inverse=True, real_result=True)
    return encode(x, element)
