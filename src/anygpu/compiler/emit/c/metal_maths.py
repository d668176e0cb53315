"""Functions that Metal lacks, or whose results at zeros, infinities and negative bases it leaves unsaid."""

import math
from collections.abc import Sequence

from anygpu.ir.functions import Fn


def _polynomial(x: str, coefficients: Sequence[float]) -> str:
    first, *rest = coefficients
    return f"fma({_polynomial(x, rest)}, {x}, {first:.9e}f)" if rest else f"{first:.9e}f"


# Least-squares fits, good to 4e-9: erf(x) / x in x * x below 1, and log(erfc(x)) in x - 1 from there to 4.
_ERF_NEAR = (1.12837923, -0.376126289, 0.112836257, -0.026855398, 0.00519121578, -8.0348202e-4, 7.93339859e-5)
_ERF_FAR = (-1.84960556, -2.63896585, -0.843131363, -0.0414478481, 0.00980127696, -0.001760785, 1.68760947e-4)
_EXPM1_NEAR = tuple(1 / math.factorial(n) for n in range(1, 12))

OWN_FUNCTIONS = {
    Fn.CBRT: """
static inline float own_cbrt(float x) {
  float size = fabs(x);
  if (size == 0.0f || !isfinite(x)) return x;
  float root = precise::exp2(precise::log2(size) / 3.0f);
  return copysign(root - (root - size / (root * root)) / 3.0f, x);
}""",
    Fn.EXPM1: f"""
static inline float own_expm1(float x) {{
  return fabs(x) < 1.0f ? x * {_polynomial("x", _EXPM1_NEAR)} : precise::exp(x) - 1.0f;
}}""",
    # The quotient makes up for what the sum rounded away.
    Fn.LOG1P: """
static inline float own_log1p(float x) {
  float sum = 1.0f + x;
  if (sum == 1.0f) return x;
  return precise::log(sum) * (isinf(sum) ? 1.0f : x / (sum - 1.0f));
}""",
    Fn.ERF: f"""
static inline float own_erf(float x) {{
  float square = x * x, beyond = fabs(x) - 1.0f;
  if (square < 1.0f) return x * {_polynomial("square", _ERF_NEAR)};
  if (beyond >= 3.0f) return copysign(1.0f, x);
  return copysign(1.0f - precise::exp({_polynomial("beyond", _ERF_FAR)}), x);
}}""",
    Fn.TANH: """
static inline float own_tanh(float x) {
  return fabs(x) > 10.0f ? copysign(1.0f, x) : copysign(precise::tanh(x), x);
}""",
    Fn.REM: """
static inline float own_rem(float x, float y) {
  if (!isfinite(x) || isnan(y) || y == 0.0f) return NAN;
  return isinf(y) ? x : copysign(precise::fmod(x, y), x);
}""",
    Fn.ATAN2: """
static inline float own_atan2(float y, float x) {
  if (isnan(x) || isnan(y)) return NAN;
  float up = fabs(y), across = fabs(x), angle;
  if (up == 0.0f) angle = 0.0f;
  else if (up == across) angle = M_PI_4_F;
  else if (across == 0.0f || isinf(up)) return copysign(M_PI_2_F, y);
  else angle = isinf(across) ? 0.0f : precise::atan2(up, across);
  return copysign(signbit(x) ? M_PI_F - angle : angle, y);
}""",
    Fn.POW: """
static inline float own_pow(float x, float y) {
  if (y == 0.0f || x == 1.0f) return 1.0f;
  bool is_whole = floor(y) == y;
  if (isnan(x) || isnan(y) || (x < 0.0f && isfinite(x) && !is_whole)) return NAN;
  float base = fabs(x), size;
  if (base == 1.0f) size = 1.0f;
  else if (base == 0.0f || isinf(base) || isinf(y)) size = (base > 1.0f) == (y > 0.0f) ? INFINITY : 0.0f;
  else size = precise::pow(base, y);
  return is_whole && floor(y * 0.5f) != y * 0.5f ? copysign(size, x) : size;
}""",
}
